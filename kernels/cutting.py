"""Cutting an array into boxes of bounded size."""

import itertools
from collections.abc import Iterator


def boxes(shape: tuple[int, ...], most_elements: int) -> Iterator[tuple[slice, ...]]:
    """They cover `shape`, are whole in its last axes, and have at least one element each."""
    left, steps = most_elements, []
    for length in reversed(shape):
        steps.append(max(1, min(length, left)))
        left //= max(1, length)
    axes = zip(shape, reversed(steps), strict=True)
    return itertools.product(*([slice(i, i + n) for i in range(0, end, n)] for end, n in axes))
