"""Register a call's arrays with its runtime, and unregister them when the call ends."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from startile._io.arrays import Data
from startile.codelets.options.mods import CAPTURED
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Handle,
    Runtime,
    StateError,
    Task,
    check_readable,
    get_runtime,
    is_capturing,
    moves_data,
)
from startile.runtime.base.checks import shown

Parts = Callable[[Any], Iterable[Any]]
"""Gives the views of an array or a handle that a call reads."""


class RegisteredArrays:
    """A context manager that gives a handle for each of a call's arrays, and discards it on exit.

    An argument that is already a handle is used as it is. A call that registered any array must
    `wait_for` its results, since the caller may change the array as soon as the call returns.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._registered: list[Handle] = []
        self._results: list[Handle] = []
        """The registered handles that the call writes."""
        self._inline = False

    def result(self, name: str, data: Data) -> Handle:
        """A handle for the call's tasks to write."""
        if not isinstance(data, Handle):
            self._results.append(data := self.handle(name, data))
        return data

    def handle(self, name: str, data: Data, parts: Parts | None = None) -> Handle:
        """A handle for the call's tasks to read. With `parts`, only those need have values."""
        if isinstance(data, Handle):
            with naming(name):
                check_readable(data, "the call", parts)
            return data
        capturing = is_capturing(self._runtime)
        may_be_array = name in ("mask", "bias", "sinks") or name.startswith(CAPTURED)
        if (capturing or not self._runtime.compute) and not may_be_array:
            where = "inside capture()" if capturing else "with compute=False"
            raise StateError(f"{where} a call has no values to return: pass {name} as a handle")
        handle = self._runtime.register(data)
        if not capturing:  # A captured graph needs the handle after the call.
            self._registered.append(handle)
        return handle

    def submitter(self, is_small: bool, **hints: Any) -> Callable[..., Task]:
        """The function that submits the call's tasks. A small call that must wait anyway runs
        them on the caller's thread."""
        self._inline = is_small and bool(self._registered) and not moves_data(self._runtime)
        submit = self._runtime.run if self._inline else self._runtime.submit
        return partial(submit, **hints) if any(hints.values()) else submit

    def wait_for(self, results: Iterable[Handle]) -> None:
        """Wait for the call, if it registered any array. Each of its tasks must write one of
        `results`, or be a dependency of a task that does."""
        if self._registered and not self._inline:
            away = self._results if moves_data(self._runtime) else ()
            for handle in dict.fromkeys((*results, *away)):
                handle.wait()  # Waiting also copies the result back to its array.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):
                self._runtime.cancel()
        finally:
            for handle in self._registered:
                handle.discard()


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put the name of an argument in front of an error about its handle."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None


def runtime_of(operands: Iterable[Any], runtime: Any) -> Runtime:
    """The runtime of a call: the one given, or that of its handles, or else the current one."""
    if runtime is not None and not isinstance(runtime, Runtime):
        raise ArgumentTypeError(f"runtime must be a Runtime, not {shown(runtime)}")
    owners = {x.runtime for x in operands if isinstance(x, Handle)}
    if runtime is not None:
        owners.add(runtime)
    if len(owners) > 1:
        raise ArgumentError("a handle belongs to another runtime: one call uses one runtime")
    return owners.pop() if owners else get_runtime()
