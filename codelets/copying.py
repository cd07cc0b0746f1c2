"""Copying parts of one handle to another, by tasks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from startile.codelets.cuda.implementations import attach_view_copies
from startile.codelets.row_boxes import box_elements
from startile.codelets.workers import resources_near
from startile.kernels.cutting import boxes
from startile.runtime import Bucket, Handle, Work, codelet

_MOST_VIEWS = 64


def _cost(shapes: Any, dtypes: Any, args: Any) -> Work:
    return Work(bytes=2 * sum(map(math.prod, shapes[0])) * dtypes[0][0].itemsize)


def _footprint(shapes: Any, dtypes: Any, args: Any) -> Bucket:
    return Bucket([sum(map(math.prod, shapes[0])).bit_length(), len(shapes[0]).bit_length()])


@codelet(("r", "w"), cost=_cost, footprint=_footprint)
def copy(sources: list[np.ndarray], destinations: list[np.ndarray]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination[...] = source


attach_view_copies(copy, source=0)


def submit_copies(submit: Callable[..., Any], pairs: Iterable[tuple[Handle, Handle]]) -> None:
    """Copy each (source, destination). Large ones take several tasks, and small ones of one shape
    share a task."""
    by_shape: dict[tuple[int, ...], list[tuple[Handle, Handle]]] = defaultdict(list)
    most = 1
    for source, destination in pairs:
        for box in boxes(source.shape, most := box_elements(resources_near(source))):
            by_shape[(part := source[box]).shape].append((part, destination[box]))
    for shape, alike in by_shape.items():
        count = max(1, min(_MOST_VIEWS, most // math.prod(shape)))
        for first in range(0, len(alike), count):
            submit(copy, *map(list, zip(*alike[first : first + count], strict=True)))
