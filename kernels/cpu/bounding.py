"""The kernel that turns lengths and offsets, read when it runs, into a table of sequences."""

from startile.kernels.abi import BAD_LENGTH, BAD_OFFSET
from startile.kernels.codegen import ir
from startile.kernels.codegen.control import leave, loop, when
from startile.kernels.codegen.ir import Variable, maximum, minimum, where
from startile.kernels.cpu.arrays import Array
from startile.kernels.tile import MAX_LENGTH, Band, Origin, SequenceRow, Visibility

_SPLIT_STEP = 32
"""Splits have a multiple of this many keys, so that their blocks of keys are full."""


def bounds(
    sequences: Array, lengths: Array, offsets: Array, tile: Visibility, origin: Origin, band: Band
) -> None:
    """Describe each sequence's part of a tile. The keys that it sees there are shared evenly among
    the splits, which lie along the first axis of `sequences`."""
    splits = sequences.shape[0]
    for b in loop(0, sequences.shape[1]):
        length, offset = Variable(band.capacity), Variable(origin.q_offset)
        with when(lengths.given):
            length.set(lengths[b].load())
        with when((length < 0) | (length > band.capacity)):
            leave(BAD_LENGTH)
        with when(offsets.given):
            offset.set(offsets.broadcast()[b].load())
        with when((offset < -MAX_LENGTH) | (offset > MAX_LENGTH)):
            leave(BAD_OFFSET)
        offset.set(offset + where(band.from_end > 0, length, 0))

        keys = minimum(maximum(length - origin.key, 0), tile.keys)
        diagonal = offset + origin.query - origin.key
        seen = Visibility(tile.queries, keys, diagonal - band.left, diagonal + band.right)
        start = minimum(seen.span(0, ir)[0], keys)
        stop = maximum(seen.span(tile.queries - 1, ir)[1], start)
        each = (stop - start + splits * _SPLIT_STEP - 1) // (splits * _SPLIT_STEP) * _SPLIT_STEP
        for split in loop(0, splits):
            first, last = (minimum(start + (split + n) * each, stop) for n in (0, 1))
            row = SequenceRow(0, tile.queries, 0, last, seen.low, seen.high, offset, first)
            for column, number in enumerate(row):
                sequences[split, b, column].store(ir.value(number))
