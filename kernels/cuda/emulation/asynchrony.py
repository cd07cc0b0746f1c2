"""Emulated mbarriers, TMA loads and wgmma products, which raise if they are not waited for.

Here a load or a product takes effect at once, so a race would never show in the results. Order is
tracked with vector clocks instead. A warp group's clock counts the phases of each mbarrier that it
knows to have ended, and the batches of products that it knows each group to have finished. It
passes that on when it arrives at an mbarrier, and learns it when it waits for one.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from startile.kernels.cuda.emulation.hazards import SharedMemory, caller, located
from startile.kernels.cuda.emulation.tensor_maps import TensorMap
from startile.kernels.cuda.emulation.warp_groups import KernelFault, WarpGroups, running

Clock = Counter[Hashable]

_SWIZZLE_BYTES = 1024
"""The swizzle repeats after so many, so tiles are aligned to it. Order is tracked for each such."""


class MappedTensor:
    """What a tensor that has a tensor map points to."""

    def __init__(self, layout: TensorMap, memory: Callable[[int, int], np.ndarray]) -> None:
        lengths, strides = layout.lengths[::-1], layout.strides[::-1]
        span = memory(layout.address, int(np.dot(np.subtract(lengths, 1), strides)) + 2)
        self._array, self._box = np.ndarray(lengths, np.uint16, span, 0, strides), layout.box[::-1]
        assert layout.swizzle_bytes == 2 * layout.box[0] == 128

    def box(self, corner: tuple[int, ...]) -> np.ndarray:
        part = self._array[tuple(map(lambda i, n: slice(i, i + n), corner[::-1], self._box))]
        box = np.zeros(self._box, np.uint16)
        box[tuple(map(slice, part.shape))] = part
        return box


@dataclass
class _Mbarrier:
    arrivals: int
    missing: int
    made: tuple[int, int]
    """By which warp group, and after how many barriers."""
    missing_bytes: int = 0
    phases: int = 0
    """That have ended."""
    gathered: Clock = field(default_factory=Counter)
    released: Clock = field(default_factory=Counter)


@dataclass
class _Group:
    clock: Clock = field(default_factory=Counter)
    batches: list[list[Any]] = field(default_factory=lambda: [[]])
    """The registers that each unfinished batch of products uses. The last is not yet committed."""
    sums: dict[int, np.ndarray] = field(default_factory=dict)
    """By the id of their registers, those that have not been pinned since a product."""
    pinned: list[Any] = field(default_factory=list)
    has_fenced: bool = False
    """Since it last waited for products."""


class Asynchrony:
    def __init__(self, shared: SharedMemory, groups: WarpGroups) -> None:
        self._shared, self._warp_groups = shared, groups
        self._groups = [_Group() for _ in range(groups.count)]
        self._mbarriers: dict[int, _Mbarrier] = {}
        self._uses: dict[int, Clock] = {}
        """By part of shared memory, what must have ended before it is loaded again."""
        self._loads: dict[int, tuple[Hashable, int]] = {}
        """Likewise, the phase that must have ended before it is read."""
        self._spare_registers = 0

    def set_registers(self, count: int, at_launch: int) -> None:
        more = count - at_launch
        self._warp_groups.wait(lambda: self._spare_registers >= more, located(caller()))
        self._spare_registers -= more

    def init(self, address: int, arrivals: int) -> None:
        made = running.group, self._shared.barriers
        self._mbarriers[address] = _Mbarrier(arrivals, arrivals, made)

    def arrive(self, address: int, arrivals: int, expected_bytes: int = 0) -> None:
        mbarrier = self._mbarrier(address)
        if arrivals > mbarrier.missing:
            raise _fault("more arrive at an mbarrier than its phase lacks")
        mbarrier.gathered |= self._own.clock
        self._count(address, arrivals, -expected_bytes)

    def wait(self, address: int, parity: int, may_give_up: bool) -> bool:
        mbarrier, where = self._mbarrier(address), located(caller())
        is_over = self._warp_groups.wait(lambda: mbarrier.phases % 2 != parity, where, may_give_up)
        self._own.clock |= mbarrier.released
        return is_over

    def load(self, address: int, places: np.ndarray, box: np.ndarray, mbarrier: int) -> None:
        phase = ("mbarrier", mbarrier), self._mbarrier(mbarrier).phases + 1
        if address % _SWIZZLE_BYTES:
            raise _fault("a misaligned shared address")
        for part in range(address, address + box.nbytes, _SWIZZLE_BYTES):
            if self._uses.get(part, Counter()) - self._own.clock:
                raise _fault("a race: nothing waits for the last use of a tile before its load")
            self._loads[part], self._uses[part] = phase, Counter(dict([phase]))
        self._shared.words.view(np.uint16)[places >> 1] = box.ravel()
        self._count(mbarrier, 0, box.nbytes)

    def read(self, places: np.ndarray) -> np.ndarray:
        """The 16-bit elements of a product's operand."""
        own, group = self._own, ("group", running.group)
        for part in np.unique(places[::8, ::8] & -_SWIZZLE_BYTES).tolist():
            mbarrier, phases = self._loads.get(part, (None, 1))
            if own.clock[mbarrier] < phases:
                raise _fault("a race: nothing waits for the load of a product's operand", 5)
            self._uses[part][group] = own.clock[group] + len(own.batches)
        elements: np.ndarray = self._shared.words.view(np.uint16)[places >> 1]
        return elements

    def multiply(self, sums: Any, product: np.ndarray, adds: bool, words: Any) -> None:
        own, used = self._own, [x for x in (sums, words) if x is not None]
        if not own.has_fenced or not all(x.is_fenced for x in used if adds):
            raise _fault("a race: a product's registers have not been pinned and fenced")
        if adds:
            cells = np.ndindex(product.shape[:2])
            old = own.sums[id(sums)] if id(sums) in own.sums else [sums[cell] for cell in cells]
            product = product + np.reshape(np.broadcast_arrays(*old), (*product.shape[:2], -1))
        own.sums[id(sums)], sums.is_fenced = product, True
        sums.clear()
        for registers in used:
            registers.in_flight += 1
        own.batches[-1] += used

    def fence(self) -> None:
        self._own.has_fenced = True
        while self._own.pinned:
            self._own.pinned.pop().is_fenced = True

    def commit(self) -> None:
        self._own.batches.append([])

    def finish(self, unfinished: int) -> None:
        own = self._own
        own.has_fenced = False
        while len(own.batches) > unfinished + 1:
            for registers in own.batches.pop(0):
                registers.in_flight -= 1
            own.clock["group", running.group] += 1

    def pin(self, registers: Any) -> None:
        own = self._own
        if registers.in_flight:
            raise _fault("a race: nothing waits for the product that uses these registers")
        if (sums := own.sums.pop(id(registers), None)) is not None:
            registers.update((cell, sums[cell]) for cell in np.ndindex(sums.shape[:2]))
        own.pinned.append(registers)

    def end(self) -> None:
        known: Clock = Counter()
        for group in self._groups:
            known |= group.clock
        if any(uses - known for uses in self._uses.values()):
            raise KernelFault("a block ends, and nothing waits for a load or a product")

    @property
    def _own(self) -> _Group:
        return self._groups[running.group]

    def _mbarrier(self, address: int) -> _Mbarrier:
        found = self._mbarriers.get(address)
        if found and (found.made[0] == running.group or found.made[1] < self._shared.barriers):
            return found
        raise _fault("a race: nothing waits for an mbarrier to be initialised", 5)

    def _count(self, address: int, arrivals: int, nbytes: int) -> None:
        mbarrier = self._mbarriers[address]
        mbarrier.missing -= arrivals
        mbarrier.missing_bytes -= nbytes
        if not mbarrier.missing and not mbarrier.missing_bytes:
            mbarrier.missing, mbarrier.phases = mbarrier.arrivals, mbarrier.phases + 1
            mbarrier.gathered["mbarrier", address] = mbarrier.phases
            mbarrier.released = mbarrier.gathered.copy()


def _fault(text: str, depth: int = 4) -> KernelFault:
    return KernelFault(f"{text} at {located(caller(depth))}")
