"""A graph's plan for one set of workers: each one's part, ready to be bound to the data."""

import pickle
import uuid
from collections.abc import Sequence
from typing import Any

from startile.runtime.base.modes import COMMUTE, READ_WRITE
from startile.runtime.cluster.batch import Region, buffers_of, pattern_of
from startile.runtime.cluster.parts import Part
from startile.runtime.cluster.replay import segments
from startile.runtime.cluster.replay.dataflow import Dataflow
from startile.runtime.cluster.replay.part import Pieces, ReplayPart, Step
from startile.runtime.cluster.replay.partition import Schedule
from startile.runtime.cluster.replica_map import ReplicaMap, Use
from startile.runtime.cluster.run_spec import Function, RunSpecs, packed_args
from startile.runtime.cluster.worker_state import RemoteDevice
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.boxmap import BoxMap
from startile.runtime.data.root import View
from startile.runtime.graphs.graph import TaskGraph
from startile.runtime.graphs.lowering import is_native
from startile.runtime.tasks.option import Option
from startile.runtime.tasks.signature import Signature


class ReplayPlan:
    def __init__(
        self,
        graph: TaskGraph,
        views: Sequence[View],
        uses: Sequence[Sequence[Use | None]],
        flow: Dataflow,
        schedule: Schedule,
        until: tuple[View, Use] | None,
    ) -> None:
        """`uses` has one for each operand of each task."""
        self.graph, self.schedule, self._flow = graph, schedule, flow
        self.name = uuid.uuid4().hex
        self._views, self._uses, self._until = views, uses, until
        self.segments = segments.cut(flow, schedule, until and until[1])
        self._ranks = {device: rank for rank, device in enumerate(self.segments)}
        options = {pair: _option(*pair) for pair in {*self._placed()}}
        self.options = [options[pair] for pair in self._placed()]
        """Each task's."""
        self._functions: list[list[tuple[Signature, Option]]] = []
        self._parts = [*map(self._part, self.segments)]

    @property
    def misfit(self) -> str | None:
        """Why some worker cannot hold its part."""
        for part in self._parts:
            if (nbytes := sum([x.nbytes for x in part.buffers])) > part.device.ws.capacity_bytes:
                return f"{part.device.ws.name} has no room to keep the {nbytes:,} bytes of its part"
        return None

    def parts(self, run_specs: RunSpecs, args: Any) -> list[Part]:
        """With the codelets as they are now."""
        parts = []
        for part, used in zip(self._parts, self._functions, strict=True):
            own: Any = [run_specs.functions_of(x)[option.implementation] for x, option in used]
            parts.append(part._replace(functions=[*part.functions, *own], args=args))
        return parts

    def _placed(self) -> list[tuple[Signature, RemoteDevice]]:
        return [*zip([x.signature for x in self.graph.tasks], self.schedule.devices, strict=True)]

    def _part(self, device: RemoteDevice) -> Part:
        flow, own = self._flow, self.segments[device]
        tasks = [task for segment in own for task in segment.tasks]
        regions = [use[:2] for task in tasks for use in flow.uses[task]]
        regions += [self._until[1][:2]] if self._until else []
        # Any may be written by a message, so all that overlap share a buffer.
        buffers, buffer_of = buffers_of(dict.fromkeys(regions, True))
        changed = {
            use.replica_map.root.identity[0] for uses in flow.uses for use in uses if use.writes
        }
        buffers = [buffer._replace(is_written=buffer.root in changed) for buffer in buffers]
        views: dict[tuple[int | None, Any, Any], int] = {}
        patterns: dict[tuple[Signature, Option], int] = {}

        def view(given: View, use: Use | None) -> int:
            key = use and buffer_of[use[:2]], given.layout, given.root.dtype
            return views.setdefault(key, len(views))

        def step(n: int) -> Step:
            task = self.graph.tasks[n]
            used = [*map(view, [self._views[x] for x in task.operands], self._uses[n])]
            pattern = patterns.setdefault((task.signature, self.options[n]), len(patterns))
            return Step(n, pattern, used, packed_args(task.args))

        def written(task: int, replica_map: ReplicaMap, box: Box) -> int:
            """The buffer in which one of this worker's tasks has written the box."""
            uses = (x for x in flow.uses[task] if x.writes and x.replica_map is replica_map)
            return buffer_of[next(x for x in uses if boxes.meet(x.box, box))[:2]]

        def sent(message: segments.Message) -> Pieces:
            pieces = [(written(n, use.replica_map, box), box) for n, use, box in message.pieces]
            return self._ranks[message.target], pieces

        def received(message: segments.Message) -> Pieces:
            pieces = [(buffer_of[use[:2]], box) for _, use, box in message.pieces]
            return self._ranks[message.source], pieces

        listed = [
            ([*map(received, x.receives)], [*map(step, sorted(x.tasks))], [*map(sent, x.sends)])
            for x in own
        ]
        until = self._until and view(*self._until)
        described = [pattern_of(signature, _modes(signature)) for signature, _ in patterns]
        function = ReplayPart((self.name, len(self._functions)), [*views], described, listed, until)
        self._functions.append([*patterns])
        reads, writes = _Regions(), _Regions()
        for task in tasks:
            for read in flow.reads[task]:
                if read.is_carried:
                    reads.add(read.use.replica_map, read.box, buffer_of[read.use[:2]])
        for replica_map, box, task in flow.outputs:
            if self.schedule.devices[task] is device:
                writes.add(replica_map, box, written(task, replica_map, box))
        pins = frozenset([x.on for x, _ in patterns if x.on is not None])
        code = [Function.of(pickle.dumps(function), is_reused=True)]
        return Part(device, code, None, buffers, reads.joined(), writes.joined(), pins)


class _Regions:
    """Boxes of buffers. Those that touch are joined, so that few have to be looked up."""

    def __init__(self) -> None:
        self._buffers: dict[ReplicaMap, BoxMap[int | None]] = {}

    def add(self, replica_map: ReplicaMap, box: Box, buffer: int) -> None:
        if replica_map not in self._buffers:
            self._buffers[replica_map] = BoxMap(boxes.lengths(replica_map.whole), None)
        self._buffers[replica_map].put(box, buffer)

    def joined(self) -> dict[Region, int]:
        return {
            (replica_map, box): buffer
            for replica_map, buffers in self._buffers.items()
            for box, buffer in buffers.items(replica_map.whole)
            if buffer is not None
        }


def _modes(signature: Signature) -> list[Any]:
    return [READ_WRITE if mode is COMMUTE else mode for mode in signature.modes]


def _option(signature: Signature, device: RemoteDevice) -> Option:
    """The quickest that the executor can call, or else the quickest."""

    def cost(option: Option) -> tuple[bool, float]:
        implementation = option.implementation
        is_compiled = implementation.compiles or is_native(signature, implementation.function)
        return not is_compiled, option.predict()[0] or 0.0

    return min([option for option in signature.options if option.device is device], key=cost)
