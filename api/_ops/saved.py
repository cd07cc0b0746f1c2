"""The inputs that a gradient function reads again, guarded so that it never sees other values.

| Where an input is | What guards it |
|---|---|
| in a handle | a `Watch`, which sees the writes that go through the runtime |
| in host memory, which its user can change directly | a checksum, so that no copy is needed |
| on a GPU, or in a registered array that tasks may yet write | a copy, made by tasks |
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from startile._io.arrays import Data
from startile._ops.registered import Parts, RegisteredArrays
from startile.codelets.copying import submit_copies
from startile.codelets.options.layouts import four_axes
from startile.runtime import Handle, Runtime, StateError, is_on_gpu, is_owned, recording_of
from startile.runtime.data.checksum import checksum
from startile.runtime.data.root import Watch
from startile.runtime.recording import RunHook
from startile.runtime.watch import has_had_writers, host_array, unexpanded, watch_writes


def _whole(x: Any) -> Iterable[Any]:
    return [four_axes(x)]


class SavedInputs:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._recording = runtime, recording_of(runtime)
        self._watches: dict[str, Watch] = {}
        self._parts: dict[str, Callable[[], Iterable[np.ndarray]]] = {}
        self._checksums: dict[str, bytes] = {}
        self._is_in_one_graph = False
        """Whether both passes were captured together, so that nothing can change between them."""
        if self._recording is not None:
            self._recording.hooks.append(RunHook(end=self._save_again))

    def save(self, name: str, data: Data, parts: Parts = _whole) -> Data:
        """Guard the `parts` of an input, and return the data that the backward pass is to read."""
        array = None
        if isinstance(data, np.ndarray):
            array = data = data.view()  # Its user could assign to the shape of the array itself.
        elif isinstance(data, Handle):
            self._watches[name] = watch_writes(data)
            if is_owned(data) or not self._runtime.compute:
                return data
            # A graph's run ends with every registered array up to date.
            if self._recording is not None or not has_had_writers(data):
                array = host_array(data)
        if array is None:
            return self._copy(name, data, parts)
        self._parts[name] = partial(parts, array)
        if self._recording is None:
            self._checksums[name] = checksum(parts(array))
        return data

    def check(self) -> None:
        """Raise if an input has changed. Inside `capture()`, each run of that graph does so too."""
        self._refuse_changes()
        recording = recording_of(self._runtime)
        if recording is not None and recording is self._recording:
            self._is_in_one_graph = True
        elif self._is_in_one_graph:
            raise StateError("this vjp was captured with its forward pass, and serves only there")
        elif recording is not None:
            recording.hooks.append(RunHook(self._refuse_changes))

    def _refuse_changes(self) -> None:
        changed = [name for name, watch in self._watches.items() if watch.written] or [
            name
            for name, saved in self._checksums.items()
            if checksum(self._parts[name]()) != saved
        ]
        if changed:
            raise StateError(
                f"{changed[0]} has been written since the forward pass saved it, so the gradients "
                "would be wrong: call vjp first, or write to a copy"
            )

    def _save_again(self, has_succeeded: bool) -> None:
        """Take the inputs' values as saved, after a graph has run the forward pass again."""
        if self._is_in_one_graph or not has_succeeded:
            return
        for watch in self._watches.values():
            watch.written = False
        self._checksums = {name: checksum(parts()) for name, parts in self._parts.items()}

    def _copy(self, name: str, data: Data, parts: Parts) -> Handle:
        with RegisteredArrays(self._runtime) as registered:
            source = registered.handle(name, data, parts)
            if name == "mask":  # It has no gradient, whose shape would have to be kept.
                source = unexpanded(source)
            copy = self._runtime.empty(source.shape, source.dtype)
            submit = registered.submitter(is_small=False, on="cuda" if is_on_gpu(source) else None)
            submit_copies(submit, zip(parts(source), parts(copy), strict=True))
            registered.wait_for([copy])
        return copy
