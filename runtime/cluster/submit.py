"""Seeing batches and fetches through, whatever happens to the workers.

Each has a coroutine, which makes attempts until one succeeds.
"""

import pickle
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster import agent
from startile.runtime.cluster.attempts import Attempts, Run
from startile.runtime.cluster.batch import PendingBatch
from startile.runtime.cluster.membership import Membership
from startile.runtime.cluster.placement import Outcome
from startile.runtime.cluster.program import BatchResult, PartFailed
from startile.runtime.cluster.replica_maps import Fetch
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.teams import Teams
from startile.runtime.cluster.transport import Transport
from startile.runtime.cluster.worker_state import RemoteDevice, WorkerState
from startile.runtime.tasks.failure import describe

_FETCH_BYTES = 256 << 20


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
        self._report = report
        self._attempts = attempts = Attempts(transport, membership, retries, self._begin, record)
        self._runs, self.checkpoints = attempts.runs, attempts.checkpoints
        self.teams = Teams(attempts, transport, membership, retries)

    def send(self, pending: PendingBatch) -> None:
        self._begin([Run(pending.batch, pending.loads, pending, is_new=True)])

    async def fetch(self, fetch: Fetch, then: Callable[[Fetch], None]) -> None:
        """Download a fetch's loads, and call `then`. The array is written only once all the loads,
        or as many as their workers should send at once, have arrived."""
        loads, nbytes = [], 0
        for i, load in enumerate(fetch.loads, 1):
            loads.append(load)
            nbytes += load.holding.version.nbytes(load.box)
            ws = load.holding.ws
            most_bytes = min(_FETCH_BYTES, ws.capacity_bytes // 2) if ws else _FETCH_BYTES
            if nbytes >= most_bytes or i == len(fetch.loads):
                values = await self._retries.retry(
                    self._attempts.download, loads, fetch.reason, fetch.job.id
                )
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

    def _begin(self, runs: list[Run]) -> None:
        self._runs |= {run.batch: run for run in runs}
        self._retries.spawn(self._run_to_end(runs[0]) if runs[0].batch.ids else self._redo(runs))

    def _end(self, run: Run) -> None:
        del self._runs[run.batch]
        run.sent.set()  # Its keys may have just been lost, while `_find` waits for new ones.

    async def _redo(self, runs: list[Run]) -> None:
        """Run a collective again, for its outputs."""
        try:
            await self.teams.run_to_end(runs)
        except PartFailed as failure:
            raise ClusterError(
                f"{runs[0].batch} had to run again after a worker was lost, and this time "
                f"{failure.args[0]}"
            ) from None
        for run in runs:
            self._end(run)

    async def _attempt(self, run: Run) -> BatchResult:
        start, is_first = perf_counter(), run.device is None
        await self._attempts.prepare([run])
        result = await self._attempts.launch(run)
        if run.pending is not None and (not is_first or run.device is not run.batch.device):
            cause = "a worker was lost before they were reported"
            self._attempts.note_redone(run.batch, run.ws, cause, start)
        return result

    async def _run_to_end(self, run: Run) -> None:
        batch, start = run.batch, perf_counter()
        result = await self._retries.retry(self._attempt, run)
        self._end(run)
        device = run.device
        assert device is not None
        errors = {i: unpickle_error(data, device) for i, data in result.errors.items()}
        if run.pending is None:
            if errors:
                step, error = errors.popitem()
                raise ClusterError(
                    f"task {batch.ids[step]} had to run again after a worker was lost, "
                    f"and this time raised {describe(error)}"
                ) from error
            self._attempts.note_redone(batch, device.ws, "their results were lost", start)
            return
        batch.failed_steps = frozenset(
            [i for i, ran in enumerate(result.executions) if not ran or i in errors]
        )
        chosen = zip(batch.choices, batch.choose(device) or (), strict=True)
        options: Any = {pattern[0][1]: option for pattern, (option, _) in chosen}
        self._report(Outcome(run.pending, device, options, result.executions, errors | run.killers))


def unpickle_error(data: bytes, device: RemoteDevice) -> BaseException:
    pickled, description, frames = pickle.loads(data)
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(description)
    assert isinstance(error, BaseException)
    error.add_note(f"on {device.name}:\n{frames.rstrip()}")
    return error
