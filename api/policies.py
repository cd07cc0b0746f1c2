"""Scheduling policies, for `Runtime(policy=...)`."""

from startile.runtime.policies import Dmda, Dmdas, Eager

__all__ = ["Dmda", "Dmdas", "Eager"]
