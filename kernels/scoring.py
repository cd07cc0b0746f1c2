"""The changes that attention's options make to scores and weights, written once for every device.

A score is scale * q.k. A program of `kernels/expressions` may then change it. It gains its bias,
and becomes -inf where a mask is False or the bias is -inf. After the softmax, dropout zeroes the
weights that `keeps` rejects and divides the others by 1 - dropout.

The functions take NumPy arrays as readily as values in generated code: see `tile.Number`.
"""

from typing import NamedTuple

from startile.kernels.tile import Number, Origin


class Scoring(NamedTuple):
    """The scalar options. Each one's default leaves the scores and weights unchanged."""

    scale: Number = 1.0
    dropout: Number = 0.0


SCORE_OPERANDS = ("mask", "bias")
"""The optional arrays that change scores, in the order in which kernels take them. They broadcast
to (batch, heads, queries, keys)."""


def query_index(origin: Origin, i: Number) -> Number:
    return origin.query + origin.step * i


def key_index(origin: Origin, j: Number) -> Number:
    return origin.key + origin.step * j


def position(origin: Origin, i: Number) -> Number:
    return query_index(origin, i) + origin.q_offset


# Dropout is a hash of (seed, batch, head, query, key), so any tile on any device can redraw its own
# part. All of these are unsigned 32-bit words, held in that type or in a wider one.

DRAWS = 1 << 24
"""A draw is below this. The threshold for `keeps` is dropout * DRAWS, rounded down."""

_WORD = 0xFFFFFFFF
_GOLDEN_RATIO = 0x9E3779B9

Stream = tuple[Number, Number]


def stream(seed: Stream, batch: Number, head: Number, query: Number) -> Stream:
    """The two words that stand for one query, from the seed's low and high words."""
    a, b = seed
    for word in (batch, head, query, 0):
        b = _mix((a + b + _GOLDEN_RATIO) & _WORD)
        a = _mix(a ^ b ^ word)
    return a, b


def keeps(stream: Stream, key: Number, threshold: Number) -> Number:
    a, b = stream
    return _mix((_mix(a ^ key) + b) & _WORD) >> 8 >= threshold


def _mix(x: Number) -> Number:
    """A bijection on words in which each bit affects all. The constants are MurmurHash3's."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)
