"""Keeping the mean of the keys out of dq, when dS is rounded to bfloat16.

A row of dS sums to zero, so adding one vector to every key leaves dq = dS k as it was. Rounding
spoils that sum, and dq would gain the error times whatever the keys have in common. So each row
notes its *residual*, the sum of what rounding took off, and at the end adds the residual times one
of its keys. The error then goes by the differences between keys.

The key is the one with the row's largest dS. It is visible, so hidden keys change no bit.
"""

import math

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import UNROLL, loop, unrolled, when
from startile.kernels.codegen.ir import F32, I32, Value, Variable, fma, where
from startile.kernels.cpu.arrays import Array, copy
from startile.kernels.cpu.blocks import Blocking, Panel
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.keys import Keys
from startile.kernels.cpu.paired import rounded
from startile.kernels.cpu.workspace import Workspace

_PLACE_MASK = 0xFF
"""The low bits of a magnitude make way for its place in the block, so one maximum finds both."""


class Residuals:
    """Those of a panel's blocks."""

    def __init__(self, space: Workspace, blocking: Blocking, keys: Keys, k: Array) -> None:
        self._keys, self._k, shape = keys, k, (blocking.most_blocks, blocking.lanes)
        self._residuals, self._largest = space.array(*shape), space.array(*shape)
        self._chosen = space.array(*shape, format_=FORMATS["int64"])
        self._rows = space.array(blocking.lanes, k.shape[3])
        self._block = space.array(k.shape[3], blocking.lanes)

    def clear(self, n: Value) -> None:
        for array in (self._residuals, self._largest):
            array[n].fill(0.0)
        self._chosen[n].fill(-1)

    def note(self, n: Value, seen: slice, ds: Array) -> None:
        """Take in a block of dS, of at most 256 keys."""
        zero = ir.constant(0.0, ds[0].load().type)
        sums = [Variable(zero) for _ in range(UNROLL)]
        best = Variable(ir.cast("bitcast", zero, I32))
        for j, which in unrolled(ds.shape[0]):
            x = ds[j].load()
            sums[which].set(sums[which] + (x - rounded(x)))
            magnitude = ir.cast("bitcast", x, I32) & (0x7FFFFFFF ^ _PLACE_MASK)
            best.set(ir.maximum(magnitude | ir.cast("trunc", j, I32), best))
        self._residuals[n].store(sum(sums, self._residuals[n].load()))

        largest = ir.cast("bitcast", best & ~_PLACE_MASK, F32)
        is_larger = (largest > self._largest[n].load()) | ir.is_nan(largest)
        key = ir.cast("zext", best & _PLACE_MASK, ir.I64) + seen.start
        self._largest[n].store(where(is_larger, largest, self._largest[n].load()))
        self._chosen[n].store(where(is_larger, key, self._chosen[n].load()))

    def add_to(self, panel: Panel, n: Value, dq: Array) -> None:
        """Correct a block of dq."""
        for lane in loop(0, self._rows.shape[0]):
            key = self._chosen[n, lane].load()
            with when(key >= 0):
                self._keys.read(self._k, panel, slice(key, key + 1), self._rows[lane:])
        copy(self._rows.T, self._block)
        residual, has_key = self._residuals[n].load(), self._chosen[n].load() >= 0
        for d in loop(0, dq.shape[0]):
            part = self._block[d].load()
            dq[d].store(
                fma(residual, where(has_key & (abs(part) < math.inf), part, 0.0), dq[d].load())
            )
