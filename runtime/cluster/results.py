"""The chunks of the `dask.array`s that a runtime hands to the program.

A chunk is ordinary Dask data, like a scattered value: one key, which Dask may move to any worker.
It has no lineage, since that would keep all its inputs in memory. So a chunk whose worker dies
cannot be computed again, and Dask's attempt to do so raises `StateError`.
"""

import asyncio
import itertools
import uuid
import weakref
from typing import Any

from dask.task_spec import Task

from startile.runtime.base.errors import StateError
from startile.runtime.cluster.checkpoints import Checkpoints
from startile.runtime.cluster.program import Chunk
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.transport import Key, Transport
from startile.runtime.cluster.versions import Load

_PREFIX = "startile-result-that-needs-its-client-to-be-open"
"""When a future's client is closed, Dask's error gives nothing but the name of its key."""


def new_name() -> str:
    return f"{_PREFIX}-{uuid.uuid4().hex}"


class Graph(dict[Any, Any]):
    """The tasks of one result. Each array that is derived from the result refers to this object."""

    def __init__(self, futures: list[Any]) -> None:
        super().__init__({future.key: future for future in futures})
        self.name, self.futures = new_name(), futures


class Results:
    def __init__(
        self, checkpoints: Checkpoints, transport: Transport, retries: Retries, group: str
    ) -> None:
        """`group` is the name of the Dask task group that all this runtime's chunks are in."""
        self._checkpoints, self._transport, self._retries = checkpoints, transport, retries
        self._names = zip(itertools.repeat(group), itertools.count())
        self._graphs: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()

    async def export(self, chunks: list[tuple[list[Load], Chunk]]) -> Graph:
        """Assemble each chunk on the worker that has most of its data, and return their futures."""
        made: dict[int, Key] = {}

        async def assemble(loads: list[Load], chunk: Chunk) -> Key:
            return await self._checkpoints.without_lineage(loads, None, chunk, next(self._names))

        async def make(i: int) -> None:
            made[i] = await self._retries.retry(assemble, *chunks[i])

        async def attempt() -> list[Key]:
            available = {i for i, key in made.items() if key.is_available}
            await asyncio.gather(*[make(i) for i in range(len(chunks)) if i not in available])
            keys = [made[i] for i in range(len(chunks))]
            workers = {key.ws for key in keys if key.ws is not None}
            await self._retries.guard(self._transport.ping(workers), keys)
            return keys

        keys = await self._retries.retry(attempt)
        graph = Graph([key.future for key in keys])
        self._graphs[graph.name] = graph
        for key in keys:
            key.future = None
        # A pinned key whose worker is lost would wait for that worker for ever.
        await self._transport.scheduler.set_restrictions(worker={key.name: None for key in keys})
        return graph

    def invalidate(self) -> None:
        """Make every result raise `StateError` when computed. For when the client is closed."""
        for graph in list(self._graphs.values()):
            graph |= {future.key: Task(future.key, _raise_closed) for future in graph.futures}


def _raise_closed() -> None:
    raise StateError(
        "this result ended when its runtime closed its connection to the cluster: compute or "
        "store it before close(), or pass a distributed.Client of your own as cluster="
    )
