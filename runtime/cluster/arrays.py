"""`dask.array` in and out of a cluster's runtime. The chunks stay on the workers."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array
import numpy as np
from dask.core import flatten
from dask.task_spec import Alias
from distributed import futures_of

from startile.runtime.base.errors import ArgumentError, ClusterError
from startile.runtime.cluster import agent
from startile.runtime.cluster.engine import ClusterEngine
from startile.runtime.cluster.program import Chunk, Slot
from startile.runtime.cluster.replica_map import ReplicaMap, State
from startile.runtime.cluster.transport import Key, RetryableError, in_time
from startile.runtime.cluster.versions import Load, Location
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.tasks.failure import describe


def adopt(engine: ClusterEngine, root: Root, array: Any, sources: list[Any]) -> None:
    """Compute the array's chunks on the cluster, and make them the root's first versions.
    `sources` are the futures in the array's graph."""
    client = engine.connection.client
    if any(future.client.status != "running" for future in sources):
        raise ArgumentError("this dask.array is made of futures whose Client has been closed")
    if any(future.client.scheduler.address != client.scheduler.address for future in sources):
        raise ArgumentError("this dask.array is persisted on another cluster than the runtime's")
    futures = {future.key: future for future in sources if future.client is client}
    if not futures.keys() >= {*flatten(array.__dask_keys__())}:
        array = client.persist(array)
        futures = {future.key: future for future in futures_of(array)}
    names = [*flatten(array.__dask_keys__())]
    keys = [Key(name, None, 0, futures[name], is_ours=False) for name in names]
    chunks = [*zip(keys, boxes_of(array.chunks), strict=True)]

    async def locate_and_check() -> None:
        await _locate(engine, keys)
        await _check(engine, chunks, root.dtype)

    engine.await_on_loop(locate_and_check())
    replica_map = ReplicaMap(root, Layout.whole(root.shape))
    for key, box in chunks:
        if boxes.volume(box):
            version = replica_map.version(box)
            version.kept, version.is_of_dask_array = (Location(key, root.dtype, box),), True
            replica_map.set(box, State(version.hold(key.ws)))
    engine.atomically(lambda: engine.placement.replica_maps.of.update({root: replica_map}))


def export(engine: ClusterEngine, views: list[View], chunks: Any, dtype: np.dtype[Any]) -> Any:
    """A `dask.array` of `views`, one for each of `boxes_of(chunks)`. No task may yet write them."""
    filled = [view for view in views if view.layout.size]
    wanted: list[tuple[list[Load], Chunk]] = []

    def look_up() -> None:
        for view in filled:
            replica_map = engine.placement.replica_maps.get(view)
            box = replica_map.box_of(view.layout)
            replica_map.check_snapshots(box, None)
            loads = [Load(s.holding, part) for part, s in replica_map.pieces(box) if s.holding]
            wanted.append((loads, Chunk(replica_map.buffer(box, is_written=False), view.layout)))

    engine.atomically(look_up)
    graph = engine.await_on_loop(engine.results.export(wanted))
    engine.atomically(engine.take_events)  # So that the trace has the transfers.
    name, futures = graph.name, dict(zip(filled, graph.futures, strict=True))
    for index, view in zip(np.ndindex(*map(len, chunks)), views, strict=True):
        key = name, *index
        graph[key] = Alias(key, futures[view].key) if view in futures else np.empty(*view.spec)
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def holders_of(engine: ClusterEngine, views: Sequence[View]) -> list[str | None]:
    """For each view, the name of the worker that holds most of it, if any worker holds some."""

    def holder(view: View) -> str | None:
        replica_map, nbytes = engine.placement.replica_maps.of[view.root], Counter[str]()
        box = replica_map.box_of(view.layout)
        for part, state in replica_map.states.items(box) if view.layout.size else ():
            if (holding := state.holding) is None:
                continue
            moved_to = [location.key.ws for location in holding.version.kept]
            if ws := next((m for m in (holding.ws, *moved_to) if m and not m.loss), None):
                nbytes[ws.name] += boxes.volume(part)
        return max(nbytes, key=nbytes.__getitem__, default=None)

    found: list[str | None] = []
    engine.atomically(lambda: found.extend(map(holder, views)))
    return found


async def _locate(engine: ClusterEngine, keys: list[Key]) -> None:
    """Wait until Dask has computed the chunks, and record which worker has each."""
    transport = engine.transport
    transport.keys.update({("chunk", id(key)): key for key in keys})
    try:
        await engine.retries.while_workers_exist(_await_chunks(engine, keys))
    except RetryableError as error:
        cause = error.__cause__ or error
        raise ClusterError(f"Dask could not compute this array: {describe(cause)}") from cause
    where = await transport.scheduler.who_has(keys=[key.name for key in keys])
    workers = {ws.address: ws for ws in engine.membership.workers}
    for key in keys:
        key.address = min(where[key.name], key=lambda a: (a not in workers, a), default=None)
        key.ws = workers.get(key.address or "")


async def _await_chunks(engine: ClusterEngine, keys: list[Key]) -> None:
    """Wait for the chunks. Meanwhile the locator may give one another future, or find that it
    cannot be computed."""
    while not (obstacles := [key.obstacle for key in keys if key.obstacle]):
        finishing = asyncio.ensure_future(engine.transport.finish(keys))
        try:
            await asyncio.wait(
                [finishing, engine.membership.changed], return_when="FIRST_COMPLETED"
            )
            if finishing.done():
                return finishing.result()
        finally:
            finishing.cancel()
    raise ClusterError(f"a chunk of this dask.array is held up: {obstacles[0]}")


async def _check(engine: ClusterEngine, chunks: list[tuple[Key, Box]], dtype: Any) -> None:
    """Raise if a chunk lacks the shape or dtype that its array declares. Dask never checks."""
    by_worker: dict[WorkerState, list[tuple[Any, Slot]]] = defaultdict(list)
    for key, box in chunks:
        if key.ws is not None and boxes.volume(box):
            by_worker[key.ws].append((key.name, Slot(0, dtype, box)))
    calls = [engine.transport.call(m.address, agent.misfit, held) for m, held in by_worker.items()]
    answers = await asyncio.gather(*[in_time(1.0, call) for call in calls], return_exceptions=True)
    for answer in answers:
        if isinstance(answer, str):
            raise ArgumentError(f"this dask.array is not what it declares: {answer}")


def boxes_of(chunks: Sequence[Sequence[int]]) -> Iterator[Box]:
    edges = [itertools.pairwise(itertools.accumulate(lengths, initial=0)) for lengths in chunks]
    return itertools.product(*edges)
