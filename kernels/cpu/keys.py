"""Finding a tile's keys, whether they lie in one matrix or in the pages of a pool."""

from collections.abc import Iterator

from startile.kernels.abi import NO_SUCH_PAGE
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import leave, loop, when, while_
from startile.kernels.codegen.ir import Index, Value, Variable, minimum, where
from startile.kernels.cpu.arrays import Array, add, copy
from startile.kernels.cpu.blocks import Panel
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.lookahead import Lookahead
from startile.kernels.tile import Origin, Paging


def no_table(like: Array) -> Array:
    """An absent page table, for code that has none. `like` only lends it an address."""
    return Array(like.data, (0, 0), (0, 0), FORMATS["int64"])


class Keys:
    """Reads K or V, or adds to their gradients, for a span of a panel's keys."""

    def __init__(self, table: Array, origin: Origin, paging: Paging, start: Index = 0) -> None:
        """With no page table, key 0 is row `start` of K."""
        self.paged, self._table, self._paging, self._start = table.given, table, paging, start
        self._step = where(self.paged, origin.step, 1)

    def check_pages(self, pool: Array, entries: Array) -> None:
        """Leave the kernel if these entries of the table name a page outside the pool."""
        for batch in loop(0, entries.shape[0]):
            for entry in loop(0, entries.shape[1]):
                page = entries[batch, entry].load() - self._paging.first_page
                with when((page < 0) | (page >= pool.shape[0])):
                    leave(NO_SUCH_PAGE)

    def address(self, array: Array, panel: Panel, key: Value) -> Value:
        """Where a key's row lies, if there is no page table."""
        return array[panel.batch, panel.kv_head, key + self._start].data

    def read(self, source: Array, panel: Panel, span: slice, destination: Array) -> None:
        for done, matrix in self.matrices(source, panel, span):
            copy(matrix, destination[done:])

    def add(self, source: Array, panel: Panel, span: slice, destination: Array) -> None:
        for done, matrix in self.matrices(destination, panel, span):
            add(source[done : done + matrix.shape[0], : matrix.shape[1]], matrix)

    def expect(self, array: Array, panel: Panel, span: slice, ahead: Lookahead) -> None:
        for _, matrix in self.matrices(array, panel, span):
            ahead.expect(matrix)

    def matrices(self, array: Array, panel: Panel, span: slice) -> Iterator[tuple[Value, Array]]:
        """Yield the span's rows as matrices, one for each page that it touches. With each comes the
        number of the span's keys before it."""
        key, step, page_size = Variable(ir.value(span.start)), self._step, array.shape[2]
        for _ in while_(lambda: key < span.stop):
            page, row = Variable(panel.batch), Variable(key + self._start)
            count = Variable(span.stop - key)
            with when(self.paged):
                slot = key * step + self._paging.first_slot
                page.set(self._page(panel.batch, slot // page_size))
                row.set(slot % page_size)
                count.set(minimum(count, (page_size - row + step - 1) // step))
            first = array[page, panel.kv_head, row]
            shape, strides = (count, array.shape[3]), (array.strides[2] * step, array.strides[3])
            yield key - span.start, Array(first.data, shape, strides, array.format)
            key.set(key + count)

    def _page(self, batch: Value, entry: Value) -> Value:
        page: Value = self._table[batch, entry].load() - self._paging.first_page
        return page
