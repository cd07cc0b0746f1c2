"""Following keys that Dask has moved, as it does when it retires a worker or rebalances.

A key that is on a worker which Startile is not using has no `ws`, and Dask fetches it for whichever
task needs it. The locator watches such a key until it is on a worker in use, or is gone.
"""

import pickle
from collections.abc import Iterable

from startile.runtime.cluster import substitutes
from startile.runtime.cluster.substitutes import Plan, Workers
from startile.runtime.cluster.transport import Key, Transport
from startile.runtime.cluster.worker_state import WorkerState


class Locator:
    def __init__(self, transport: Transport, timeout_seconds: float) -> None:
        self._transport, self._timeout_seconds = transport, timeout_seconds

    def is_in_doubt(self) -> bool:
        """Whether some key is not known to be on a worker in use, or on its way to one."""
        return any(
            key.ws is None or key.ws.loss or key.future.status == "lost" for key in self._followed()
        )

    async def update(
        self, workers: Iterable[WorkerState], stuck: set[str], silent: set[str]
    ) -> bool:
        """Ask the scheduler where the keys are. `workers` are those that are staying. Return
        whether any key has moved, gone, or been given a substitute."""
        transport, keys = self._transport, self._followed()
        staying = {ws.address: ws for ws in workers}
        before = [*map(_state, keys)]
        were_computed = {key for key in keys if key.future.status in ("finished", "lost")}
        where = await transport.scheduler.who_has(keys=[key.name for key in keys]) if keys else {}
        awaited = []
        for key in keys:
            if holders := set(where[key.name]) - silent:
                if key.address in silent:
                    key.generation += 1
                key.address = min(holders, key=lambda a: (a not in staying, a != key.address, a))
                key.ws, key.obstacle = staying.get(key.address), None
            elif not key.is_ours:
                key.ws = None
                awaited.append(key)
            elif key.is_checkpoint and where[key.name]:
                key.ws, key.obstacle = None, "its worker does not answer"
            elif key in were_computed or key.ws is None:
                transport.abandon([key])
        if awaited and staying:
            await self._substitute(awaited, Workers(set(staying), stuck, silent))
        return before != [*map(_state, keys)]

    async def _substitute(self, chunks: list[Key], workers: Workers) -> None:
        transport = self._transport
        originals = {key.name: (key.original or key.future).key for key in chunks}
        plan: Plan = pickle.loads(
            await transport.client.run_on_scheduler(
                substitutes.plan, originals, workers, self._timeout_seconds
            )
        )
        annotations = {"workers": plan.restrictions.get, "resources": plan.resources.get}
        names = [*{*plan.names.values()}]
        futures = dict(
            zip(names, transport.submit([(plan.tasks, annotations)], names), strict=True)
        )
        for key in chunks:
            key.obstacle = plan.obstacles.get(key.name)
            if (name := plan.names.get(key.name)) is not None:
                key.original = key.original or key.future
                key.name, key.future, key.address = name, futures[name], None
                key.generation += 1

    def _followed(self) -> list[Key]:
        """The keys to follow. Extracts and uploads are left out, being copies for one worker's
        use."""
        return [
            key
            for key in list(self._transport.keys.values())
            if key.future is not None and key.target is None and key.upload is None
        ]


def _state(key: Key) -> tuple[object, ...]:
    return key.ws, key.address, key.generation, key.is_available
