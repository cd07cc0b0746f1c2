"""`ClusterReplayer`: a captured graph's runs, in *rounds* that are each one collective.

A round has as many runs as take a second or two. That bounds what a lost worker can undo, and the
logs. Between rounds the graph is planned again if the workers or its tasks' durations have changed.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from startile.runtime.base.errors import ArgumentError
from startile.runtime.base.modes import READ, SCRATCH
from startile.runtime.cluster.collective import Answer, collective
from startile.runtime.cluster.engine import ClusterEngine
from startile.runtime.cluster.program import PartFailed
from startile.runtime.cluster.replay.dataflow import Dataflow
from startile.runtime.cluster.replay.partition import partition
from startile.runtime.cluster.replay.plan import ReplayPlan
from startile.runtime.cluster.replay.report import Reporter
from startile.runtime.cluster.replica_map import ReplicaMap, Use
from startile.runtime.cluster.submit import unpickle_error
from startile.runtime.cluster.worker_state import RemoteDevice, signatures_for
from startile.runtime.data.root import View
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.lowering import why_in_python
from startile.runtime.graphs.replay import uses_of
from startile.runtime.graphs.submit import Progress, Remainder
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.signature import Signature

_ROUND_SECONDS = 2.0
_MOST_LOGGED_TASKS = 1 << 19
_LEAST_TASK_SECONDS = 1e-7
_MOST_REVISIONS = 3
"""How often one set of workers is planned for again, because durations were not as predicted."""


class _Obstacle(Exception):
    """Says why the graph must be submitted."""


class ClusterReplayer:
    def __init__(self, graph: TaskGraph, views: Sequence[View], engine: ClusterEngine) -> None:
        self._graph, self._views, self._engine = graph, views, engine
        self._borrowed = uses_of(graph, views, whole_roots=True)
        self._root_ids = [0] * len(graph.slots)
        for operand, view in zip(graph.operands, views, strict=True):
            self._root_ids[operand.slot] = view.root.identity[0]
        self._plan: tuple[ReplayPlan, Reporter] | str | None = None
        """Or why there can be none."""
        self._devices: tuple[RemoteDevice, ...] = ()
        self._until: View | None = None
        """The plan is for these workers, and follows this flag if there is one."""
        self._seconds: Sequence[float] | None = None
        """Each task's duration, as measured in the last round that it was planned after."""
        self._planned_seconds, self._revisions, self._is_outdated = 0.0, 0, False
        self._seconds_a_run: float | None = None
        signatures = dict.fromkeys([task.signature for task in graph.tasks])
        self._why_in_python = next(filter(None, map(why_in_python, signatures)), None)

    @property
    def why_not_compiled(self) -> str | None:
        plan = self._current_plan(self._until)
        return plan if isinstance(plan, str) else self._why_in_python

    def run(self, label: str | None, times: int, until: View | None) -> Progress:
        engine, failed = self._engine, None
        with collective(engine, [*self._borrowed], [*self._borrowed.values()], label) as turn:
            if turn.has_spoiled_data or isinstance(plan := self._current_plan(until), str):
                return Progress(0, Remainder())
            fitting = int(_ROUND_SECONDS / (self._seconds_a_run or _ROUND_SECONDS))
            times = max(1, min(times, fitting, _MOST_LOGGED_TASKS // len(self._graph.tasks)))
            context = engine.run_specs.contexts.dumps(task_context())
            # A round that fails has no effect. So the runs before the failure are done again, and
            # the core does the run that fails, which spoils what the failure must.
            while times:
                try:
                    answers = turn.run(plan[0].parts(engine.run_specs, (times, context)))
                except PartFailed as failure:
                    _, *details = failure.args
                    times, failed = (details[0], details[1:]) if details else (0, None)
                else:
                    runs, is_over = len(answers[0].value.logs), answers[0].value.is_over
                    engine.atomically(partial(self._report, plan[1], answers, label))
                    if failed is None or is_over:
                        return Progress(runs, None, is_over)
                    break
        if failed is None:
            return Progress(0, Remainder())
        task, pickled = failed
        error = unpickle_error(pickled, plan[0].schedule.devices[task])
        return Progress(times, Remainder(errors={task: error}))

    def _report(self, reporter: Reporter, answers: list[Answer], label: str | None) -> None:
        seconds = reporter.report(answers, label).clip(_LEAST_TASK_SECONDS)
        reasons = [answer.value.why_not_compiled for answer in answers]
        self._why_in_python = next(filter(None, reasons), None)
        self._seconds_a_run = max(
            [answer.value.seconds / len(answer.value.logs) for answer in answers]
        )
        is_as_planned = 0.75 < seconds.sum() / self._planned_seconds < 1.33
        if not is_as_planned and self._revisions < _MOST_REVISIONS:
            self._seconds, self._revisions, self._is_outdated = (
                seconds.tolist(),
                self._revisions + 1,
                True,
            )

    def _current_plan(self, until: View | None) -> tuple[ReplayPlan, Reporter] | str:
        engine = self._engine
        engine.atomically(engine.take_events)
        devices, known = engine.present, self._until
        has_flag = (until and until.region) == (known and known.region)
        if devices != self._devices or not has_flag:
            self._plan, self._revisions = None, 0
        if self._plan is None or self._is_outdated:
            self._devices, self._until, self._is_outdated = devices, until, False
            try:
                self._plan = self._new_plan()
            except _Obstacle as obstacle:
                self._plan = str(obstacle)
        return self._plan

    def _new_plan(self) -> tuple[ReplayPlan, Reporter]:
        engine, graph = self._engine, self._signed()
        able = {x: _able(x) for x in {task.signature for task in graph.tasks}}
        shared = {devices: devices for devices in able.values()}
        seconds = self._seconds or [max(x, _LEAST_TASK_SECONDS) for x in graph.predicted_seconds()]
        self._planned_seconds = sum(seconds)
        found: list[Any] = []
        engine.atomically(lambda: found.extend(self._uses()))
        uses, temporaries, until = found
        flow = Dataflow([[*filter(None, its)] for its in uses], temporaries)
        groups, held = [task.group for task in graph.tasks], list[Any]()
        engine.atomically(lambda: held.extend(flow.held_inputs()))
        schedule = partition(
            flow, seconds, groups, [shared[able[x.signature]] for x in graph.tasks], held
        )
        if isinstance(self._plan, tuple) and self._plan[0].schedule.devices == schedule.devices:
            return self._plan  # The workers have it already.
        plan = ReplayPlan(graph, self._views, uses, flow, schedule, until)
        if (misfit := plan.misfit) is not None:
            raise _Obstacle(misfit)
        hosts = {device.ws for device in schedule.devices}
        weakref.finalize(plan, engine.forget_parts, plan.name, hosts).atexit = False
        return plan, Reporter(plan, self._root_ids, engine)

    def _signed(self) -> TaskGraph:
        """The graph, with signatures for the present workers."""
        if not self._devices:
            raise _Obstacle("the cluster has no worker")
        signatures, tasks = signatures_for(self._devices, self._engine.models), []
        known: dict[Signature, Signature] = {}
        for task in self._graph.tasks:
            if task.after:
                raise _Obstacle(f"{task.signature.codelet.name} has after=, which the client keeps")
            if task.signature not in known:
                views = [self._views[n] for n in task.operands]
                try:
                    known[task.signature] = signatures.again(task.signature, views, task.args)
                except ArgumentError as error:
                    raise _Obstacle(str(error)) from None
            tasks.append(task._replace(signature=known[task.signature]))
        return self._graph._replace(tasks=tasks)

    def _uses(self) -> tuple[list[list[Use | None]], set[ReplicaMap], tuple[View, Use] | None]:
        """Each task's uses, the replica maps that stand for temporaries, and the use of the flag.
        No other thread may be in the core."""
        graph, replica_maps = self._graph, self._engine.placement.replica_maps
        temporaries: dict[int, ReplicaMap] = {}

        def use(operand: int, mode: Any) -> Use | None:
            view, slot = self._views[operand], graph.operands[operand].slot
            if mode is SCRATCH or not view.layout.size:
                return None
            if graph.slots[slot].is_temporary and slot not in temporaries:
                temporaries[slot] = ReplicaMap(view.root, view.layout)
            return (temporaries.get(slot) or replica_maps.get(view)).use(view.layout, mode)

        uses = [[*map(use, task.operands, task.signature.modes)] for task in graph.tasks]
        flag = self._until
        until = None if flag is None else (flag, replica_maps.get(flag).use(flag.layout, READ))
        return uses, {*temporaries.values()}, until


def _able(signature: Signature) -> tuple[RemoteDevice, ...]:
    devices: Any = tuple(dict.fromkeys([option.device for option in signature.options]))
    if any(device.index for device in devices):
        raise _Obstacle(f"{signature.codelet.name} can run on a device other than the CPU")
    return devices  # type: ignore[no-any-return]
