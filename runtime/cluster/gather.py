"""Bringing boxes of versions to a worker, or to the client, with as few Dask keys as will do.

Dask moves whole keys. So what a worker lacks is first cut out where it lies, into one *parcel* for
each source. The key that it was cut from is then never copied, and stays where the planner thinks.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from startile.runtime.cluster import agent
from startile.runtime.cluster.program import Receipt, Slot, Value, compact
from startile.runtime.cluster.transport import Key, Setback, Wire
from startile.runtime.cluster.versions import Load, Place, Version
from startile.runtime.cluster.worker_state import Member
from startile.runtime.data.boxes import Box
from startile.runtime.devices import HOST
from startile.runtime.trace import TransferRecord

_LITERAL_BYTES = 1 << 18
"""Up to this much of the client's data goes inside a Dask task. The scheduler keeps those."""
_SPARE_BYTES = 1 << 16
"""A key is fetched whole, without cutting, if that brings at most this much that is not wanted."""


@dataclass(slots=True)
class Shipment:
    """The inputs of one Dask task."""

    member: Member
    reason: str = "fetch"
    literal: list[Value] = field(default_factory=list)
    keys: dict[Key, int] = field(default_factory=dict)
    """Each with its place among the arguments."""
    made: list[Key] = field(default_factory=list)
    cut_from: list[Key] = field(default_factory=list)

    @property
    def arguments(self) -> list[Any]:
        return [tuple(self.literal), *self.keys]

    @property
    def needed(self) -> list[Key]:
        return [*self.keys, *self.cut_from]

    @property
    def sources(self) -> set[Member]:
        members = {key.member for key in self.keys} - {self.member}
        return {member for member in members if member is not None and member.loss is None}

    def slot(self, place: Place) -> Slot:
        return Slot(self.keys.setdefault(place.key, len(self.keys) + 1), place.item, place.box)


class Parcels:
    def __init__(self, wire: Wire, record: Callable[[TransferRecord], None]) -> None:
        self._wire, self._record = wire, record

    @staticmethod
    def cached(load: Load, member: Member) -> Place | None:
        replica = load.replica
        is_there = replica and replica.member is member and replica.place
        return replica.place if replica and is_there and is_there.key.is_sound else None

    def ship(
        self,
        shipment: Shipment,
        loads: Sequence[Load],
        places: Sequence[Place | None],
        task: int | None,
    ) -> list[Slot]:
        """Where a task on the shipment's member will find each load. No place means the client."""
        member, slots = shipment.member, {}
        lacking: dict[Member | None, dict[tuple[Version, Box], list[int]]] = defaultdict(dict)
        for i, (load, place) in enumerate(zip(loads, places, strict=True)):
            place = self.cached(load, member) or place
            source = place and place.key.member
            # Dask alone knows where it has put a chunk of a lost worker.
            if place and (member in (source, place.key.target) or not source or source.loss):
                slots[i] = shipment.slot(place)
            else:
                box = (
                    load.replica.box if load.replica and load.replica.member is member else load.box
                )
                lacking[source].setdefault((load.holding.version, box), []).append(i)

        for source, wanted in lacking.items():
            if source is None and _nbytes(wanted) <= _LITERAL_BYTES:
                for (version, box), users in wanted.items():
                    slots |= dict.fromkeys(users, Slot(0, len(shipment.literal), box))
                    shipment.literal.append(_contiguous(version, box))
                self.note(_manifest(wanted), None, member, shipment.reason, task, perf_counter())
                continue
            if source is None:
                key = self._upload(member, [*wanted], task)
            else:
                parts = [(places[users[0]], box) for (_, box), users in wanted.items()]
                key = self._cut(source, parts, _nbytes(wanted))  # type: ignore[arg-type]
                key.target, key.manifest, key.task = member, _manifest(wanted), task
                shipment.cut_from += [place.key for place, _ in parts if place]
            shipment.made.append(key)
            for item, ((_, box), users) in enumerate(wanted.items()):
                slots |= dict.fromkeys(users, shipment.slot(place := Place(key, item, box)))
                for replica in (loads[i].replica for i in users):
                    if replica is not None and replica.member is member:
                        replica.place = place
        return [slots[i] for i in range(len(loads))]

    async def download(
        self,
        loads: Sequence[Load],
        places: Sequence[Place | None],
        any_member: Callable[[], Member],
        reason: str,
        task: int | None,
    ) -> list[Value]:
        values: dict[int, Value] = {}
        by_member: dict[Member, dict[int, Place]] = defaultdict(dict)
        for i, (load, place) in enumerate(zip(loads, places, strict=True)):
            if place is None:
                values[i] = _of_client(load.holding.version, load.box)
            else:
                source = place.key.member
                by_member[source if source and not source.loss else any_member()][i] = place

        async def from_member(member: Member, wanted: dict[int, Place]) -> None:
            parts = [(loads[i].holding.version, loads[i].box) for i in wanted]
            key, *others = {place.key for place in wanted.values()}
            if others or not key.is_ours or key.nbytes > _nbytes(parts) + _SPARE_BYTES:
                key = self._cut(member, [(p, loads[i].box) for i, p in wanted.items()], 0)
                wanted = {i: Place(key, item, loads[i].box) for item, i in enumerate(wanted)}
                made.append(key)
            await self._wire.finish([key])
            start, bundle = perf_counter(), await self._wire.gather(key)
            self.note(_manifest(parts), member, None, reason, task, start)
            for i, place in wanted.items():
                values[i] = Slot(0, place.item, place.box).take([bundle], loads[i].box)

        made: list[Key] = []
        downloads = [asyncio.ensure_future(from_member(*pair)) for pair in by_member.items()]
        try:
            await asyncio.gather(*downloads)
        except BaseException:
            self._wire.abandon(made)
            raise
        finally:
            for download in downloads:
                download.cancel()
        return [values[i] for i in range(len(loads))]

    def note_receipt(self, receipt: Receipt, member: Member, tasks: Sequence[int]) -> None:
        """The transfers that the worker timed itself."""
        offset = member.clock_offset
        for name, start, end, nbytes in receipt.arrivals:
            if (key := self._wire.keys.get(name)) is not None and key.manifest is not None:
                times = start - offset, end - offset
                self.note(key.manifest, key.member, member, "fetch", key.task, *times)
                member.learn_link(key.member, nbytes, end - start)
        for own in receipt.transfers:
            self._record(
                replace(
                    own,
                    source=own.source and member.node(own.source),
                    destination=member.node(own.destination),
                    task=None if own.task is None else tasks[own.task],
                    start=own.start - offset,
                    end=own.end - offset,
                )
            )

    def note_homeward(self, versions: list[Version], member: Member, task: int) -> None:
        manifest = _manifest([(version, version.box) for version in versions])
        self.note(manifest, member, None, "checkpoint", task, perf_counter())

    def note_parcels(self, shipment: Shipment, start: float) -> None:
        """For a task that gives no receipt. The times are those of the task."""
        for key in shipment.made:
            if key.manifest is not None:
                self.note(key.manifest, key.member, key.target, shipment.reason, None, start)
                key.manifest = None

    def _cut(self, source: Member, parts: list[tuple[Place, Box]], nbytes: int) -> Key:
        inputs = Shipment(source)
        slots = [(inputs.slot(place), box) for place, box in parts]
        return self._wire.task("parcel", source, nbytes, agent.cut, slots, *inputs.arguments)

    def _upload(self, member: Member, wanted: list[tuple[Version, Box]], task: int | None) -> Key:
        start, nbytes, manifest = perf_counter(), _nbytes(wanted), _manifest(wanted)
        key = self._wire.scatter(member, tuple([_contiguous(*one) for one in wanted]), nbytes)

        def note(upload: asyncio.Future[None]) -> None:
            if not upload.cancelled() and upload.exception() is None:
                self.note(manifest, None, member, "fetch", task, start)
                member.learn_link(None, nbytes, perf_counter() - start)

        assert key.upload is not None
        key.upload.add_done_callback(note)
        return key

    def note(
        self,
        manifest: dict[int, int],
        source: Member | None,
        target: Member | None,
        reason: str,
        task: int | None,
        start: float,
        end: float | None = None,
    ) -> None:
        """One record for each root. They share the time, and its prediction, by their bytes."""
        end, total = perf_counter() if end is None else end, max(1, sum(manifest.values()))
        link = target.link_from(source) if target else source.links[None] if source else None
        assert link is not None
        nodes = [HOST if member is None else member.name for member in (source, target)]
        took, expected = (end - start) / total, link.seconds(total) / total
        for root, nbytes in manifest.items():
            stop, predicted = start + took * nbytes, expected * nbytes
            self._record(
                TransferRecord(
                    root, nodes[0], nodes[1], nbytes, reason, task, start, stop, predicted
                )
            )
            start = stop


def _nbytes(parts: Any) -> int:
    return sum([version.nbytes(box) for version, box in parts])


def _manifest(parts: Any) -> dict[int, int]:
    """Pickles of code are not the program's data."""
    manifest: Counter[int] = Counter()
    for version, box in parts:
        if version.root >= 0:
            manifest[version.root] += version.nbytes(box)
    return manifest


def _of_client(version: Version, box: Box) -> Value:
    if version.value is None:
        raise Setback("the client has no such value")
    return Slot(0, 0, version.box).take([(version.value,)], box)


def _contiguous(version: Version, box: Box) -> Value:
    elements, spoiled = _of_client(version, box)
    return compact(elements), spoiled
