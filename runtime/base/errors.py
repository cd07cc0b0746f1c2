"""Startile's exceptions. Each derives from `StartileError`, and from the built-in that fits."""

import sys
import warnings


class StartileError(Exception):
    """The base of every error that Startile raises."""


class ArgumentError(StartileError, ValueError):
    """An argument has a value that cannot be used. Raised before any work."""


class ArgumentTypeError(StartileError, TypeError):
    """An argument is of the wrong type, or is not one that the function takes."""


class UnsupportedError(ArgumentError, NotImplementedError):
    """An option that this version does not implement."""


class FileError(StartileError, ValueError):
    """A file is missing, damaged, of another kind or version, or cannot be written."""


class StateError(StartileError, RuntimeError):
    """The call cannot be served now: the runtime is closed, or waiting would never end."""


class ClusterError(StateError):
    """A cluster cannot be reached or used, or has lost more than can be made good."""


class TaskError(StartileError):
    """A task failed or was cancelled. `__cause__` is what it raised."""


class Declined(StartileError):
    """An implementation has found that it cannot do this task, and has changed nothing that the
    task reads. The task is placed again without it. `spent` is what finding that out cost, in
    modelled seconds and joules."""

    def __init__(self, reason: str, spent: tuple[float, float] = (0.0, 0.0)) -> None:
        super().__init__(reason)
        self.seconds, self.joules = spent


class Disabled(Declined):
    """An implementation declines this task, and cannot do any other task on this device either."""


class StartileWarning(RuntimeWarning):
    """Something is amiss that does not change any result."""


def warn_caller(message: str) -> None:
    """Give a `StartileWarning` that points at the line which called into Startile."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "startile":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StartileWarning, stacklevel=level)
