"""From a recorded call's tasks to frames for a GPU's launcher (`kernels/cuda/driver/launcher.py`).

The executor then only puts commands on the caller's stream, in the order of the tasks. The numbers
that each run changes pass through the kernels' own planning as `Word`s, and come back as
relocations. The arena lies on the GPU: the temporaries, a copy of each table that the call has on
the host, and the scratch memory that all the tasks share.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np

from startile.kernels.abi import DeviceArray, has_aligned_rows
from startile.runtime.base.errors import Declined
from startile.runtime.data.resident import Phantom
from startile.runtime.data.root import ALIGNMENT_BYTES
from startile.runtime.devices.cuda import Cuda, CudaFrames
from startile.runtime.graphs import frames
from startile.runtime.graphs.frames import Frame, NotCompilable, Relocatable
from startile.runtime.graphs.graph import GraphTask, Operand, TaskGraph
from startile.runtime.graphs.lowering import Lowering
from startile.runtime.graphs.parameters import Parameters
from startile.runtime.graphs.schedule import Arena
from startile.runtime.graphs.tables import FIRST_PARAMETER, ONE
from startile.runtime.tasks.signature import nest

_Term = tuple[int, int, int]
"""A relocation without its position."""


class Word(int):
    """A number of a frame that is `constant` plus some terms. As an int it has a recorded value.
    What is worked out from that is a plain int, and so must suit every run."""

    constant: int
    terms: Sequence[_Term]

    def __new__(cls, recorded: int, constant: int, terms: Sequence[_Term]) -> Self:
        word = super().__new__(cls, recorded)
        word.constant, word.terms = constant, terms
        return word


class GpuLowering(Lowering):
    def __init__(
        self,
        graph: TaskGraph,
        arena: Arena,
        arrays: Sequence[np.ndarray],
        parameters: Parameters,
        cache: Path | None,
        device: Cuda,
    ) -> None:
        """`arrays` are like those that each run will bind: `Phantom`s, or compact tables. Of a
        phantom a run takes only the shape and the strides, so that one can serve many arrays."""
        self._device, self._launcher, self._bound = device, CudaFrames(device, cache), arrays
        self.uploads: dict[int, int] = {}
        """By the slot of each table, the offset of its copy in the arena."""
        self.arena_bytes = self._scratch_start = arena.nbytes
        for slot, array in enumerate(arrays):
            if not isinstance(array, Phantom):
                self.uploads[slot] = self._scratch_start
                self.arena_bytes = self._scratch_start = _rounded(self.arena_bytes + array.nbytes)
        on_gpu = [slot for slot in range(len(arrays)) if slot not in self.uploads]
        self._stream = FIRST_PARAMETER + len(parameters.recorded)
        self._places = {slot: self._stream + 1 + n for n, slot in enumerate(on_gpu)}
        self._arena_place = self._stream + 1 + len(on_gpu)
        """The indices of a run's GPU values: its stream, each array's address, and the arena's."""
        super().__init__(graph, arena, None, parameters, cache, gpu_values=len(on_gpu) + 2)

    def error(self, task: int, status: int) -> BaseException:
        return self._launcher.error(status)

    def frame(self, index: int, task: GraphTask) -> Frame:
        operands: list[Any] = [self._operand(index, self.graph.operands[n]) for n in task.operands]
        if task.signature.list_lengths:
            operands = nest(operands, task.signature.list_lengths)
        commands = [*self._first_commands()] if index == 0 else []
        commands += self._commands(index, task, operands)
        words = self._launcher.frame(commands, Word(0, 0, [(1, self._stream, ONE)]))
        frame = Frame(self._launcher.function)
        for position, word in enumerate(words):
            frame.words.append(word.constant if isinstance(word, Word) else word)
            frame.relocations += [(position, k, a, b) for k, a, b in getattr(word, "terms", ())]
        return frame

    def _first_commands(self) -> Iterator[Any]:
        if self.arena.zeroed_bytes:
            yield self._launcher.zero(self._in_arena(0), self.arena.zeroed_bytes)
        for slot, offset in self.uploads.items():
            on_host = Word(0, 0, [(1, self.addresses[slot], ONE)])
            yield self._launcher.upload(self._in_arena(offset), self._bound[slot].nbytes, on_host)

    def _commands(self, index: int, task: GraphTask, operands: list[Any]) -> Sequence[Any]:
        """Those of the fastest implementation that has commands for these operands."""
        signature, args, used = task.signature, dict(task.args or {}), self._scratch_start
        for name, value in args.items():
            if (parameter := self.parameters.args.get((index, name))) is not None:
                constant = value - self.parameters.recorded[parameter]
                args[name] = Word(value, constant, [(1, FIRST_PARAMETER + parameter, ONE)])

        def scratch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
            nonlocal used
            start, used = used, _rounded(used + math.prod(shape) * dtype.itemsize)
            self.arena_bytes = max(self.arena_bytes, used)
            return DeviceArray.compact(self._in_arena(start), shape, dtype)

        known = self.options.get(signature)  # The trace has one for all the tasks of a signature.
        here = [option for option in signature.options if option.device is self._device]
        for option in [known] if known else sorted(here, key=lambda x: x.predict()[0] or math.inf):
            function: Any = option.function or option.prepare(signature.dtypes, self.cache)
            began, kernels = perf_counter(), len(option.overloads)
            try:
                commands = self._launcher.commands(function, operands, args, scratch)
            except Declined as reason:
                if isinstance(reason, MemoryError):  # That may pass, so no choice is to be kept.
                    raise MemoryError(str(reason)) from reason
                continue
            if len(option.overloads) > kernels:
                self.preparing_seconds[index] = perf_counter() - began
            self.options[signature] = option
            return commands
        raise NotCompilable(f"{signature.codelet.name} has no commands for {self._device.name}")

    def _operand(self, task: int, operand: Operand) -> DeviceArray:
        dtype = self.graph.slots[operand.slot].dtype
        offset = self.arena.offsets.get(operand.slot, self.uploads.get(operand.slot))
        if offset is not None:
            placed = frames.in_buffer(operand.layout, dtype, offset, self._arena_place)
            words, rank = _words(placed, placed.words), len(placed.shape)
            return DeviceArray.at(words[0], placed.shape, words[1 + rank :], dtype)
        array, given = self._bound[operand.slot], (dtype, self.addresses[operand.slot])
        placed, bounds = frames.in_argument(
            operand, *given, task, self.parameters, self._places[operand.slot]
        )
        self.bounds += bounds
        strides = [step * array.strides[axis] for axis, step in operand.axes]
        words, rank = _words(placed, [0, *placed.shape, *strides]), len(placed.shape)
        is_aligned = _has_whole_rows(operand, array.shape) and has_aligned_rows(
            array.ctypes.data, array.shape, array.strides, dtype
        )
        return DeviceArray(words[0], words[1 : 1 + rank], words[1 + rank :], dtype, is_aligned)

    def _in_arena(self, offset: int) -> Word:
        return Word(offset, offset, [(1, self._arena_place, ONE)])


def _words(array: Relocatable, recorded: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        Word(value, constant, [x[1:] for x in array.relocations if x[0] == position])
        for position, (value, constant) in enumerate(zip(recorded, array.words, strict=True))
    )


def _has_whole_rows(operand: Operand, shape: tuple[int, ...]) -> bool:
    return operand.axes[-1:] == ((len(shape) - 1, 1),) and operand.layout.shape[-1:] == shape[-1:]


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT_BYTES
