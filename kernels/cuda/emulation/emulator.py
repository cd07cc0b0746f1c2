"""Running a kernel with no GPU: its source as it is written, one block at a time.

A block's threads run in step, as the elements of NumPy arrays. So the kernels branch only on what
is the same for a whole block, and anything else raises here. This cannot show speed, a GPU's
rounding, or a mistake in `intrinsics`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from startile.kernels.cuda import parameters, primitives, source
from startile.kernels.cuda.emulation.hazards import GlobalMemory, SharedMemory
from startile.kernels.cuda.parameters import Tensor
from startile.kernels.cuda.variant import V, Variant

Memory = Callable[[int, int], np.ndarray]
"""Gives so many bytes at an address, and raises unless the device can reach them."""


def launch(variant: Variant, blocks: int, slots: bytes, memory: Memory) -> None:
    vars(V).update(variant.constants)
    kernel = source.kernel(variant.kernel)
    *given, tile = parameters.unpack(variant, slots)
    pairs = zip(given, variant.tensors, strict=True)
    tensors = [_resolved(tensor, np.dtype(dtype), memory) for tensor, (dtype, _) in pairs]
    tile = tile._replace(**{name: V.real(getattr(tile, name)) for name in tile._fields[-3:]})
    with np.errstate(all="ignore"):
        for block in reversed(range(blocks)):  # A GPU promises no order.
            primitives.running.block = block
            primitives.running.shared = SharedMemory(variant.shared_bytes)
            for tensor in tensors:
                tensor.data.block, tensor.data.shared = block, primitives.running.shared
            kernel(*tensors, tile)
            primitives.running.shared.end()
    for tensor in tensors:
        tensor.data.end()


def _resolved(tensor: Tensor, dtype: np.dtype[Any], memory: Memory) -> Tensor:
    if 0 in tensor.shape:
        return tensor._replace(data=GlobalMemory(np.empty(0, dtype), 0))
    reaches = [(n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)]
    before, after = -sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
    span = memory(tensor.data - before * dtype.itemsize, (before + after + 1) * dtype.itemsize)
    return tensor._replace(data=GlobalMemory(span.view(dtype), before))
