"""Which elements of a root were left unwritten by a failed task, and by which.

This is exact to the element, by way of a map as large as the root. The map is made only when a
question cannot be answered from the list of spoiled views, so a failure that runs down a chain of
tasks on one view, or a mass cancellation, costs nothing per element. If there is no memory for the
map, what is in doubt stays spoiled.
"""

import numpy as np

from startile.runtime.base.failure import Failure
from startile.runtime.data.layout import Layout
from startile.runtime.data.overlap import shares_memory

_FEW = 8


class Spoilage:
    def __init__(self, size: int) -> None:
        self._size = size
        self._unmapped: dict[Layout, Failure] = {}
        self._codes: dict[Failure, int] = {}
        self._causes: list[Failure | None] = [None]
        self._map: np.ndarray | None = None
        self._mapped_elements = 0

    @classmethod
    def of(cls, spoiled: np.ndarray, failure: Failure) -> "Spoilage":
        """The spoilage in which `failure` has spoiled the elements where `spoiled` is true."""
        spoilage = cls(spoiled.size)
        spoilage._codes[failure] = 1
        spoilage._causes.append(failure)
        spoilage._map = spoiled.astype(np.uint8).ravel()
        spoilage._mapped_elements = int(np.count_nonzero(spoiled))
        return spoilage

    def elements(self, shape: tuple[int, ...]) -> np.ndarray:
        """True for each spoiled element of the root."""
        return self._mapped(Layout.whole(shape)).astype(bool)

    def spoil(self, layout: Layout, failure: Failure) -> None:
        if layout.size:
            self._unmapped.setdefault(layout, failure)

    def cause(self, layout: Layout) -> Failure | None:
        """A failure that spoiled some element of `layout`."""
        if layout in self._unmapped:
            return self._unmapped[layout]
        if self._unmapped and layout.size == self._size:
            return next(iter(self._unmapped.values()))
        if self._map is None and len(self._unmapped) <= _FEW:
            return self._listed_cause(layout)
        try:
            return self._causes[int(self._mapped(layout).max(initial=0))]
        except MemoryError:
            return self._listed_cause(layout) or self._causes[-1]

    def overwrite(self, layout: Layout) -> bool:
        """Note that `layout` holds good values again. True if the whole root now does."""
        if layout.size == self._size:
            return True
        self._unmapped.pop(layout, None)
        if self._unmapped or self._mapped_elements:
            try:
                codes = self._mapped(layout)
            except MemoryError:
                return False
            self._mapped_elements -= int(np.count_nonzero(codes))
            codes[...] = 0
        return not self._mapped_elements

    def _listed_cause(self, layout: Layout) -> Failure | None:
        ours = layout.phantom()
        causes = (f for other, f in self._unmapped.items() if shares_memory(ours, other.phantom()))
        return next(causes, None)

    def _mapped(self, layout: Layout) -> np.ndarray:
        """The index in `_causes` of each element of `layout`."""
        new = [f for f in dict.fromkeys(self._unmapped.values()) if f not in self._codes]
        dtype = np.min_scalar_type(len(self._causes) + len(new))
        flat = np.zeros(self._size, dtype) if self._map is None else self._map
        self._map = flat = flat.astype(dtype, copy=False)
        self._codes |= {failure: code for code, failure in enumerate(new, len(self._causes))}
        self._causes += new
        for spoiled, failure in self._unmapped.items():
            codes = spoiled.of(flat, dtype)
            self._mapped_elements += codes.size - int(np.count_nonzero(codes))
            codes[...] = self._codes[failure]
        self._unmapped.clear()
        return layout.of(flat, dtype)
