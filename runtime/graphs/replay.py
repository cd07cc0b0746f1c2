"""Running a captured graph in the executor, in order with all other uses of its data."""

from collections.abc import Sequence

from startile.runtime.base.modes import READ, READ_WRITE, SCRATCH, Mode
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import View
from startile.runtime.devices import Device
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.compiled import CompiledGraph
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.run import GraphRun, RepeatedRun
from startile.runtime.graphs.submit import Progress, Remainder
from startile.runtime.memory.needs import Needs

BEFORE, AFTER = Mode("r", reads=False, writes=False), Mode("rw", reads=False, writes=True)
"""These order a run like the real modes, and leave spoiled data to it."""

_WORTH_PLANNING_SECONDS = 200e-6
"""With tasks this long on average, the first run's timings are worth a second plan."""
_MOST_LOGGED_TASKS = 1 << 16
"""Repeated runs return to Python, which empties their log, after so many tasks."""


class Replayer:
    """Raises `NotCompilable` if the executor cannot call some task's implementation."""

    why_not_compiled: str | None = None

    def __init__(
        self, graph: TaskGraph, views: Sequence[View], engine: ThreadEngine, cpu: Device
    ) -> None:
        self._compiled, self._engine = CompiledGraph(graph, engine, cpu, views), engine
        uses = uses_of(graph, views, whole_roots=engine.core.topology is not None)
        self._views, self._modes = [*uses], [*uses.values()]
        self._roots = {view.root for view in uses}
        self._is_tuned = cpu.workers == 1
        self._most_runs = max(1, _MOST_LOGGED_TASKS // len(graph.tasks))

    def run(self, label: str | None, times: int, until: View | None) -> Progress:
        engine, core, needs = self._engine, self._engine.core, None
        if core.topology is not None:
            modes = [READ_WRITE if mode.writes else READ for mode in self._modes]
            needs = Needs.of(self._views, modes, core.topology)
        times = min(times, self._most_runs) if self._is_tuned else 1
        interruption, is_over = None, False
        with engine.borrow(self._views, self._modes, label, needs, core.take_over):
            if core.graph.ever_spoiled and any(root.spoilage for root in self._roots):
                return Progress(0, Remainder())
            flag = None if until is None else until.ndarray(READ)
            compiled = self._compiled
            run = (
                RepeatedRun(compiled, label, times, flag)
                if times > 1
                else GraphRun(compiled, label)
            )
            try:
                run.execute()
                is_over = flag is not None and bool(flag)
            except BaseException as error:
                interruption = error
        runs = len(run.logs) if isinstance(run, RepeatedRun) else 1
        if run.failure is not None or interruption is not None:
            return Progress(runs - 1, self._remainder(run, interruption))
        if not self._is_tuned:
            self._is_tuned = True
            if (seconds := run.seconds()).mean() > _WORTH_PLANNING_SECONDS:
                self._compiled.plan(seconds.tolist())
        return Progress(runs, None, is_over)

    def _remainder(self, run: GraphRun, interruption: BaseException | None) -> Remainder:
        compiled, first_id = self._compiled, None if run.first_id < 0 else run.first_id
        left = Remainder(first_id, frozenset(run.done()), run.errors, interruption=interruption)
        if interruption is not None or not run.errors:
            left.cancellation = self._engine.core.failures.cancellation()
        arena = compiled.lowering.buffer
        for slot, users in compiled.graph.users_of_temporaries().items():
            if arena is not None and not left.done.isdisjoint(users):
                start = compiled.arena.offsets[slot]
                left.contents[slot] = arena[start : start + compiled.graph.slots[slot].nbytes]
        return left


def uses_of(graph: TaskGraph, views: Sequence[View], whole_roots: bool) -> dict[View, Mode]:
    """The views that a run borrows, and how. Where data moves between memory nodes they are
    `whole_roots`, since bringing each view home would take too long."""
    found: dict[tuple[object, ...], View] = {}
    for task in graph.tasks:
        for n, mode in zip(task.operands, task.signature.modes, strict=True):
            if mode is not SCRATCH and not graph.slots[graph.operands[n].slot].is_temporary:
                found[views[n].root, views[n].layout, mode.writes] = views[n]
    if not whole_roots:
        written = {view for (*_, writes), view in found.items() if writes}
        return {view: AFTER if view in written else BEFORE for view in found.values()}
    roots = {view.root: BEFORE for view in found.values()}
    roots |= {view.root: AFTER for (*_, writes), view in found.items() if writes}
    return {View(root, Layout.whole(root.shape), root.array): how for root, how in roots.items()}
