"""Attention's calls and their tiles, found again from the tags of its tasks.

A tag is cached with its plan, so it cannot name a call. It only marks a call's first tile. Calls
that several threads submit at once are kept apart by their labels, grids and arrays of queries.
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
    """The call's batch size, heads, queries and keys."""
    batch: tuple[int, int]
    """The tile's range on the batch axis. `heads`, `queries` and `keys` are ranges too."""
    heads: tuple[int, int]
    queries: tuple[int, int]
    keys: tuple[int, int]
    step: _Size = 1
    first: bool = False
    """Whether this is the first tile of its call."""


class _Tile(NamedTuple):
    items: list[int]
    """The items of the tile's tasks, in the order of its stages."""
    tag: _Tag
    task: TaskRecord
    """The task of the tile's first stage."""


def calls(tasks: Sequence[TaskRecord], devices: Sequence[Device]) -> list[dict[str, Any]]:
    numbers = {device.name: n for n, device in enumerate(devices)}

    def drawn(tile: _Tile) -> dict[str, Any]:
        names = dict.fromkeys(device_name(tasks[item].worker or "") for item in tile.items)
        place = {x: getattr(tile.tag, x) for x in ("batch", "heads", "queries", "keys", "step")}
        return place | {"items": tile.items, "devices": [numbers[x] for x in names if x in numbers]}

    return [
        {"title": _title(call[0]), "grid": call[0].tag.grid, "tiles": [*map(drawn, call)]}
        for call in _by_call(_tiles(tasks))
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
    found: list[list[_Tile]] = []
    latest: dict[Hashable, list[_Tile]] = {}
    for tile in tiles:
        _, tag, task = tile
        key = task.label, tag.grid, _PASSES[task.codelet], task.regions[0].root
        if tag.first or key not in latest:
            latest[key] = []
            found.append(latest[key])
        latest[key].append(tile)
    return found


def _title(tile: _Tile) -> str:
    label, (*_, queries, keys) = tile.task.label, tile.tag.grid
    where = "" if label is None else f" in {label}"
    return f"Attention's {_PASSES[tile.task.codelet]} pass{where}, {queries:,} by {keys:,}"
