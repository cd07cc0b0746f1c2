"""The chunks of the `dask.array`s that a runtime hands to the program.

They have no lineage, which would keep all their inputs in memory. Instead each has a spare copy on
a second worker, and if either is lost, Dask's attempt to compute it again copies the other.
"""

import asyncio
import itertools
import pickle
import threading
import uuid
import weakref
from time import perf_counter
from typing import Any

from dask.task_spec import DataNode, Task
from distributed.system import MEMORY_LIMIT

from startile.runtime.base.errors import StateError
from startile.runtime.cluster import agent
from startile.runtime.cluster.courier import Courier
from startile.runtime.cluster.parcels import Shipment
from startile.runtime.cluster.program import Chunk
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.roster import Roster
from startile.runtime.cluster.versions import Load
from startile.runtime.cluster.wire import Key, Setback, Wire, in_time

_HOMEWARD_BYTES = MEMORY_LIMIT // 4
_SLOWEST_BYTES_PER_SECOND = 10e6


class Graph(dict[Any, Any]):
    """The tasks of one result. Each array that is derived from the result refers to this object."""

    def __init__(self, futures: list[Any], nbytes: int) -> None:
        super().__init__({future.key: future for future in futures})
        self.name = f"startile-result-{uuid.uuid4().hex}"
        self.futures, self.nbytes = futures, nbytes


class Results:
    def __init__(self, courier: Courier, wire: Wire, roster: Roster, retries: Retries) -> None:
        self._courier, self._wire, self._roster, self._retries = courier, wire, roster, retries
        self._graphs: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()
        self._turns = itertools.count()

    async def export(self, chunks: list[tuple[list[Load], Chunk]]) -> Graph:
        """A future for each chunk, put together on the worker that has most of it."""
        made: dict[int, list[Key]] = {}

        async def make(i: int) -> None:
            made[i] = await self._retries.persist(self._with_spare, *chunks[i])

        async def attempt() -> list[Key]:
            sound = {i for i, copies in made.items() if all(key.is_sound for key in copies)}
            await asyncio.gather(*[make(i) for i in range(len(chunks)) if i not in sound])
            keys = [key for copies in made.values() for key in copies]
            members = {key.member for key in keys if key.member is not None}
            await self._retries.guard(self._wire.ping(members), keys)
            return keys

        keys = await self._retries.persist(attempt)
        futures = []
        for _, (result, *spares) in sorted(made.items()):
            result.future.spares = [spare.future for spare in spares]  # They live as long as it.
            futures.append(result.future)
        for key in keys:
            key.future = None
        # Without its pin, a key whose worker is lost is copied or fails, and does not hang.
        await self._wire.scheduler.set_restrictions(worker={key.name: None for key in keys})
        nbytes = sum([chunk.layout.size * chunk.buffer.dtype.itemsize for _, chunk in chunks])
        graph = Graph(futures, nbytes)
        self._graphs[graph.name] = graph
        return graph

    async def bring_home(self, direct: bool) -> None:
        """Before the runtime closes a client of its own: put the values of the results that the
        program still has in place of their futures. One that cannot be had raises when computed."""
        room_bytes = _HOMEWARD_BYTES if threading.main_thread().is_alive() else 0  # Not at exit.
        is_reachable = self._wire.client.status == "running"
        for graph in sorted(self._graphs.values(), key=lambda graph: graph.nbytes):
            why = "it could not be fetched" if graph.nbytes <= room_bytes else "it was too large"
            graph |= {future.key: Task(future.key, _raise_closed, why) for future in graph.futures}
            if is_reachable and graph.nbytes <= room_bytes:
                seconds = self._roster.patience_seconds + graph.nbytes / _SLOWEST_BYTES_PER_SECOND
                gathering = self._wire.client.gather(
                    graph.futures, direct=direct, asynchronous=True
                )
                try:
                    values = await in_time(seconds, gathering)
                except Exception as error:
                    is_reachable = not isinstance(error, OSError)
                else:
                    room_bytes -= graph.nbytes
                    for future, value in zip(graph.futures, values, strict=True):
                        graph[future.key] = DataNode(future.key, value)

    async def _with_spare(self, loads: list[Load], chunk: Chunk) -> list[Key]:
        """With one worker there is no spare."""
        wire = self._wire
        spare_name = wire.new_name("spare")
        result = await self._courier.checkpoints.orphan(loads, None, chunk, spare_name)
        source = result.member
        if not (others := [member for member in self._roster.members if member is not source]):
            return [result]
        shipment, start = Shipment(others[next(self._turns) % len(others)]), perf_counter()
        shipment.keys[result] = 0  # So that the link between the two is watched.
        call = agent.copy_of, pickle.dumps(result.name)
        spare = wire.task("spare", shipment.member, result.nbytes, *call, name=spare_name)
        try:
            await self._retries.guard(wire.finish([spare]), [result, spare], shipment)
        except Setback:
            wire.abandon([result, spare])
            raise
        if source is not None:
            manifest = {chunk.buffer.root: chunk.layout.size * chunk.buffer.dtype.itemsize}
            self._courier.parcels.note(manifest, source, shipment.member, "checkpoint", None, start)
        return [result, spare]


def _raise_closed(why: str) -> None:
    raise StateError(
        f"this result ended with its runtime's cluster connection, since {why}: compute or store "
        "it before close(), or pass a distributed.Client of your own as cluster="
    )
