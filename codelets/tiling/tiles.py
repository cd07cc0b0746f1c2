"""What a plan is made of: query tiles, each with the splits of keys that it sees."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from startile.codelets.options.sequences import Sequence


@dataclass(frozen=True, slots=True)
class KeyTile:
    """The keys of one task, or of one `qk`, `softmax` and `pv`, with those tasks' args and tag."""

    keys: slice
    """In a ragged tile that has a page table, these are pages."""
    args: dict[str, Any]
    tag: str
    share: tuple[int, int] = (0, 1)
    """With late lengths, (n, count) says that it takes the nth of so many even shares of each
    sequence's keys."""


@dataclass(frozen=True, slots=True)
class KVSplit:
    """A chain of key tiles that gives one partial result. A fused split has one key tile."""

    slot: int
    """Which of the query tile's partial results it writes. `merge` joins them."""
    queries: slice
    rows: slice
    """The same queries, counted from the query tile's first."""
    tiles: tuple[KeyTile, ...]
    is_narrow: bool
    """Whether it has few enough queries to a key head for `decode`."""


class RingStep(NamedTuple):
    """On a cluster, a query tile meets one shard of keys in each of its steps. See `ring.py`."""

    tile: str
    """A name that all the steps of one query tile share."""
    is_first: bool
    is_last: bool
    group: Hashable = None
    home: Hashable = None
    """The group of the tasks that join the steps' results."""
    priority: int = 0

    def with_hints(self, submit: Callable[..., Any], at_home: bool = False) -> Callable[..., Any]:
        """`submit`, with this step's group and priority given to every task, if it has a group."""
        if self.group is None:
            return submit
        hints = {"group": self.home if at_home else self.group, "priority": self.priority}
        return lambda *arguments, **how: submit(*arguments, **how | hints)


@dataclass(frozen=True, slots=True)
class QueryTile:
    """Some queries of some heads, with the splits of keys that they see. With no split, they see
    nothing. Queries and keys count from the starts that `sequence` gives."""

    sequence: Sequence
    batch: slice
    heads: slice
    kv_heads: slice
    queries: slice
    splits: tuple[KVSplit, ...]
    slots: int
    """How many partial results each query has."""
    merged: bool
    """Whether a `merge` finishes the rows. If not, one fused task does."""
    tag: str
    ring_step: RingStep | None = None
    is_ragged: bool = False
    """Whether `batch` is a range of unlike sequences, whose lengths its task reads from a table."""
