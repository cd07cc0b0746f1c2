"""The requests that Startile makes of a Dask client. They run on the client's event loop.

Dask waits for ever on a stopped worker, and `Client.gather` makes unrelated requests share that
wait. So each request is a coroutine of its own, which its caller can cancel.
"""

import asyncio
import itertools
import pickle
import uuid
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed.client import _wait
from distributed.utils_comm import gather_from_workers

from startile.runtime.base.errors import ClusterError
from startile.runtime.cluster.worker_state import WorkerState

T = TypeVar("T")

_TICK_SECONDS = 0.25
_GRACE_SECONDS = 0.3
"""How long to delay releasing a key that was just submitted. A release could overtake the
submission, and the key would then stay on the scheduler."""


class RetryableError(Exception):
    """Dask did not deliver. Another attempt may succeed, perhaps on another worker."""

    is_progress = False
    """Whether the next attempt will differ, so that this failure does not count towards the
    limit."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Key:
    """A Dask key. It is released when this object goes."""

    name: Any
    ws: WorkerState | None
    """The worker that computes it, or was last seen to hold it. None if that worker is not in
    use."""
    nbytes: int
    future: Any = None
    address: str | None = None
    """That worker's address, whether or not it is in use."""
    target: WorkerState | None = None
    """For an extract, the worker that it is meant for. Dask may keep either copy."""
    bytes_by_root: dict[int, int] | None = None
    """For an extract, its bytes by root."""
    task: int | None = None
    """For an extract, the id of the first task of the batch that needs it."""
    pieces: tuple["Key", ...] = ()
    """For an extract that is joined from others, those."""
    upload: "asyncio.Future[None] | None" = None
    is_ours: bool = True
    """False for a chunk of the user's `dask.array`."""
    is_checkpoint: bool = False
    """A checkpoint's key is kept when its worker is given up, in case that worker returns."""
    is_abandoned: bool = False
    generation: int = 0
    """Grows when tasks that already depend on the key may hang, and must be sent again."""
    original: Any = None
    """For a chunk of the user's that has a substitute, the chunk's own future."""
    obstacle: str | None = None
    """For a checkpoint or a chunk of the user's, why it cannot be fetched at present."""

    @property
    def is_available(self) -> bool:
        """Whether its value is on a worker, or can be expected there. Dask itself recovers the
        user's keys."""
        if not self.is_ours:
            return self.obstacle is None and self.future.status not in ("error", "cancelled")
        has_lost = any(ws and ws.loss for ws in (self.ws, self.target))
        return not (self.is_abandoned or has_lost or self.obstacle)


class Transport:
    def __init__(self, client: Any, direct: bool) -> None:
        """With `direct`, data goes straight to and from the workers, not by the scheduler."""
        self.client, self.scheduler, self._direct = client, client.scheduler, direct
        self.keys: weakref.WeakValueDictionary[Any, Key] = weakref.WeakValueDictionary()
        self._token, self._count = uuid.uuid4().hex[:16], itertools.count()
        self._unsent: list[tuple[Key, Any]] = []
        self._sent_at = 0.0

    def check(self) -> None:
        """Raise if the client has stopped. Any thread may call this, since closing a client ends
        the event loop that would have reported it."""
        if (status := self.client.status) != "running":
            is_closed = status in ("closing", "closed")
            raise self.lost("its Client was closed" if is_closed else "it hung up")

    def lost(self, cause: str) -> ClusterError:
        return ClusterError(f"lost the scheduler at {self.scheduler.address}: {cause}")

    def task(
        self,
        kind: str,
        ws: WorkerState,
        nbytes: int,
        function: Callable[..., Any],
        *args: Any,
        name: Any = None,
    ) -> Key:
        """Make a Dask task that is pinned to a worker. A `Key` among `args` stands for its value.
        The task is submitted by the next `finish`."""
        key = self._key(name or self.new_name(kind), ws, nbytes)
        arguments = [TaskRef(arg.name) if isinstance(arg, Key) else arg for arg in args]
        self._unsent.append((key, Task(key.name, function, *arguments)))
        return key

    def scatter(self, ws: WorkerState, value: Any, nbytes: int) -> Key:
        """Upload a value to a worker.

        No task may use the key until its `upload` is done. An upload is never cancelled: the
        scheduler would finish it anyway, and leave a key that nothing could release.
        """
        key = self._key(self.new_name("upload"), ws, nbytes)

        async def upload() -> None:
            futures = await self.client.scatter(
                {key.name: value}, workers=[ws.address], direct=self._direct, asynchronous=True
            )
            key.future = None if key.is_abandoned else futures[key.name]

        key.upload = asyncio.ensure_future(_as_retryable(upload()))
        key.upload.add_done_callback(lambda done: done.cancelled() or done.exception())
        return key

    async def finish(self, keys: Sequence[Key]) -> None:
        """Submit the tasks that have been made, and wait until these keys are computed."""
        await asyncio.sleep(0)  # Let other coroutines add to the same graph.
        self._send()
        futures = [key.future for key in keys]
        if None in futures:
            raise RetryableError("a key was given up")
        await _as_retryable(_wait(futures))
        for future in futures:
            if future.status == "error":
                raise RetryableError("a Dask task failed") from await future._exception()

    async def gather(self, key: Key) -> Any:
        await self.finish([key])
        if self._direct and key.ws is not None:
            found, *_ = await gather_from_workers({key.name: [key.ws.address]}, self.client.rpc)
            if key.name in found:
                return found[key.name]
        response = await _as_retryable(self.scheduler.gather(keys=[key.name]))
        if response["status"] != "OK":
            raise RetryableError(f"the scheduler could not fetch {key.name}")
        return response["data"][key.name]

    async def call(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on a worker's event loop, outside Dask's tasks."""
        answers = await self.client.run(_pickled, function, *args, workers=[address])
        return pickle.loads(answers[address])

    async def echo(self, address: str, data: bytes) -> None:
        """Send bytes to a worker and back, by the route that data takes."""
        if self._direct:
            await self.client.rpc(address).echo(data=data)
        else:
            await self.scheduler.proxy(msg={"op": "echo", "data": data}, worker=address)

    async def ping(self, workers: Iterable[WorkerState]) -> None:
        await _as_retryable(asyncio.gather(*[self.echo(ws.address, b"") for ws in workers]))

    def abandon(self, keys: Iterable[Key]) -> None:
        """Release these keys. A task that is pinned to a lost worker would wait for ever."""
        for key in keys:
            key.is_abandoned, future, key.future = True, key.future, None
            if future is not None:
                asyncio.get_running_loop().call_later(_GRACE_SECONDS, future.release)
                self._sent_at = monotonic()

    def keys_of(self, ws: WorkerState) -> list[Key]:
        return [key for key in list(self.keys.values()) if ws in (key.ws, key.target)]

    async def release_all(self) -> None:
        """Release all our keys, and return once the scheduler has forgotten them."""
        keys = [key for key in list(self.keys.values()) if key.is_ours]
        self._unsent.clear()
        if uploads := [key.upload for key in keys if key.upload and key.is_available]:
            await asyncio.wait(uploads, timeout=1.0)
        if any(key.future is None or not key.future.done() for key in keys if key.is_available):
            self._sent_at = monotonic()
        await asyncio.sleep(self._sent_at + _GRACE_SECONDS + 0.01 - monotonic())
        for key in list(self.keys.values()):
            key.is_abandoned = True
            if key.is_ours and key.future is not None:
                key.future.release()
            key.future = None
        # Releases travel in order, so a last one shows when all have arrived.
        name = self.new_name("last")
        futures = self.client.get({name: Task(name, int)}, [name], workers=["nowhere"], sync=False)
        for is_known in (True, False):
            while bool((await self.scheduler.get_task_status(keys=[name]))[name]) != is_known:
                await asyncio.sleep(0.003)
            futures[0].release()

    def new_name(self, kind: str) -> Any:
        # The scheduler keeps each first word for ever, so there are few of them.
        return f"startile-{kind}", self._token, next(self._count)

    def submit(self, layers: list[tuple[dict[Any, Any], dict[str, Any]]], names: list[Any]) -> Any:
        """Send tasks, each group with its annotations. Returns the futures of `names`."""
        if not names:
            return []
        named = {str(i): MaterializedLayer(*layer) for i, layer in enumerate(layers)}
        graph = HighLevelGraph(named, {name: set() for name in named})
        return self.client.get(graph, names, sync=False, retries=0, fifo_timeout=0)

    def _key(self, name: Any, ws: WorkerState, nbytes: int) -> Key:
        key = self.keys[name] = Key(name, ws, nbytes, address=ws.address)
        return key

    def _send(self) -> None:
        unsent, self._unsent = [pair for pair in self._unsent if not pair[0].is_abandoned], []
        by_address: dict[Any, dict[Any, Any]] = defaultdict(dict)
        for key, task in unsent:
            by_address[key.address][key.name] = task
        layers = [(tasks, {"workers": [address]}) for address, tasks in by_address.items()]
        futures = self.submit(layers, [key.name for key, _ in unsent])
        for (key, _), future in zip(unsent, futures, strict=True):
            key.future = future


async def in_time(seconds: float, awaitable: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`, but time in which this process could not run does not count."""
    task, tick = asyncio.ensure_future(awaitable), min(_TICK_SECONDS, seconds / 4)
    try:
        for _ in range(round(seconds / tick)):
            if (await asyncio.wait([task], timeout=tick))[0]:
                return task.result()
        raise TimeoutError(f"no answer in {seconds:g} s")
    finally:
        task.cancel()


async def end(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in list(tasks):
        task.cancel()
        with suppress(Exception, asyncio.CancelledError):
            await task


async def _as_retryable(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except Exception as error:
        raise RetryableError("Dask refused a request") from error


async def _pickled(function: Callable[..., Any], *args: Any, dask_worker: Any) -> bytes:
    """Call a function on a worker and pickle its result, or Dask would turn named tuples into plain
    ones."""
    result = function(dask_worker, *args)
    return pickle.dumps(await result if asyncio.iscoroutine(result) else result)
