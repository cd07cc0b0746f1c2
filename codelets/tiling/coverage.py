"""What a boolean mask on the host leaves of each tile, so that hidden tiles get no task."""

from typing import Any

import numpy as np

from startile.codelets.tiling.dilation import DilatedSegment
from startile.kernels.tile import Visibility
from startile.runtime.data.arrays import unexpanded

_STRIPE = 128
"""Queries whose rows of the mask are looked at together."""


class Coverage:
    """Finds which keys a mask leaves visible, to stripes of `_STRIPE` queries at a time."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = unexpanded(mask[(None,) * (4 - mask.ndim)])
        self._known: dict[Any, np.ndarray] = {}

    def stripes(self, batch: range, heads: range, segment: DilatedSegment) -> np.ndarray:
        """A boolean matrix that says, for each stripe of the segment's queries, which keys any of
        them sees.

        A mask of one row or one column gives one stripe, so that memory stays linear in length.
        """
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


def trim(stripes: np.ndarray, keys: range) -> tuple[range, float]:
    """Return the part of `keys` from the first that is seen to the last, and the share of that
    rectangle which kernels will compute. They too skip only what lies before or after all the keys
    that are seen."""
    part = stripes[:, keys.start : keys.stop]
    seeing = part[part.any(1)]
    if not len(seeing):
        return range(0), 0.0
    starts, stops = seeing.argmax(1), len(keys) - seeing[:, ::-1].argmax(1)
    trimmed = keys[int(starts.min()) : int(stops.max())]
    return trimmed, float((stops - starts).sum()) / (len(stripes) * len(trimmed))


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
