"""Cutting work that treats every row alike, such as rounding or merging, into tasks."""

from collections.abc import Iterator

from startile.codelets.tiling.resources import Resources
from startile.kernels.cutting import boxes

_ELEMENTS, _ELEMENTS_ON_A_GPU = 1 << 20, 1 << 28
_BYTES_PER_ELEMENT = 24
"""The most that a task needs for each element: three operands in float64."""


def row_boxes(
    shape: tuple[int, ...], elements_per_row: int, resources: Resources
) -> Iterator[tuple[slice, ...]]:
    """Boxes that cover `shape`, each about a millisecond of work and whole in its last axes."""
    return boxes(shape, box_elements(resources) // max(1, elements_per_row))


def box_elements(resources: Resources) -> int:
    """The most elements that one such task should take."""
    most = _ELEMENTS_ON_A_GPU if resources.has_only_gpus else _ELEMENTS
    return int(min(most, resources.task_bytes / _BYTES_PER_ELEMENT))
