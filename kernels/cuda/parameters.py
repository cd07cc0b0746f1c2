"""What a kernel takes: its tensors, and then a `Tile`.

Numba passes each number in them as a parameter of its own, in order. A launch holds them as
8-byte slots, and both the driver and the emulator read them from there.
"""

import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from startile.kernels.cuda.variant import Variant
from startile.kernels.scoring import DRAWS, Scoring
from startile.kernels.tile import Chain, Number, Origin, Paging, Visibility, record_of

SLOT_BYTES = 8

NOT_FINITE, NO_SUCH_PAGE = range(ALARMS := 2)
"""Every kernel's last tensor is the alarms: words in the host's memory that it may set."""


class Tensor(NamedTuple):
    """Strides count elements. That of an axis of length 1 is zero, so it broadcasts."""

    data: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def absent(cls, ndim: int) -> "Tensor":
        return cls(0, (0,) * ndim, (0,) * ndim)


class Tile(NamedTuple):
    visible: Visibility
    origin: Origin
    paging: Paging
    first: Number
    """Whether the state that it would add to is to be ignored."""
    parts: Number
    """Into how many the keys are split. Each has blocks, and a batch of results, of its own."""
    threshold: Number
    scale: Number
    softcap: Number
    boost: Number
    """What dropout multiplies the weights that it keeps by."""

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Tile":
        visible, origin, paging = (record_of(kind, args) for kind in (Visibility, Origin, Paging))
        (scale, softcap, dropout), (first,) = record_of(Scoring, args), record_of(Chain, args)
        threshold, boost = int(dropout * DRAWS), 1 / (1 - dropout)
        return cls(visible, origin, paging, int(first), 1, threshold, scale, softcap, boost)


def pack(variant: Variant, tensors: Sequence[Tensor], tile: Tile) -> bytes:
    numbers = [n for data, shape, strides in tensors for n in (data, *shape, *strides)]
    return _format(variant).pack(*numbers, *tile.visible, *tile.origin, *tile.paging, *tile[3:])


def unpack(variant: Variant, slots: bytes) -> list[Any]:
    numbers = iter(_format(variant).unpack(slots))
    return assemble(variant, lambda kind: next(numbers), lambda record, fields: record(*fields))


def slot_count(variant: Variant) -> int:
    return _format(variant).size // SLOT_BYTES


def assemble(
    variant: Variant, number: Callable[[str], Any], record: Callable[[Any, list[Any]], Any]
) -> list[Any]:
    """The parameters in their nesting. `number` is called for each one in turn, with "int",
    "real" or the dtype that it points to. `record` makes one of a type from its fields."""

    def ints(kind: Any, count: int) -> Any:
        return record(kind, [number("int") for _ in range(count)])

    def each() -> Iterator[Any]:
        for dtype, ndim in variant.tensors:
            yield record(Tensor, [number(dtype), ints(axes, ndim), ints(axes, ndim)])
        records = [ints(kind, len(kind._fields)) for kind in (Visibility, Origin, Paging)]
        yield record(Tile, [*records, *map(number, ["int"] * 3 + ["real"] * 3)])

    return list(each())


def axes(*numbers: int) -> tuple[int, ...]:
    return numbers


@functools.lru_cache(maxsize=1024)
def _format(variant: Variant) -> struct.Struct:
    codes: list[str] = []
    known = {"int": "q", "real": "d" if variant.real_bytes == 8 else "f4x"}
    assemble(variant, lambda kind: codes.append(known.get(kind, "Q")), lambda *_: None)
    return struct.Struct("<" + "".join(codes))
