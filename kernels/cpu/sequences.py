"""Looping over the sequences of a ragged task, each of which has its own lengths.

A task with no `sequences` operand goes round the same loop once, with its whole batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from startile.kernels.abi import BAD_SEQUENCE
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import leave, loop, when
from startile.kernels.codegen.ir import Index, Value, Variable, maximum, where
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Blocking, Panel
from startile.kernels.cpu.keys import Keys
from startile.kernels.tile import MAX_LENGTH, OPEN, Origin, Paging, SequenceRow, Visibility


class Sequences:
    """`visible`, `origin` and `keys` describe whichever sequence the loop has reached."""

    def __init__(
        self, rows: Array, table: Array, visible: Visibility, origin: Origin, paging: Paging
    ) -> None:
        self._rows, self._table, self._first_slot = rows, table, paging.first_slot
        whole = 0, visible.queries, 0, visible.keys, visible.low, visible.high, origin.q_offset
        self._current = now = SequenceRow(*[Variable(ir.value(x)) for x in (*whole, 0)])
        self._key_phase = Variable(visible.key_phase)
        self.visible = visible._replace(
            queries=now.queries, keys=now.keys, low=now.low, high=now.high,
            key_phase=self._key_phase,
        )  # fmt: skip
        self.origin = origin._replace(q_offset=now.q_offset)
        self.keys = Keys(table, origin, paging, now.key_start)

    def check(
        self, q: Array, k: Array, per_score: Sequence[Array], most_keys: Index = MAX_LENGTH
    ) -> None:
        """Leave the kernel if a sequence or a page lies outside the operands. Call this first.

        `per_score` are the operands that broadcast to (batch, heads, queries, keys). Entries of the
        page table are looked at only from the first key that a query sees to the last.
        """
        table, page_size = self._table, maximum(k.shape[2], 1)
        with when(~self._rows.given):
            self.keys.check_pages(k, table)
        for i in loop(0, self._rows.shape[0]):
            row = self._row(i)
            entries = (self._first_slot + row.keys - 1) // page_size + 1
            in_pages = (i < table.shape[0]) & (entries <= table.shape[1]) & (k.shape[2] > 0)
            in_k = _fits(row.key_start, row.keys, k.shape[2]) & _covers(k, (i + 1, 0, 0, 0))
            has_keys = (row.keys > 0) & (row.keys <= most_keys) & where(table.given, in_pages, in_k)
            for array in per_score:
                has_keys &= ~array.given | _covers(array, (i + 1, 0, row.queries, row.keys))
            is_valid = _fits(row.query_start, row.queries, q.shape[2])
            is_valid &= (has_keys | row.keys.equals(0)) & _fits(row.first_key, 0, row.keys)
            for limit in (row.low, row.high):
                is_valid &= (limit >= -OPEN) & (limit <= OPEN)
            with when(~is_valid):
                leave(BAD_SEQUENCE)
            seen = Visibility(row.queries, row.keys, row.low, row.high, key_phase=0 - row.first_key)
            start, stop = seen.span(0, ir)[0], seen.span(row.queries - 1, ir)[1]
            with when(table.given & (row.queries > 0) & (start < stop)):
                first, last = ((self._first_slot + key) // page_size for key in (start, stop - 1))
                self.keys.check_pages(k, table[i : i + 1, first : last + 1])

    def panels(self, blocking: Blocking, *arrays: Array) -> Iterator[tuple[Panel, list[Array]]]:
        """The loop over the sequences, and over each one's panels. With a panel come its sequence's
        rows of the `arrays`, which are laid out like q."""
        is_ragged, now = self._rows.given, self._current
        for i in loop(0, maximum(self._rows.shape[0], 1)):
            with when(is_ragged):
                for variable, number in zip(now, self._row(i), strict=True):
                    variable.set(number)
                self._key_phase.set(0 - now.first_key)  # Its one segment starts there.
            batch = slice(i, where(is_ragged, i + 1, arrays[0].shape[0]))
            own = [packed(x)[:, :, now.query_start : now.query_start + now.queries] for x in arrays]
            for panel in blocking.part(own[0], batch).panels():
                yield panel, own

    def _row(self, i: Value) -> SequenceRow:
        """Row `i`, with its starts counted from the task's first query and key."""
        first, row = (
            SequenceRow(*[self._rows[n, c].load() for c in range(len(SequenceRow._fields))])
            for n in (0, i)
        )
        return row._replace(
            query_start=row.query_start - first.query_start,
            key_start=where(self._table.given, 0, row.key_start - first.key_start),
        )


def packed(array: Array) -> Array:
    """The array, with a batch axis of length 1 serving every sequence."""
    return replace(array, strides=(array.broadcast().strides[0], *array.strides[1:]))


def _fits(start: Value, count: Index, length: Index) -> Value:
    """Whether 0 <= start <= start + count <= length, tested so that nothing overflows."""
    return (start >= 0) & (start <= length) & (count >= 0) & (count <= length - start)


def _covers(array: Array, shape: Sequence[Index]) -> Value:
    """Whether each axis of the array has length 1, or at least the length in `shape`."""
    covers = ir.TRUE
    for length, needed in zip(map(ir.value, array.shape), shape, strict=True):
        covers &= length.equals(1) | (length >= needed)
    return covers
