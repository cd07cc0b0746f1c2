"""Running a program over a block, with each node in the outermost loop that it can be in.

| A node that varies with | is worked out |
|---|---|
| no key and no score | once, before the loop over the keys |
| only the diagonal | once for each diagonal. A key's lanes are then neighbours in a buffer |
| anything else | for each key |

So a table of relative positions is read about once for each key, and not for each score. Its
gradient is summed in the same stages.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import either, loop
from startile.kernels.codegen.ir import Value, Variable
from startile.kernels.cpu.programs.hooks import MOST_KEYS, Region
from startile.kernels.cpu.programs.operations import Operations
from startile.kernels.expressions.program import UNIFORM, Program, Varies

Values = dict[int, Value]
Inputs = Callable[[Value], Mapping[str, Value]]
"""Gives the inputs that lie in blocks, for the key in a row."""


def run(
    program: Program,
    operations: Operations,
    region: Region,
    keys: slice,
    inputs: Inputs,
    outputs: Sequence[str],
    accumulates: bool = False,
) -> Iterator[tuple[Value, dict[str, Value]]]:
    """The loop over some rows of a block. Yields each, with those outputs that the program has."""
    results = {name: program.outputs[name] for name in outputs if name in program.outputs}
    sums = program.accumulations if accumulates else []
    is_placed = any(program.varies[n] & ~Varies.SCORE for n in (*results.values(), *sums))
    for across_heads in either(region.heads > 1) if is_placed else [False]:
        stages = _Stages(program, operations, region, keys, across_heads)
        for j, values in stages.rows(inputs, [*results.values()], sums):
            yield j, {name: operations.widened(values[n]) for name, n in results.items()}


class _Stages:
    def __init__(
        self,
        program: Program,
        operations: Operations,
        region: Region,
        keys: slice,
        across_heads: bool,
    ) -> None:
        self._program, self._operations, self._region, self._keys = (
            program,
            operations,
            region,
            keys,
        )
        self._lanes, self._across_heads = operations.lanes, across_heads
        lanes, position = ir.lane_numbers(self._lanes), region.query + region.q_offset
        self._inputs = {
            "batch": region.batch,
            "head": lanes + region.head if across_heads else region.head,
            "query": position if across_heads else lanes * region.step + position,
        }

    def rows(
        self, inputs: Inputs, results: list[int], sums: list[int]
    ) -> Iterator[tuple[Value, Values]]:
        nodes, operations = self._program.nodes, self._operations
        stages = {n: self._stage(*nodes[n].operands[1:]) for n in sums}
        places = {n: [*nodes[n].operands[1:]] for n in sums}
        wanted = [*results, *(nodes[n].operands[0] for n in sums)]
        wanted += [x for n in sums if stages[n] is not Varies.DIAGONAL for x in places[n]]
        needed = self._program.needed(wanted, lambda n: self._stage(n) is Varies.DIAGONAL)

        fixed = self._evaluated([n for n in needed if self._stage(n) is UNIFORM], {}, self._inputs)
        buffers = self._buffered([n for n in needed if self._stage(n) is Varies.DIAGONAL])
        zero = ir.constant(0.0, ir.vector(operations.real, self._lanes))
        totals = {n: Variable(zero) for n in sums if stages[n] is UNIFORM}
        diagonals = {n: _Buffer(zero) for n in sums if stages[n] is Varies.DIAGONAL}
        for first in self._diagonals() if diagonals else ():
            for buffer in diagonals.values():
                buffer.store(first, zero)

        for j in loop(self._keys.start, self._keys.stop):
            first = self._keys.stop - 1 - j
            known = fixed | {n: buffer.load(first) for n, buffer in buffers.items()}
            given = {**self._inputs, **inputs(j), "key": self._key(j)}
            values = self._evaluated(needed, known, given)
            for n in sums:
                amount = operations.widened(values[nodes[n].operands[0]])
                if n in totals:
                    totals[n].set(totals[n] + amount)
                elif n in diagonals:
                    diagonals[n].store(first, diagonals[n].load(first) + amount)
                else:
                    operations.accumulate(nodes[n].array, amount, *(values[x] for x in places[n]))
            yield j, values

        for n, total in totals.items():
            operations.accumulate(nodes[n].array, total, *(fixed[x] for x in places[n]))
        for first in self._diagonals() if diagonals else ():
            values = self._on_diagonals([x for n in diagonals for x in places[n]], first)
            for n, buffer in diagonals.items():
                place = (values[x] for x in places[n])
                operations.accumulate(nodes[n].array, buffer.load(first), *place)

    def _stage(self, *nodes: int) -> Varies:
        """Where something is worked out that needs these nodes: a row of the module's table."""
        varies = UNIFORM
        for n in nodes:
            varies |= self._program.varies[n]
        if varies.stage is Varies.DIAGONAL and not self._across_heads:
            return Varies.DIAGONAL
        return UNIFORM if varies.stage in (UNIFORM, Varies.QUERY) else Varies.KEY

    def _evaluated(self, nodes: list[int], values: Values, inputs: Mapping[str, Value]) -> Values:
        for n in (n for n in nodes if n not in values):
            node, is_per_score = (
                self._program.nodes[n],
                self._program.varies[n].stage is Varies.SCORE,
            )
            if node.operation == "input":
                values[n] = inputs[node.detail]
            else:
                operands = [values[x] for x in node.operands]
                values[n] = self._operations.value(node, operands, is_per_score)
        return values

    def _key(self, j: Value) -> Value:
        return self._region.key + self._region.step * j

    def _diagonals(self) -> Iterator[Value]:
        """The first of each vector of diagonals. Diagonal 0 has the first lane and the last key."""
        return loop(0, self._keys.stop - self._keys.start + self._lanes - 1, self._lanes)

    def _on_diagonals(self, nodes: list[int], first: Value) -> Values:
        query = self._inputs["query"] + first * self._region.step
        inputs = self._inputs | {"query": query, "key": self._key(self._keys.stop - 1)}
        return self._evaluated(self._program.needed(nodes), {}, inputs)

    def _buffered(self, nodes: list[int]) -> dict[int, "_Buffer"]:
        buffers = {}
        for first in self._diagonals() if nodes else ():
            values = self._on_diagonals(nodes, first)
            for n in nodes:
                buffers[n] = _Buffer(value := self._operations.widened(values[n]))
                buffers[n].store(first, value)
        return buffers


class _Buffer:
    """A value for each diagonal of a block. A bool takes a byte."""

    def __init__(self, like: Value) -> None:
        self._is_bool = ir.element_of(like.type) == ir.I1
        self._element = ir.I8 if self._is_bool else ir.element_of(like.type)
        self._vector = ir.like(like, self._element)
        self._start = ir.stack_slot(ir.array(self._element, MOST_KEYS + 2 * like.type.count))

    def load(self, first: Value) -> Value:
        x = ir.load(self._at(first), self._vector)
        return ~x.equals(0) if self._is_bool else x

    def store(self, first: Value, x: Value) -> None:
        ir.store(self._at(first), ir.cast("zext", x, ir.I8) if self._is_bool else x)

    def _at(self, first: Value) -> Value:
        return ir.advance(self._start, first * ir.bytes_of(self._element))
