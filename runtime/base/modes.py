"""Access modes: what a task does to each of its views."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True, slots=True)
class Reduce:
    """A mode: the task gets a private array full of `identity`, to which it adds its part.

    The parts are then folded into the handle in order of submission, as
    `total[...] = combine(total, part)`.
    """

    combine: Callable[[Any, Any], Any]
    identity: Any

    def __post_init__(self) -> None:
        if not callable(self.combine):
            raise ArgumentTypeError(
                f"combine must be a function of two arrays, like np.maximum, "
                f"not {shown(self.combine)}"
            )
        if not isinstance(self.identity, int | float | complex | np.generic):
            raise ArgumentTypeError(f"identity must be a number, not {shown(self.identity)}")


@dataclass(frozen=True, slots=True, eq=False)
class Mode:
    name: str
    reads: bool
    writes: bool
    reduction: Reduce | None = None


READ = Mode("r", reads=True, writes=False)
WRITE = Mode("w", reads=False, writes=True)
READ_WRITE = Mode("rw", reads=True, writes=True)
SCRATCH = Mode("scratch", reads=False, writes=False)
COMMUTE = Mode("commute", reads=True, writes=True)
SUM = Mode("reduce", reads=True, writes=True, reduction=Reduce(np.add, 0))
MODES = {mode.name: mode for mode in (READ, WRITE, READ_WRITE, SCRATCH, COMMUTE, SUM)}


def parse_mode(mode: Any) -> Mode:
    if isinstance(mode, Reduce):
        return Mode("reduce", reads=True, writes=True, reduction=mode)
    if not isinstance(mode, str) or mode not in MODES:
        raise ArgumentError(
            f"{shown(mode)} is not an access mode: choose from {', '.join(MODES)}, or a Reduce"
        )
    return MODES[mode]
