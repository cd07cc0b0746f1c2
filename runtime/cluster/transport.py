"""All that Startile asks of a Dask client. Its requests run on the client's event loop.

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
from startile.runtime.cluster.worker_state import Member

T = TypeVar("T")

_TICK_SECONDS = 0.25
_GRACE_SECONDS = 0.3
"""A release can overtake the graph that has the key, which then stays on the scheduler."""


class Setback(Exception):
    """Dask did not deliver. It is worth trying again, perhaps elsewhere."""

    is_progress = False
    """Whether the next attempt will differ, so that this one should not count."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Key:
    """A Dask key. It is released when this object goes."""

    name: Any
    member: Member | None
    """Where it is computed, or was last seen. None if that is on a worker which is no member."""
    nbytes: int
    future: Any = None
    address: str | None = None
    """Of that worker, whether or not it is a member."""
    target: Member | None = None
    """For a parcel, the member that it is for. Dask may keep either copy."""
    manifest: dict[int, int] | None = None
    task: int | None = None
    """Of a parcel: its bytes by root, and the first task of the batch that sent for it."""
    upload: "asyncio.Future[None] | None" = None
    is_ours: bool = True
    is_checkpoint: bool = False
    """Such a key is kept when its worker is given up, in case that worker returns."""
    is_abandoned: bool = False
    generation: int = 0
    """Grows when tasks that already depend on the key may hang, and must be sent again."""
    original: Any = None
    """For a chunk of the user's that has a substitute, the chunk's own future."""
    obstacle: str | None = None
    """For a checkpoint or a chunk of the user's, why it cannot be had at present."""

    @property
    def is_sound(self) -> bool:
        """Whether it is there, or may be expected. Dask looks after the user's keys."""
        if not self.is_ours:
            return self.obstacle is None and self.future.status not in ("error", "cancelled")
        has_lost = any(member and member.loss for member in (self.member, self.target))
        return not (self.is_abandoned or has_lost or self.obstacle)


class Wire:
    def __init__(self, client: Any, direct: bool) -> None:
        """With `direct`, data goes straight to and from the workers, not by the scheduler."""
        self.client, self.scheduler, self._direct = client, client.scheduler, direct
        self.keys: weakref.WeakValueDictionary[Any, Key] = weakref.WeakValueDictionary()
        self._token, self._count = uuid.uuid4().hex[:16], itertools.count()
        self._unsent: list[tuple[Key, Any]] = []
        self._sent_at = 0.0

    def check(self) -> None:
        """Any thread may ask, since closing a client ends the loop that would have told of it."""
        if (status := self.client.status) != "running":
            is_closed = status in ("closing", "closed")
            raise self.lost("its Client was closed" if is_closed else "it hung up")

    def lost(self, cause: str) -> ClusterError:
        return ClusterError(f"lost the scheduler at {self.scheduler.address}: {cause}")

    def task(
        self,
        kind: str,
        member: Member,
        nbytes: int,
        function: Callable[..., Any],
        *args: Any,
        name: Any = None,
    ) -> Key:
        """Pin a call to a member. A `Key` among `args` stands for its value."""
        key = self._key(name or self.new_name(kind), member, nbytes)
        arguments = [TaskRef(arg.name) if isinstance(arg, Key) else arg for arg in args]
        self._unsent.append((key, Task(key.name, function, *arguments)))
        return key

    def scatter(self, member: Member, value: Any, nbytes: int) -> Key:
        """No task may use the key until its `upload` is done. That is never cancelled: the
        scheduler would finish it all the same, and leave a key that nothing could release."""
        key = self._key(self.new_name("upload"), member, nbytes)

        async def upload() -> None:
            futures = await self.client.scatter(
                {key.name: value}, workers=[member.address], direct=self._direct, asynchronous=True
            )
            key.future = None if key.is_abandoned else futures[key.name]

        key.upload = asyncio.ensure_future(_as_setback(upload()))
        key.upload.add_done_callback(lambda done: done.cancelled() or done.exception())
        return key

    async def finish(self, keys: Sequence[Key]) -> None:
        await asyncio.sleep(0)  # Let other coroutines add to the same graph.
        self._send()
        futures = [key.future for key in keys]
        if None in futures:
            raise Setback("a key was given up")
        await _as_setback(_wait(futures))
        for future in futures:
            if future.status == "error":
                raise Setback("a Dask task failed") from await future._exception()

    async def gather(self, key: Key) -> Any:
        await self.finish([key])
        if self._direct and key.member is not None:
            found, *_ = await gather_from_workers({key.name: [key.member.address]}, self.client.rpc)
            if key.name in found:
                return found[key.name]
        response = await _as_setback(self.scheduler.gather(keys=[key.name]))
        if response["status"] != "OK":
            raise Setback(f"the scheduler could not fetch {key.name}")
        return response["data"][key.name]

    async def call(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        """On a worker's event loop, outside its tasks."""
        answers = await self.client.run(_pickled, function, *args, workers=[address])
        return pickle.loads(answers[address])

    async def echo(self, address: str, data: bytes) -> None:
        """By the way that data takes."""
        if self._direct:
            await self.client.rpc(address).echo(data=data)
        else:
            await self.scheduler.proxy(msg={"op": "echo", "data": data}, worker=address)

    async def ping(self, members: Iterable[Member]) -> None:
        await _as_setback(asyncio.gather(*[self.echo(member.address, b"") for member in members]))

    def abandon(self, keys: Iterable[Key]) -> None:
        """A hard pin on a lost worker would wait for ever."""
        for key in keys:
            key.is_abandoned, future, key.future = True, key.future, None
            if future is not None:
                asyncio.get_running_loop().call_later(_GRACE_SECONDS, future.release)
                self._sent_at = monotonic()

    def keys_of(self, member: Member) -> list[Key]:
        return [key for key in list(self.keys.values()) if member in (key.member, key.target)]

    async def release_all(self) -> None:
        """Returns once the scheduler has forgotten them."""
        keys = [key for key in list(self.keys.values()) if key.is_ours]
        self._unsent.clear()
        if uploads := [key.upload for key in keys if key.upload and key.is_sound]:
            await asyncio.wait(uploads, timeout=1.0)
        if any(key.future is None or not key.future.done() for key in keys if key.is_sound):
            self._sent_at = monotonic()
        await asyncio.sleep(self._sent_at + _GRACE_SECONDS + 0.01 - monotonic())
        for key in list(self.keys.values()):
            key.is_abandoned = True
            if key.is_ours and key.future is not None:
                key.future.release()
            key.future = None
        # Releases travel in order, so a last one shows when all have arrived.
        name = self.new_name("farewell")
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

    def _key(self, name: Any, member: Member, nbytes: int) -> Key:
        key = self.keys[name] = Key(name, member, nbytes, address=member.address)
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
    for task in list(tasks):
        task.cancel()
        with suppress(Exception, asyncio.CancelledError):
            await task


async def _as_setback(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except Exception as error:
        raise Setback("Dask refused a request") from error


async def _pickled(function: Callable[..., Any], *args: Any, dask_worker: Any) -> bytes:
    """Dask would turn named tuples into plain ones."""
    result = function(dask_worker, *args)
    return pickle.dumps(await result if asyncio.iscoroutine(result) else result)
