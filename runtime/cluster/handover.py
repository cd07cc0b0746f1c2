"""Moving a runtime's data off a worker that is told to close.

`retire_workers` moves a worker's keys itself. But `scale()` closes workers without doing so,
and several at once, which could take both copies of a checkpoint, or a chunk of a result.
"""

import asyncio
import pickle
from contextlib import suppress
from typing import Any

from distributed import Status, WorkerPlugin

_MOST_SECONDS = 30.0
_PORTION_BYTES = 64 << 20
_CACHES = ("startile-extract", "startile-upload")


class Handover(WorkerPlugin):  # type: ignore[misc]
    """A worker has one plugin for each runtime, until the runtime and its results are both gone."""

    def __init__(self, client_id: str, results: str) -> None:
        """`results` names the Dask task group of the runtime's results."""
        self._client_id, self._results = client_id, results

    async def uninstall_after_results(self, worker: Any, name: str) -> None:
        function, arguments = pickle.dumps(_until_forgotten), pickle.dumps((self._results,))
        with suppress(OSError, RuntimeError):  # The worker or the scheduler is closing.
            await worker.scheduler.run_function(function=function, args=arguments)
        if worker.status is not Status.closing:
            worker.plugins.pop(name, None)

    async def teardown(self, worker: Any) -> None:
        if worker.batched_stream.closed():  # The scheduler is gone, or has dropped this worker.
            return
        arguments = pickle.dumps((worker.address, self._client_id, self._results))
        with suppress(OSError):
            async with asyncio.timeout(_MOST_SECONDS):
                await worker.scheduler.run_function(function=pickle.dumps(_move), args=arguments)


async def _until_forgotten(group: str, dask_scheduler: Any) -> None:
    """On the scheduler: wait until no result is left, and nothing that was computed from one."""
    while group in dask_scheduler.task_groups:
        await asyncio.sleep(0.25)


async def _move(address: str, client_id: str, results: str, dask_scheduler: Any) -> None:
    """On the scheduler: copy the client's keys and the results from a closing worker, until each
    is on one that stays. If that one closes next, it passes them on in its turn."""
    scheduler = dask_scheduler
    while (leaver := scheduler.workers.get(address)) and (
        client := scheduler.clients.get(client_id)
    ):
        staying = {
            w for w in scheduler.workers.values() if w.status in (Status.running, Status.paused)
        }
        if leaver not in staying:  # Until then, others may still choose it for their keys.
            left = [
                task
                for task in leaver.has_what
                if task in client.wants_what or task.group_key == results
                if staying.isdisjoint(task.who_has) and task.prefix.name not in _CACHES
            ]
            if not (left and staying):
                return
            target = min(staying, key=lambda w: (w.status is not Status.running, w.nbytes))
            await scheduler.gather_on_worker(target.address, {k: [address] for k in _portion(left)})
        await asyncio.sleep(0.01)


def _portion(tasks: list[Any]) -> list[Any]:
    """The next keys to move. A nanny allows only a few seconds, so keys that could not be computed
    again go first."""
    keys, nbytes = [], 0
    for task in sorted(tasks, key=lambda task: bool(task.dependencies)):
        if nbytes < _PORTION_BYTES:
            keys.append(task.key)
            nbytes += task.get_nbytes()
    return keys
