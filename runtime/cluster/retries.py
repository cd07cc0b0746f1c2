"""Waiting on Dask without hanging, and trying again within bounds.

A `RetryableError` leads to another attempt. Any other exception ends the runtime.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster.gather import TaskInputs
from startile.runtime.cluster.membership import Membership
from startile.runtime.cluster.transport import Key, RetryableError, end
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.tasks.failure import describe

T = TypeVar("T")

_MOST_ERRORS = 4
"""How many attempts may fail while no worker is lost."""
_QUICK_RETRIES, _MOST_LOSSES = 3, 50


class Retries:
    def __init__(self, membership: Membership, fail: Callable[[BaseException], None]) -> None:
        self._membership, self._fail = membership, fail
        self._tasks: set[asyncio.Task[None]] = set()
        self._checking: set[tuple[WorkerState, WorkerState]] = set()

    def spawn(self, request: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a coroutine in the background. If it raises, the runtime fails."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self._fail(error)

        self._tasks.add(task := asyncio.ensure_future(request))
        task.add_done_callback(done)
        return task

    async def close(self) -> None:
        await end(self._tasks)

    def any_worker(self) -> WorkerState:
        if not self._membership.workers:
            raise RetryableError("there is no worker")
        return self._membership.workers[0]

    async def retry(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Call `attempt` until it returns without a `RetryableError`, or has failed too often."""
        errors = losses = 0
        while True:
            workers = self._membership.workers
            try:
                return await attempt(*args)
            except RetryableError as error:
                losses = 0 if error.is_progress else losses + 1
                # It may be a loss that the client has yet to hear of.
                if (cause := error.__cause__) is not None or losses > _QUICK_RETRIES:
                    await self._membership.await_polls()
                if cause is not None:
                    errors += all(ws.loss is None for ws in workers)
                    if errors >= _MOST_ERRORS:
                        message = f"{error}, {errors} times over: {describe(cause)}"
                        raise ClusterError(message) from cause
                if losses >= _MOST_LOSSES:
                    message = f"one piece of work was tried {losses} times. The last time, {error}"
                    raise ClusterError(message) from error
                await self._await_a_worker()

    async def while_workers_exist(self, awaitable: Awaitable[T]) -> T:
        """Await work that Dask places itself, but raise once the cluster has had no worker for the
        timeout. Dask would wait for ever."""
        task = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([task], timeout=0.25))[0]:
                await self._await_a_worker()
            return task.result()
        finally:
            task.cancel()

    async def _await_a_worker(self) -> None:
        membership, seconds = self._membership, self._membership.timeout_seconds
        if not await membership.until(lambda: membership.workers, seconds):
            raise ClusterError(f"no worker is left, and none has joined in {seconds:g} s")

    async def guard(
        self, awaitable: Awaitable[T], keys: Sequence[Key], inputs: TaskInputs | None = None
    ) -> T:
        """Await, but raise `RetryableError` as soon as one of the keys is unavailable. If the wait
        is long, check the links over which `inputs` have to come."""
        task, membership = asyncio.ensure_future(awaitable), self._membership
        generations = {key: key.generation for key in keys}
        try:
            while all(key.is_available and key.generation == n for key, n in generations.items()):
                waited: list[asyncio.Future[Any]] = [task, membership.changed]
                done, _ = await asyncio.wait(
                    waited, timeout=membership.timeout_seconds / 8, return_when="FIRST_COMPLETED"
                )
                if task.done() and not task.cancelled():
                    return task.result()
                if task.done():
                    raise RetryableError("Dask cancelled a key") from asyncio.CancelledError()
                for source in inputs.sources if inputs and not done else ():
                    assert inputs is not None
                    self.check_link(source, inputs.ws)
            raise RetryableError("a worker was lost")
        finally:
            task.cancel()

    def check_link(self, source: WorkerState, target: WorkerState) -> None:
        if (source, target) not in self._checking:
            self._checking.add((source, target))
            check = self._membership.spawn(self._membership.check_link(source, target))
            check.add_done_callback(lambda _: self._checking.discard((source, target)))
