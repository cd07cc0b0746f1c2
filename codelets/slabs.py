"""Cutting work that treats every row alike, such as rounding or merging, into tasks."""

import itertools
from collections.abc import Iterator

_ELEMENTS = 1 << 20


def slabs(shape: tuple[int, ...], elements_per_row: int) -> Iterator[tuple[slice, ...]]:
    """Boxes that cover `shape`, each about a millisecond of work and whole in its last axes."""
    room, steps = max(1, _ELEMENTS // max(1, elements_per_row)), []
    for length in reversed(shape):
        steps.append(max(1, min(length, room)))
        room //= max(1, length)
    axes = zip(shape, reversed(steps), strict=True)
    return itertools.product(*([slice(i, i + n) for i in range(0, end, n)] for end, n in axes))
