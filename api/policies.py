"""Scheduling policies for `Runtime(policy=...)`, and the types for writing one."""

from startile.runtime.scheduler.policies import *  # noqa: F403
from startile.runtime.scheduler.policies import __all__ as __all__
