"""Cutting work that treats every row alike, such as rounding or merging, into tasks."""

from collections.abc import Iterator

from startile.codelets.workers import resources_of
from startile.kernels.cutting import boxes
from startile.runtime import Runtime

_ELEMENTS = 1 << 20
_BYTES_PER_ELEMENT = 24
"""The most that a task needs for each element: three operands in float64."""


def row_boxes(
    shape: tuple[int, ...], elements_per_row: int, runtime: Runtime
) -> Iterator[tuple[slice, ...]]:
    """Boxes that cover `shape`, each about a millisecond of work and whole in its last axes."""
    return boxes(shape, box_elements(runtime) // max(1, elements_per_row))


def box_elements(runtime: Runtime) -> int:
    """The most elements that one such task should take."""
    return int(min(_ELEMENTS, resources_of(runtime).task_bytes / _BYTES_PER_ELEMENT))
