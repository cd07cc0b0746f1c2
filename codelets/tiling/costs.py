"""How long attention nominally takes, and how long a task should be.

All seconds here are work divided by a device's peak rate. They are never timings, so they are the
same in every run.
"""

from enum import Enum
from typing import Any

from startile.codelets.options.attention import Options
from startile.kernels.tile import Number, state_dtype

SHORTEST_SECONDS = 1e-3
"""Tasks are not cut much shorter than this, or scheduling them would cost too much."""
SHORTEST_STEP_SECONDS = 0.2e-3
"""The same for a step of decoding on cores that would be idle. Its tasks serve many steps."""
SMALL_SECONDS = 0.75e-3
"""A shorter call is quicker as one task on the calling thread than shared among workers."""
SHARED_SECONDS = 0.25e-3
"""A ragged call this long gets a second task. Short sequences, and steps of decoding, take well
over their nominal time."""
TEAM_SECONDS = 20e-6
"""The shortest part of a small call that is worth giving to a thread that is already spinning."""
LONGEST_SECONDS = 0.1
"""Tasks are cut shorter than this, so that Ctrl-C and other work do not wait long."""
MOST_TASKS = 1 << 25
"""Submitting more would take over a quarter of an hour, whatever they compute."""
FEW_ROWS = 8
"""Up to this many queries to a key head go to `decode`."""
LANES = 16
"""Fewer queries take as long as this many: the lanes are empty, or the keys are slow to come."""
PAIRS_PER_ROW = 32
"""Loading, finishing and storing a query take as long as this many keys."""


class Form(Enum):
    """Which codelets a plan is for."""

    FUSED = "fused"
    STAGED = "staged"
    BACKWARD = "backward"


def pair_seconds(options: Options, form: Form, flops_per_second: float) -> float:
    """The time for one query and one key of one head."""
    shapes = options.shapes
    flops = (5 if form is Form.BACKWARD else 2) * max(shapes.size + shapes.value_size, 16)
    return flops / flops_per_second * state_dtype(options.dtype).itemsize / 4


def effective_pairs(pairs: Number, rows: Number, patterns: int, maximum: Any = max) -> Number:
    """The work of `rows` queries that share their keys and see `pairs` in all, counted in pairs.
    It includes empty lanes, and the cost of each row in each of a dilation's `patterns`."""
    return pairs * maximum(rows, LANES) / maximum(rows, 1) + rows * (PAIRS_PER_ROW * patterns)
