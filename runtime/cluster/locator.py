"""Following keys that Dask has moved, as it does when it retires a worker or rebalances.

A key that lies on a worker which is no member has no `member`, and is fetched by whichever task
needs it. The locator watches such a key until it is on a member again, or is gone.
"""

import pickle
from collections.abc import Iterable

from startile.runtime.cluster import substitutes
from startile.runtime.cluster.substitutes import Plan, Workers
from startile.runtime.cluster.transport import Key, Wire
from startile.runtime.cluster.worker_state import Member


class Locator:
    def __init__(self, wire: Wire, patience_seconds: float) -> None:
        self._wire, self._patience_seconds = wire, patience_seconds

    def is_in_doubt(self) -> bool:
        """Whether some key is not known to lie on a member, or to be on its way there."""
        return any(
            key.member is None or key.member.loss or key.future.status == "lost"
            for key in self._followed()
        )

    async def update(self, members: Iterable[Member], stuck: set[str], silent: set[str]) -> bool:
        """Ask the scheduler where the keys are. `members` are those that stay. Returns whether any
        key has moved, gone, or been given a substitute."""
        wire, keys = self._wire, self._followed()
        staying = {member.address: member for member in members}
        before = [*map(_state, keys)]
        were_computed = {key for key in keys if key.future.status in ("finished", "lost")}
        where = await wire.scheduler.who_has(keys=[key.name for key in keys]) if keys else {}
        awaited = []
        for key in keys:
            if holders := set(where[key.name]) - silent:
                if key.address in silent:
                    key.generation += 1
                key.address = min(holders, key=lambda a: (a not in staying, a != key.address, a))
                key.member, key.obstacle = staying.get(key.address), None
            elif not key.is_ours:
                key.member = None
                awaited.append(key)
            elif key.is_checkpoint and where[key.name]:
                key.member, key.obstacle = None, "its worker does not answer"
            elif key in were_computed or key.member is None:
                wire.abandon([key])
        if awaited and staying:
            await self._substitute(awaited, Workers(set(staying), stuck, silent))
        return before != [*map(_state, keys)]

    async def _substitute(self, chunks: list[Key], workers: Workers) -> None:
        wire = self._wire
        originals = {key.name: (key.original or key.future).key for key in chunks}
        plan: Plan = pickle.loads(
            await wire.client.run_on_scheduler(
                substitutes.plan, originals, workers, self._patience_seconds
            )
        )
        annotations = {"workers": plan.restrictions.get, "resources": plan.resources.get}
        names = [*{*plan.names.values()}]
        futures = dict(zip(names, wire.submit([(plan.tasks, annotations)], names), strict=True))
        for key in chunks:
            key.obstacle = plan.obstacles.get(key.name)
            if (name := plan.names.get(key.name)) is not None:
                key.original = key.original or key.future
                key.name, key.future, key.address = name, futures[name], None
                key.generation += 1

    def _followed(self) -> list[Key]:
        """Parcels and uploads are left out. They are only copies, for one member's use."""
        return [
            key
            for key in list(self._wire.keys.values())
            if key.future is not None and key.target is None and key.upload is None
        ]


def _state(key: Key) -> tuple[object, ...]:
    return key.member, key.address, key.generation, key.is_sound
