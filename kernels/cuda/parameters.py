"""What a kernel takes: its tensors, and then a `Tile`.

Numba passes each number in them as a parameter of its own, in order. The launcher gives the driver
eight bytes for each, of which a float32 takes the first four. A tensor map has `MAP_BYTES`.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from startile.kernels.cuda.variant import Variant
from startile.kernels.scoring import DRAWS, Scoring
from startile.kernels.tile import Chain, Number, Origin, Paging, Visibility, record_of

MAP_BYTES = 128
FOR_EVER = 0xFFFFFFFF
"""The patience of a kernel that has passed its self-check."""

REPAIRED, NO_SUCH_PAGE, TIMED_OUT = range(ALARMS := 3)
"""Every kernel's last tensor is the alarms: words in the host's memory that it may set."""

LARGEST, INVERSE, DELTA = range(TERMS := 3)
"""What the backward pass needs of a row: its largest score, 1 / its sum, and rowsum(dout * out)."""


class Tensor(NamedTuple):
    """Strides count elements. That of an axis of length 1 is zero, so it broadcasts."""

    data: Any
    """A pointer to its first element, or to its tensor map."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Tile(NamedTuple):
    visible: Visibility
    origin: Origin
    paging: Paging
    first: Number
    """Whether the state that it would add to is to be ignored."""
    parts: Number
    """Into how many the keys, or in the backward pass the rows, are split. Each has blocks of its
    own, and in the forward pass a batch of results."""
    repairs: Number
    """Whether to do only what the kernel before it has marked as not finite."""
    patience: Number
    """The nanoseconds after which a wait for an mbarrier gives up, and sets an alarm."""
    threshold: Number
    scale: Number
    softcap: Number
    boost: Number
    """What dropout multiplies the weights that it keeps by."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Tile":
        visible, origin, paging = (record_of(kind, args) for kind in (Visibility, Origin, Paging))
        (scale, softcap, dropout), (first,) = record_of(Scoring, args), record_of(Chain, args)
        integers = int(first), 1, 0, FOR_EVER, int(dropout * DRAWS)
        return cls(visible, origin, paging, *integers, scale, softcap, 1 / (1 - dropout))


_RECORDS, _INTEGERS, _REALS = (Visibility, Origin, Paging), 5, 3
"""The fields of a `Tile`."""


def scalars(variant: Variant, tile: Tile) -> list[int]:
    """The word for each of a tile's numbers."""
    reals = struct.pack("<" + _real_format(variant) * _REALS, *tile[-_REALS:])
    integers: tuple[Any, ...] = (
        *tile.visible,
        *tile.origin,
        *tile.paging,
        *tile[len(_RECORDS) : -_REALS],
    )
    return [*integers, *struct.unpack(f"<{_REALS}q", reals)]


def sizes(variant: Variant) -> list[int]:
    """The bytes that the launcher has for each parameter."""
    found: list[int] = []
    assemble(variant, lambda kind: found.append(MAP_BYTES if kind == "map" else 8), lambda *_: None)
    return found


def unpack(variant: Variant, parameters: Sequence[bytes]) -> list[Any]:
    """The kernel's arguments. A tensor's `data` is an address, or the bytes of its tensor map."""
    given = iter(parameters)

    def number(kind: str) -> Any:
        if kind == "real":
            return variant.real(struct.unpack("<" + _real_format(variant), next(given))[0])
        return next(given) if kind == "map" else int.from_bytes(next(given), "little", signed=True)

    return assemble(variant, number, lambda record, fields: record(*fields))


def assemble(
    variant: Variant, number: Callable[[str], Any], record: Callable[[Any, list[Any]], Any]
) -> list[Any]:
    """The parameters in their nesting. `number` is called for each one in turn, with "int", "real",
    "map" or the dtype that it points to. `record` makes one of a type from its fields."""

    def ints(kind: Any, count: int) -> Any:
        return record(kind, [number("int") for _ in range(count)])

    def each() -> Iterator[Any]:
        for (dtype, ndim), box_rows in zip(variant.tensors, variant.box_rows, strict=True):
            data = number("map" if box_rows else dtype)
            yield record(Tensor, [data, ints(axes, ndim), ints(axes, ndim)])
        records = [ints(kind, len(kind._fields)) for kind in _RECORDS]
        yield record(Tile, [*records, *map(number, ["int"] * _INTEGERS + ["real"] * _REALS)])

    return list(each())


def axes(*numbers: int) -> tuple[int, ...]:
    return numbers


def _real_format(variant: Variant) -> str:
    return "d" if variant.real_bytes == 8 else "f4x"
