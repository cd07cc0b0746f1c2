"""`CapturedGraph`: running a recording, in the executor where it can be and otherwise as jobs."""

import threading
from contextlib import ExitStack, suppress

from startile.runtime import reads
from startile.runtime.arguments import copy_args
from startile.runtime.base.errors import ArgumentError, StateError
from startile.runtime.base.modes import READ, WRITE
from startile.runtime.engines.interrupts import uninterrupted
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.frames import NotCompilable
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.lowering import is_native
from startile.runtime.graphs.replay import Replayer
from startile.runtime.graphs.submit import Remainder, submit
from startile.runtime.recording import Recording, RunHook
from startile.runtime.state import RuntimeState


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

    def __init__(self, state: RuntimeState, recording: Recording) -> None:
        self._state, self._recording = state, recording
        self._replayer: Replayer | str | None = None
        """Or why there is none."""
        self._lock = threading.RLock()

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
        return replayer if isinstance(replayer, str) else None

    def run(self) -> None:
        """Run the tasks on the handles' current contents, and wait for them. Raises the first
        failure among them."""
        self._state.check_may_wait()
        with self._lock:
            replayer = self._compile()
            if not self._recording.hooks:
                self._run(replayer)
                return
            hooks = _Hooks(self._recording.hooks)
            try:
                hooks.begin()
                self._run(replayer)
                hooks.has_succeeded = True
                hooks.end()
            except BaseException:
                hooks.end()
                raise

    def _run(self, replayer: Replayer | str) -> None:
        state, recording, label = self._state, self._recording, self._state.label()
        self._check_data()
        if recording.accesses:  # What is written stays so, and one check is enough.
            reads.check_in_order(recording.accesses)
            reads.note_writes(recording.accesses)
            recording.accesses.clear()
        self._tell_watches()
        left = Remainder() if isinstance(replayer, str) else replayer.run(label)
        if left is not None:
            self._submit(left, label)
        elif state.moves_data:
            state.engine.wait([], takes_all_back=True)

    def __repr__(self) -> str:
        return f"<CapturedGraph of {len(self)} tasks>"

    @property
    def _graph(self) -> TaskGraph:
        if self._recording.graph is None:
            raise StateError("this graph's capture() block has not ended, or ended with an error")
        return self._recording.graph

    def _compile(self) -> Replayer | str:
        graph = self._graph
        with self._lock:
            if self._replayer is None:
                self._check_data()
                self._replayer = self._obstacle(graph) or self._new_replayer(graph)
            return self._replayer

    def _obstacle(self, graph: TaskGraph) -> str | None:
        """Why the executor cannot run the graph, if that can be seen without compiling anything."""
        state = self._state
        if state.cluster is not None:
            return "the runtime has a cluster"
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
            implementations = [option.implementation for option in options]
            if not any(x.compiles or is_native(signature, x.function) for x in implementations):
                return f"{name} is not a Numba function"
        return None if graph.tasks else "it has no tasks"

    def _new_replayer(self, graph: TaskGraph) -> Replayer | str:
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
        engine.wait(jobs, takes_all_back=self._state.moves_data)
        for job in jobs:
            job.raise_failure()
