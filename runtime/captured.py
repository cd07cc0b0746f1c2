"""`CapturedGraph`: running a recording, in the executor where it can be and otherwise as jobs."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from startile.runtime import reads
from startile.runtime.arguments import copy_args
from startile.runtime.base import checks
from startile.runtime.base.errors import ArgumentError, StateError, TaskError
from startile.runtime.base.modes import READ, WRITE
from startile.runtime.data.root import View
from startile.runtime.engines.interrupts import uninterrupted
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.frames import NotCompilable
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.lowering import why_in_python
from startile.runtime.graphs.replay import Replayer
from startile.runtime.graphs.submit import Progress, Remainder, submit
from startile.runtime.recording import Recording, RunHook
from startile.runtime.state import RuntimeState

if TYPE_CHECKING:
    from startile.runtime.cluster.replay.replayer import ClusterReplayer

    AnyReplayer = Replayer | ClusterReplayer


class _Hooks:
    """The hooks of one run. Each is noted before it starts, since Ctrl-C may come at any point."""

    def __init__(self, hooks: list[RunHook]) -> None:
        self._hooks, self._to_end, self.has_succeeded = hooks, ExitStack(), False
        # In one order, whichever graph takes them.
        self._locks = sorted({hook.lock for hook in hooks if hook.lock is not None}, key=id)

    def begin(self) -> None:
        for lock in self._locks:
            lock.acquire()
        for hook in self._hooks:
            self._to_end.callback(self._end, hook)
            hook.begin()

    def end(self) -> None:
        """It may be called again."""
        try:
            uninterrupted(self._to_end.close)
        finally:
            for lock in self._locks:
                with suppress(RuntimeError):  # It was never taken, or has been released.
                    lock.release()

    def _end(self, hook: RunHook) -> None:
        hook.end(self.has_succeeded)


class CapturedGraph:
    """What `Runtime.capture` gives. Threads that run one graph take turns."""

    def __init__(
        self, state: RuntimeState, recording: Recording, flag: Callable[[Any], View]
    ) -> None:
        """`flag` checks the handle that is given as `until`, and returns its view."""
        self._state, self._recording, self._flag = state, recording, flag
        self._replayer: AnyReplayer | str | None = None
        """Or why there is none."""
        self._lock = threading.RLock()
        self._hands_back = state.moves_data and state.cluster is None
        """Whether a run brings registered arrays up to date. A cluster's stay on its workers."""

    def __len__(self) -> int:
        return self._recording.tasks

    def __bool__(self) -> bool:
        return True

    @property
    def compiled(self) -> bool:
        """Whether `run` needs no Python between tasks. The first to ask waits for the compiler."""
        return self.why_not_compiled is None

    @property
    def why_not_compiled(self) -> str | None:
        replayer = self._compile()
        return replayer if isinstance(replayer, str) else replayer.why_not_compiled

    def run(self, times: int = 1, until: Any = None) -> int:
        """Run the tasks on the handles' current contents, and wait for them. Raises the first
        failure among them.

        It does so up to `times` times, and returns how often. It stops early once `until`, a handle
        of one element that the graph writes, is true after a run.
        """
        self._state.check_may_wait()
        if type(times) is not int or times < 0:
            times = checks.integer("times", times, 0)
        failures, runs, is_over = self._state.engine.core.failures, 0, False
        with self._lock:
            replayer, flag = self._compile(), None if until is None else self._flag(until)
            cancellations = failures.cancellations
            while runs < times and not is_over:
                if runs and failures.cancellations != cancellations:
                    raise TaskError(f"the run was cancelled after {runs:,} of {times:,} times")
                if self._recording.hooks:
                    more, is_over = self._run_with_hooks(replayer, flag)
                else:
                    more, is_over = self._run(replayer, times - runs, flag)
                runs += more
        return runs

    def _run_with_hooks(
        self, replayer: "AnyReplayer | str", until: View | None
    ) -> tuple[int, bool]:
        hooks = _Hooks(self._recording.hooks)
        try:
            hooks.begin()
            outcome = self._run(replayer, 1, until)
            hooks.has_succeeded = True
            hooks.end()
        except BaseException:
            hooks.end()
            raise
        return outcome

    def _run(
        self, replayer: "AnyReplayer | str", times: int, until: View | None
    ) -> tuple[int, bool]:
        """Do some of the runs. Returns how many, and whether `until` is then true."""
        state, recording, label = self._state, self._recording, self._state.label()
        self._check_data()
        if recording.accesses:  # What is written stays so, and one check is enough.
            reads.check_in_order(recording.accesses)
            reads.note_writes(recording.accesses)
            recording.accesses.clear()
        self._tell_watches()
        runs, left, is_over = (
            Progress(0, Remainder())
            if isinstance(replayer, str)
            else replayer.run(label, times, until)
        )
        if left is None:
            if self._hands_back:
                state.engine.wait([], takes_all_back=True)
            return runs, is_over
        self._submit(left, label)
        if until is not None:
            with state.borrow(until, READ) as flag:
                is_over = bool(flag)
        return runs + 1, is_over

    def __repr__(self) -> str:
        return f"<CapturedGraph of {len(self)} tasks>"

    @property
    def _graph(self) -> TaskGraph:
        if self._recording.graph is None:
            raise StateError("this graph's capture() block has not ended, or ended with an error")
        return self._recording.graph

    def _compile(self) -> "AnyReplayer | str":
        graph = self._graph
        with self._lock:
            if self._replayer is None:
                self._check_data()
                self._replayer = self._obstacle(graph) or self._new_replayer(graph)
            return self._replayer

    def _obstacle(self, graph: TaskGraph) -> str | None:
        """Why the graph must be submitted, if that can be seen without compiling anything."""
        state = self._state
        if not graph.tasks:
            return "it has no tasks"
        for task in graph.tasks:
            if task.signature.pinned is not None:
                return f"{task.signature.codelet.name} is pinned to one thread"
        if state.cluster is not None:
            return None
        if not isinstance(state.engine, ThreadEngine):
            return "the clock is virtual"
        if state.settings.limit_bytes is not None:
            return "the runtime has a memory_limit"
        if any(root.residence for root in self._recording.leases):
            return "it uses an array that is on a GPU"
        for signature in dict.fromkeys(task.signature for task in graph.tasks):
            name, options = signature.codelet.name, signature.options
            if any(option.device is not state.settings.cpu for option in options):
                return f"{name} can run on a device other than the CPU"
            if reason := why_in_python(signature):
                return reason
        return None

    def _new_replayer(self, graph: TaskGraph) -> "AnyReplayer | str":
        if (cluster := self._state.cluster) is not None:
            from startile.runtime.cluster.replay.replayer import ClusterReplayer  # Dask is slow.

            return ClusterReplayer(graph, self._recording.views, cluster)
        engine, cpu = self._state.engine, self._state.settings.cpu
        assert isinstance(engine, ThreadEngine)
        assert cpu is not None
        try:
            return Replayer(graph, self._recording.views, engine, cpu)
        except NotCompilable as obstacle:
            return str(obstacle)

    def _check_data(self) -> None:
        recording = self._recording
        for root, lease in recording.leases.items():
            if not root.referenced or root.shared:
                mode = WRITE if root in recording.written else READ
                if objection := lease.objection(mode):
                    raise ArgumentError(f"the graph's {root.dtype}{list(root.shape)} {objection}")

    def _tell_watches(self) -> None:
        if self._state.is_watched:
            for root, views in self._recording.written.items():
                for view in views if root.watches else ():
                    view.note_write()

    def _submit(self, left: Remainder, label: str | None) -> None:
        engine = self._state.engine
        jobs = submit(self._graph, self._recording.views, engine, label, left, copy_args)
        if left.interruption is not None:
            raise left.interruption
        engine.wait(jobs, takes_all_back=self._hands_back)
        for job in jobs:
            job.raise_failure()
