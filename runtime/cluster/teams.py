"""Running a collective's batches together. An attempt succeeds for all of them, or for none."""

import asyncio
import pickle
import uuid
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from startile.runtime.cluster import agent
from startile.runtime.cluster.attempts import MOST_DEATHS, Attempts, Run
from startile.runtime.cluster.batch import PendingBatch
from startile.runtime.cluster.exchange import PeerLost
from startile.runtime.cluster.membership import Membership
from startile.runtime.cluster.program import BatchResult, PartFailed, Team
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.transport import RetryableError, Transport, end
from startile.runtime.cluster.worker_state import WorkerState


class Teams:
    def __init__(
        self, attempts: Attempts, transport: Transport, membership: Membership, retries: Retries
    ) -> None:
        self._attempts, self._transport = attempts, transport
        self._membership, self._retries = membership, retries

    async def run(self, batches: Sequence[PendingBatch]) -> list[tuple[Any, WorkerState]]:
        """Run a collective for the first time. Returns what each part returned, and where."""
        runs = [Run(pending.batch, pending.loads, pending, is_new=True) for pending in batches]
        results = await self.run_to_end(runs)
        return [(pickle.loads(x.answer), run.ws) for x, run in zip(results, runs, strict=True)]

    async def run_to_end(self, runs: Sequence[Run]) -> list[BatchResult]:
        start = perf_counter()
        results = await self._retries.retry(self._attempt, runs)
        if runs[0].pending is None or runs[0].deaths:
            cause = "a worker was lost, and workers that exchange data start again together"
            for run in runs:
                self._attempts.note_redone(run.batch, run.ws, cause, start)
        return results

    async def _attempt(self, runs: Sequence[Run]) -> list[BatchResult]:
        await self._attempts.prepare(runs)
        peers = " ".join([f"{run.ws.address} {run.ws.session}" for run in runs])
        team = Team(uuid.uuid4().hex, 0, peers, self._membership.timeout_seconds)
        launches = [
            asyncio.ensure_future(self._attempts.launch(run, team._replace(rank=rank)))
            for rank, run in enumerate(runs)
        ]
        try:
            return await asyncio.gather(*launches)
        except BaseException as error:
            for run, launch in zip(runs, launches, strict=True):
                if launch.done() and not launch.cancelled() and (failure := launch.exception()):
                    self._check_link(failure.__cause__, run.ws, runs)
            for ws in {run.ws for run in runs if run.ws.loss is None}:
                call = self._transport.call(ws.address, agent.abort_team, ws.session, team.name)
                self._membership.spawn(call)
            await end(launches)
            if isinstance(error, RetryableError):
                await self._give_up_if_hopeless(error, runs)
            raise

    def _check_link(self, cause: Any, ws: WorkerState, runs: Sequence[Run]) -> None:
        if isinstance(cause, PeerLost) and (peer := runs[cause.args[0]].ws) is not ws:
            self._retries.check_link(peer, ws)

    async def _give_up_if_hopeless(self, error: RetryableError, runs: Sequence[Run]) -> None:
        if isinstance(error.__cause__, PartFailed):
            raise error.__cause__
        if error.__cause__ is not None:  # A peer may have seen a death before the client has.
            await self._membership.until(lambda: any(run.ws.loss for run in runs), 1.0)
        if any(run.ws.loss is not None for run in runs):
            error.__cause__ = None
            runs[0].deaths += any(run.ws.loss and not run.ws.is_retired for run in runs)
        if runs[0].deaths >= MOST_DEATHS and runs[0].pending is not None:
            raise PartFailed(f"workers were lost in {MOST_DEATHS} attempts")
