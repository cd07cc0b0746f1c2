"""What `Usage` remembers about the parts of a root. Jobs are named by their ids."""

from collections import deque
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Turn:
    """The right to run, which the tasks of one `commute` round hold one at a time."""

    holder: int | None = None
    waiting: deque[int] = field(default_factory=deque)


@dataclass(slots=True, eq=False)
class Span:
    """A box of many cells, which a task can read without visiting each of them.

    A task that reads the span waits for `writers`, and a task that writes one of its cells waits
    for `readers`. Neither list is reset: an old entry only repeats an order that holds anyway.
    """

    writers: list[int]
    """The tasks that have written any cell of the span."""
    readers: list[int]
    """The tasks that have read the whole span."""


@dataclass(slots=True)
class Cell:
    """A box whose elements have all had the same uses."""

    writer: int | None
    readers: list[int]
    """The tasks that have read the cell since its last write, other than through a span."""
    commuters: list[int] | None = None
    """The tasks of the open `commute` round. While a round is open, `readers` is empty."""
    turn: Turn | None = None
    spans: tuple[Span, ...] = ()
    """The spans that contain the cell."""
    last_cut: int = field(default=0, compare=False)
    """The version at which the cell last lost a part, which outdates the views that cached it."""
