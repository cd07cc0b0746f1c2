"""What the attention kernels of every device agree on: visibility, and the state between stages.

For a tile of queries, the state after any number of key tiles is

    scores    (..., queries, keys)   scale * q.k in natural-log units; `softmax` turns them
                                     into weights, exp(score - MAX)
    stats     (..., queries, STATS)  the columns MAX, SUM, CARRY and RESCALE
    partial   (..., queries, size)   sum of weight * value, not yet divided by SUM

in `state_dtype`, with any strides. A row that has seen no key has MAX = -inf, SUM = 0 and a zero
partial output: the identity of `merge`. Rounding to the input's dtype happens once, at the end.

A hidden score or weight holds anything at all: each stage selects by `Visibility`. That spares a
diagonal tile from writing the half that nobody needs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

DTYPES = ("float64", "float32", "float16", "bfloat16")

MAX = 0
"""The largest score so far."""
SUM = 1
"""The sum of the weights so far."""
CARRY = 2
"""What rounding has dropped from SUM, to be added next time (Kahan). Zero is always valid."""
RESCALE = 3
"""exp(previous MAX - MAX): what `pv` multiplies the partial output by before adding to it."""
STATS = 4


def state_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which inputs of `dtype` are multiplied and summed."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


@dataclass(frozen=True, slots=True)
class Visibility:
    """Which keys the queries of a tile see: query i sees key j when j <= i + diagonal."""

    queries: int
    keys: int
    diagonal: int

    @classmethod
    def of(cls, queries: int, keys: int, diagonal: int | None) -> "Visibility":
        """A tile cut at `diagonal`, or with None an unmasked one.

        The diagonal is clamped to the tile, so tiles that see the same keys compare equal.
        """
        last = keys - 1
        return cls(queries, keys, last if diagonal is None else max(-queries, min(diagonal, last)))

    def tile(self, queries: range, keys: range) -> "Visibility":
        """The part of this tile at the given origin and size."""
        return self.of(len(queries), len(keys), self.diagonal + queries.start - keys.start)

    @property
    def blind_queries(self) -> int:
        """How many leading queries see no key."""
        return max(0, -self.diagonal) if self.keys else self.queries

    @property
    def seen_keys(self) -> int:
        """How many leading keys some query sees."""
        return min(self.keys, self.queries + self.diagonal) if self.queries else 0

    @property
    def pairs(self) -> int:
        """How many (query, key) pairs are visible."""

        def triangle(side: int) -> int:
            return side * (side + 1) // 2 if side > 0 else 0

        reach = self.queries + self.diagonal
        return triangle(reach) - triangle(self.diagonal) - triangle(reach - self.keys)
