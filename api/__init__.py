"""Startile: a task-graph runtime in the style of StarPU, with tiled attention built on it."""

from startile import policies
from startile._attention import attention
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Bucket,
    Codelet,
    FileError,
    Handle,
    Runtime,
    StartileError,
    StartileWarning,
    StateError,
    Task,
    TaskError,
    Trace,
    UnsupportedError,
    Work,
    codelet,
    get_runtime,
)

__version__ = "0.1.0"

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
    "attention",
    "codelet",
    "get_runtime",
    "policies",
]
