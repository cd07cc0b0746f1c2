"""What a plan may know of a runtime: nominal figures that are the same in every run."""

import math
from typing import NamedTuple


class Resources(NamedTuple):
    workers: int
    flops_per_second: float
    """The rate of the average worker."""
    task_bytes: float = math.inf
    """What one task's data may take, so that each worker can hold a second while it runs one."""
    node_speeds: tuple[tuple[str, float], ...] = ()
    """The flops per second of each memory node's workers together."""
    takes_ragged: bool = False
    """Whether a task may serve sequences of unequal lengths. Only the CPU's kernels can do that,
    and only in one memory, since such a task's views include what lies between its sequences."""
    has_team: bool = False
    """Whether threads of the caller's framework stand ready to run the tasks. They need no waking,
    so even a small call is worth sharing."""
    has_only_gpus: bool = False
    """Whether no other worker is worth planning for."""
