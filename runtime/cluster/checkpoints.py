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
from startile.runtime.cluster.members import Member
from startile.runtime.cluster.parcels import Shipment
from startile.runtime.cluster.program import Chunk
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.roster import Roster
from startile.runtime.cluster.versions import Holding, Load, Place, Version
from startile.runtime.cluster.wire import Key, Setback, Wire

if TYPE_CHECKING:
    from startile.runtime.cluster.courier import Courier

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
        """After a change of members: give a second copy to each that has one left."""
        async with self._mending:
            for version in list(self.twinned):
                sound = [place for place in version.kept if place.key.is_sound]
                if len(sound) == 1 and len(self._roster.members) > 1:
                    key = await self._twin(version.hold(), sound[0].key.member)
                    if key.member is not sound[0].key.member:
                        version.kept = (sound[0], Place(key, 0, version.box))

    async def export(self, loads: list[Load], chunk: Chunk) -> Any:
        """A future for the user. If its worker is lost it fails, and does not hang."""
        key = await self._persist(self._orphan, loads, None, chunk)
        await self._wire.scheduler.set_restrictions(worker={key.name: None})
        future, key.future = key.future, None
        return future

    async def _store(self, holdings: list[Holding]) -> None:
        def is_small(holding: Holding) -> bool:
            return holding.version.nbytes() <= _CLIENT_BYTES and not holding.version.stays_away

        small = [Load(holding, holding.version.box) for holding in filter(is_small, holdings)]
        values = await self._persist(self._courier.download, small, "checkpoint", None)
        for (holding, *_), (elements, spoiled) in zip(small, values, strict=True):
            holding.version.value = elements.copy(), spoiled
            holding.version.origin = holding.place = holding.member = None
            holding.version.depth = 0.0
        await asyncio.gather(*[self._keep_twice(h) for h in holdings if not is_small(h)])
        for holding in holdings:
            del self._under_way[holding]

    async def _keep_twice(self, holding: Holding) -> None:
        """With one worker there is one copy, and the client keeps the lineage."""
        version = holding.version
        keys = [await self._twin(holding, None)]
        holding.place, holding.member = Place(keys[0], 0, version.box), keys[0].member
        if len(self._roster.members) > 1:
            keys.append(await self._twin(holding, keys[0].member))
            if keys[0].member is not keys[1].member and keys[0].is_sound:
                version.kept = tuple([Place(key, 0, version.box) for key in keys])
                version.origin = None
                self.twinned.add(version)
        version.depth = 0.0

    async def _twin(self, holding: Holding, avoided: Member | None) -> Key:
        return await self._persist(self._orphan, [Load(holding, holding.version.box)], avoided)

    async def _orphan(
        self, loads: list[Load], avoided: Member | None, chunk: Chunk | None = None
    ) -> Key:
        """A key that has no ancestors, where most of the loads are unless that is `avoided`.
        It holds them as a bundle, or as a chunk."""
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
            call = function, pickle.dumps(given), pickle.dumps([key.name for key in keys])
            made.append(wire.task("kept", member, held.total(), agent.orphan, *call))
            await guard(wire.finish(made), made + keys)
        except Setback:
            wire.abandon(made + shipment.made)
            raise
        return made[-1]


def _lies_only_on(member: Member, key: Key) -> bool:
    return key.is_ours and key.member is member and key.target is None
