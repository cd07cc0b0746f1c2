"""Waiting on Dask without hanging, and trying again within bounds.

A `Setback` is worth another attempt. Any other exception ends the runtime.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster.gather import Shipment
from startile.runtime.cluster.membership import Roster
from startile.runtime.cluster.transport import Key, Setback, end
from startile.runtime.cluster.worker_state import Member
from startile.runtime.tasks.failure import describe

T = TypeVar("T")

_MOST_ERRORS = 4
"""Attempts that fail with no worker lost."""
_MOST_LOSSES = 50


class Retries:
    def __init__(self, roster: Roster, fail: Callable[[BaseException], None]) -> None:
        self._roster, self._fail = roster, fail
        self._tasks: set[asyncio.Task[None]] = set()
        self._checking: set[tuple[Member, Member]] = set()

    def spawn(self, errand: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """If the errand raises, the runtime cannot go on."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self._fail(error)

        self._tasks.add(task := asyncio.ensure_future(errand))
        task.add_done_callback(done)
        return task

    async def close(self) -> None:
        await end(self._tasks)

    def any_member(self) -> Member:
        if not self._roster.members:
            raise Setback("there is no worker")
        return self._roster.members[0]

    async def persist(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> T:
        errors = losses = 0
        while losses < _MOST_LOSSES:
            members = self._roster.members
            try:
                return await attempt(*args)
            except Setback as setback:
                losses = 0 if setback.is_progress else losses + 1
                if (cause := setback.__cause__) is not None:
                    await self._roster.settle()
                    errors += all(member.loss is None for member in members)
                    if errors >= _MOST_ERRORS:
                        message = f"{setback}, {errors} times over: {describe(cause)}"
                        raise ClusterError(message) from cause
                await self._await_a_member()
        raise ClusterError(f"workers were lost {_MOST_LOSSES} times over one piece of work")

    async def while_staffed(self, awaitable: Awaitable[T]) -> T:
        """For work that Dask places itself, and that would wait for a worker for ever."""
        task = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([task], timeout=0.25))[0]:
                await self._await_a_member()
            return task.result()
        finally:
            task.cancel()

    async def _await_a_member(self) -> None:
        roster, seconds = self._roster, self._roster.patience_seconds
        if not await roster.until(lambda: roster.members, seconds):
            raise ClusterError(f"no worker is left, and none has joined in {seconds:g} s")

    async def guard(
        self, awaitable: Awaitable[T], keys: Sequence[Key], shipment: Shipment | None = None
    ) -> T:
        """Await, for as long as the keys are sound, and the links of the shipment whole."""
        task, roster = asyncio.ensure_future(awaitable), self._roster
        generations = {key: key.generation for key in keys}
        try:
            while all(key.is_sound and key.generation == n for key, n in generations.items()):
                waited: list[asyncio.Future[Any]] = [task, roster.changed]
                done, _ = await asyncio.wait(
                    waited, timeout=roster.patience_seconds / 8, return_when="FIRST_COMPLETED"
                )
                if task.done() and not task.cancelled():
                    return task.result()
                if task.done():
                    raise Setback("Dask cancelled a key") from asyncio.CancelledError()
                for source in shipment.sources if shipment and not done else ():
                    assert shipment is not None
                    self._check_link(source, shipment.member)
            raise Setback("a worker was lost")
        finally:
            task.cancel()

    def _check_link(self, source: Member, target: Member) -> None:
        if (source, target) not in self._checking:
            self._checking.add((source, target))
            check = self._roster.spawn(self._roster.check_link(source, target))
            check.add_done_callback(lambda _: self._checking.discard((source, target)))
