"""From a graph's tasks to frames: choosing each task's implementation, and locating its arrays."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from startile.kernels.abi import FrameKernel
from startile.runtime.base import forks
from startile.runtime.base.modes import SCRATCH, Mode
from startile.runtime.data.root import ALIGNMENT_BYTES, View, aligned
from startile.runtime.graphs import frames
from startile.runtime.graphs.executor import Executor
from startile.runtime.graphs.frames import Array, Frame, NotCompilable
from startile.runtime.graphs.graph import GraphTask, TaskGraph
from startile.runtime.graphs.parameters import Parameters
from startile.runtime.graphs.schedule import Arena
from startile.runtime.graphs.tables import FIRST_PARAMETER
from startile.runtime.tasks import builtin
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.signature import Signature, nest

_PYTHON_SECONDS = 10e-6
"""About what a task gains by being run by the executor."""

_importing_numba = forks.lock()


class Lowering:
    """The frames of a graph's tasks, and all that those point to. Raises `NotCompilable`."""

    def __init__(
        self,
        graph: TaskGraph,
        arena: Arena,
        views: Sequence[View] | None,
        parameters: Parameters,
        cache: Path | None,
        gpu_values: int = 0,
    ) -> None:
        """With `views`, one for each operand, the graph always runs on the same data. Without, each
        run binds an array for each slot that is no temporary, and then one for the arena. On a
        GPU the arena's address is among so many `gpu_values` instead."""
        self.graph, self.arena, self._views = graph, arena, views
        self.parameters, self.cache = parameters, cache
        self.executor = Executor.load(cache)
        self.options: dict[Signature, Option] = {}
        self.preparing_seconds: dict[int, float] = {}
        self.compile_seconds: dict[int, float] | None = self.preparing_seconds
        """By task, the time that it took to get its function. The first run's report takes it."""
        self.scratch_bytes = 0
        """The most that one task needs."""
        self.bounds: list[int] = []
        self.ranks: list[int] = []
        """The number of axes of each array that a run binds."""
        self.buffer = None if views is None else aligned(arena.nbytes)
        """The arena, if it is always the same."""
        if views is None:
            self.ranks += [len(slot.shape) for slot in graph.slots if not slot.is_temporary]
            self.ranks += [1] * bool(arena.offsets and not gpu_values)
        self.gpu_values = gpu_values
        first = FIRST_PARAMETER + len(parameters.recorded) + gpu_values
        self.addresses = [*itertools.accumulate([1 + n for n in self.ranks], initial=first)]
        """For each array that a run binds, the index of the value that has its address."""
        self._arrays: dict[tuple[int, bool], np.ndarray] = {}
        self._is_kernel: dict[Any, bool] = {}
        self._numba_calls: Any = None
        self.frames = [*itertools.starmap(self.frame, enumerate(graph.tasks))]

    def error(self, task: int, status: int) -> BaseException:
        """The exception that a task's status stands for. Ask once."""
        function: Any = self.options[self.graph.tasks[task].signature].function
        if not self._is_kernel[function]:
            error: BaseException = self._numba_calls.take_error(status)
            return error
        try:
            function.check(status)
        except Exception as meaning:
            return meaning
        return RuntimeError(f"its kernel returned the status {status}")

    def frame(self, index: int, task: GraphTask) -> Frame:
        signature, args = task.signature, task.args or {}
        arrays: list[Any] = self._arrays_of(index, task)
        if signature.list_lengths:
            arrays = nest(arrays, signature.list_lengths)
        try:
            if signature not in self.options:
                self.options[signature] = self._choose(index, signature)
            function: Any = self.options[signature].function
            if signature.codelet is builtin.fill:
                return frames.fill_frame(self.executor.fill_address, arrays[0], args["value"])
            if self._is_kernel[function]:
                return frames.kernel_frame(function, arrays, args, index, self.parameters)
            return self._numba_frame(function, arrays, args)
        except NotCompilable as obstacle:
            raise NotCompilable(f"{signature.codelet.name} {obstacle}") from None

    def _numba_frame(self, function: Any, arrays: list[Any], args: dict[str, Any]) -> Frame:
        if self._views is None:  # Numba compiles for an array's strides.
            raise NotCompilable("is not a generated kernel")
        if self._numba_calls is None:
            with _importing_numba:
                from startile.runtime.graphs.numba_calls import NumbaCalls
            self._numba_calls = NumbaCalls()
        frame: Frame = self._numba_calls.frame(function, arrays, args)
        return frame

    def _choose(self, task: int, signature: Signature) -> Option:
        """The fastest of the implementations that the executor can call."""
        compiled = []
        for option in signature.options:
            if (function := option.function) is None:
                began = perf_counter()
                try:
                    function = option.prepare(signature.dtypes, self.cache)
                except Exception as error:
                    raise NotCompilable(f"does not compile: {error!r}") from None
                self.preparing_seconds[task] = perf_counter() - began
            if function not in self._is_kernel:
                self._is_kernel[function] = isinstance(function, FrameKernel)
            if self._is_kernel[function] or is_native(signature, function):
                compiled.append(option)
        if not compiled:
            raise NotCompilable("is not a Numba function")
        best = min(compiled, key=lambda option: _measured(option) or math.inf)
        for other in signature.options:
            if (_measured(other) or math.inf) + _PYTHON_SECONDS < _measured(best):
                raise NotCompilable(f"is faster as {other.implementation.name}, which is Python")
        return best

    def _arrays_of(self, index: int, task: GraphTask) -> list[Array]:
        graph, scratch_bytes = self.graph, 0
        arrays: list[Array] = []
        for n, mode in zip(task.operands, task.signature.modes, strict=True):
            operand = graph.operands[n]
            slot = graph.slots[operand.slot]
            if mode is SCRATCH:
                arrays.append(frames.in_scratch(operand.layout.shape, slot.dtype, scratch_bytes))
                nbytes = operand.layout.size * slot.dtype.itemsize
                scratch_bytes += nbytes + -nbytes % ALIGNMENT_BYTES
            elif self._views is not None:
                arrays.append(self._fixed_array(n, self._views[n], mode))
            elif slot.is_temporary:
                place = self.arena.offsets[operand.slot], self.addresses[-2]
                arrays.append(frames.in_buffer(operand.layout, slot.dtype, *place))
            else:
                given = slot.dtype, self.addresses[operand.slot], index, self.parameters
                array, bounds = frames.in_argument(operand, *given)
                arrays.append(array)
                self.bounds += bounds
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        return arrays

    def _fixed_array(self, operand: int, view: View, mode: Mode) -> np.ndarray:
        if (array := self._arrays.get(key := (operand, mode.writes))) is None:
            offset = self.arena.offsets.get(self.graph.operands[operand].slot)
            if self.buffer is None or offset is None:
                array = view.ndarray(mode)
            else:
                array = view.layout.of(self.buffer[offset:], view.root.dtype)
                array.setflags(write=mode.writes)
            self._arrays[key] = array
        return array


def why_in_python(signature: Signature) -> str | None:
    """Why the executor can call none of a task's implementations, if that is plain to see."""
    implementations = [option.implementation for option in signature.options]
    if any(x.compiles or is_native(signature, x.function) for x in implementations):
        return None
    return f"{signature.codelet.name} is not a Numba function"


def is_native(signature: Signature, function: Any) -> bool:
    """Whether the executor can call a function that is no generated kernel: a Numba function, one
    that `numba_calls.py` can lower to such, or `fill`, which the executor has built in."""
    is_numba = hasattr(function, "py_func") or hasattr(function, "lower")
    return is_numba or signature.codelet is builtin.fill


def _measured(option: Option) -> float:
    seconds, source = option.predict()
    return seconds or 0.0 if source == "history" else 0.0
