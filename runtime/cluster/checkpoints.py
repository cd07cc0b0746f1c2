"""Cutting lineage, which would otherwise grow for ever on the client and on Dask's scheduler.

A version with too much behind it is made safe before it is used: a small one on the client, and any
other in keys without ancestors, on two workers.
"""

import asyncio
import itertools
import pickle
import weakref
from collections import Counter
from time import perf_counter
from typing import TYPE_CHECKING, Any

from startile.runtime.cluster import agent
from startile.runtime.cluster.gather import Shipment
from startile.runtime.cluster.membership import Roster
from startile.runtime.cluster.program import Chunk
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.transport import Key, Setback, Wire
from startile.runtime.cluster.versions import Holding, Load, Place, Version
from startile.runtime.cluster.worker_state import Member

if TYPE_CHECKING:
    from startile.runtime.cluster.submit import Courier

_DEPTH = 48
_CLIENT_BYTES = 1 << 20


def weight(tasks: int, kept_bytes: int) -> float:
    """What a batch adds to the depth of its outputs, given the client's data that it keeps."""
    return 1 + tasks / 256 + min(kept_bytes / (16 << 20), 6)


class Checkpoints:
    def __init__(self, courier: "Courier", wire: Wire, roster: Roster, retries: Retries) -> None:
        self._courier, self._wire, self._roster = weakref.proxy(courier), wire, roster
        self._persist, self._retries = retries.persist, retries
        self._under_way: dict[Holding, asyncio.Task[None]] = {}
        self._mending, self._turns = asyncio.Lock(), itertools.count()
        self.twinned: weakref.WeakSet[Version] = weakref.WeakSet()

    async def make_safe(self, holdings: list[Holding]) -> None:
        """Those of them that are too deep."""
        deep = [*{holding: None for holding in holdings if holding.version.depth > _DEPTH}]
        if new := [holding for holding in deep if holding not in self._under_way]:
            self._under_way |= dict.fromkeys(new, self._retries.spawn(self._store(new)))
        if deep:
            await asyncio.wait({self._under_way[holding] for holding in deep})

    async def mend(self) -> None:
        """After members or keys have changed: see that each checkpoint is on two members. With one
        left, the client takes the second copy, unless that would be of a `dask.array`."""
        async with self._mending:
            for version in list(self.twinned):
                while _holders(version) and len(safe := self._safe(version)) < self._copies():
                    key = await self._twin(version.hold(), safe[0].key.member if safe else None)
                    if safe and key.member is safe[0].key.member:
                        break
                    version.kept += (Place(key, 0, version.box),)
                if len(safe := self._safe(version)) > 1:
                    version.kept = (*safe[:2],)
                elif safe and not version.stays_away:
                    await self._take_home([version.hold()])

    async def await_mending(self) -> None:
        """Give a replacement a little while to join, if some checkpoint has one copy."""

        def are_safe() -> bool:
            return all(len(_holders(version)) != 1 for version in list(self.twinned))

        await self.mend()
        if not await self._roster.until(are_safe, self._roster.patience_seconds / 4):
            await self.mend()  # One that a late arrival set off may be under way.

    def depend_on(self, address: str) -> bool:
        """Whether the worker there has a checkpoint of which no other has a sound copy."""
        return any(
            _holders(version) <= {address} and place.key.address == address
            for version in list(self.twinned)
            for place in version.kept
            if not place.key.is_abandoned
        )

    def _copies(self) -> int:
        return min(2, len(self._roster.members))

    def _safe(self, version: Version) -> list[Place]:
        """Its sound copies on members, one for each. Dask may have moved two to the same."""
        sound = {place.key.member: place for place in version.kept if place.key.is_sound}
        return [place for member, place in sound.items() if member in self._roster.members]

    async def _store(self, holdings: list[Holding]) -> None:
        def is_small(holding: Holding) -> bool:
            return holding.version.nbytes() <= _CLIENT_BYTES and not holding.version.stays_away

        if small := [*filter(is_small, holdings)]:
            await self._take_home(small)
        await asyncio.gather(*[self._keep_twice(h) for h in holdings if not is_small(h)])
        for holding in holdings:
            del self._under_way[holding]

    async def _take_home(self, holdings: list[Holding]) -> None:
        loads = [Load(holding, holding.version.box) for holding in holdings]
        values = await self._persist(self._courier.download, loads, "checkpoint", None)
        for holding, (elements, spoiled) in zip(holdings, values, strict=True):
            version = holding.version
            version.value, version.kept, version.depth = (elements.copy("K"), spoiled), (), 0.0
            version.origin = holding.place = holding.member = None
            self.twinned.discard(version)

    async def _keep_twice(self, holding: Holding) -> None:
        """With one worker there is one copy, and the client keeps the lineage."""
        version = holding.version
        keys = [await self._twin(holding, None)]
        holding.place, holding.member = Place(keys[0], 0, version.box), keys[0].member
        if len(self._roster.members) > 1:
            keys.append(await self._twin(holding, keys[0].member))
            if keys[0].address != keys[1].address and keys[0].is_sound:
                version.kept = tuple([Place(key, 0, version.box) for key in keys])
                version.origin = None
                self.twinned.add(version)
        version.depth = 0.0

    async def _twin(self, holding: Holding, avoided: Member | None) -> Key:
        key = await self._persist(self.orphan, [Load(holding, holding.version.box)], avoided)
        key.is_checkpoint = key.is_sound
        return key

    async def orphan(
        self,
        loads: list[Load],
        avoided: Member | None,
        chunk: Chunk | None = None,
        name: Any = None,
    ) -> Key:
        """A key that has no ancestors, where most of the loads are unless that is `avoided`.
        It holds them as a bundle, or as a `chunk` with this `name`."""
        wire, guard = self._wire, self._retries.guard
        held: Counter[Member | None] = Counter()
        for load, place in zip(loads, await self._courier.find_all(loads, None), strict=True):
            held[place.key.member if place else None] += load.holding.version.nbytes(load.box)
        others = [m for m in self._roster.members if m is not avoided] or [
            self._retries.any_member()
        ]
        turn = next(self._turns) % len(others)
        member = max(others[turn:] + others[:turn], key=held.__getitem__)
        shipment, made = Shipment(member, "fetch" if chunk else "checkpoint"), []
        try:
            slots = await self._courier.ship(shipment, loads, None)
            parts = [(slot, load.box) for slot, load in zip(slots, loads, strict=True)]
            function: Any
            function, *given = (agent.gather_chunk, chunk, parts) if chunk else (agent.cut, parts)
            literal, *keys = shipment.arguments
            start, is_here = perf_counter(), all(_lies_only_on(member, key) for key in keys)
            # Only a task that depends on a key brings it here, and is sure to find it.
            if shipment.literal or not is_here:
                made.append(wire.task("copy", member, 0, function, *given, literal, *keys))
                function, given, keys = agent.only, [], made[:]
            await guard(wire.finish(keys), made + shipment.needed, shipment)
            self._courier.parcels.note_parcels(shipment, start)
            call = function, *map(pickle.dumps, (given, [key.name for key in keys]))
            made.append(wire.task("kept", member, held.total(), agent.orphan, *call, name=name))
            await guard(wire.finish(made), made + keys)
        except Setback:
            wire.abandon(made + shipment.made)
            raise
        return made[-1]


def _holders(version: Version) -> set[str | None]:
    """The addresses of the workers that have a sound copy."""
    return {place.key.address for place in version.kept if place.key.is_sound}


def _lies_only_on(member: Member, key: Key) -> bool:
    return key.is_ours and key.member is member and key.target is None
