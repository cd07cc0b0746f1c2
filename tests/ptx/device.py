"""An emulated GPU whose kernels are compiled to PTX and interpreted."""

import functools

import numpy as np

import ptx.hopper  # noqa: F401, since it and what it imports declare the instructions.
import startile
from ptx.block import Block, meaning
from ptx.memory import UNSET, Spaces
from ptx.parsing import PtxError, parse
from startile.kernels.cuda.emulation import emulated_driver


def interpreted_gpu(capability=80, edit=lambda text: text):
    """`edit` may change the PTX of each kernel."""

    def build(variant, capability, cache):
        kernel = parse(edit(compiled(variant, capability)))
        for instruction in kernel.instructions:
            meaning(instruction.opcode)
        run = functools.partial(launch, kernel, variant.threads, variant.shared_bytes)
        return emulated_driver.Function(variant, run)

    device = startile.Cuda(emulated=True, capability=capability)
    device._gpu.context.build = build
    return device


@functools.cache
def compiled(variant, capability):
    from startile.kernels.cuda.compiling.compiler import (
        to_ptx,  # Collecting tests should not load Numba.
    )

    return to_ptx(variant, capability)


def launch(kernel, threads, shared_bytes, blocks, given, memory):
    """Like the driver, it takes the first bytes of each parameter, as many as are declared."""
    if len(given) != len(kernel.parameters):
        raise PtxError(f"{len(given)} parameters were passed, for {len(kernel.parameters)}")
    parameters = np.full(kernel.parameters[-1].stop, UNSET, np.uint8)
    for place, data in zip(kernel.parameters, given, strict=True):
        parameters[place] = np.frombuffer(data, np.uint8, len(place))
    with np.errstate(all="ignore"):
        for index in range(blocks):
            shared = np.full(shared_bytes, UNSET, np.uint8)
            spaces = functools.partial(Spaces, memory, parameters, shared, kernel.local_bytes)
            Block(index, threads, spaces).run(kernel.instructions)
