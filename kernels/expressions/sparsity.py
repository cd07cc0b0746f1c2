"""Block tables: which blocks of queries and keys a mask hides, shows in part, or shows whole.

`table_of` finds one without looking at every pair. A value that varies with only the query, only
the key or only the diagonal is worked out for each of those, and gives its least and greatest in
each block. Bounds on the other values follow by interval arithmetic. A block about which that
proves nothing counts as partial, and the kernels evaluate the mask there.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.expressions.evaluation import Evaluator
from startile.kernels.expressions.program import Node, Varies
from startile.kernels.tile import Number

HIDDEN, PARTIAL, FULL = range(3)

_EXACT_INTEGERS = 2.0**52

Bounds = tuple[Any, Any]
"""The least and the greatest of a value in each block. Ints are held as float64, and a number
that has no known bound as NaN."""


class BlockSize(NamedTuple):
    """The queries and keys in a block. They count from the first of their sequence."""

    block_queries: Number = 1
    block_keys: Number = 1


class BlockTable(NamedTuple):
    states: np.ndarray
    """Bytes, as (batch, heads, query blocks, key blocks). An axis of length 1 broadcasts."""
    size: BlockSize


def table_of(
    evaluator: Evaluator, grid: tuple[int, int, int, int], q_offsets: np.ndarray, side: int
) -> BlockTable:
    """For a mask over (batch, heads, queries, keys), in square blocks. `q_offsets` has one number,
    or one for each batch entry. Captured arrays that are not NumPy's may hold anything."""
    program, (batch, heads, queries, keys) = evaluator.program, grid
    results = program.results("mask", "mask_is_valid")
    unread = {n for n, x in enumerate(evaluator.arrays) if not isinstance(x, np.ndarray)}
    mixed, leaves = dict[int, None](), set(results)
    for n in program.needed(results):
        node = program.nodes[n]
        is_unread = node.operation == "load" and node.array in unread
        if is_unread or program.varies[n].stage is Varies.SCORE or mixed.keys() & node.operands:
            mixed[n] = None
            leaves.update(node.operands)

    inputs = {"batch": np.arange(batch)[:, None, None], "head": np.arange(heads)[:, None]}
    blocks = _Blocks(evaluator, inputs, q_offsets[:, None, None], queries, keys, side)
    bounds = dict(blocks.exact_bounds(sorted(leaves.difference(mixed))))
    last_uses = {operand: n for n in mixed for operand in program.nodes[n].operands}
    with np.errstate(all="ignore"):
        for n in mixed:
            node = program.nodes[n]
            bounds[n] = _checked(node.kind, *_bounds(node, [bounds[x] for x in node.operands]))
            for operand in {*node.operands}.difference(results):
                if last_uses[operand] == n:
                    del bounds[operand]
    (for_all, for_some), *validity = (bounds[n] for n in results)
    states = np.add(for_all, for_some, dtype=np.uint8)
    for is_valid, _ in validity:  # The kernels will find out whether an invalid pair matters.
        states = np.where(is_valid, states, np.uint8(PARTIAL))
    return BlockTable(states[(None,) * (4 - states.ndim)].copy(), BlockSize(side, side))


class _Blocks(NamedTuple):
    evaluator: Evaluator
    inputs: dict[str, np.ndarray]
    q_offsets: np.ndarray
    queries: int
    keys: int
    side: int

    def exact_bounds(self, nodes: list[int]) -> Iterator[tuple[int, Bounds]]:
        """Of nodes that vary with at most one of the query, the key and the diagonal."""
        program, side = self.evaluator.program, self.side
        rows, columns = (-(-length // side) for length in (self.queries, self.keys))
        # Block (i, j) has the diagonals of two runs of `side`, which these pick.
        runs = np.arange(rows)[:, None] - np.arange(columns) + columns - 1
        for stage in {program.varies[n].stage for n in nodes}:
            query, key = np.zeros((2, 1), np.int64)
            if stage is Varies.QUERY:
                query = np.arange(rows * side).clip(max=self.queries - 1)
            elif stage is Varies.KEY:
                key = np.arange(columns * side).clip(max=self.keys - 1)
            elif stage is Varies.DIAGONAL:
                query = np.arange(-columns * side, rows * side)
                query = query.clip(1 - self.keys, self.queries - 1)
            own = [n for n in nodes if program.varies[n].stage is stage]
            found = self.evaluator.run(own, query=query + self.q_offsets, key=key, **self.inputs)
            for n, values in zip(own, found, strict=True):
                values = np.atleast_1d(values)
                values = values.reshape(*values.shape[:-1], -1, min(side, values.shape[-1]))
                low, high = values.min(-1), values.max(-1)
                if stage is Varies.DIAGONAL and low.shape[-1] > 1:
                    # The first of a run is a diagonal of only the blocks that have it second.
                    after_first = values[..., 1:].min(-1), values[..., 1:].max(-1)
                    low = np.minimum(after_first[0][..., runs], low[..., runs + 1])
                    high = np.maximum(after_first[1][..., runs], high[..., runs + 1])
                else:
                    axis = -2 if stage is Varies.KEY else -1
                    low, high = np.expand_dims(low, axis), np.expand_dims(high, axis)
                yield n, _checked(program.nodes[n].kind, low, high)


def _checked(kind: str, low: Any, high: Any) -> Bounds:
    """An int that may have wrapped around has no bounds, nor has a real that may be infinite."""
    if kind == "bool":
        return low, high
    if kind == "int":
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    limit = _EXACT_INTEGERS if kind == "int" else np.inf
    is_known = (low > -limit) & (high < limit)
    return np.where(is_known, low, np.nan), np.where(is_known, high, np.nan)


def _bounds(node: Node, operands: list[Bounds]) -> Bounds:
    """Rounding never reorders, so bounds that are rounded as the values are still hold."""
    match node.operation, node.kind, *operands:
        case "and", "bool", (a, a_top), (b, b_top):
            return a & b, a_top & b_top
        case "or", "bool", (a, a_top), (b, b_top):
            return a | b, a_top | b_top
        case "xor", "bool", (a, a_top), (b, b_top):
            return (a & ~b_top) | (b & ~a_top), (a_top & ~b) | (b_top & ~a)
        case "lt", _, (a, a_top), (b, b_top):
            return a_top < b, ~(a >= b_top)
        case "le", _, (a, a_top), (b, b_top):
            return a_top <= b, ~(a > b_top)
        case "eq", _, (a, a_top), (b, b_top):
            return (a_top <= b) & (b_top <= a), ~((a_top < b) | (b_top < a))
        case "where", _, (always, sometimes), (a, a_top), (b, b_top):
            choices = [always, ~sometimes]
            return (
                np.select(choices, [a, b], np.minimum(a, b)),
                np.select(choices, [a_top, b_top], np.maximum(a_top, b_top)),
            )
        case "convert", "int", (a, a_top) if a.dtype == np.bool_:
            return a, a_top
        case "add", _, (a, a_top), (b, b_top):
            return a + b, a_top + b_top
        case "sub", _, (a, a_top), (b, b_top):
            return a - b_top, a_top - b
        case "neg", _, (a, a_top):
            return -a_top, -a
        case "abs", _, (a, a_top):
            return _magnitudes(a, a_top)
        case "mul", _, (a, a_top), _ if node.operands[0] == node.operands[1]:
            least, most = _magnitudes(a, a_top)
            return least * least, most * most
        case "mul", _, first, second:
            corners = [a * b for a in first for b in second]
            return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
        case (("min" | "max") as operation, _, (a, a_top), (b, b_top)):
            pick = np.minimum if operation == "min" else np.maximum
            return pick(a, b), pick(a_top, b_top)
    unknown = np.float32(np.nan)
    return (np.False_, np.True_) if node.kind == "bool" else (unknown, unknown)


def _magnitudes(low: Any, high: Any) -> Bounds:
    return np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)
