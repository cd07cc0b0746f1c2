"""How large a task may be, where memory is short.

A third of a task's memory is for its queries with their results, and the rest for its keys and
values with their scores, mask and bias. A `merge` may use all of it for the partial results of a
query tile.
"""

import math

from startile.codelets.options.attention import Options
from startile.kernels.tile import MAX_LENGTH, STATS, state_dtype


class TileLimits:
    """The largest tiles whose data fits in `nbytes`."""

    def __init__(self, options: Options, nbytes: float, staged: bool, backward: bool) -> None:
        shapes, wide = options.shapes, state_dtype(options.dtype).itemsize
        self._bytes, self._group = nbytes, max(1, options.group)
        self._splits_keys = not staged and not backward
        columns, keys = shapes.size + shapes.value_size, options.grid[3]
        self._query_bytes = (columns + STATS) * wide * (3 if backward else 1)
        self._key_bytes = max(options.dtype.itemsize, options.key_bytes) + columns * wide * backward
        self._pair_bytes = options.pair_bytes * (3 if backward else 1) + wide * staged
        self._partial_bytes = (shapes.value_size + STATS) * wide
        self._reaches = [min(keys, segment) for segment, _ in options.dilation] or [keys]
        """The keys that one query may see, in each pattern."""

    def most_queries(self, heads: int) -> int:
        """The most queries that a task of so many heads may have."""
        if self._bytes == math.inf:
            return MAX_LENGTH
        queries = max(1, int(self._bytes / 3 / (heads * self._query_bytes)))
        while queries > 1 and not self._merge_fits(range(heads), range(queries)):
            queries = queries * 3 // 4
        return queries

    def most_units(self, heads: int, queries: int, keys: int) -> int:
        """How many units a task may have, if each has so many heads, queries and keys."""
        if self._bytes == math.inf:
            return MAX_LENGTH
        rows = heads * queries
        of_queries = 3 * rows * self._query_bytes * len(self._reaches)
        of_keys = 1.5 * keys * (self._key_bytes + rows * self._pair_bytes)
        return int(self._bytes / max(1, of_queries, of_keys))

    def most_keys(self, batch: int, heads: range, queries: range, step: int = 1) -> int:
        """The most keys that a task may have. Keys that lie `step` apart also take the memory of
        those between them."""
        if self._bytes == math.inf:
            return MAX_LENGTH
        kv_heads, rows = -(-len(heads) // self._group), len(heads) * len(queries)
        each = batch * step * (kv_heads * self._key_bytes + rows * self._pair_bytes)
        return max(1, int(self._bytes / 1.5 / each))

    def least_splits(self, keys: int, most_keys: int) -> int:
        """How many splits `keys` need. Only a fused split must hold all its keys at once."""
        return -(-keys // most_keys) if self._splits_keys else 1

    def _merge_fits(self, heads: range, queries: range) -> bool:
        most = self.most_keys(1, heads, queries)
        splits = sum([self.least_splits(keys, most) for keys in self._reaches])
        return (splits + 1) * len(heads) * len(queries) * self._partial_bytes <= self._bytes
