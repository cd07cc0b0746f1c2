"""Checkpoints cut lineage, which would otherwise grow for ever on the client and on the scheduler.

A version with too many batches behind it is saved before it is used. A small one is saved on the
client. Any other is saved on two workers, in keys that have no ancestors.
"""

import asyncio
import itertools
import pickle
import weakref
from collections import Counter
from time import perf_counter
from typing import TYPE_CHECKING, Any

from startile.runtime.cluster import agent
from startile.runtime.cluster.batch import Batch
from startile.runtime.cluster.gather import TaskInputs
from startile.runtime.cluster.membership import Membership
from startile.runtime.cluster.program import Chunk
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.transport import Key, RetryableError, Transport
from startile.runtime.cluster.versions import Holding, Load, Location, Version
from startile.runtime.cluster.worker_state import WorkerState

if TYPE_CHECKING:
    from startile.runtime.cluster.attempts import Attempts

_DEPTH = 48
_CLIENT_BYTES = 1 << 20
_LEAST_WEIGHT, _MOST_WEIGHT = 1 / 16, 12


def weight(batch: Batch) -> float:
    """How much a batch adds to the depth of its outputs.

    It grows with what the client must keep for the batch to run again, and with the time that would
    take. A batch on much data counts for less, since a checkpoint then costs more.
    """
    versions = {version for version, _ in batch.inputs}
    kept_bytes = sum([version.nbytes() for version in versions if version.value is not None])
    nbytes = max(1, sum(batch.bundle_bytes))
    own = max(batch.seconds / 2, min(max(_CLIENT_BYTES / 4 / nbytes, _LEAST_WEIGHT), 1.0))
    return min(own, _MOST_WEIGHT) + len(batch.ids) / 256 + min(kept_bytes / (16 << 20), 6)


class Checkpoints:
    def __init__(
        self, attempts: "Attempts", transport: Transport, membership: Membership, retries: Retries
    ) -> None:
        self._attempts, self._transport, self._membership = (
            weakref.proxy(attempts),
            transport,
            membership,
        )
        self._retry, self._retries = retries.retry, retries
        self._under_way: dict[Holding, asyncio.Task[None]] = {}
        self._repairing, self._turns = asyncio.Lock(), itertools.count()
        self.replicated: weakref.WeakSet[Version] = weakref.WeakSet()

    async def save_deep(self, holdings: list[Holding]) -> None:
        """Save each of these versions that is final, or whose lineage is deeper than `_DEPTH`."""
        deep = [*{holding: None for holding in holdings if _is_due(holding.version)}]
        if new := [holding for holding in deep if holding not in self._under_way]:
            self._under_way |= dict.fromkeys(new, self._retries.spawn(self._store(new)))
        if deep:
            await asyncio.wait({self._under_way[holding] for holding in deep})

    async def repair(self) -> None:
        """Put each checkpoint on two workers again, after workers or keys have come or gone.

        If only one worker is left, the client takes the second copy, unless the data came from a
        `dask.array`.
        """
        async with self._repairing:
            for version in list(self.replicated):
                while _holders(version) and len(safe := self._safe(version)) < self._copies():
                    key = await self._replicate(version.hold(), safe[0].key.ws if safe else None)
                    if safe and key.ws is safe[0].key.ws:
                        break
                    version.kept += (Location(key, 0, version.box),)
                if len(safe := self._safe(version)) > 1:
                    version.kept = (*safe[:2],)
                elif safe and not version.stays_on_workers:
                    await self._save_on_client([version.hold()])

    async def await_repair(self) -> None:
        """If some checkpoint has only one copy, wait a little for a worker to join and take a
        second."""

        def are_safe() -> bool:
            return all(len(_holders(version)) != 1 for version in list(self.replicated))

        await self.repair()
        if not await self._membership.until(are_safe, self._membership.timeout_seconds / 4):
            await self.repair()  # One that a late arrival set off may be under way.

    def depend_on(self, address: str) -> bool:
        """Whether the worker at this address has the only available copy of some checkpoint."""
        return any(
            _holders(version) <= {address} and location.key.address == address
            for version in list(self.replicated)
            for location in version.kept
            if not location.key.is_abandoned
        )

    def _copies(self) -> int:
        return min(2, len(self._membership.workers))

    def _safe(self, version: Version) -> list[Location]:
        """The version's available copies, one for each worker in use. Dask may have moved two
        copies to the same worker."""
        available = {
            location.key.ws: location for location in version.kept if location.key.is_available
        }
        return [location for ws, location in available.items() if ws in self._membership.workers]

    async def _store(self, holdings: list[Holding]) -> None:
        def is_small(holding: Holding) -> bool:
            return (
                holding.version.nbytes() <= _CLIENT_BYTES and not holding.version.stays_on_workers
            )

        if small := [*filter(is_small, holdings)]:
            await self._save_on_client(small)
        await asyncio.gather(*[self._save_on_workers(h) for h in holdings if not is_small(h)])
        for holding in holdings:
            del self._under_way[holding]

    async def _save_on_client(self, holdings: list[Holding]) -> None:
        loads = [Load(holding, holding.version.box) for holding in holdings]
        values = await self._retry(self._attempts.download, loads, "checkpoint", None)
        for holding, (elements, spoiled) in zip(holdings, values, strict=True):
            version = holding.version
            version.value, version.kept, version.depth = (elements.copy("K"), spoiled), (), 0.0
            version.origin = holding.location = holding.ws = None
            self.replicated.discard(version)

    async def _save_on_workers(self, holding: Holding) -> None:
        """Save a version on two workers. If there is only one, the client keeps the lineage."""
        version = holding.version
        keys = [await self._replicate(holding, None)]
        holding.location, holding.ws = Location(keys[0], 0, version.box), keys[0].ws
        if len(self._membership.workers) > 1:
            keys.append(await self._replicate(holding, keys[0].ws))
            if keys[0].address != keys[1].address and keys[0].is_available:
                version.kept = tuple([Location(key, 0, version.box) for key in keys])
                version.origin = None
                self.replicated.add(version)
        version.depth = 0.0

    async def _replicate(self, holding: Holding, avoided: WorkerState | None) -> Key:
        key = await self._retry(self.without_lineage, [Load(holding, holding.version.box)], avoided)
        key.is_checkpoint = key.is_available
        return key

    async def without_lineage(
        self,
        loads: list[Load],
        avoided: WorkerState | None,
        chunk: Chunk | None = None,
        name: Any = None,
    ) -> Key:
        """Copy the loads into a new key that has no ancestors.

        It goes on the worker that has most of their bytes, other than `avoided`. It holds a bundle,
        or else a `chunk` under this `name`.
        """
        transport, guard = self._transport, self._retries.guard
        held: Counter[WorkerState | None] = Counter()
        for load, location in zip(loads, await self._attempts.find_all(loads, None), strict=True):
            held[location.key.ws if location else None] += load.holding.version.nbytes(load.box)
        others = [m for m in self._membership.workers if m is not avoided] or [
            self._retries.any_worker()
        ]
        turn = next(self._turns) % len(others)
        ws = max(others[turn:] + others[:turn], key=held.__getitem__)
        inputs, made = TaskInputs(ws, "fetch" if chunk else "checkpoint"), []
        try:
            slots = await self._attempts.add_inputs(inputs, loads, None)
            parts = [(slot, load.box) for slot, load in zip(slots, loads, strict=True)]
            function: Any
            function, *given = (
                (agent.gather_chunk, chunk, parts) if chunk else (agent.extract, parts)
            )
            literal, *keys = inputs.arguments
            start, is_here = perf_counter(), all(_lies_only_on(ws, key) for key in keys)
            # Only a task that depends on a key brings it here, and is sure to find it.
            if inputs.literal or not is_here:
                made.append(transport.task("copy", ws, 0, function, *given, literal, *keys))
                function, given, keys = agent.only, [], made[:]
            await guard(transport.finish(keys), made + inputs.needed, inputs)
            self._attempts.gatherer.note_extracts(inputs, start)
            call = function, *map(pickle.dumps, (given, [key.name for key in keys]))
            made.append(
                transport.task("kept", ws, held.total(), agent.without_lineage, *call, name=name)
            )
            await guard(transport.finish(made), made + keys)
        except RetryableError:
            transport.abandon(made + inputs.made)
            raise
        return made[-1]


def _is_due(version: Version) -> bool:
    return version.depth > (0 if version.is_final else _DEPTH)


def _holders(version: Version) -> set[str | None]:
    """The addresses of the workers that have an available copy of the version."""
    return {location.key.address for location in version.kept if location.key.is_available}


def _lies_only_on(ws: WorkerState, key: Key) -> bool:
    return key.is_ours and key.ws is ws and key.target is None
