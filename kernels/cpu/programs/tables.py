"""Reading a block table. An index past the end of an axis takes its last entry, which also
broadcasts. With no table, all blocks are partial."""

from collections.abc import Iterator
from typing import NamedTuple

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop, when, while_
from startile.kernels.codegen.ir import Value, Variable, maximum, minimum, where
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.programs.hooks import Region
from startile.kernels.expressions.sparsity import FULL, HIDDEN, PARTIAL, BlockSize


class Column(NamedTuple):
    """The keys of a region that lie in one column of the table."""

    keys: slice
    number: Value
    least: Value
    most: Value
    """Of its states, over the region's heads and queries."""


class Table(NamedTuple):
    states: Array
    size: BlockSize
    region: Region

    def columns(self) -> Iterator[Column]:
        region, side, first = self.region, self.size.block_keys, Variable(ir.constant(0))
        for _ in while_(lambda: first < region.keys):
            index, stop = (region.key + region.step * first) // side, Variable(region.keys)
            least, most = (Variable(ir.constant(PARTIAL)) for _ in range(2))
            with when(self.states.given):
                to_edge = (index + 1) * side - region.key
                stop.set(minimum(stop, (to_edge + region.step - 1) // region.step))
                least.set(ir.constant(FULL))
                most.set(ir.constant(HIDDEN))
                for state in self._states(index):
                    least.set(minimum(least, state))
                    most.set(maximum(most, state))
            yield Column(slice(Value(first.llvm), Value(stop.llvm)), index, least, most)
            first.set(stop)

    def find_keys(self) -> tuple[Value, Value, Value]:
        """See `Hooks.find_keys`."""
        start, stop, full_keys = (Variable(ir.constant(0)) for _ in range(3))
        for keys, _, least, most in self.columns():
            start.set(where((most > HIDDEN) & stop.equals(0), keys.start, start))
            stop.set(where(most > HIDDEN, keys.stop, stop))
            full_keys.set(full_keys + where(least.equals(FULL), keys.stop - keys.start, 0))
        return start, stop, full_keys.equals(stop - start)

    def of_lanes(self, column: Column, lanes: int) -> Value:
        """Each lane's state. They differ only where a block of the table is smaller than ours."""
        region, words = self.region, ir.Words.on_stack(lanes)
        ir.store(words.pointer(0), ir.broadcast(Value(column.least.llvm), lanes))
        with when(column.least < column.most):
            for lane in loop(0, lanes):
                head = region.head + minimum(lane, region.heads - 1)
                row = self._row(minimum(lane, region.queries - 1))
                words[lane] = self._at(head, row, column.number)
        return ir.load(words.pointer(0), ir.vector(ir.I64, lanes))

    def _states(self, column: Value) -> Iterator[Value]:
        region = self.region
        heads = where(ir.value(self.states.shape[1]) > 1, region.heads, 1)
        for head in loop(region.head, region.head + heads):
            for row in loop(self._row(ir.constant(0)), self._row(region.queries - 1) + 1):
                yield self._at(head, row, column)

    def _row(self, i: Value) -> Value:
        row: Value = (self.region.query + self.region.step * i) // self.size.block_queries
        return row

    def _at(self, *indices: Value) -> Value:
        pairs = zip((self.region.batch, *indices), self.states.shape, strict=True)
        return self.states[tuple([maximum(0, minimum(x, n - 1)) for x, n in pairs])].load()
