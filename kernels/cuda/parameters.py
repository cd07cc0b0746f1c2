"""What a kernel takes: its tensors, and then a `Tile`.

Numba passes each number in them as a parameter of its own, in order. The launcher gives the driver
eight bytes for each, of which a float32 takes the first four. A tensor map has `MAP_BYTES`.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.cuda.variant import Variant
from startile.kernels.expressions.program import Program
from startile.kernels.expressions.sparsity import BlockSize
from startile.kernels.scoring import DRAWS, Scoring
from startile.kernels.tile import Chain, Number, Origin, Paging, Visibility, record_of

MAP_BYTES = 128
MOST_PARAMETERS, MOST_OF_PROGRAM = 512, 300
"""A kernel's parameters have up to 4 KiB. So many are left for its program's numbers and arrays."""
FOR_EVER = 0xFFFFFFFF
"""The patience of a kernel that has passed its self-check."""

REPAIRED, NO_SUCH_PAGE, TIMED_OUT, BAD_SCORE, BAD_MASK = range(ALARMS := 5)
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
    arrays: tuple[Any, ...]
    """The operands of the variant's program. On the host they are in the `Launch` instead."""
    visible: Visibility
    origin: Origin
    paging: Paging
    block_size: BlockSize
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
    boost: Number
    """What dropout multiplies the weights that it keeps by."""
    numbers: tuple[Number, ...]
    """The program's."""

    @classmethod
    def of(cls, args: Mapping[str, Any], program: Program | None = None) -> "Tile":
        records = [record_of(kind, args) for kind in _RECORDS]
        (scale, dropout), (first,) = record_of(Scoring, args), record_of(Chain, args)
        integers = int(first), 1, 0, FOR_EVER, int(dropout * DRAWS)
        numbers = tuple(map(args.get, program.numbers)) if program else ()
        return cls._make([(), *records, *integers, scale, 1 / (1 - dropout), numbers])


_RECORDS, _INTEGERS, _REALS = (Visibility, Origin, Paging, BlockSize), 5, 2
"""The fields of a `Tile`, between its first and its last."""


def scalars(variant: Variant, tile: Tile) -> list[int]:
    """The word for each of a tile's numbers."""
    rest: tuple[Any, ...] = *tile[1 + len(_RECORDS) : -1], *tile.numbers
    with np.errstate(over="ignore"):
        words = [
            _word_of(variant.real(x)) if kind == "real" else x
            for kind, x in zip(_kinds(variant), rest, strict=True)
        ]
    return [*tile.visible, *tile.origin, *tile.paging, *tile.block_size, *words]


def _word_of(real: np.floating[Any]) -> int:
    return int.from_bytes(real.tobytes(), "little", signed=real.itemsize == 8)


def _kinds(variant: Variant) -> list[str]:
    """Of the numbers after the records."""
    zeros = variant.program.numbers.values() if variant.program else ()
    return (
        ["int"] * _INTEGERS
        + ["real"] * _REALS
        + ["int" if type(x) is int else "real" for x in zeros]
    )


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

    tensors = []
    for (dtype, ndim), box_rows in zip(variant.tensors, variant.box_rows, strict=True):
        data = number("map" if box_rows else dtype)
        tensors.append(record(Tensor, [data, ints(axes, ndim), ints(axes, ndim)]))
    records = [ints(kind, len(kind._fields)) for kind in _RECORDS]
    numbers, own = [*map(number, _kinds(variant))], len(tensors) - variant.program_tensors
    fields = [record(axes, tensors[own:]), *records, *numbers[: _INTEGERS + _REALS]]
    return [*tensors[:own], record(Tile, [*fields, record(axes, numbers[_INTEGERS + _REALS :])])]


def axes(*items: Any) -> tuple[Any, ...]:
    """The record that is a plain tuple."""
    return items


def _real_format(variant: Variant) -> str:
    return "d" if variant.real_bytes == 8 else "f4x"
