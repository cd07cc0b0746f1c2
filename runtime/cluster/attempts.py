"""One attempt at a batch: find its inputs, submit it under new keys, and wait for its result.

The attempt is abandoned as soon as a key that it needs is unavailable. An input that no worker has
is computed again, by running the batch that made it in the same way.
"""

import asyncio
import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster import agent, checkpoints
from startile.runtime.cluster.batch import Batch, PendingBatch
from startile.runtime.cluster.checkpoints import Checkpoints
from startile.runtime.cluster.files import MappedFiles
from startile.runtime.cluster.gather import Gatherer, TaskInputs
from startile.runtime.cluster.membership import Membership
from startile.runtime.cluster.program import BatchResult, Call, Team, Value
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.run_spec import Function
from startile.runtime.cluster.transport import Key, RetryableError, Transport
from startile.runtime.cluster.versions import Holding, Load, Location, Version
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState
from startile.runtime.trace import RecoveryRecord

MOST_DEATHS = 3
"""A task fails once this many workers have died with its batch, the last while the task was
running."""


@dataclass(slots=True, eq=False)
class Run:
    """A batch that is being run, for the first time or again."""

    batch: Batch
    loads: list[Load]
    pending: PendingBatch | None
    """None if the batch has reported before, and is run again only for its outputs."""
    is_new: bool = False
    """True until its outputs are first given keys."""
    device: RemoteDevice | None = None
    bundles: list[Key] | None = None
    """The output keys of the present attempt, once that has been submitted."""
    sent: asyncio.Event = field(default_factory=asyncio.Event)
    depth: float = 0.0
    """The length of the lineage behind its inputs, and those of its collective."""
    deaths: int = 0
    """How many workers have died during its attempts."""
    killers: dict[int, BaseException] = field(default_factory=dict)
    """The steps that are blamed for killing workers, each with its error."""

    @property
    def ws(self) -> WorkerState:
        assert self.device is not None
        return self.device.ws


class Attempts:
    def __init__(
        self,
        transport: Transport,
        membership: Membership,
        retries: Retries,
        begin: Callable[[list[Run]], None],
        record: Callable[[Any], None],
    ) -> None:
        """`begin` is to see a batch through, or the batches of a collective."""
        self._transport, self._membership, self._retries = transport, membership, retries
        self._begin, self._record = begin, record
        self.gatherer, self._files = Gatherer(transport, record), MappedFiles(transport, retries)
        self.runs: dict[Batch, Run] = {}
        """The batches that are under way."""
        self.checkpoints = Checkpoints(self, transport, membership, retries)

    async def prepare(self, runs: Sequence[Run]) -> None:
        """Save those of their inputs that are due a checkpoint, and give each a device."""
        if runs[0].device is None and runs[0].pending is not None:
            holdings = [load.holding for run in runs for load in run.loads]
            for holding in holdings:
                origin = holding.version.origin
                if holding.location is None and origin and origin[0] in self.runs:
                    await self._find(holding, None)  # Its depth is known once it has been sent.
            await self.checkpoints.save_deep(holdings)
        elif runs[0].deaths:  # It may be what kills workers.
            await self.checkpoints.await_repair()
        depth = max([v.depth for run in runs for v, _ in run.batch.inputs], default=0.0)
        for run in runs:
            run.device, run.depth = await self._device_for(run.batch), depth

    async def launch(self, run: Run, team: Team | None = None) -> BatchResult:
        batch, device = run.batch, run.device
        assert device is not None
        ws, functions = device.ws, [f for _, f in batch.choose(device) or ()]
        code = [
            Load(batch.program, batch.program.version.box),
            *(f.load(ws) for f in functions),
        ]
        inputs, made = TaskInputs(ws), []
        try:
            slots = await self.add_inputs(inputs, code + run.loads, batch.first_id)
            is_cancelled = run.pending is not None and run.pending.cancellation is not None
            call = Call(
                ws.session, batch.number, device.index, slots[0],
                [*map(Function.code, functions, slots[1:])], slots[len(code) :],
                frozenset(range(len(batch.ids))) if is_cancelled else batch.failed_steps,
                batch.is_inline, run.deaths >= MOST_DEATHS - 1, team,
            )  # fmt: skip
            task = self._transport.task
            whole = task("batch", ws, 0, agent.run_batch, call, *inputs.arguments)
            sizes = enumerate([] if batch.is_inline else [*batch.bundle_bytes, 0])
            made = [
                whole,
                *(task("output", ws, n, operator.getitem, whole, i) for i, n in sizes),
            ]
            self._publish(run, made if batch.is_inline else made[1:-1])
            waiting = self._result(made)
            *values, pickled = await self._retries.guard(waiting, made + inputs.needed, inputs)
        except (RetryableError, asyncio.CancelledError) as error:
            run.bundles = None
            run.sent.clear()
            self._transport.abandon(made + inputs.made)
            self._membership.notify()
            is_death = made and ws.loss is not None and not ws.is_retired
            if is_death and team is None and isinstance(error, RetryableError):
                killers = len(run.killers)
                await self._blame(run, ws)
                error.is_progress = len(run.killers) > killers
            raise
        result: BatchResult = pickle.loads(pickled)
        self._keep(run, values, ws)
        self.gatherer.note_result(result, ws, batch.ids)
        return result

    def note_redone(self, batch: Batch, ws: WorkerState, cause: str, start: float) -> None:
        self._record(RecoveryRecord("redone", ws.name, cause, batch.ids, start, perf_counter()))

    async def _result(self, made: list[Key]) -> Any:
        last = await self._transport.gather(made[-1])
        await self._transport.finish(made[1:-1])
        return last

    def _keep(self, run: Run, values: list[Value], ws: WorkerState) -> None:
        """Store the outputs that came inline with a result. Their lineage is no longer needed."""
        versions = [reference() for reference in run.batch.outputs[0]] if values else []
        for version, value in zip(versions, values, strict=True):
            if version is not None:
                version.value, version.origin = value, None
        self.gatherer.note_inline([*filter(None, versions)], ws, max(run.batch.ids, default=None))

    def _publish(self, run: Run, bundles: list[Key]) -> None:
        """Let later batches refer to the outputs, so that Dask starts them without the client."""
        batch = run.batch
        depth = run.depth + checkpoints.weight(batch)
        for key, references in zip(bundles, batch.outputs, strict=True):
            for item, reference in enumerate(references):
                if (version := reference()) is not None and version.origin is not None:
                    version.depth = depth if run.is_new else version.depth
                    if (holding := version.held()) and not _is_available(holding.location):
                        holding.location, holding.ws = Location(key, item, version.box), key.ws
        run.bundles, run.is_new = bundles, False
        run.sent.set()

    async def _device_for(self, batch: Batch) -> RemoteDevice:
        """The batch's planned device. If that is lost, the least busy device that can run the
        batch."""
        planned, membership = batch.device, self._membership
        if planned.ws.loss is None:
            return planned

        def stand_ins() -> list[RemoteDevice]:
            return [d for m in membership.workers for d in m.devices if batch.choose(d) is not None]

        if not (able := await membership.until(stand_ins, membership.timeout_seconds)):
            raise ClusterError(
                f"no worker is left that can run {batch}, and none has joined in "
                f"{membership.timeout_seconds:g} s. It was on {planned.name}, "
                f"which was given up since {planned.ws.loss}"
            )
        busy_seconds: dict[RemoteDevice | None, float] = defaultdict(float)
        for run in self.runs.values():
            busy_seconds[run.device] += run.batch.seconds
        return min(able, key=lambda device: (device.kind != planned.kind, busy_seconds[device]))

    async def _blame(self, run: Run, ws: WorkerState) -> None:
        """Count a worker's death against a batch. At `MOST_DEATHS`, fail the step that was
        running."""
        run.deaths += 1
        if run.deaths < MOST_DEATHS:
            return
        events = [event for _, event in await self._transport.scheduler.events(topic=agent.TOPIC)]
        last = next((e for e in reversed(events) if e["session"] == ws.session), None)
        if last is not None and last["batch"] == run.batch.number and last["step"] is not None:
            error = ClusterError(
                f"{MOST_DEATHS} workers were lost while it was under way. "
                f"The last was {ws.name}: {ws.loss}"
            )
            if run.pending is None:
                raise ClusterError(f"task {run.batch.ids[last['step']]} cannot run again: {error}")
            run.killers[last["step"]] = error
            run.batch.failed_steps |= {last["step"]}

    # Finding data

    async def _find(self, holding: Holding, near: WorkerState | None) -> Location | None:
        """A key that holds the version, on `near` if possible.

        None if it is best taken from the client. If nothing holds it, the batch that made it is run
        again.
        """
        version = holding.version
        while version.value is None:
            if available := [
                p for p in (*version.kept, holding.location) if p and p.key.is_available
            ]:
                if holding.ws is not None and holding.ws.loss is not None:
                    holding.ws = available[0].key.ws or holding.ws  # For the planner.
                return next(
                    (location for location in available if location.key.ws is near), available[0]
                )
            if (origin := version.origin) is None:
                await self._await_a_copy(version)
                continue
            if origin[0] not in self.runs:
                self._begin([*map(_run_again, origin)])
            run = self.runs[origin[version.rank]]
            if run.bundles is not None and all(key.is_available for key in run.bundles):
                self._publish(run, run.bundles)
            else:
                run.sent.clear()
                await run.sent.wait()
        location = holding.location
        return (
            location
            if near and location and location.key.ws is near and location.key.is_available
            else None
        )

    async def _await_a_copy(self, version: Version) -> None:
        """Wait up to the timeout for a copy of a checkpoint, since its workers may only be busy."""

        def is_back() -> bool:
            return version.value is not None or any(map(_is_available, version.kept))

        def is_gone() -> bool:
            return all(p.key.is_abandoned or not p.key.is_checkpoint for p in version.kept)

        await self._membership.until(
            lambda: is_back() or is_gone(), self._membership.timeout_seconds
        )
        if not is_back():
            raise ClusterError(_why_lost(version.kept))

    async def find_all(
        self, loads: Sequence[Load], near: WorkerState | None
    ) -> list[Location | None]:
        while True:
            locations = [await self._find(load.holding, near) for load in loads]
            if all(location is None or location.key.is_available for location in locations):
                return locations

    async def add_inputs(
        self, inputs: TaskInputs, loads: Sequence[Load], task: int | None
    ) -> list[Any]:
        """Add the loads to a task's inputs, wait for any uploads, and return each load's slot."""
        ws = inputs.ws
        await self._files.read_there(loads, ws)
        cached = [self.gatherer.cached(load, ws) for load in loads]
        wanted = [load for load, location in zip(loads, cached, strict=True) if location is None]
        found = iter(await self.find_all(wanted, ws))
        locations = [location or next(found) for location in cached]
        if ws.loss is not None or not all(p is None or p.key.is_available for p in locations):
            raise RetryableError("a worker was lost")
        slots = self.gatherer.add_inputs(inputs, loads, locations, task)
        for key in inputs.needed:
            if key.upload is not None and (key.future is None or not key.upload.done()):
                await self._retries.guard(asyncio.shield(key.upload), inputs.needed)
        if not all(key.is_available for key in inputs.needed):
            raise RetryableError("a worker was lost")
        return slots

    async def download(self, loads: Sequence[Load], reason: str, task: int | None) -> list[Value]:
        locations = await self.find_all(loads, None)
        needed = [*{location.key: None for location in locations if location is not None}]
        download = self.gatherer.download(loads, locations, self._retries.any_worker, reason, task)
        return await self._retries.guard(download, needed)


def _run_again(batch: Batch) -> Run:
    if any(v.checksums and v.checksums.has_changed(box) for v, box in batch.inputs):
        raise ClusterError(
            f"the result of {batch} was lost with a worker, and cannot be computed again, since a "
            "mapped file that it read has changed"
        )
    return Run(batch, [Load(source.hold(), box) for source, box in batch.inputs], None)


def _is_available(location: Location | None) -> bool:
    return location is not None and location.key.is_available


def _why_lost(kept: Sequence[Location]) -> str:
    key = kept[0].key
    if key.is_ours:
        holders = " and ".join(sorted({str(location.key.address) for location in kept}))
        return f"every copy of a checkpoint was lost, with the workers at {holders}"
    if key.obstacle is not None:
        return f"a chunk of a dask.array is held up: {key.obstacle}"
    name = (key.original or key.future).key
    return f"Dask has lost the chunk {name} of a dask.array, and cannot compute it again"
