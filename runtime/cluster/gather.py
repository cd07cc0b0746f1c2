"""Bringing boxes of versions to a worker, or to the client, with as few Dask keys as will do.

Dask moves whole keys. So the boxes that a worker lacks are first copied, on each worker that has
some, into one new key: an *extract*. The keys that they came from are then never moved, and stay
where the planner expects them.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from startile.runtime.cluster import agent
from startile.runtime.cluster.program import BatchResult, Slot, Value, compact
from startile.runtime.cluster.transport import Key, RetryableError, Transport
from startile.runtime.cluster.versions import Load, Location, Version
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.data.boxes import Box
from startile.runtime.devices import HOST
from startile.runtime.trace import TransferRecord

_LITERAL_BYTES = 1 << 18
"""Up to this much of the client's data is sent inside a Dask task. The scheduler keeps tasks, so
more is scattered."""
_SPARE_BYTES = 1 << 16
"""A key is downloaded whole, with no extract, if it has at most this many unwanted bytes."""


@dataclass(slots=True)
class TaskInputs:
    """The inputs of one Dask task, which is to run on `ws`."""

    ws: WorkerState
    reason: str = "fetch"
    literal: list[Value] = field(default_factory=list)
    """Values that travel inside the task."""
    keys: dict[Key, int] = field(default_factory=dict)
    """The keys that the task depends on, each with its index among the arguments."""
    made: list[Key] = field(default_factory=list)
    """The extracts and uploads that were made for this task."""
    extracted_from: list[Key] = field(default_factory=list)
    """The keys that those extracts are copied from."""

    @property
    def arguments(self) -> list[Any]:
        return [tuple(self.literal), *self.keys]

    @property
    def needed(self) -> list[Key]:
        return [*self.keys, *self.extracted_from]

    @property
    def sources(self) -> set[WorkerState]:
        workers = {key.ws for key in self.keys} - {self.ws}
        return {ws for ws in workers if ws is not None and ws.loss is None}

    def slot(self, location: Location) -> Slot:
        return Slot(
            self.keys.setdefault(location.key, len(self.keys) + 1), location.item, location.box
        )


class Gatherer:
    def __init__(self, transport: Transport, record: Callable[[TransferRecord], None]) -> None:
        self._transport, self._record = transport, record

    @staticmethod
    def cached(load: Load, ws: WorkerState) -> Location | None:
        """The location of the load's replica, if that is on this worker and available."""
        replica = load.replica
        is_there = replica and replica.ws is ws and replica.location
        return replica.location if replica and is_there and is_there.key.is_available else None

    def add_inputs(
        self,
        inputs: TaskInputs,
        loads: Sequence[Load],
        locations: Sequence[Location | None],
        task: int | None,
    ) -> list[Slot]:
        """Add the loads to a task's inputs, and return the slot in which the task will find each. A
        location of None means that the load is on the client."""
        ws, slots = inputs.ws, {}
        lacking: dict[WorkerState | None, dict[tuple[Version, Box], list[int]]] = defaultdict(dict)
        own = {x.key for x in locations if x is not None and x.key.ws is ws}
        wanted_bytes = _nbytes([(load.holding.version, load.box) for load in loads])
        # The task would bring far more into memory than it reads.
        is_sparse = sum([key.nbytes for key in own]) > 2 * wanted_bytes + ws.capacity_bytes
        for i, (load, location) in enumerate(zip(loads, locations, strict=True)):
            location = self.cached(load, ws) or location
            source = location and location.key.ws
            is_here = location and ws in (source, location.key.target)
            # Dask alone knows where it has put a chunk of a lost worker.
            if location and (
                (is_here and not (is_sparse and source is ws)) or not source or source.loss
            ):
                slots[i] = inputs.slot(location)
            else:
                box = load.replica.box if load.replica and load.replica.ws is ws else load.box
                lacking[source].setdefault((load.holding.version, box), []).append(i)

        for source, wanted in lacking.items():
            is_small = source is None and _nbytes(wanted) <= _LITERAL_BYTES
            if is_small and not any(loads[i].replica for users in wanted.values() for i in users):
                for (version, box), users in wanted.items():
                    slots |= dict.fromkeys(users, Slot(0, len(inputs.literal), box))
                    inputs.literal.append(_contiguous(version, box))
                self.note(_bytes_by_root(wanted), None, ws, inputs.reason, task)
                continue
            if is_small:  # A key of its own, so that later tasks find it there.
                values = tuple([_contiguous(*one) for one in wanted])
                key = self._transport.task("upload", ws, _nbytes(wanted), agent.only, None, values)
                key.target = ws
                self.note(_bytes_by_root(wanted), None, ws, inputs.reason, task)
            elif source is None:
                key = self._upload(ws, [*wanted], task)
            else:
                parts = [(locations[users[0]], box) for (_, box), users in wanted.items()]
                key = self._extract(source, parts, _nbytes(wanted))  # type: ignore[arg-type]
                key.target, key.bytes_by_root, key.task = ws, _bytes_by_root(wanted), task
                inputs.extracted_from += [location.key for location, _ in parts if location]
            inputs.made.append(key)
            for item, ((_, box), users) in enumerate(wanted.items()):
                slots |= dict.fromkeys(users, inputs.slot(location := Location(key, item, box)))
                for replica in (loads[i].replica for i in users):
                    if replica is not None and replica.ws is ws:
                        replica.location = location
        return [slots[i] for i in range(len(loads))]

    async def download(
        self,
        loads: Sequence[Load],
        locations: Sequence[Location | None],
        any_worker: Callable[[], WorkerState],
        reason: str,
        task: int | None,
    ) -> list[Value]:
        """Bring the loads to the client, with one request to each worker that has some."""
        values: dict[int, Value] = {}
        by_worker: dict[WorkerState, dict[int, Location]] = defaultdict(dict)
        for i, (load, location) in enumerate(zip(loads, locations, strict=True)):
            if location is None:
                values[i] = _of_client(load.holding.version, load.box)
            else:
                source = location.key.ws
                by_worker[source if source and not source.loss else any_worker()][i] = location

        async def from_worker(ws: WorkerState, wanted: dict[int, Location]) -> None:
            parts = [(loads[i].holding.version, loads[i].box) for i in wanted]
            key, *others = {location.key for location in wanted.values()}
            if others or not key.is_ours or key.nbytes > _nbytes(parts) + _SPARE_BYTES:
                key = self._extract(ws, [(p, loads[i].box) for i, p in wanted.items()], 0)
                wanted = {i: Location(key, item, loads[i].box) for item, i in enumerate(wanted)}
                made.append(key)
            await self._transport.finish([key])
            start, bundle = perf_counter(), await self._transport.gather(key)
            self.note(_bytes_by_root(parts), ws, None, reason, task, start)
            for i, location in wanted.items():
                values[i] = Slot(0, location.item, location.box).take([bundle], loads[i].box)

        made: list[Key] = []
        downloads = [asyncio.ensure_future(from_worker(*pair)) for pair in by_worker.items()]
        try:
            await asyncio.gather(*downloads)
        except BaseException:
            self._transport.abandon(made)
            raise
        finally:
            for download in downloads:
                download.cancel()
        return [values[i] for i in range(len(loads))]

    def note_result(self, result: BatchResult, ws: WorkerState, tasks: Sequence[int]) -> None:
        """Trace the transfers that a worker timed itself."""
        offset = ws.clock_offset
        for name, start, end, nbytes in result.arrivals:
            if (
                key := self._transport.keys.get(name)
            ) is not None and key.bytes_by_root is not None:
                times = start - offset, end - offset
                is_alone = nbytes <= 1.01 * key.nbytes + _SPARE_BYTES // 16
                self.note(key.bytes_by_root, key.ws, ws, "fetch", key.task, *times, is_alone)
                ws.learn_link(key.ws, nbytes, end - start)
        for own in result.transfers:
            self._record(
                replace(
                    own,
                    source=own.source and ws.node(own.source),
                    destination=ws.node(own.destination),
                    task=None if own.task is None else tasks[own.task],
                    start=own.start - offset,
                    end=own.end - offset,
                )
            )

    def note_inline(self, versions: list[Version], ws: WorkerState, task: int | None) -> None:
        bytes_by_root = _bytes_by_root([(version, version.box) for version in versions])
        self.note(bytes_by_root, ws, None, "checkpoint", task)

    def note_extracts(self, inputs: TaskInputs, start: float) -> None:
        """Trace the extracts of a task that reports no times of its own, as lasting from `start`
        until now."""
        for key in inputs.made:
            if key.bytes_by_root is not None:
                self.note(
                    key.bytes_by_root,
                    key.ws,
                    key.target,
                    inputs.reason,
                    None,
                    start,
                    is_alone=False,
                )
                key.bytes_by_root = None

    def _extract(self, source: WorkerState, parts: list[tuple[Location, Box]], nbytes: int) -> Key:
        """Dask loads all the keys of a task at once. So if the parts lie in more keys than the
        worker has room for, the extract is joined from several."""
        inputs, groups = TaskInputs(source), _in_groups(parts, source.capacity_bytes // 4)
        pieces = [self._extract(source, x, 0) for x in groups] if len(groups) > 1 else []
        if pieces:
            parts = [
                (Location(piece, item, box), box)
                for piece, group in zip(pieces, groups, strict=True)
                for item, (_, box) in enumerate(group)
            ]
        slots = [(inputs.slot(location), box) for location, box in parts]
        key = self._transport.task(
            "extract", source, nbytes, agent.extract, slots, *inputs.arguments
        )
        key.pieces = tuple(pieces)
        return key

    def _upload(self, ws: WorkerState, wanted: list[tuple[Version, Box]], task: int | None) -> Key:
        start, nbytes, bytes_by_root = perf_counter(), _nbytes(wanted), _bytes_by_root(wanted)
        key = self._transport.scatter(ws, tuple([_contiguous(*one) for one in wanted]), nbytes)

        def note(upload: asyncio.Future[None]) -> None:
            if not upload.cancelled() and upload.exception() is None:
                self.note(bytes_by_root, None, ws, "fetch", task, start)
                ws.learn_link(None, nbytes, perf_counter() - start)

        assert key.upload is not None
        key.upload.add_done_callback(note)
        return key

    def note(
        self,
        bytes_by_root: dict[int, int],
        source: WorkerState | None,
        target: WorkerState | None,
        reason: str,
        task: int | None,
        start: float | None = None,
        end: float | None = None,
        is_alone: bool = True,
    ) -> None:
        """Trace a transfer, as one record for each root. They divide its time by their bytes. It
        was not timed if it has no `start`, and its time covers more unless it `is_alone`."""
        end, total = perf_counter() if end is None else end, max(1, sum(bytes_by_root.values()))
        timing: Any = "own" if is_alone and len(bytes_by_root) == 1 else "share"
        if start is None:
            start, timing = end, "none"
        link = target.link_from(source) if target else source.links[None] if source else None
        assert link is not None
        nodes = [HOST if ws is None else ws.name for ws in (source, target)]
        took, expected = (end - start) / total, link.seconds(total) / total
        for root, nbytes in bytes_by_root.items():
            stop, predicted = start + took * nbytes, expected * nbytes
            self._record(
                TransferRecord(
                    root,
                    nodes[0],
                    nodes[1],
                    nbytes,
                    reason,
                    task,
                    start,
                    stop,
                    predicted,
                    timing=timing,
                )
            )
            start = stop


def _in_groups(
    parts: list[tuple[Location, Box]], most_bytes: int
) -> list[list[tuple[Location, Box]]]:
    """Cut the parts into runs whose keys take at most so many bytes, or are one key."""
    groups: list[list[tuple[Location, Box]]] = [[]]
    keys: set[Key] = set()
    nbytes = 0
    for location, box in parts:
        if location.key not in keys:
            if keys and nbytes + location.key.nbytes > most_bytes:
                groups.append([])
                keys, nbytes = set(), 0
            keys.add(location.key)
            nbytes += location.key.nbytes
        groups[-1].append((location, box))
    return groups


def _nbytes(parts: Any) -> int:
    return sum([version.nbytes(box) for version, box in parts])


def _bytes_by_root(parts: Any) -> dict[int, int]:
    """The bytes of each root among the parts. Pickled code is left out."""
    bytes_by_root: Counter[int] = Counter()
    for version, box in parts:
        if version.root >= 0:
            bytes_by_root[version.root] += version.nbytes(box)
    return bytes_by_root


def _of_client(version: Version, box: Box) -> Value:
    if version.value is None:
        raise RetryableError("the client has no such value")
    return Slot(0, 0, version.box).take([(version.value,)], box)


def _contiguous(version: Version, box: Box) -> Value:
    elements, spoiled = _of_client(version, box)
    return compact(elements), spoiled
