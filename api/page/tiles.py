"""Attention's calls and their tiles, found again from the tags of its tasks.

A tag is cached with its plan, so it cannot name a call. But a call computes each score once. Tasks
with the same label, grid and array of queries are therefore of one call, until a tile comes again.
"""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from startile.runtime.devices import Device
from startile.runtime.trace import TaskRecord
from startile.runtime.trace.totals import device_name

_PASSES = {"flash": "forward", "decode": "forward", "qk": "forward", "backward": "backward"}
"""The codelets that begin a tile."""
_LATER_STAGES = ("softmax", "pv")

_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Tag(msgspec.Struct, frozen=True):
    grid: tuple[_Size, _Size, _Size, _Size]
    """The call's batch size, heads, queries and keys. The next four are the tile's part of each."""
    batch: tuple[int, int]
    heads: tuple[int, int]
    queries: tuple[int, int]
    keys: tuple[int, int]
    step: _Size = 1

    def overlaps(self, other: "_Tag") -> bool:
        """Dilated tiles interleave, so they are never taken to."""
        ours, theirs = ((x.batch, x.heads, x.queries, x.keys) for x in (self, other))
        meet = (a[0] < b[1] and b[0] < a[1] for a, b in zip(ours, theirs, strict=True))
        return self.step == other.step == 1 and all(meet)


class _Tile(NamedTuple):
    items: list[int]
    """In the order of its stages."""
    tag: _Tag
    first: TaskRecord


def calls(
    tasks: Sequence[TaskRecord], devices: Sequence[Device], from_last: bool
) -> list[dict[str, Any]]:
    """`from_last` is for a trace whose first call may lack its beginning."""
    numbers = {device.name: n for n, device in enumerate(devices)}

    def drawn(tile: _Tile) -> dict[str, Any]:
        names = dict.fromkeys(device_name(tasks[item].worker or "") for item in tile.items)
        place = {axis: getattr(tile.tag, axis) for axis in _Tag.__struct_fields__[1:]}
        return place | {"items": tile.items, "devices": [numbers[x] for x in names if x in numbers]}

    tiles = _tiles(tasks)
    found = sorted(map(sorted, _by_call(tiles[::-1] if from_last else tiles)))
    return [
        {"title": _title(n, call[0]), "grid": call[0].tag.grid, "tiles": [*map(drawn, call)]}
        for n, call in enumerate(found, 1)
    ]


def _tiles(tasks: Sequence[TaskRecord]) -> list[_Tile]:
    tiles, decode = [], msgspec.json.Decoder(_Tag).decode
    latest: dict[str | None, _Tile] = {}
    for item, task in enumerate(tasks):
        if task.codelet in _LATER_STAGES and task.tag in latest:
            latest[task.tag].items.append(item)
        elif task.codelet in _PASSES and task.tag and task.regions:
            try:
                latest[task.tag] = _Tile([item], decode(task.tag), task)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                continue  # A user's codelet of the same name, with a tag of its own.
            tiles.append(latest[task.tag])
    return tiles


def _by_call(tiles: Sequence[_Tile]) -> list[list[_Tile]]:
    found: list[dict[_Tag, _Tile]] = []
    latest: dict[Hashable, dict[_Tag, _Tile]] = {}
    for tile in tiles:
        _, tag, task = tile
        key = task.label, tag.grid, _PASSES[task.codelet], task.regions[0].root
        call = latest.get(key)
        # The overlap tells apart two calls that are tiled in different ways.
        if call is None or tag in call or tag.overlaps(next(iter(call))):
            call = latest[key] = {}
            found.append(call)
        call[tag] = tile
    return [list(call.values()) for call in found]


def _title(number: int, tile: _Tile) -> str:
    label, (*_, queries, keys) = tile.first.label, tile.tag.grid
    name = f"Call {number}" if label is None else f"Call {number} ({label})"
    return f"{name}: {_PASSES[tile.first.codelet]}, {queries:,} queries by {keys:,} keys"
