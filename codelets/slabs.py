"""Cutting work that treats every row alike, such as rounding or merging, into tasks."""

import itertools
from collections.abc import Iterator

from startile.codelets.resources import Resources
from startile.runtime import Runtime

_ELEMENTS = 1 << 20
_BYTES_PER_ELEMENT = 24
"""At most: three operands in float64."""


def slabs(
    shape: tuple[int, ...], elements_per_row: int, runtime: Runtime
) -> Iterator[tuple[slice, ...]]:
    """Boxes that cover `shape`, each about a millisecond of work and whole in its last axes."""
    elements = int(min(_ELEMENTS, Resources.of(runtime).room_bytes / _BYTES_PER_ELEMENT))
    room, steps = max(1, elements // max(1, elements_per_row)), []
    for length in reversed(shape):
        steps.append(max(1, min(length, room)))
        room //= max(1, length)
    axes = zip(shape, reversed(steps), strict=True)
    return itertools.product(*([slice(i, i + n) for i in range(0, end, n)] for end, n in axes))
