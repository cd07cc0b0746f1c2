"""Emulated memory, which raises at what would be undefined on a GPU.

The emulator runs a warp group's threads in step, so a race would never show in its results.
Accesses are logged instead, and compared: two threads race if they touch one word between two
barriers, and either writes. That finds every race on the path taken, whatever the timing.
"""

import sys
from typing import Any

import numpy as np

from startile.kernels.cuda.emulation.warp_groups import KernelFault, running
from startile.kernels.cuda.variant import THREADS

_MOST_THREADS = 1024
_NOBODY, _WHOLE_WARP = -1, -2
_POISON = 0xFFFFFFFF
"""A NaN in every floating type, and a wild index."""

_Access = tuple[np.ndarray, Any, tuple[str, int]]
"""The words of each thread, who touched them, and the file and line."""
_Touch = tuple[np.ndarray, np.ndarray, int, int, int]
"""Elements of global memory, which of a warp group's threads touched them, the number in the
launch of its first thread, and when."""


class SharedMemory:
    def __init__(self, nbytes: int) -> None:
        self.words = np.full(nbytes // 4, _POISON, np.uint32)
        self._reads: list[_Access] = []
        self._writes: list[_Access] = []
        self._copies: list[tuple[_Access, np.ndarray, int]] = []
        """In flight, by warp group. Each counts as a write until the barrier after its wait."""
        self.barriers = self.shuffles = 0
        """So far. A shuffle orders the threads of a warp, as a barrier does those of the block."""

    def read(self, address: np.ndarray, nbytes: int, by_warp: bool = False) -> np.ndarray:
        cells = self._cells(address, nbytes)
        self._reads.append((cells, _WHOLE_WARP if by_warp else running.threads[:, None], caller()))
        words: np.ndarray = self.words[cells]
        return words

    def write(self, address: np.ndarray, values: np.ndarray) -> None:
        cells = self._cells(address, values[0].nbytes)
        self._writes.append((cells, running.threads[:, None], caller()))
        self.words[cells] = np.ascontiguousarray(values).view(np.uint32)

    def start_copy(self, address: np.ndarray, words: np.ndarray) -> None:
        access = self._cells(address, 16), running.threads[:, None], caller()
        self._writes.append(access)
        self._copies.append((access, words, running.group))
        self.words[access[0]] = _POISON

    def finish_copies(self) -> None:
        for (cells, _, _), words, group in self._copies:
            if group == running.group:
                self.words[cells] = words
        self._copies = [copy for copy in self._copies if copy[2] != running.group]

    def barrier(self) -> None:
        self.barriers += 1
        if self._writes:
            writers = np.full(len(self.words), _NOBODY)
            for cells, threads, _ in self._writes:
                writers[cells] = threads
            for verb, accesses in (("written", self._writes), ("read", self._reads)):
                for cells, threads, place in accesses:
                    found = writers[cells]
                    if (racing := (found != _NOBODY) & (found != threads)).any():
                        raise self._race(int(cells[racing][0]), verb, place)
        self._reads, self._writes = [], [access for access, *_ in self._copies]

    def end(self) -> None:
        if self._copies:
            raise KernelFault(f"nothing waits for the copy at {located(self._copies[0][0][2])}")
        self.barrier()

    def _race(self, cell: int, verb: str, place: tuple[str, int]) -> KernelFault:
        other = next(at for cells, _, at in reversed(self._writes) if cell in cells)
        return KernelFault(
            f"a race for byte {4 * cell} of shared memory: it is written at {located(other)}, "
            f"and {verb} by another thread at {located(place)}, with no barrier between"
        )

    def _cells(self, address: np.ndarray, nbytes: int) -> np.ndarray:
        if np.bitwise_or.reduce(address) & (min(nbytes, 16) - 1 | -(1 << 31)):
            raise KernelFault(f"a negative or misaligned shared address at {located(caller(4))}")
        if address.max() + nbytes > self.words.nbytes:
            raise KernelFault(f"an address past the shared memory at {located(caller(4))}")
        cells: np.ndarray = (address >> 2)[:, None] + np.arange(nbytes // 4)
        return cells


class GlobalMemory:
    """What a tensor points to: the elements from its lowest address to its highest."""

    def __init__(self, elements: np.ndarray, origin: int) -> None:
        """`origin` is the index among them of the tensor's first."""
        self._elements, self._origin = elements, origin
        self._loads: list[_Touch] = []
        self._stores: list[_Touch] = []
        self._values: list[np.ndarray] = []

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._elements.dtype

    def read(self, offset: np.ndarray, when: np.ndarray) -> np.ndarray:
        values = np.zeros(THREADS, self._elements.dtype)
        values[when] = self._elements[indices := self._indices(offset[when])]
        self._loads.append(self._touch(indices, when))
        return values

    def read_words(self, offset: np.ndarray, when: np.ndarray, count: int) -> np.ndarray:
        """So many words for each thread, in one access."""
        size, nbytes = self._elements.itemsize, 4 * count
        indices = self._indices(offset[when][:, None] + np.arange(nbytes // size))
        if ((self._elements.ctypes.data + size * indices[:, 0]) % nbytes).any():
            raise KernelFault(f"a misaligned global address at {located(caller())}")
        words = np.zeros((THREADS, count), np.uint32)
        words[when] = self._elements[indices].view(np.uint32)
        return words

    def write(self, offset: np.ndarray, values: np.ndarray, when: np.ndarray) -> None:
        indices = self._indices(offset[when])
        self._elements[indices] = stored = values[when].astype(self._elements.dtype)
        self._stores.append(self._touch(indices, when))
        self._values.append(stored)

    def add(self, offset: np.ndarray, values: np.ndarray, when: np.ndarray) -> None:
        np.add.at(self._elements, self._indices(offset[when]), values[when])

    def end(self) -> None:
        """No two threads of a launch may have stored different values in one element. Nor may one
        have loaded what another stores, with nothing to order them."""
        if not self._stores:
            return
        stores, values = _columns(self._stores), np.concatenate(self._values)
        order = np.argsort(stores[0], kind="stable")
        stores, bits = stores[:, order], values.view(f"u{values.itemsize}")[order]
        place, thread, value = (np.diff(x) != 0 for x in (*stores[:2], bits))
        if (~place & thread & value).any():
            raise KernelFault("a race in global memory: two threads store to one element")
        if self._loads and bits.size:
            loads = _columns(self._loads)
            stores = stores[:, np.searchsorted(stores[0], loads[0]).clip(max=bits.size - 1)]
            element, thread, barriers, shuffles = stores == loads
            block, warp = (stores[1] // n == loads[1] // n for n in (_MOST_THREADS, 32))
            if (element & ~thread & ~(block & ~barriers) & ~(warp & ~shuffles)).any():
                raise KernelFault("a race in global memory: one thread loads what another stores")

    def _touch(self, indices: np.ndarray, when: np.ndarray) -> _Touch:
        first_thread = running.block * _MOST_THREADS + running.group * THREADS
        return indices, when, first_thread, running.shared.barriers, running.shared.shuffles

    def _indices(self, offsets: np.ndarray) -> np.ndarray:
        indices: np.ndarray = offsets + self._origin
        if indices.size and indices.view(np.uint64).max() >= len(self._elements):
            raise KernelFault(f"an access outside its tensor at {located(caller(4))}")
        return indices


def _columns(touches: list[_Touch]) -> np.ndarray:
    """A column for each element touched: its index, the thread, its barriers and its shuffles."""
    indices, whens, *moments = zip(*touches, strict=True)
    step, threads = np.nonzero(whens)
    first, barriers, shuffles = np.array(moments)[:, step]
    return np.stack([np.concatenate(indices), first + threads, barriers, shuffles])


def caller(depth: int = 3) -> tuple[str, int]:
    """The kernel's line, past the frames of this module and of the primitive."""
    frame = sys._getframe(depth)
    return frame.f_code.co_filename, frame.f_lineno


def located(place: tuple[str, int]) -> str:
    return f"{place[0].replace(chr(92), '/').rpartition('/')[2]}:{place[1]}"
