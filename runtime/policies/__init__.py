"""Scheduling policies: where each ready task goes, and which an idle worker takes next."""

from startile.runtime.policies.dmda import Dmda, Dmdas
from startile.runtime.policies.eager import Eager

__all__ = ["Dmda", "Dmdas", "Eager"]
