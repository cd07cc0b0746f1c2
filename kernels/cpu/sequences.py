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
from startile.kernels.cpu.keys import Keys
from startile.kernels.tile import OPEN, Origin, Paging, SequenceRow, Visibility


class Sequences:
    """`visible`, `origin` and `keys` describe whichever sequence the loop has reached."""

    def __init__(
        self, rows: Array, table: Array, visible: Visibility, origin: Origin, paging: Paging
    ) -> None:
        self._rows, self._table = rows, table
        whole = 0, visible.queries, 0, visible.keys, visible.low, visible.high, origin.q_offset
        self._current = now = SequenceRow(*[Variable(ir.value(x)) for x in whole])
        self.visible = visible._replace(
            queries=now.queries, keys=now.keys, low=now.low, high=now.high
        )
        self.origin = origin._replace(q_offset=now.q_offset)
        self.keys = Keys(table, origin, paging, now.key_start)

    def check(self, q: Array, k: Array, per_score: Sequence[Array]) -> None:
        """Leave the kernel if a sequence or a page lies outside the operands. Call this first.

        `per_score` are the operands that broadcast to (batch, heads, queries, keys).
        """
        table, page_size = self._table, maximum(k.shape[2], 1)
        with when(~self._rows.given):
            self.keys.check_pages(k, table)
        for i in loop(0, self._rows.shape[0]):
            row = self._row(i)
            entries = (row.keys - 1) // page_size + 1
            in_pages = (i < table.shape[0]) & (entries <= table.shape[1]) & (k.shape[2] > 0)
            in_k = _fits(row.key_start, row.keys, k.shape[2]) & _covers(k, (i + 1, 0, 0, 0))
            has_keys = (row.keys > 0) & where(table.given, in_pages, in_k)
            for array in per_score:
                has_keys &= ~array.given | _covers(array, (i + 1, 0, row.queries, row.keys))
            is_valid = _fits(row.query_start, row.queries, q.shape[2])
            is_valid &= has_keys | row.keys.equals(0)
            for limit in (row.low, row.high):
                is_valid &= (limit >= -OPEN) & (limit <= OPEN)
            with when(~is_valid):
                leave(BAD_SEQUENCE)
            with when(table.given & has_keys):
                self.keys.check_pages(k, table[i : i + 1, :entries])

    def batches(self, q: Array) -> Iterator[slice]:
        """The loop. Each trip gets the batch entries that it is to work on."""
        is_ragged = self._rows.given
        for i in loop(0, maximum(self._rows.shape[0], 1)):
            with when(is_ragged):
                for variable, number in zip(self._current, self._row(i), strict=True):
                    variable.set(number)
            yield slice(i, where(is_ragged, i + 1, q.shape[0]))

    def queries_of(self, array: Array) -> Array:
        """The current sequence's rows of an array that is laid out like q."""
        start = self._current.query_start
        return packed(array)[:, :, start : start + self._current.queries]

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


def _fits(start: Value, count: Value, length: Index) -> Value:
    """Whether 0 <= start <= start + count <= length, tested so that nothing overflows."""
    return (start >= 0) & (start <= length) & (count >= 0) & (count <= length - start)


def _covers(array: Array, shape: Sequence[Index]) -> Value:
    """Whether each axis of the array has length 1, or at least the length in `shape`."""
    covers = ir.TRUE
    for length, needed in zip(map(ir.value, array.shape), shape, strict=True):
        covers &= length.equals(1) | (length >= needed)
    return covers
