"""A pool of GPU memory that says at once when it is full.

CuPy's pool collects all of Python's garbage before it refuses a request, which takes far longer
than the eviction that follows. So this one is stopped by its allocator, which it does not retry.
"""

import threading
from functools import partial
from types import SimpleNamespace
from typing import Any

GRANULE_BYTES = 512
"""CuPy's pool rounds each request up to a multiple of this."""
OUT_OF_MEMORY = 2
"""The CUDA runtime's `cudaErrorMemoryAllocation`."""


class Pool:
    """Its GPU's context must be current in every call."""

    def __init__(self, cuda: Any, limit_bytes: int, reserve_bytes: int = 0) -> None:
        """It takes up to `limit_bytes` from the driver, and leaves that `reserve_bytes` free."""
        self._limit_bytes, self._lock = limit_bytes, threading.Lock()
        self._allowance = SimpleNamespace(nbytes=0)
        self.blocks = cuda.MemoryPool(partial(_grow, cuda, self._allowance, reserve_bytes))

    def allocate(self, nbytes: int, *others: "Pool") -> Any:
        """Raises a MemoryError if giving up its own idle blocks and the `others`' is not enough."""
        try:
            return self._allocate(nbytes)
        except MemoryError:
            for pool in (self, *others):
                pool.blocks.free_all_blocks()
        return self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> Any:
        with self._lock:
            self._allowance.nbytes = self._limit_bytes - self.blocks.total_bytes()
            return self.blocks.malloc(nbytes)


def _grow(cuda: Any, allowance: SimpleNamespace, reserve_bytes: int, nbytes: int) -> Any:
    runtime = cuda.runtime
    if nbytes <= min(allowance.nbytes, runtime.memGetInfo()[0] - reserve_bytes):
        try:
            return cuda.MemoryPointer(cuda.Memory(nbytes), 0)
        except runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
    raise MemoryError(f"the GPU has no room for {nbytes:,} more bytes")
