"""From a recording's tasks to compiled calls: choosing each one's implementation and arrays."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numba.extending import is_jitted

from startile.runtime.base.modes import SCRATCH, Mode
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import ALIGNMENT_BYTES, Root, View
from startile.runtime.engines.execution import nest
from startile.runtime.graphs.calls import Frames, NotCompilable, Scratch
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.signature import Signature

_PYTHON_SECONDS = 20e-6
"""About what a task gains by being compiled into the loop."""


class Lowering:
    def __init__(self, buffers: Mapping[Root, np.ndarray], cache: Path | None) -> None:
        self.frames, self.scratch_bytes = Frames(), 0
        self.options: dict[Signature, Option] = {}
        self._buffers, self._cache = buffers, cache
        self._arrays: dict[tuple[Root, Layout, bool], np.ndarray] = {}

    def add(self, job: TaskJob) -> tuple[int, int]:
        """Returns the address of the task's thunk, and the index of its frame."""
        signature = job.signature
        arrays: list[Any] = []
        scratch_bytes = 0
        for view, mode in zip(job.views, job.modes, strict=True):
            if mode is SCRATCH:
                arrays.append(Scratch(*view.spec, scratch_bytes))
                nbytes = math.prod(view.layout.shape) * view.root.dtype.itemsize
                scratch_bytes += nbytes + -nbytes % ALIGNMENT_BYTES
            else:
                arrays.append(self._array(view, mode))
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        if signature.list_lengths:
            arrays = nest(arrays, signature.list_lengths)
        try:
            if signature not in self.options:
                self.options[signature] = self._choose(signature)
            return self.frames.add(self.options[signature].function, arrays, job.args or {})
        except NotCompilable as obstacle:
            raise NotCompilable(f"{signature.codelet.name} {obstacle}") from None

    def _choose(self, signature: Signature) -> Option:
        compiled = []
        for option in signature.options:
            try:
                function = option.function or option.prepare(signature.dtypes, self._cache)
            except Exception as error:
                raise NotCompilable(f"does not compile: {error!r}") from None
            if is_jitted(function) or hasattr(function, "lower"):
                compiled.append(option)
        if not compiled:
            raise NotCompilable("is not a Numba function")
        best = min(compiled, key=lambda option: _measured(option) or math.inf)
        for other in signature.options:
            if (_measured(other) or math.inf) + _PYTHON_SECONDS < _measured(best):
                raise NotCompilable(f"is faster as {other.implementation.name}, which is Python")
        return best

    def _array(self, view: View, mode: Mode) -> np.ndarray:
        root = view.root
        if (key := (root, view.layout, mode.writes)) not in self._arrays:
            if root in self._buffers:
                self._arrays[key] = view.layout.of(self._buffers[root], root.dtype)
                self._arrays[key].setflags(write=mode.writes)
            else:
                self._arrays[key] = view.ndarray(mode)
        return self._arrays[key]


def _measured(option: Option) -> float:
    seconds, source = option.predict()
    return seconds or 0.0 if source == "history" else 0.0
