"""What a plan may know of a runtime: nominal figures that are the same in every run."""

import math
from typing import NamedTuple


class Resources(NamedTuple):
    workers: int
    flops_per_second: float
    """Of the average worker."""
    task_bytes: float = math.inf
    """What one task's data may take, so that each worker can hold a second while it runs one."""
    node_speeds: tuple[tuple[str, float], ...] = ()
    """The flops per second of each memory node's workers together."""
