"""What a host mask or a block table leaves of each tile, so that hidden tiles get no task."""

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from startile.codelets.tiling.dilation import DilatedSegment
from startile.kernels.expressions.sparsity import HIDDEN, BlockTable
from startile.kernels.tile import Visibility
from startile.runtime.data.arrays import unexpanded

Mask: TypeAlias = np.ndarray | BlockTable

_STRIPE = 128
"""Queries whose rows of the mask are looked at together."""


class Stripes(NamedTuple):
    """Which of a segment's keys each stripe of its queries sees."""

    is_seen: np.ndarray
    """By stripe and column."""
    edges: np.ndarray
    """The first key of each column, and then the number of keys."""

    def seen_keys(self) -> np.ndarray:
        return np.repeat(self.is_seen.any(0), np.diff(self.edges))

    def trim(self, keys: range) -> tuple[range, float]:
        """Return the part of `keys` from the first that is seen to the last, and the share of that
        rectangle which kernels will compute, if they skip only what lies at a stripe's ends."""
        first = int(self.edges.searchsorted(keys.start, "right")) - 1
        part = self.is_seen[:, first : self.edges.searchsorted(keys.stop)]
        if not len(seeing := part[part.any(1)]):
            return range(0), 0.0
        columns = seeing.argmax(1), part.shape[1] - seeing[:, ::-1].argmax(1)
        starts, stops = (self.edges[first + x].clip(keys.start, keys.stop) for x in columns)
        trimmed = range(int(starts.min()), int(stops.max()))
        return trimmed, float((stops - starts).sum()) / (len(part) * len(trimmed))


class MaskCoverage:
    """Finds which keys a mask leaves visible, to stripes of `_STRIPE` queries at a time."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = unexpanded(mask[(None,) * (4 - mask.ndim)])
        self._known: dict[Any, np.ndarray] = {}

    def stripes(self, batch: range, heads: range, segment: DilatedSegment) -> Stripes:
        return Stripes(self._is_seen(batch, heads, segment), np.arange(len(segment.keys) + 1))

    def _is_seen(self, batch: range, heads: range, segment: DilatedSegment) -> np.ndarray:
        """A mask of one row or one column gives one stripe, so that memory stays linear."""
        axes = zip((batch, heads, segment.queries, segment.keys), self._mask.shape, strict=True)
        used = tuple(span if n > 1 else range(1) for span, n in axes)
        key = used, segment.visible
        if key not in self._known:
            part = self._mask[tuple(slice(span.start, span.stop, span.step) for span in used)]
            if part.shape[2] == 1:
                return np.broadcast_to(part.any((0, 1)), (1, len(segment.keys)))
            if part.shape[3] == 1:
                return _seen_by(np.flatnonzero(part.any((0, 1))), segment.visible)[None]
            self._known[key] = _stripes(part, segment.visible)
        return self._known[key]


class BlockCoverage:
    """Each row of a block table is a stripe."""

    def __init__(self, table: BlockTable) -> None:
        self._table = table

    def stripes(self, batch: range, heads: range, segment: DilatedSegment) -> Stripes:
        (states, size), queries, keys = self._table, segment.queries, segment.keys
        rows = range(queries[0] // size.block_queries, queries[-1] // size.block_queries + 1)
        columns = range(keys[0] // size.block_keys, keys[-1] // size.block_keys + 1)
        axes = zip((batch, heads, rows, columns), states.shape, strict=True)
        part = states[*(slice(span.start, span.stop) if n > 1 else slice(1) for span, n in axes)]
        before = np.arange(columns.start, columns.stop + 1) * size.block_keys - keys.start
        edges = (-(-before // keys.step)).clip(0, len(keys))
        is_seen = part.any((0, 1)) & (edges[1:] > edges[:-1])
        return Stripes(is_seen, edges)


class UnhiddenPairs:
    """How many pairs a block table leaves to some queries of a head, on average over the heads."""

    def __init__(self, table: BlockTable, grid: tuple[int, ...]) -> None:
        self._side, rows = table.size.block_queries, -(-grid[2] // table.size.block_queries)
        self._keys = np.broadcast_to(
            (table.states != HIDDEN).mean((0, 1, 3)) * grid[3], rows
        ).tolist()
        self._before = [0.0, *itertools.accumulate([self._side * n for n in self._keys])]

    def of(self, queries: range) -> int:
        return round(self._up_to(queries.stop) - self._up_to(queries.start))

    def _up_to(self, query: int) -> float:
        row = min(query // self._side, len(self._keys) - 1)
        pairs: float = self._before[row] + (query - row * self._side) * self._keys[row]
        return pairs


def coverage_of(mask: Mask) -> MaskCoverage | BlockCoverage:
    return BlockCoverage(mask) if isinstance(mask, BlockTable) else MaskCoverage(mask)


def _seen_by(queries: np.ndarray, visible: Visibility) -> np.ndarray:
    starts, stops = visible.span(queries, np)
    opened, closed = (
        np.bincount(ends[starts < stops], minlength=visible.keys + 1) for ends in (starts, stops)
    )
    return np.cumsum(opened - closed)[: visible.keys] > 0


def _stripes(mask: np.ndarray, visible: Visibility) -> np.ndarray:
    stripes = np.zeros((-(-visible.queries // _STRIPE), visible.keys), bool)
    for stripe, first in zip(stripes, range(0, visible.queries, _STRIPE), strict=True):
        rows = mask[:, :, first : first + _STRIPE]
        starts, stops = visible.span(np.arange(first, first + rows.shape[2])[:, None], np)
        clear = slice(starts.max(), max(starts.max(), stops.min()))
        stripe[clear] = rows[..., clear].any((0, 1, 2))
        for start, stop in ((starts.min(), clear.start), (clear.stop, stops.max())):
            keys = np.arange(start, min(stop, visible.keys))
            if len(keys):
                edge = slice(start, start + len(keys))
                stripe[edge] = (rows[..., edge] & (starts <= keys) & (keys < stops)).any((0, 1, 2))
    return stripes
