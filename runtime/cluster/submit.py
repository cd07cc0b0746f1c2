"""Getting batches run, and their results fetched, whatever befalls the workers.

Each order is a coroutine that makes *attempts*. An attempt finds the batch's inputs, sends it under
fresh keys, and waits for its receipt. It is abandoned as soon as a key that it needs is no longer
sound. An input that is nowhere to be found is made again, by running the batch that is its origin
in the same way.
"""

import asyncio
import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster import agent, checkpoints
from startile.runtime.cluster.batch import Batch, Order
from startile.runtime.cluster.checkpoints import Checkpoints
from startile.runtime.cluster.gather import Parcels, Shipment
from startile.runtime.cluster.membership import Roster
from startile.runtime.cluster.placement import Outcome
from startile.runtime.cluster.program import Call, Receipt, Value
from startile.runtime.cluster.replica_maps import Fetch
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.run_spec import Function
from startile.runtime.cluster.transport import Key, Setback, Wire
from startile.runtime.cluster.versions import Holding, Load, Place, Version
from startile.runtime.cluster.worker_state import Member, RemoteDevice
from startile.runtime.tasks.failure import describe
from startile.runtime.trace import RecoveryRecord

MOST_DEATHS = 3
"""A task is given up once its batch has seen this many workers die, the last while it ran."""
_FETCH_BYTES = 256 << 20


@dataclass(slots=True, eq=False)
class _Run:
    """A batch that is being run, for the first time or again."""

    batch: Batch
    loads: list[Load]
    order: Order | None
    """None if it has been reported before, and only its outputs are wanted."""
    is_new: bool = False
    """Until its outputs have first been given a place."""
    device: RemoteDevice | None = None
    bundles: list[Key] | None = None
    """Of the attempt under way, once it has been sent."""
    sent: asyncio.Event = field(default_factory=asyncio.Event)
    deaths: int = 0
    killers: dict[int, BaseException] = field(default_factory=dict)


class Courier:
    def __init__(
        self,
        wire: Wire,
        roster: Roster,
        retries: Retries,
        report: Callable[[Outcome], None],
        record: Callable[[Any], None],
    ) -> None:
        self._wire, self._roster, self._retries = wire, roster, retries
        self._report, self._record = report, record
        self.parcels = Parcels(wire, record)
        self._runs: dict[Batch, _Run] = {}
        self.checkpoints = Checkpoints(self, wire, roster, retries)

    def send(self, order: Order) -> None:
        self._begin(_Run(order.batch, order.loads, order, is_new=True))

    async def fetch(self, fetch: Fetch, then: Callable[[Fetch], None]) -> None:
        """The array is only written once all of it, or a large part, has come."""
        loads, nbytes = [], 0
        for i, load in enumerate(fetch.loads, 1):
            loads.append(load)
            nbytes += load.holding.version.nbytes(load.box)
            if nbytes >= _FETCH_BYTES or i == len(fetch.loads):
                values = await self._retries.persist(
                    self.download, loads, fetch.reason, fetch.job.id
                )
                for one, value in zip(loads, values, strict=True):
                    fetch.deliver(one.box, value)
                loads, nbytes = [], 0
        then(fetch)

    def cancel(self, orders: Iterable[Order]) -> None:
        """Ask the workers to skip what has not begun. Later attempts skip everything."""
        numbers: dict[Member, list[int]] = {}
        for order in orders:
            if (run := self._runs.get(order.batch)) and run.device and run.bundles is not None:
                numbers.setdefault(run.device.member, []).append(order.batch.number)
        for member, batches in numbers.items():
            self._roster.spawn(
                self._wire.call(member.address, agent.cancel, member.session, batches)
            )

    # Batches

    def _begin(self, run: _Run) -> None:
        self._runs[run.batch] = run
        self._retries.spawn(self._see_through(run))

    async def _see_through(self, run: _Run) -> None:
        batch, start = run.batch, perf_counter()
        receipt = await self._retries.persist(self._attempt, run)
        del self._runs[batch]
        run.sent.set()  # Its keys may have just become unsound, with someone waiting for others.
        device = run.device
        assert device is not None
        errors = {i: _unpickle_error(data, device) for i, data in receipt.errors.items()}
        if run.order is None:
            if errors:
                step, error = errors.popitem()
                raise ClusterError(
                    f"task {batch.ids[step]} had to run again after a worker was lost, "
                    f"and this time raised {describe(error)}"
                ) from error
            self._note_redone(batch, device.member, "their results were lost", start)
            return
        batch.doomed = frozenset(
            [i for i, ran in enumerate(receipt.executions) if not ran or i in errors]
        )
        chosen = zip(batch.choices, batch.choose(device) or (), strict=True)
        options = {pattern[0][0]: option for pattern, (option, _) in chosen}
        self._report(Outcome(run.order, device, options, receipt.executions, errors | run.killers))

    async def _attempt(self, run: _Run) -> Receipt:
        batch, start, is_first = run.batch, perf_counter(), run.device is None
        if is_first and run.order is not None:
            holdings = [load.holding for load in run.loads]
            for holding in holdings:
                if holding.place is None and holding.version.origin in self._runs:
                    await self._find(holding, None)  # Its depth is known once it has been sent.
            await self.checkpoints.make_safe(holdings)
        elif run.deaths:  # It may be what kills workers.
            await self.checkpoints.await_mending()
        run.device = device = await self._device_for(batch)
        member, functions = device.member, [f for _, f in batch.choose(device) or ()]
        code = [
            Load(batch.program, batch.program.version.box),
            *(f.load(member) for f in functions),
        ]
        shipment, made = Shipment(member), []
        try:
            slots = await self.ship(shipment, code + run.loads, batch.ids[0])
            is_cancelled = run.order is not None and run.order.cancellation is not None
            call = Call(
                member.session, batch.number, device.index, slots[0],
                [*map(Function.code, functions, slots[1:])], slots[len(code) :],
                frozenset(range(len(batch.ids))) if is_cancelled else batch.doomed,
                batch.is_homeward, careful=run.deaths >= MOST_DEATHS - 1,
            )  # fmt: skip
            task = self._wire.task
            whole = task("batch", member, 0, agent.run_batch, call, *shipment.arguments)
            sizes = enumerate([] if batch.is_homeward else [*batch.bundle_bytes, 0])
            made = [
                whole,
                *(task("output", member, n, operator.getitem, whole, i) for i, n in sizes),
            ]
            self._publish(run, made if batch.is_homeward else made[1:-1])
            waiting = self._receipt(made)
            *values, pickled = await self._retries.guard(waiting, made + shipment.needed, shipment)
        except Setback as setback:
            run.bundles = None
            run.sent.clear()
            self._wire.abandon(made + shipment.made)
            self._roster.stir()
            if made and member.loss is not None and not member.is_retired:
                killers = len(run.killers)
                await self._blame(run, member)
                setback.is_progress = len(run.killers) > killers
            raise
        receipt: Receipt = pickle.loads(pickled)
        self._keep(run, values, member)
        self.parcels.note_receipt(receipt, member, batch.ids)
        if run.order is not None and (not is_first or device is not batch.device):
            self._note_redone(batch, member, "a worker was lost before they were reported", start)
        return receipt

    def _note_redone(self, batch: Batch, member: Member, cause: str, start: float) -> None:
        self._record(RecoveryRecord("redone", member.name, cause, batch.ids, start, perf_counter()))

    async def _receipt(self, made: list[Key]) -> Any:
        last = await self._wire.gather(made[-1])
        await self._wire.finish(made[1:-1])
        return last

    def _keep(self, run: _Run, values: list[Value], member: Member) -> None:
        """Values that came with a receipt. Their lineage is no longer needed."""
        versions = [reference() for reference in run.batch.outputs[0]] if values else []
        for version, value in zip(versions, values, strict=True):
            if version is not None:
                version.value, version.origin = value, None
        self.parcels.note_homeward([*filter(None, versions)], member, run.batch.ids[-1])

    def _publish(self, run: _Run, bundles: list[Key]) -> None:
        """Let later batches refer to the outputs, so that Dask starts them without the client."""
        batch = run.batch
        kept_bytes = sum([v.nbytes() for v in {v for v, _ in batch.inputs} if v.value is not None])
        depth = max([version.depth for version, _ in batch.inputs], default=0.0)
        depth += checkpoints.weight(len(batch.ids), kept_bytes)
        for key, references in zip(bundles, batch.outputs, strict=True):
            for item, reference in enumerate(references):
                if (version := reference()) is not None and version.origin is batch:
                    version.depth = depth if run.is_new else version.depth
                    if (holding := version.held()) and not _is_sound(holding.place):
                        holding.place, holding.member = Place(key, item, version.box), key.member
        run.bundles, run.is_new = bundles, False
        run.sent.set()

    async def _device_for(self, batch: Batch) -> RemoteDevice:
        """The planned one, or else the least busy that can stand in for it."""
        planned, roster = batch.device, self._roster
        if planned.member.loss is None:
            return planned

        def stand_ins() -> list[RemoteDevice]:
            return [d for m in roster.members for d in m.devices if batch.choose(d) is not None]

        if not (able := await roster.until(stand_ins, roster.patience_seconds)):
            raise ClusterError(
                f"no worker is left that can run task {batch.ids[0]}, and none has joined in "
                f"{roster.patience_seconds:g} s. It was on {planned.name}, "
                f"which was given up since {planned.member.loss}"
            )
        busy_seconds: dict[RemoteDevice | None, float] = defaultdict(float)
        for run in self._runs.values():
            busy_seconds[run.device] += run.batch.seconds
        return min(able, key=lambda device: (device.kind != planned.kind, busy_seconds[device]))

    async def _blame(self, run: _Run, member: Member) -> None:
        run.deaths += 1
        if run.deaths < MOST_DEATHS:
            return
        events = [event for _, event in await self._wire.scheduler.events(topic=agent.TOPIC)]
        last = next((e for e in reversed(events) if e["session"] == member.session), None)
        if last is not None and last["batch"] == run.batch.number and last["step"] is not None:
            error = ClusterError(
                f"{MOST_DEATHS} workers were lost while it was under way. "
                f"The last was {member.name}: {member.loss}"
            )
            if run.order is None:
                raise ClusterError(f"task {run.batch.ids[last['step']]} cannot run again: {error}")
            run.killers[last["step"]] = error
            run.batch.doomed |= {last["step"]}

    # Finding data

    async def _find(self, holding: Holding, near: Member | None) -> Place | None:
        """None if it is best taken from the client. Runs batches again as needed."""
        version = holding.version
        while version.value is None:
            if sound := [p for p in (*version.kept, holding.place) if p and p.key.is_sound]:
                if holding.member is not None and holding.member.loss is not None:
                    holding.member = sound[0].key.member or holding.member  # For the planner.
                return next((place for place in sound if place.key.member is near), sound[0])
            if (batch := version.origin) is None:
                await self._await_a_copy(version)
                continue
            if (run := self._runs.get(batch)) is None:
                if any(v.checksums and v.checksums.has_changed(box) for v, box in batch.inputs):
                    raise ClusterError(
                        f"the result of task {batch.ids[0]} was lost with a worker, and cannot be "
                        "computed again, since a mapped file that it read has changed"
                    )
                loads = [Load(source.hold(), box) for source, box in batch.inputs]
                self._begin(run := _Run(batch, loads, None))
            if run.bundles is not None and all(key.is_sound for key in run.bundles):
                self._publish(run, run.bundles)
            else:
                run.sent.clear()
                await run.sent.wait()
        place = holding.place
        return place if near and place and place.key.member is near and place.key.is_sound else None

    async def _await_a_copy(self, version: Version) -> None:
        """The workers that have a checkpoint may only be busy, so they get some more time."""

        def is_back() -> bool:
            return version.value is not None or any(map(_is_sound, version.kept))

        def is_gone() -> bool:
            return all(p.key.is_abandoned or not p.key.is_checkpoint for p in version.kept)

        await self._roster.until(lambda: is_back() or is_gone(), self._roster.patience_seconds)
        if not is_back():
            raise ClusterError(_why_lost(version.kept))

    async def find_all(self, loads: Sequence[Load], near: Member | None) -> list[Place | None]:
        while True:
            places = [await self._find(load.holding, near) for load in loads]
            if all(place is None or place.key.is_sound for place in places):
                return places

    async def ship(self, shipment: Shipment, loads: Sequence[Load], task: int | None) -> list[Any]:
        member = shipment.member
        cached = [self.parcels.cached(load, member) for load in loads]
        wanted = [load for load, place in zip(loads, cached, strict=True) if place is None]
        found = iter(await self.find_all(wanted, member))
        places = [place or next(found) for place in cached]
        if member.loss is not None or not all(p is None or p.key.is_sound for p in places):
            raise Setback("a worker was lost")
        slots = self.parcels.ship(shipment, loads, places, task)
        for key in shipment.needed:
            if key.upload is not None and (key.future is None or not key.upload.done()):
                await self._retries.guard(asyncio.shield(key.upload), shipment.needed)
        if not all(key.is_sound for key in shipment.needed):
            raise Setback("a worker was lost")
        return slots

    async def download(self, loads: Sequence[Load], reason: str, task: int | None) -> list[Value]:
        places = await self.find_all(loads, None)
        needed = [*{place.key: None for place in places if place is not None}]
        download = self.parcels.download(loads, places, self._retries.any_member, reason, task)
        return await self._retries.guard(download, needed)


def _is_sound(place: Place | None) -> bool:
    return place is not None and place.key.is_sound


def _why_lost(kept: Sequence[Place]) -> str:
    key = kept[0].key
    if key.is_ours:
        holders = " and ".join(sorted({str(place.key.address) for place in kept}))
        return f"every copy of a checkpoint was lost, with the workers at {holders}"
    if key.obstacle is not None:
        return f"a chunk of a dask.array is held up: {key.obstacle}"
    name = (key.original or key.future).key
    return f"Dask has lost the chunk {name} of a dask.array, and cannot compute it again"


def _unpickle_error(data: bytes, device: RemoteDevice) -> BaseException:
    pickled, description, frames = pickle.loads(data)
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(description)
    assert isinstance(error, BaseException)
    error.add_note(f"on {device.name}:\n{frames.rstrip()}")
    return error
