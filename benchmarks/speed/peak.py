"""The rate of the processor's own multiply instructions, with every operand in a register.

No matrix product can be faster. So it shows how far below the hardware a library's ceiling lies.
"""

import ctypes
import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from startile.kernels.codegen import ir, jit, pairs, target
from startile.kernels.codegen.control import Function, loop

TRIPS = 1_000_000


def for_one_core(dtype: torch.dtype) -> tuple[str, Callable[[], object], float]:
    """The instructions' name, a call that runs them, and its floating-point operations."""
    unit = target.host_pairs() if dtype == torch.bfloat16 else None
    on = dataclasses.replace(target.host(), pairs=unit)
    real, itemsize = (ir.F64, 8) if dtype == torch.float64 else (ir.F32, 4)
    lanes = on.unit.lanes(itemsize)

    def on_vectors(memory: ir.Value) -> None:
        places = [ir.advance(memory, n * lanes * itemsize) for n in range(on.unit.rows)]
        factor = ir.load(memory, ir.vector(ir.I32 if unit else real, lanes))
        sums = [ir.Variable(ir.load(place, ir.vector(real, lanes))) for place in places]
        for _ in loop(0, TRIPS):
            for total in sums:
                total.set((pairs.dot if unit else ir.fma)(factor, factor, total))
        for place, total in zip(places, sums, strict=True):
            ir.store(place, total)

    def on_tiles(_: ir.Value) -> None:
        pairs.open_tiles()
        *sums, left, right = map(pairs.Tile, range(6))
        for _ in loop(0, TRIPS):
            for total in sums:
                total.add_product(left, right)
        pairs.close_tiles()

    body, terms = on_vectors, on.unit.rows * lanes * (2 if unit else 1)
    if unit == target.AMX:
        body, terms = on_tiles, 4 * pairs.TILE_ROWS * pairs.TILE_LANES * 2 * unit.depth
    library = jit.Library([Function("peak", [ir.POINTER], body)], str(dtype), on, None)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.address("peak"))

    def run(keep_alive: object = library) -> None:
        zeros = np.zeros(on.unit.rows * lanes * itemsize, np.uint8)
        function(zeros.ctypes.data)

    return unit.name if unit else f"{on.unit.name} multiply-add", run, 2 * terms * TRIPS
