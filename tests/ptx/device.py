"""An emulated GPU whose kernels are compiled to PTX and interpreted."""

import functools

import numpy as np

import ptx.collectives  # noqa: F401, since it declares its instructions.
import startile
from ptx.block import Block, meaning
from ptx.memory import Spaces
from ptx.parsing import PtxError, parse
from startile.kernels.cuda.emulation import emulated_cupy

_SLOT_BYTES = 8


def interpreted_gpu(capability=80, edit=lambda text: text):
    """`edit` may change the PTX of each kernel."""

    def build(variant, capability, cache):
        kernel = parse(edit(compiled(variant, capability)))
        for instruction in kernel.instructions:
            meaning(instruction.opcode)
        run = functools.partial(_launch, kernel, variant.shared_bytes)
        return emulated_cupy.Function(variant, run)

    device = startile.Cuda(emulated=True, capability=capability)
    device._gpu.build = build
    return device


@functools.cache
def compiled(variant, capability):
    from startile.kernels.cuda.compiling.compiler import (
        to_ptx,  # Collecting tests should not load Numba.
    )

    return to_ptx(variant, capability)


def _launch(kernel, shared_bytes, blocks, slots, memory):
    """Like the driver, it takes the first bytes of each slot, as many as the kernel declares."""
    slots = np.frombuffer(slots, np.uint8).reshape(-1, _SLOT_BYTES)
    if len(slots) != len(kernel.parameters):
        raise PtxError(f"{len(slots)} slots were passed for {len(kernel.parameters)} parameters")
    parameters = np.full(kernel.parameters[-1].stop, 0xFF, np.uint8)
    for place, slot in zip(kernel.parameters, slots, strict=True):
        parameters[place] = slot[: len(place)]
    with np.errstate(all="ignore"):
        for index in range(blocks):
            spaces = Spaces(memory, parameters, shared_bytes, kernel.local_bytes)
            Block(index, spaces).run(kernel.instructions)
