"""Dilation as ordinary attention on strided views, so that no kernel needs to know of it.

LongNet's pattern (w, r) keeps, in each segment of w positions, every r-th one from head % r on.
Those queries and keys form a `DilatedSegment`, within which visibility is again a band. Where r
divides w, one `DilatedSegment` spans all the pattern's segments. Each pattern gives a partial
result, and `merge` mixes them by their denominators. A call with no dilation has one segment.
"""

from collections.abc import Iterator
from typing import NamedTuple

from startile.codelets.options.sequences import Sequence
from startile.kernels.tile import OPEN, Visibility

Patterns = tuple[tuple[int, int], ...]


class DilatedSegment(NamedTuple):
    """Strided ranges of a sequence's queries and keys. Some query sees each of the keys."""

    pattern: int
    queries: range
    keys: range
    visible: Visibility


def segments(
    sequence: Sequence, patterns: Patterns, head: int, queries: range
) -> Iterator[DilatedSegment]:
    """The dilated segments in which some of these queries see a key. Those of one pattern have no
    query in common."""
    for number, (rows, keys, visible) in _segments(sequence, patterns, head, queries):
        if seen := visible.seen_keys:
            trimmed = visible.tile(range(len(rows)), seen)
            yield DilatedSegment(number, rows, keys[seen.start : seen.stop], trimmed)


def pairs(sequence: Sequence, patterns: Patterns, queries: range) -> int:
    """How many pairs one head computes. With dilation, an estimate."""
    if not patterns:
        return sequence.visible.rows(queries).pairs
    return sum(
        sequence.visible._replace(segment=w, query_phase=sequence.q_offset).rows(queries).pairs
        // r**2
        for w, r in patterns
    )


def _segments(
    sequence: Sequence, patterns: Patterns, head: int, queries: range
) -> Iterator[tuple[int, tuple[range, range, Visibility]]]:
    band, offset = sequence.visible, sequence.q_offset
    if not patterns:
        yield 0, (queries, range(band.keys), band.rows(queries))
    for number, (w, r) in enumerate(patterns):
        start, stop = max(0, queries.start + offset), queries.stop + offset
        # Where r divides w, the kept positions step evenly across all segments.
        stretch, segment = (w, OPEN) if w % r else (OPEN, w // r)
        for base in range(start // stretch * stretch, min(stop, band.keys + w), stretch):
            kept = range(base + head % r, base + stretch, r)
            skipped = len(range(kept.start, start, r))
            positions = range(kept.start, min(kept.stop, stop), r)[skipped:]
            keys = range(kept.start, min(kept.stop, band.keys), r)
            rows = range(positions.start - offset, positions.stop - offset, r)
            shift = rows.start - keys.start
            low, high = -(-(band.low + shift) // r), (band.high + shift) // r
            visible = Visibility(len(rows), len(keys), low, high, segment, skipped)
            yield number, (rows, keys, visible.rows(range(len(rows))))
