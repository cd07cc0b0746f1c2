"""`Runtime`: where a program registers data and submits tasks. It checks their arguments, and
hands jobs to its engine."""

import os
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any, Literal, Self

import numpy as np

from startile.runtime import current, dask_arrays, reads
from startile.runtime.arguments import (
    as_ndarray,
    check_operands,
    parse_shape_and_dtype,
)
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import (
    ArgumentTypeError,
    StartileWarning,
    StateError,
)
from startile.runtime.captured import CapturedGraph
from startile.runtime.dask_arrays import is_dask_array
from startile.runtime.data.resident import GpuArray
from startile.runtime.data.root import Root
from startile.runtime.data.unwritten import Unwritten
from startile.runtime.devices import Device, cuda
from startile.runtime.devices.device import SIMULATED
from startile.runtime.engines import watchdog as stalls
from startile.runtime.engines.interrupts import DeferredCtrlC
from startile.runtime.engines.lifetime import Lifetime
from startile.runtime.engines.settings import Settings
from startile.runtime.handle import Handle, lease_of, slabs_of, whole_handle
from startile.runtime.models import Models, Store
from startile.runtime.recording import Recording
from startile.runtime.scheduler.policies import Policy
from startile.runtime.startup import start_engine
from startile.runtime.state import RuntimeState, labels
from startile.runtime.submission import Request, flag_of, make_job, submit_or_record
from startile.runtime.task import Task
from startile.runtime.tasks import builtin
from startile.runtime.tasks.codelet import Codelet


class Runtime:
    """Workers, a scheduling policy, cost models and a trace. Any thread may use it.

    Args:
        cpu: CPU workers. By default, the cores that this process may use.
        devices: more devices, each a `Device` or the name of an installed one. By default, the
            usable GPUs.
        cluster: run the tasks on Dask workers: those of a `distributed.Client`, those of the
            scheduler at an address, or this many processes started on this machine.
        policy: "dmdas", "dmda", "dm", "eager", "lws", "heteroprio" or "random", or an object.
        clock: "wall" measures time. "virtual" advances it by the cost models.
        machine: on the virtual clock, a TOML file that describes the devices.
        compute: on the virtual clock, False skips the implementations.
        memory_limit: a cap on the host's runtime-owned data, in bytes or as text such as "2GiB".
        spill_dir: where the rest goes. By default `home`.
        home: the folder for cost models and compiled kernels. By default $STARTILE_HOME, else
            the user's cache folder. False keeps everything in memory.
        trace_limit: how many of the latest records the trace keeps.
        trace_file: also write the trace here as it grows, whole, whatever `trace_limit` is.
        watchdog: warn when no task has ended for this many seconds. None never does.
        cluster_timeout: the seconds of silence after which a worker or scheduler is given up.
    """

    def __init__(
        self,
        cpu: int | None = None,
        devices: Sequence[Device | str] | None = None,
        cluster: Any = None,
        policy: str | Policy = "dmdas",
        clock: str = "wall",
        machine: str | os.PathLike[str] | None = None,
        compute: bool = True,
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        home: str | os.PathLike[str] | Literal[False] | None = None,
        *,
        trace_limit: int = 100_000,
        trace_file: str | os.PathLike[str] | None = None,
        watchdog: float | None = 60.0,
        cluster_timeout: float = 20.0,
    ) -> None:
        settings = Settings.parse(
            cpu, devices, cluster, policy, clock, machine, compute, memory_limit, spill_dir, home,
            trace_limit, watchdog, cluster_timeout,
        )  # fmt: skip
        self.home: Path | None = settings.home
        self.memory_limit: int | None = settings.limit_bytes
        self.compute: bool = settings.compute

        for device in () if settings.virtual else settings.devices:
            if SIMULATED in device.features:
                warnings.warn(
                    f"on the wall clock, {device.name} is costed at its simulator's speed and not "
                    "the chip's: use clock='virtual' to see what the chip would do",
                    StartileWarning,
                    stacklevel=2,
                )
        models = Models(Store(self.home) if self.home else None, frozen=settings.virtual)
        # Ctrl-C must not fall between starting the threads and arranging for their end.
        with nullcontext() if settings.cluster else DeferredCtrlC():
            self._engine, self.trace = start_engine(settings, models, trace_file)
            self._state = RuntimeState(settings, self._engine)
            self._lifetime = Lifetime(self._engine, models, settings.watchdog_seconds)
            weakref.finalize(self._state, self._lifetime.abandon).atexit = False
        self._failures = self._engine.core.failures.unraised

    @property
    def devices(self) -> tuple[Device, ...]:
        """On a cluster they change as workers come and go."""
        return tuple(self._engine.signatures.devices)

    @property
    def client(self) -> Any:
        """The `distributed.Client` of its cluster, or None."""
        cluster = self._state.cluster
        return cluster.connection.client if cluster else None

    # Data

    def register(self, array: Any) -> Handle:
        """A handle on `array`, with no copy. Leave the array alone while tasks may use it.

        A CuPy array or CUDA tensor stays on its GPU, and tasks follow its stream's work so far.
        A `dask.array` is computed now: on the cluster if there is one, else into this process.
        Tasks that write its handle do not change it.
        """
        self._engine.check_usable()
        if type(array) is not np.ndarray and is_dask_array(array):
            return dask_arrays.register(self, self._state, array)
        on_gpu = None if isinstance(array, np.ndarray) else GpuArray.of(array)
        view = as_ndarray(array) if on_gpu is None else on_gpu.phantom
        if view.dtype.hasobject and self._state.cluster:
            raise ArgumentTypeError("an array of Python objects cannot be sent to a cluster")
        root = Root(next(self._engine.root_ids), view.shape, view.dtype, view)
        if on_gpu is not None and view.size:
            root.residence = cuda.residence_of(on_gpu, self._state.settings.devices)
            self._state.on_gpus.add(root)
        self._state.registrations.add(root, view)
        return whole_handle(self, self._state, root)

    def empty(self, shape: int | Sequence[int], dtype: Any = np.float64) -> Handle:
        """A handle with no values yet: reading an element before it is written raises. Memory
        comes with the first task, and goes once the handle's views and their tasks are gone."""
        self._engine.check_usable()
        return self._own(*parse_shape_and_dtype(shape, dtype), None)

    def zeros(self, shape: int | Sequence[int], dtype: Any = np.float64) -> Handle:
        """Like `empty`, but full of zeros."""
        self._engine.check_usable()
        lengths, dtype = parse_shape_and_dtype(shape, dtype)
        return self._own(lengths, dtype, np.zeros((), dtype))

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
        why_not: Mapping[Device, str] | None = None,
        after: Sequence[Task] | None = None,
    ) -> Task:
        """Add a task to the graph and return at once, unless too many are unfinished.

        Args:
            handles: one handle, or a list of handles, for each of the codelet's modes.
            args: keyword arguments for the implementation. They are copied.
            priority: under dmdas, higher runs first.
            on: what must run it: a kind of device, or a worker, a device or a node by name.
            group: tasks of one group prefer one worker, and are priced together. On a cluster they
                keep to one.
            tag: text that the trace keeps with the task.
            why_not: for devices that cannot run it, the reasons that the trace is to give.
            after: tasks that must end first. If one of them fails, this one is skipped.
        """
        state, engine = self._state, self._engine
        engine.check_usable()
        if type(codelet) is not Codelet or len(handles) != len(codelet.modes):
            check_operands(codelet, handles)
        if codelet.reduces or state.recordings:
            request = Request(codelet, handles, args, priority, on, group, tag, why_not, after)
            return submit_or_record(self._state, request, self._own)
        job = make_job(
            state, engine.ids, codelet, handles, args, priority, on, group, tag, why_not, after
        )
        if accesses := reads.accesses_of(job):
            reads.check(accesses)
            engine.submit(job)
            reads.note_writes(accesses)
        else:
            engine.submit(job)
        return Task(job, engine)

    def run(
        self,
        codelet: Codelet,
        *handles: Handle | Sequence[Handle],
        args: Mapping[str, Any] | None = None,
        priority: int = 0,
        on: str | None = None,
        group: Hashable = None,
        tag: str | None = None,
        why_not: Mapping[Device, str] | None = None,
        after: Sequence[Task] | None = None,
    ) -> Task:
        """`submit` and wait, on the calling thread if the task is ready and a worker is idle."""
        self._state.check_may_wait()
        check_operands(codelet, handles)
        request = Request(codelet, handles, args, priority, on, group, tag, why_not, after)
        if codelet.reduces:
            task = submit_or_record(self._state, request, self._own)
        else:
            job = make_job(self._state, self._engine.ids, *request)
            reads.check(accesses := reads.accesses_of(job))
            self._engine.run(job)
            reads.note_writes(accesses)
            task = Task(job, self._engine)
        task.wait()
        return task

    @contextmanager
    def capture(self) -> Iterator[CapturedGraph]:
        """Record, and do not run, the tasks that this thread submits inside the block."""
        self._engine.check_usable()
        if self._state.recording() is not None:
            raise StateError("this thread is already inside capture()")
        thread, recording = get_ident(), Recording()
        self._state.recordings[thread] = recording
        try:
            yield CapturedGraph(self._state, recording, partial(flag_of, self._state, recording))
            recording.finish()
        finally:
            del self._state.recordings[thread]

    @contextmanager
    def label(self, text: str) -> Iterator[None]:
        """Label, in the trace, the tasks that this thread submits inside the block."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"a label must be text, not {shown(text)}")
        outer = labels.get()
        try:
            labels.set({**outer, self._state: text})
            yield
        finally:
            labels.set(outer)

    def wait(self) -> None:
        """Wait for every task submitted so far, and bring the registered arrays up to date.
        Raises each failure once, one to a call."""
        self._state.check_may_wait()
        self._engine.wait_for_all()
        try:
            error = self._failures.popleft().exception()
        except IndexError:
            return
        if self._failures:
            error.add_note(f"{len(self._failures)} more failed: call wait() again for each")
        raise error

    def status(self) -> str:
        """In words: what is running, and what each unfinished task or thread waits for."""
        return "the runtime is closed" if self.closed else stalls.report(self._engine)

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
        current.enter(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        current.leave(self)
        if error is None:
            self.close()
            return
        if isinstance(error, KeyboardInterrupt) and not self.closed:
            self._engine.cancel()
        for failure in self._lifetime.close()[:10]:
            error.add_note(f"also, {failure.message}")

    def __repr__(self) -> str:
        kinds = Counter(device.kind for device in self.devices for _ in range(device.workers))
        workers = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        return f"<Runtime {workers}, {self.trace.policy}{', closed' * self.closed}>"

    def _own(self, shape: tuple[int, ...], dtype: Any, initial: np.ndarray | None) -> Handle:
        recording = self._state.recording()
        root = self._state.new_root(shape, dtype, initial)
        if initial is None and self.compute and root.size:
            root.unwritten = Unwritten(shape)
        handle = whole_handle(self, self._state, root)
        if recording is not None:
            recording.created(lease_of(handle))
        if recording is not None and initial is not None:  # Each run starts from that value.
            for key in slabs_of(handle):
                self.submit(builtin.fill, handle[key], args={"value": initial.tobytes()})
        return handle


def state_of(runtime: Runtime) -> RuntimeState:
    return runtime._state
