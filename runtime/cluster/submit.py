"""Submitting batches to Dask and fetching their results, whatever happens to the workers.

Each batch has a coroutine that makes *attempts*. An attempt finds the batch's inputs, submits it
under new keys, and waits for its result. The attempt is abandoned as soon as a key that it needs is
unavailable. An input that no worker has is computed again, by running the batch that made it in the
same way.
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
from startile.runtime.cluster.batch import Batch, PendingBatch
from startile.runtime.cluster.checkpoints import Checkpoints
from startile.runtime.cluster.gather import Gatherer, TaskInputs
from startile.runtime.cluster.membership import Membership
from startile.runtime.cluster.placement import Outcome
from startile.runtime.cluster.program import BatchResult, Call, Value
from startile.runtime.cluster.replica_maps import Fetch
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.run_spec import Function
from startile.runtime.cluster.transport import Key, RetryableError, Transport
from startile.runtime.cluster.versions import Holding, Load, Location, Version
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState
from startile.runtime.tasks.failure import describe
from startile.runtime.trace import RecoveryRecord

MOST_DEATHS = 3
"""A task fails once this many workers have died with its batch, the last while the task was
running."""
_FETCH_BYTES = 256 << 20


@dataclass(slots=True, eq=False)
class _Run:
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
    deaths: int = 0
    """How many workers have died during its attempts."""
    killers: dict[int, BaseException] = field(default_factory=dict)
    """The steps that are blamed for killing workers, each with its error."""


class Submitter:
    def __init__(
        self,
        transport: Transport,
        membership: Membership,
        retries: Retries,
        report: Callable[[Outcome], None],
        record: Callable[[Any], None],
    ) -> None:
        self._transport, self._membership, self._retries = transport, membership, retries
        self._report, self._record = report, record
        self.gatherer = Gatherer(transport, record)
        self._runs: dict[Batch, _Run] = {}
        self.checkpoints = Checkpoints(self, transport, membership, retries)

    def send(self, pending: PendingBatch) -> None:
        self._begin(_Run(pending.batch, pending.loads, pending, is_new=True))

    async def fetch(self, fetch: Fetch, then: Callable[[Fetch], None]) -> None:
        """Download a fetch's loads, and call `then`. The array is written only once all the loads,
        or `_FETCH_BYTES` of them, have arrived."""
        loads, nbytes = [], 0
        for i, load in enumerate(fetch.loads, 1):
            loads.append(load)
            nbytes += load.holding.version.nbytes(load.box)
            if nbytes >= _FETCH_BYTES or i == len(fetch.loads):
                values = await self._retries.retry(self.download, loads, fetch.reason, fetch.job.id)
                for one, value in zip(loads, values, strict=True):
                    fetch.deliver(one.box, value)
                loads, nbytes = [], 0
        then(fetch)

    def cancel(self, batches: Iterable[PendingBatch]) -> None:
        """Ask the workers to skip the tasks that have not started. Later attempts skip every
        task."""
        numbers: dict[WorkerState, list[int]] = {}
        for pending in batches:
            if (run := self._runs.get(pending.batch)) and run.device and run.bundles is not None:
                numbers.setdefault(run.device.ws, []).append(pending.batch.number)
        for ws, its_numbers in numbers.items():
            self._membership.spawn(
                self._transport.call(ws.address, agent.cancel, ws.session, its_numbers)
            )

    # Batches

    def _begin(self, run: _Run) -> None:
        self._runs[run.batch] = run
        self._retries.spawn(self._run_to_end(run))

    async def _run_to_end(self, run: _Run) -> None:
        batch, start = run.batch, perf_counter()
        result = await self._retries.retry(self._attempt, run)
        del self._runs[batch]
        run.sent.set()  # Its keys may have just been lost, while `_find` waits for new ones.
        device = run.device
        assert device is not None
        errors = {i: _unpickle_error(data, device) for i, data in result.errors.items()}
        if run.pending is None:
            if errors:
                step, error = errors.popitem()
                raise ClusterError(
                    f"task {batch.ids[step]} had to run again after a worker was lost, "
                    f"and this time raised {describe(error)}"
                ) from error
            self._note_redone(batch, device.ws, "their results were lost", start)
            return
        batch.failed_steps = frozenset(
            [i for i, ran in enumerate(result.executions) if not ran or i in errors]
        )
        chosen = zip(batch.choices, batch.choose(device) or (), strict=True)
        options = {pattern[0][0]: option for pattern, (option, _) in chosen}
        self._report(Outcome(run.pending, device, options, result.executions, errors | run.killers))

    async def _attempt(self, run: _Run) -> BatchResult:
        batch, start, is_first = run.batch, perf_counter(), run.device is None
        if is_first and run.pending is not None:
            holdings = [load.holding for load in run.loads]
            for holding in holdings:
                if holding.location is None and holding.version.origin in self._runs:
                    await self._find(holding, None)  # Its depth is known once it has been sent.
            await self.checkpoints.save_deep(holdings)
        elif run.deaths:  # It may be what kills workers.
            await self.checkpoints.await_repair()
        run.device = device = await self._device_for(batch)
        ws, functions = device.ws, [f for _, f in batch.choose(device) or ()]
        code = [
            Load(batch.program, batch.program.version.box),
            *(f.load(ws) for f in functions),
        ]
        inputs, made = TaskInputs(ws), []
        try:
            slots = await self.add_inputs(inputs, code + run.loads, batch.ids[0])
            is_cancelled = run.pending is not None and run.pending.cancellation is not None
            call = Call(
                ws.session, batch.number, device.index, slots[0],
                [*map(Function.code, functions, slots[1:])], slots[len(code) :],
                frozenset(range(len(batch.ids))) if is_cancelled else batch.failed_steps,
                batch.is_inline, is_isolated=run.deaths >= MOST_DEATHS - 1,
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
        except RetryableError as error:
            run.bundles = None
            run.sent.clear()
            self._transport.abandon(made + inputs.made)
            self._membership.notify()
            if made and ws.loss is not None and not ws.is_retired:
                killers = len(run.killers)
                await self._blame(run, ws)
                error.is_progress = len(run.killers) > killers
            raise
        result: BatchResult = pickle.loads(pickled)
        self._keep(run, values, ws)
        self.gatherer.note_result(result, ws, batch.ids)
        if run.pending is not None and (not is_first or device is not batch.device):
            self._note_redone(batch, ws, "a worker was lost before they were reported", start)
        return result

    def _note_redone(self, batch: Batch, ws: WorkerState, cause: str, start: float) -> None:
        self._record(RecoveryRecord("redone", ws.name, cause, batch.ids, start, perf_counter()))

    async def _result(self, made: list[Key]) -> Any:
        last = await self._transport.gather(made[-1])
        await self._transport.finish(made[1:-1])
        return last

    def _keep(self, run: _Run, values: list[Value], ws: WorkerState) -> None:
        """Store the outputs that came inline with a result. Their lineage is no longer needed."""
        versions = [reference() for reference in run.batch.outputs[0]] if values else []
        for version, value in zip(versions, values, strict=True):
            if version is not None:
                version.value, version.origin = value, None
        self.gatherer.note_inline([*filter(None, versions)], ws, run.batch.ids[-1])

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
                f"no worker is left that can run task {batch.ids[0]}, and none has joined in "
                f"{membership.timeout_seconds:g} s. It was on {planned.name}, "
                f"which was given up since {planned.ws.loss}"
            )
        busy_seconds: dict[RemoteDevice | None, float] = defaultdict(float)
        for run in self._runs.values():
            busy_seconds[run.device] += run.batch.seconds
        return min(able, key=lambda device: (device.kind != planned.kind, busy_seconds[device]))

    async def _blame(self, run: _Run, ws: WorkerState) -> None:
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


def _unpickle_error(data: bytes, device: RemoteDevice) -> BaseException:
    pickled, description, frames = pickle.loads(data)
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(description)
    assert isinstance(error, BaseException)
    error.add_note(f"on {device.name}:\n{frames.rstrip()}")
    return error
