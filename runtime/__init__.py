"""The task-graph runtime. It knows nothing of attention.

    submit -> graph -> policy -> engine -> device
                |       ^   ^       |
             handles models memory  +-> trace, models

`runtime.py` is the front door, `core.py` the scheduler, and `threads.py` the engine that drives it.
"""

from startile.runtime.codelet import Codelet, Work, codelet
from startile.runtime.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileError,
    StartileError,
    StartileWarning,
    StateError,
    TaskError,
    UnsupportedError,
)
from startile.runtime.footprint import Bucket
from startile.runtime.handle import Handle
from startile.runtime.runtime import Runtime, block_of, get_runtime, label_of
from startile.runtime.task import Task
from startile.runtime.trace import Trace

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Bucket",
    "Codelet",
    "FileError",
    "Handle",
    "Runtime",
    "StartileError",
    "StartileWarning",
    "StateError",
    "Task",
    "TaskError",
    "Trace",
    "UnsupportedError",
    "Work",
    "block_of",
    "codelet",
    "get_runtime",
    "label_of",
]
