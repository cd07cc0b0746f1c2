"""The functions of a program that a kernel calls. Each takes a `Region` and some blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from startile.kernels import scoring
from startile.kernels.codegen import ir
from startile.kernels.codegen.ir import Index, Value, where
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.blocks import Panel, Rows
from startile.kernels.tile import Number, Origin

MOST_KEYS = 192
"""In a region that has blocks."""
BLOCKS = 3


class Hooks(NamedTuple):
    """The address of each function, or 0. A block of *faults* gets 0 where the program's result is
    not valid, and -inf elsewhere. It may be left alone if the function returns 0."""

    find_keys: Number = 0
    """Writes three words: the start and stop of the region's keys that the block table leaves, and
    whether it shows all of those whole."""
    mask: Number = 0
    """(addend, faults): writes 0 for a key that is seen, and -inf for one that is not."""
    modify: Number = 0
    """(scores, faults, saved): changes the scores. A backward pass also gets what it must save."""
    differentiate: Number = 0
    """(ds, saved, weights): takes dS back through `modify`, and adds to captured gradients."""
    context: Number = 0
    """Their first argument."""


class Region(NamedTuple):
    """Some scores, by their indices in the call. Queries and keys are `step` apart. If a block has
    several heads, they lie along its lanes and it has one query."""

    batch: Value
    head: Value
    heads: Value
    query: Value
    queries: Value
    q_offset: Value
    key: Value
    keys: Value
    step: Value

    @classmethod
    def of(cls, part: Rows | Panel, span: slice, origin: Origin) -> "Region":
        if isinstance(part, Rows):
            head, heads = part.head, where(part.across_heads, part.count, 1)
            query, last = part.query, part.last_query
        else:
            head, heads = part.kv_head * part.blocking.group, part.blocking.group
            query, last = part[0].query, part[part.count - 1].last_query
        return cls(
            origin.batch + part.batch, origin.head + head, heads,
            scoring.query_index(origin, query), last + 1 - query, origin.q_offset,
            scoring.key_index(origin, span.start), span.stop - span.start, origin.step,
        )  # fmt: skip


PARAMETERS = [ir.I64] * (1 + len(Region._fields) + 2 * BLOCKS)
"""The context, the region, and each block's address and stride."""


def call(function: Value, hooks: Hooks, region: Region, blocks: Sequence[Array]) -> Value:
    """Returns whether the function found a fault."""
    words: list[Index] = [x for one in blocks for x in (ir.to_address(one.data), one.strides[0])]
    words += [0] * (2 * BLOCKS - len(words))
    return ir.call_address(function, ir.I32, hooks.context, *region, *map(ir.value, words)) > 0
