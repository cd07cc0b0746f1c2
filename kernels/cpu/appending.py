"""The kernel that writes new keys or values into a pool of pages, in the pool's format."""

import functools
import math

from startile.kernels import storage
from startile.kernels.abi import NO_SUCH_PAGE
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import leave, loop, when
from startile.kernels.codegen.ir import Value, where
from startile.kernels.cpu.arrays import Array, copy
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.products import padded
from startile.kernels.cpu.workspace import workspace
from startile.kernels.storage import GROUP, HALF_GROUP


def append(rows: Array, slots: Array, pool: Array) -> None:
    """Store each token's rows in its slot, which is counted through all the pages of the pool."""
    (batch, heads, tokens, size), page_size = rows.shape, pool.shape[2]
    for b in loop(0, batch):
        for t in loop(0, tokens):
            slot = slots[b, t].load()
            with when((slot < 0) | (slot >= pool.shape[0] * page_size)):
                leave(NO_SUCH_PAGE)
    with workspace(rows) as space:
        groups = space.array(heads, padded(size, GROUP), format_=FORMATS["float32"])
        for b in loop(0, batch):
            for t in loop(0, tokens):
                slot = slots[b, t].load()
                source, destination = rows[b, :, t], pool[slot // page_size, :, slot % page_size]
                if pool.format.largest:
                    _quantise(source, groups, destination)
                else:
                    copy(source, destination)


def _quantise(source: Array, groups: Array, destination: Array) -> None:
    """Store a matrix as `storage.py` describes. `groups` is workspace for it in whole groups."""
    (heads, size), format_ = source.shape, destination.format
    zeros = ir.constant(0.0, ir.vector(ir.F32, GROUP))
    for h in loop(0, heads):
        groups[h, groups.shape[1] - GROUP].store(zeros)
    copy(source, groups)
    for h in loop(0, heads):
        for column in loop(0, size, GROUP):
            values = groups[h, column].load(GROUP)
            is_finite = ~ir.any_lane(~(abs(values) < math.inf))
            scale = where(is_finite, _largest_lane(abs(values)) / format_.largest, math.nan)
            ir.store(destination[h, storage.scale_offset(column)].data, scale)
            codes = format_.narrow(where(scale > 0.0, values / scale, zeros))
            for first, half in zip((0, HALF_GROUP), ir.split(codes, HALF_GROUP), strict=True):
                with when(column + first < size):
                    ir.store(destination[h, storage.value_offset(column + first)].data, half)


def _largest_lane(x: Value) -> Value:
    while (lanes := x.type.count) > 1:
        x = functools.reduce(ir.maximum, ir.split(x, lanes // 2))
    return ir.first_lane(x)
