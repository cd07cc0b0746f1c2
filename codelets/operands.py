"""The handles of a call, and the views of them that each tile's tasks take.

Codelets see (batch, heads, rows, columns), whatever the caller's layout. An optional operand is a
list of one view or none.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from startile.codelets.caching import bounds
from startile.codelets.options.attention import Options
from startile.codelets.options.layouts import as_bhld, four_axes
from startile.codelets.options.sequences import entries_in_use
from startile.codelets.paging import gathered
from startile.codelets.tiling.tiles import KeyTile, KVSplit, QueryTile
from startile.kernels.scoring import SCORE_OPERANDS
from startile.kernels.tile import SequenceRow
from startile.runtime import Handle

_ALL = slice(None)


class Pages(Enum):
    """What a task takes of a pool of pages."""

    RANGE = "from the lowest page that it uses to the highest"
    GATHERED = "a copy of those that it uses, since it may run in another memory than the pool's"
    ALL = "all, so that the tasks of every sequence and step share one copy of them"


class Keys(NamedTuple):
    """The operands and args that give one task its keys and values."""

    k: Handle
    v: Handle
    table: list[Handle]
    args: dict[str, Any]
    where: tuple[slice, ...]
    """Their index in anything laid out like k or v."""
    pages: list[int] | None = None
    """If they have been gathered, the pages that k and v were copied from."""


@dataclass(slots=True)
class Operands:
    """The handles of one call. Those that it lacks are None."""

    options: Options
    q: Handle
    k: Handle
    v: Handle
    mask: Handle | None
    bias: Handle | None
    sinks: Handle | None
    table: Handle | None
    seed: Handle | None
    sequences: Handle | None
    lengths: Handle | None
    offsets: Handle | None
    blocks: Handle | None
    captured: list[Handle]
    """The arrays that the call's program reads."""
    pages: Pages
    _bounds: dict[Hashable, Handle] = field(default_factory=dict)
    """The tables of sequences made from late lengths so far. Tiles of all heads share them."""

    def __post_init__(self) -> None:
        self.q = as_bhld(self.q, self.options.layout)
        self.k, self.v = self.like_keys(self.k), self.like_keys(self.v)
        self.mask, self.bias = (x and four_axes(x) for x in (self.mask, self.bias))
        self.offsets = self.offsets and (self.offsets if self.offsets.ndim else self.offsets[None])
        self.sinks = self.sinks and self.sinks[None, :, None, None]

    def like_keys(self, handle: Handle) -> Handle:
        """A handle that is laid out like k, with the axes that codelets see. A pool of pages has
        them already."""
        return handle if self.table else as_bhld(handle, self.options.layout)

    def rows(self, tile: QueryTile, queries: slice) -> tuple[slice, slice, slice]:
        """The index of some queries in q, or in anything laid out like it."""
        if self.options.layout != "thd":
            return tile.batch, tile.heads, queries
        return _ALL, tile.heads, _shifted(queries, tile.sequence.query_start)

    def index_of_keys(self, tile: QueryTile, span: KeyTile) -> tuple[slice, ...]:
        """The index of a key tile in k, or in anything laid out like it, if k has no pages."""
        if self.options.layout != "thd":
            return tile.batch, tile.kv_heads, span.keys
        return _ALL, tile.kv_heads, _shifted(span.keys, tile.sequence.key_start)

    def keys(self, tile: QueryTile, span: KeyTile) -> Keys:
        """The keys and values of one key tile.

        A view for each page would take longer to submit than the page takes to read. So a paged
        task gets the pool from the lowest page that it uses to the highest, and reads only those in
        its table.
        """
        if self.table is None:
            where = self.index_of_keys(tile, span)
            return Keys(self.k[where], self.v[where], [], span.args, where)
        if tile.is_ragged:  # Its key tile is a range of pages already.
            where, args = (span.keys, tile.kv_heads), span.args | {"first_page": span.keys.start}
            return Keys(self.k[where], self.v[where], [self.table[tile.batch]], args, where)
        args = span.args | {"first_slot": span.keys.start % self.options.shapes.keys}
        if self.pages is Pages.ALL:
            where, table = (_ALL, tile.kv_heads), self.table[self._entries(tile, span)]
            return Keys(self.k[where], self.v[where], [table], args, where)
        used, runtime = self.pages_of(tile, span), self.table.runtime
        where = (slice(int(used.min()), int(used.max()) + 1), tile.kv_heads)
        if (
            self.pages is Pages.GATHERED
            and len(pages := np.unique(used)) < where[0].stop - where[0].start
        ):
            group = tile.ring_step and tile.ring_step.group
            k, v = (gathered(x, pages.tolist(), tile.kv_heads, group) for x in (self.k, self.v))
            table = runtime.register(np.searchsorted(pages, used).astype(np.int64))
            return Keys(k, v, [table], args, where, pages.tolist())
        table, args["first_page"] = self.table[self._entries(tile, span)], where[0].start
        return Keys(self.k[where], self.v[where], [table], args, where)

    def pages_of(self, tile: QueryTile, span: KeyTile) -> np.ndarray:
        """The pages that hold the tile's keys. With late lengths, those may be any."""
        sequences = self.options.sequences
        if sequences.page_table is None:
            return np.arange(self.k.shape[0])
        if tile.is_ragged:
            assert sequences.table is not None
            entries = sequences.page_table[tile.batch]
            rows = SequenceRow(*sequences.table[tile.batch][: len(entries)].T)
            in_use = entries_in_use(rows, self.options.shapes.keys)
            used: np.ndarray = entries[:, : in_use.shape[1]][in_use]
            return used
        return sequences.page_table[self._entries(tile, span)]

    def _entries(self, tile: QueryTile, span: KeyTile) -> tuple[slice, slice]:
        size = self.options.shapes.keys
        return tile.batch, slice(span.keys.start // size, (span.keys.stop - 1) // size + 1)

    def changes(self, tile: QueryTile, split: KVSplit, span: KeyTile) -> Sequence[list[Handle]]:
        """The tile's views of the operands that change scores, in the order of `SCORE_OPERANDS`."""
        return [self.part(getattr(self, name), tile, split, span) for name in SCORE_OPERANDS]

    @staticmethod
    def part(handle: Handle | None, tile: QueryTile, split: KVSplit, span: KeyTile) -> list[Handle]:
        """The tile's view of an operand that broadcasts to (batch, heads, queries, keys). Axes of
        length 1 stay so."""
        if handle is None:
            return []
        scores = (_ALL, _ALL) if tile.is_ragged else (split.queries, span.keys)
        axes = zip((tile.batch, tile.heads, *scores), handle.shape, strict=True)
        return [handle[tuple([index if length > 1 else _ALL for index, length in axes])]]

    def sequences_of(
        self, tile: QueryTile, split: KVSplit, span: KeyTile, submit: Callable[..., Any]
    ) -> list[Handle]:
        """A task's rows of the table of sequences, if it takes any. With late lengths, a task that
        writes them is submitted first."""
        if (band := self.options.late_band) is None:
            return [self.sequences[tile.batch]] if self.sequences and tile.is_ragged else []
        batch, queries, keys = (
            x.indices(1 << 62)[:2] for x in (tile.batch, split.queries, span.keys)
        )
        share, shares = span.share
        if (rows := self._bounds.get(key := (batch, queries, keys))) is None:
            shape = shares, batch[1] - batch[0], len(SequenceRow._fields)
            rows = self._bounds[key] = self.q.runtime.empty(shape, np.int64)
            all_queries, capacity = tile.sequence.visible[:2]
            args = band._replace(capacity=capacity)._asdict() | {
                "query": queries[0], "queries": queries[1] - queries[0],
                "key": keys[0], "keys": keys[1] - keys[0],
                "q_offset": -all_queries * band.from_end,
            }  # fmt: skip
            given = [
                [] if x is None else [x[tile.batch] if x.shape[0] > 1 else x]
                for x in (self.lengths, self.offsets)
            ]
            submit(bounds, rows, *given, args=args)
        return [rows[share]]

    def sinks_of(self, tile: QueryTile) -> list[Handle]:
        is_sequence = tile.batch.start < self.options.grid[0]
        return [self.sinks[:, tile.heads]] if self.sinks and is_sequence else []

    @property
    def of_program(self) -> list[Any]:
        """What a task that makes scores takes last. Every task takes the whole of each."""
        return [*self.captured, self.block_tables] if self.options.mods else []

    @property
    def block_tables(self) -> list[Handle]:
        return [self.blocks] if self.blocks else []

    @property
    def seeds(self) -> list[Handle]:
        return [self.seed] if self.seed else []


def _shifted(span: slice, shift: int) -> slice:
    return slice(span.start + shift, span.stop + shift, span.step)
