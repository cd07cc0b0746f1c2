"""A block, whose warp groups take turns. A group's threads are the elements of NumPy arrays.

Threads of a group that a branch has parted run separately, those at the earliest instruction first,
and join when they reach the same one. A collective instruction waits for the whole group.
"""

import functools
import re

import numpy as np

from ptx.parsing import SINK, TYPES, Not, PtxError

THREADS = 128
EVERY = np.ones(THREADS, bool)

_TICK_NANOSECONDS, _MOST_TICKS = 50_000_000, 100
"""The clock ticks only when no group can do anything but wait."""

_known = []


def instruction(pattern, is_collective=False):
    """Declares the opcodes that match. The function gets the pattern's groups, and returns one
    that takes the warp group and the operands. If that yields, the other groups run."""

    def declare(make):
        _known.append((re.compile(pattern), make, is_collective))
        return make

    return declare


@functools.cache
def meaning(opcode):
    """Its function, which for a jump is None, and whether it is collective."""
    if opcode in ("bra", "bra.uni", "ret", "exit"):
        return None, False
    for pattern, make, is_collective in _known:
        if found := pattern.fullmatch(opcode):
            return make(*found.groups()), is_collective
    raise PtxError(f"unknown instruction {opcode}")


class Block:
    def __init__(self, index, threads, spaces):
        """`spaces` gives those of a new warp group."""
        self.groups = [WarpGroup(self, index, n, spaces()) for n in range(threads // THREADS)]
        self.votes = []
        """Of the groups that are at the barrier."""
        self.mbarriers = {}
        self.changes = self.nanoseconds = 0
        """How often anything has happened that a group could be waiting for, and the clock."""

    def run(self, instructions):
        running, ticks = [group.run(instructions) for group in self.groups], 0
        while running:
            before = self.changes
            running = [group for group in running if next(group, "ended") != "ended"]
            ticks = ticks + 1 if self.changes == before else 0
            self.nanoseconds += _TICK_NANOSECONDS * (ticks > 1)
            if ticks > _MOST_TICKS:
                raise PtxError("the block would wait for ever")


class WarpGroup:
    def __init__(self, block, index, number, spaces):
        thread = THREADS * number + np.arange(THREADS, dtype=np.uint32)
        self._values = {"%tid.x": thread, "%laneid": thread % 32, "%ctaid.x": 0 * thread + index}
        self.block, self.spaces, self.active = block, spaces, EVERY

    def read(self, operand, kind):
        """A register that is wider than the type is chopped. One never written is all ones."""
        if type(operand) is int:
            return _constant(operand, kind)
        if type(operand) is Not:
            return ~self.read(operand.predicate, kind)
        if type(operand) is list:
            return np.stack([self.read(x, kind) for x in operand], -1)
        if operand.name == "%globaltimer_lo":
            return _constant(self.block.nanoseconds % (1 << 32), kind)
        value, dtype = self._values.get(operand.name), TYPES[kind]
        if value is None:
            return _constant(-1, kind)
        if value.itemsize > dtype.itemsize:
            value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
        return value.view(dtype)

    def write(self, operand, value):
        """To the active threads. An integer is extended to fill its register."""
        if type(operand) is list:
            columns = value if type(value) is list else value.T
            for register, column in zip(operand, columns, strict=True):
                self.write(register, np.ascontiguousarray(column))
            return
        if operand is SINK:
            return
        if value.itemsize != (size := operand.dtype.itemsize):
            if value.itemsize > size or value.dtype.kind not in "iu":
                raise PtxError(f"a {value.dtype} does not fit a register of {size} bytes")
            value = value.astype(f"{value.dtype.kind}{size}")
        if self.active is not EVERY:
            old = self.read(operand, f"b{8 * size}" if size > 1 else "pred")
            value = np.where(self.active, value, old.view(value.dtype))
        self._values[operand.name] = value

    def run(self, instructions):
        meanings = [meaning(x.opcode) for x in instructions]
        places = {0: EVERY}

        def join(place, threads):
            if threads.any():
                places[place] = _normalised(threads | places.get(place, False))

        while places:
            ready = [
                at for at, threads in places.items() if threads is EVERY or not meanings[at][1]
            ]
            if not ready:
                raise PtxError(f"only some threads reach {instructions[min(places)].text}")
            threads = places.pop(place := min(ready))
            while True:
                text, guard, _, operands = instructions[place]
                function, is_collective = meanings[place]
                self.active = _normalised(threads & self.read(guard, "pred")) if guard else threads
                place += 1
                if function is None:
                    join(place, threads & ~self.active)
                    if operands:
                        join(*operands, self.active)
                    break
                try:
                    if is_collective and self.active is not EVERY:
                        raise PtxError("only some threads take part")
                    yield from function(self, *operands) or ()
                except Exception as error:
                    error.add_note(f"at {text}")
                    raise
                if threads is not EVERY and (place in places or meanings[place][1]):
                    join(place, threads)
                    break


def _normalised(threads):
    return EVERY if threads.all() else threads


@functools.cache
def _constant(number, kind):
    if kind == "pred":
        return np.full(THREADS, number != 0)
    size = TYPES[kind].itemsize
    return np.full(THREADS, number, f"{'i' if number < 0 else 'u'}{size}").view(TYPES[kind])
