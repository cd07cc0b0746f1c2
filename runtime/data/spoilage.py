"""Which elements of a root were left unwritten by a failed task, and by which.

This is exact to the element, by way of a map as large as the root. The map is made only when a
question cannot be answered from the list of spoiled views, so a failure that runs down a chain of
tasks on one view, or a mass cancellation, costs nothing per element.
"""

import numpy as np

from startile.runtime.data.layout import Layout
from startile.runtime.failure import Failure


class Spoilage:
    def __init__(self, size: int) -> None:
        self._size = size
        self._unmapped: dict[Layout, Failure] = {}
        self._codes: dict[Failure, int] = {}
        self._causes: list[Failure | None] = [None]
        self._map: np.ndarray | None = None
        self._mapped_elements = 0

    def spoil(self, layout: Layout, failure: Failure) -> None:
        if layout.size:
            self._unmapped.setdefault(layout, failure)

    def cause(self, layout: Layout) -> Failure | None:
        """A failure that spoiled some element of `layout`."""
        if layout in self._unmapped:
            return self._unmapped[layout]
        if self._unmapped and layout.size == self._size:
            return next(iter(self._unmapped.values()))
        return self._causes[int(self._mapped(layout).max(initial=0))]

    def overwrite(self, layout: Layout) -> bool:
        """Note that `layout` holds good values again. True if the whole root now does."""
        if layout.size == self._size:
            return True
        self._unmapped.pop(layout, None)
        if self._unmapped or self._mapped_elements:
            codes = self._mapped(layout)
            self._mapped_elements -= int(np.count_nonzero(codes))
            codes[...] = 0
        return not self._mapped_elements

    def _mapped(self, layout: Layout) -> np.ndarray:
        """The index in `_causes` of each element of `layout`."""
        for failure in self._unmapped.values():
            if self._codes.setdefault(failure, len(self._causes)) == len(self._causes):
                self._causes.append(failure)
        dtype = np.min_scalar_type(len(self._causes))
        flat = np.zeros(self._size, dtype) if self._map is None else self._map
        self._map = flat = flat.astype(dtype, copy=False)
        for spoiled, failure in self._unmapped.items():
            codes = spoiled.of(flat, dtype)
            self._mapped_elements += codes.size - int(np.count_nonzero(codes))
            codes[...] = self._codes[failure]
        self._unmapped.clear()
        return layout.of(flat, dtype)
