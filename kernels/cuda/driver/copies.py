"""Copies between the host and a GPU, in pieces that pass through pinned memory.

There are two buffers, so the host packs one piece while the stream moves the other. Only compact
bytes cross the link: the host gathers on its side, and a kernel of CuPy's on the other.
"""

import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.cuda.driver.pool import Pool
from startile.kernels.cutting import boxes

PIECE_BYTES = 4 << 20


class _Buffer(NamedTuple):
    pinned: np.ndarray
    on_device: Any
    moved: Any
    """An event after its latest copy."""


class Conveyor:
    """For one direction. Its methods need its stream to be current, and wait for their copies."""

    def __init__(self, cupy: Any, pool: Pool) -> None:
        cuda = cupy.cuda
        self._cupy, self._lock, self.stream = cupy, threading.Lock(), cuda.Stream()
        self._buffers = [
            _Buffer(
                np.frombuffer(cuda.alloc_pinned_memory(PIECE_BYTES), np.uint8, PIECE_BYTES),
                pool.allocate(PIECE_BYTES),
                cuda.Event(disable_timing=True),
            )
            for _ in range(2)
        ]

    def copy_in(self, destination: Any, source: np.ndarray) -> None:
        if source.size > 1 and not any(source.strides):
            self._fill(destination, source[(slice(1),) * source.ndim])
            return
        with self._lock:
            for key, buffer in zip(_pieces(source), itertools.cycle(self._buffers)):
                piece = destination[key]
                buffer.moved.synchronize()
                _packed(buffer, piece)[...] = source[key]
                landing = self._compact(piece, buffer)
                self._move(landing.data.ptr, buffer.pinned.ctypes.data, piece.nbytes)
                if landing is not piece:
                    self.rearrange(piece, landing)
                buffer.moved.record()
            self.stream.synchronize()

    def copy_out(self, destination: np.ndarray, source: Any) -> None:
        def unpack(key: Any, buffer: _Buffer) -> None:
            buffer.moved.synchronize()
            destination[key] = _packed(buffer, destination[key])

        with self._lock:
            previous = None
            for key, buffer in zip(_pieces(destination), itertools.cycle(self._buffers)):
                piece = source[key]
                if (departure := self._compact(piece, buffer)) is not piece:
                    self.rearrange(departure, piece)
                self._move(buffer.pinned.ctypes.data, departure.data.ptr, piece.nbytes)
                buffer.moved.record()
                if previous is not None:
                    unpack(*previous)
                previous = key, buffer
            if previous is not None:
                unpack(*previous)

    def rearrange(self, destination: Any, source: Any) -> None:
        """Start a copy within the GPU, on the current stream. Words serve for every dtype."""
        word = np.dtype(f"u{math.gcd(source.itemsize, 8)}")
        last = source.itemsize // word.itemsize
        self._cupy.copyto(
            *(
                self._cupy.ndarray((*x.shape, last), word, x.data, (*x.strides, word.itemsize))
                for x in (destination, source)
            )
        )

    def _fill(self, destination: Any, element: np.ndarray) -> None:
        """Only the one element crosses the link, and the GPU repeats it."""
        with self._lock:
            buffer, shape = self._buffers[0], destination.shape
            _packed(buffer, element)[...] = element
            self._move(buffer.on_device.ptr, buffer.pinned.ctypes.data, element.nbytes)
            repeated = self._cupy.ndarray(shape, element.dtype, buffer.on_device, (0,) * len(shape))
            self.rearrange(destination, repeated)
            self.stream.synchronize()

    def _compact(self, piece: Any, buffer: _Buffer) -> Any:
        if piece.flags.c_contiguous:
            return piece
        return self._cupy.ndarray(piece.shape, piece.dtype, buffer.on_device)

    def _move(self, destination: int, source: int, nbytes: int) -> None:
        runtime = self._cupy.cuda.runtime
        runtime.memcpyAsync(destination, source, nbytes, runtime.memcpyDefault, self.stream.ptr)


def _packed(buffer: _Buffer, like: Any) -> np.ndarray:
    return np.ndarray(like.shape, like.dtype, buffer.pinned)


def _pieces(array: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """The Ellipsis keeps a piece of no axes an array."""
    return ((*box, ...) for box in boxes(array.shape, PIECE_BYTES // array.itemsize))
