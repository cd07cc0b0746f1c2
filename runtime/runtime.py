"""`Runtime`: where a program registers data and submits tasks. It checks arguments, and wires the
core to its engine, models and trace."""

import itertools
import math
import os
import sys
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self

import numpy as np

from startile.runtime import checks
from startile.runtime.arguments import as_ndarray, check_group, copy_args, handle_list
from startile.runtime.codelet import Codelet, Mode
from startile.runtime.core import Core
from startile.runtime.data.budget import Budget
from startile.runtime.data.layout import Layout
from startile.runtime.data.overlap import Registrations
from startile.runtime.data.root import Root, View
from startile.runtime.devices import Device
from startile.runtime.devices.cpu import cpu_device
from startile.runtime.errors import ArgumentError, ArgumentTypeError
from startile.runtime.handle import Handle, Lease
from startile.runtime.job import TaskJob
from startile.runtime.lifetime import Lifetime
from startile.runtime.models import Models, Store
from startile.runtime.policies.policy import Policy
from startile.runtime.settings import Settings, refuse_unsupported
from startile.runtime.signature import Signatures, SpecList
from startile.runtime.task import Task
from startile.runtime.threads import ThreadEngine
from startile.runtime.trace import Trace

_blocks: ContextVar[tuple["Runtime", ...]] = ContextVar("blocks", default=())
_entered: dict["Runtime", int] = {}
"""The open `with` blocks of all threads, oldest first, and which thread entered each."""
_labels: ContextVar[Mapping["Runtime", str]] = ContextVar("labels", default={})  # noqa: B039


class Runtime:
    """Workers, a scheduling policy, cost models and a trace. Any thread may use it.

    Args:
        cpu: CPU workers. By default, the cores that this process may use.
        policy: "dmdas", "dmda" or "eager", or an object from `startile.policies`.
        memory_limit: a cap on runtime-owned data, in bytes or as text such as "2GiB".
        home: the folder for cost models and compiled kernels. By default $STARTILE_HOME, else
            the user's cache folder. False keeps everything in memory.
        trace_limit: how many of the latest tasks the trace keeps.

    `devices`, `cluster`, `clock`, `machine`, `compute` and `spill_dir` take only their defaults.
    """

    def __init__(
        self,
        cpu: int | None = None,
        devices: Sequence[Any] | None = None,
        cluster: Any = None,
        policy: str | Policy = "dmdas",
        clock: str = "wall",
        machine: Any = None,
        compute: bool = True,
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        home: str | os.PathLike[str] | Literal[False] | None = None,
        *,
        trace_limit: int = 100_000,
    ) -> None:
        refuse_unsupported(devices, cluster, clock, machine, compute, spill_dir)
        settings = Settings.parse(cpu, policy, memory_limit, home, trace_limit)
        self.home: Path | None = settings.home
        self.devices: tuple[Device, ...] = (cpu_device(settings.workers),)
        self.trace = Trace.observing(
            self.devices, settings.policy, settings.trace_limit, perf_counter()
        )

        models = Models(Store(self.home) if self.home else None)
        budget = Budget(settings.budget_bytes, settings.limit_bytes, settings.workers)
        core = Core(self.devices, settings.policy, models, budget, settings.window, self.trace._add)
        self._failures = core.failures
        self._engine = ThreadEngine(core, cache=self.home and self.home / "kernels")
        self._lifetime = Lifetime(self._engine, models, core.failures)
        self._signatures = Signatures(self.devices, models)
        self._registrations = Registrations()
        self._root_ids = itertools.count()
        self._watched = False
        """Until a `Watch` sets this, there is no need to note writes."""
        weakref.finalize(self, self._lifetime.abandon).atexit = False

    # Data

    def register(self, array: Any) -> Handle:
        """A handle on `array`, with no copy. Leave the array alone while tasks may use it."""
        self._engine.check_usable()
        view = as_ndarray(array)
        root = Root(next(self._root_ids), view.shape, view.dtype, view)
        self._registrations.add(root, view)
        return self._handle(root)

    def empty(self, shape: int | Sequence[int], dtype: Any = np.float64) -> Handle:
        """A handle on undefined values. Memory comes with the first task, and goes once the
        handle and its views are gone and their tasks are through."""
        return self._own(shape, dtype, zeroed=False)

    def zeros(self, shape: int | Sequence[int], dtype: Any = np.float64) -> Handle:
        """Like `empty`, but full of zeros."""
        return self._own(shape, dtype, zeroed=True)

    # Tasks

    def submit(
        self,
        codelet: Codelet,
        *handles: Handle | Sequence[Handle],
        args: Mapping[str, Any] | None = None,
        priority: int = 0,
        on: str | None = None,
        group: Hashable = None,
        tag: str | None = None,
    ) -> Task:
        """Add a task to the graph and return at once, unless too many are unfinished.

        Args:
            handles: one handle, or a list of handles, for each of the codelet's modes.
            args: keyword arguments for the implementation. They are copied.
            priority: under dmdas, higher runs first.
            on: the kind of device that must run it.
            group: tasks of one group prefer one worker, and are priced together.
            tag: text that the trace keeps with the task.
        """
        job = self._job(codelet, handles, args, priority, on, group, tag)
        self._engine.submit(job)
        return Task(job, self._engine)

    def run(
        self,
        codelet: Codelet,
        *handles: Handle | Sequence[Handle],
        args: Mapping[str, Any] | None = None,
        priority: int = 0,
        on: str | None = None,
        group: Hashable = None,
        tag: str | None = None,
    ) -> Task:
        """`submit` and wait, on the calling thread if the task is ready and a worker is idle."""
        job = self._job(codelet, handles, args, priority, on, group, tag)
        self._engine.run(job)
        task = Task(job, self._engine)
        task.wait()
        return task

    @contextmanager
    def label(self, text: str) -> Iterator[None]:
        """Label, in the trace, the tasks that this thread submits inside the block."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"a label must be text, not {text!r}")
        token = _labels.set({**_labels.get(), self: text})
        try:
            yield
        finally:
            _labels.reset(token)

    def wait(self) -> None:
        """Wait for every task submitted so far. Raises each failure once, one to a call."""
        self._engine.check_usable()
        self._engine.wait_for_all()
        try:
            error = self._failures.popleft().exception()
        except IndexError:
            return
        if self._failures:
            error.add_note(f"{len(self._failures)} more failed: call wait() again for each")
        raise error

    def cancel(self) -> None:
        """Drop every task that has not started, and wait for those that have."""
        self._engine.check_usable()
        self._engine.cancel()
        self._engine.wait_for_all()

    def close(self) -> None:
        """Wait for every task, save the models and end the threads. Raises unseen failures."""
        if unseen := self._lifetime.close():
            error = unseen[0].exception()
            for failure in unseen[1:10]:
                error.add_note(f"also, {failure.message}")
            if len(unseen) > 10:
                error.add_note(f"and {len(unseen) - 10} more")
            raise error

    @property
    def closed(self) -> bool:
        return self._engine.refusal is not None

    def __enter__(self) -> Self:
        self._engine.check_usable()
        _blocks.set((*_blocks.get(), self))
        _entered[self] = threading.get_ident()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        _entered.pop(self, None)
        _blocks.set(tuple(runtime for runtime in _blocks.get() if runtime is not self))
        if error is None:
            self.close()
            return
        if isinstance(error, KeyboardInterrupt) and not self.closed:
            self._engine.cancel()
        for failure in self._lifetime.close()[:10]:
            error.add_note(f"also, {failure.message}")

    def __repr__(self) -> str:
        workers = ", ".join(f"{device.workers} {device.kind}" for device in self.devices)
        return f"<Runtime {workers}, {self.trace.policy}{', closed' * self.closed}>"

    def _job(
        self,
        codelet: Codelet,
        handles: tuple[Any, ...],
        args: Mapping[str, Any] | None,
        priority: int,
        on: str | None,
        group: Hashable,
        tag: str | None,
    ) -> TaskJob:
        engine = self._engine
        engine.check_usable()
        if not isinstance(codelet, Codelet):
            raise ArgumentTypeError(
                f"{codelet!r} is not a codelet: decorate it with @codelet(modes=...)"
            )
        if len(handles) != len(codelet.modes):
            raise ArgumentTypeError(
                f"{codelet!r} takes {len(codelet.modes)} handle(s), not {len(handles)}"
            )

        views, specs = [], []
        for i, handle in enumerate(handles):
            if type(handle) is Handle:
                view = handle._use(self, codelet.modes[i])
                views.append(view)
                specs.append(view.spec)
            else:
                listed = [item._use(self, codelet.modes[i]) for item in handle_list(handle)]
                views += listed
                specs.append(SpecList([view.spec for view in listed]))  # type: ignore[arg-type]

        copied = None if args is None else copy_args(args)
        if type(priority) is not int:
            priority = checks.integer("priority", priority)
        if on is not None and not isinstance(on, str):
            raise ArgumentTypeError(f"on must be a kind of device, such as 'cpu', not {on!r}")
        if group is not None:
            check_group(group)
        if tag is not None and not isinstance(tag, str):
            raise ArgumentTypeError(f"tag must be text, not {tag!r}")
        signature = self._signatures.get(codelet, specs, copied, on)
        label = _labels.get().get(self)
        if self._watched:
            for view, mode in zip(views, signature.modes, strict=True):
                if mode.writes:
                    view.note_write()
        return TaskJob(
            next(engine.ids), views, signature.modes, label, perf_counter(),
            signature, copied, priority, group, tag,
        )  # fmt: skip

    def _own(self, shape: Any, dtype: Any, zeroed: bool) -> Handle:
        self._engine.check_usable()
        lengths = checks.integers("shape", shape, at_least=0)
        try:
            dtype = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError) as error:
            raise ArgumentTypeError(f"dtype={dtype!r}: {error}") from None
        if dtype.hasobject or dtype.shape or not dtype.itemsize:
            raise ArgumentTypeError(f"the runtime cannot allocate dtype {dtype}: register an array")
        if (
            len(lengths) > 64
            or math.prod(filter(None, lengths)) * dtype.itemsize > sys.maxsize // 2
        ):
            raise ArgumentError(f"shape {lengths} is too large for an array")
        return self._handle(Root(next(self._root_ids), lengths, dtype, zeroed=zeroed))

    def _handle(self, root: Root) -> Handle:
        return Handle(Lease(self, root), View(root, Layout.whole(root.shape), root.array))

    def _borrow(self, view: View, mode: Mode) -> AbstractContextManager[None]:
        self._engine.check_usable()
        if mode.writes:
            view.note_write()
        return self._engine.borrow(view, mode, _labels.get().get(self))

    def _wait_for(self, view: View) -> None:
        self._engine.check_usable()
        self._engine.wait_for_data(view, _labels.get().get(self))

    def _release(self, root: Root) -> None:
        if not self.closed:
            self._engine.release(root)


_default: Runtime | None = None
_default_lock = threading.Lock()


def get_runtime() -> Runtime:
    """This thread's innermost `with Runtime()` block, else the default, started on first use."""
    global _default
    if blocks := _blocks.get():
        return blocks[-1]
    with _default_lock:
        if _default is None or _default.closed:
            _default = Runtime()
        return _default


def block_of(thread: int) -> Runtime | None:
    """The innermost `with Runtime()` block of a thread, for code that runs on its behalf."""
    return next((rt for rt, owner in reversed(_entered.copy().items()) if owner == thread), None)


def label_of(runtime: Runtime) -> str | None:
    """The text of this thread's innermost `runtime.label` block."""
    return _labels.get().get(runtime)


def _forget_parents_runtimes() -> None:
    global _default_lock
    _default_lock = threading.Lock()
    _blocks.set(())
    _entered.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_runtimes)
