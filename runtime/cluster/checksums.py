"""Telling whether part of a mapped file or a registered array has changed, without a copy of it.

It is checksummed in blocks, so a check reads only the blocks that a task uses.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from startile.runtime.data.boxes import Box
from startile.runtime.data.checksum import checksum
from startile.runtime.tasks.job import Job
from startile.runtime.tasks.states import DONE

_BLOCK_BYTES = 1 << 20

_Block = tuple[int, ...]
"""A block's index along each axis."""


class BlockChecksums:
    def __init__(self, elements: np.ndarray, box: Box) -> None:
        """`elements` is a view of the array, which holds `box` of a root."""
        self._elements, self._origin = elements, [low for low, _ in box]
        self._block_shape = shape = [*elements.shape]
        while math.prod(shape) * elements.itemsize > _BLOCK_BYTES:
            longest = shape.index(max(shape))
            shape[longest] = (shape[longest] + 1) // 2
        self._checksums = {block: self._checksum(block) for block in self._blocks_in(box)}
        self._last_check: dict[_Block, tuple[Job | None, bool]] = {}
        """For each block, the task that it was last checked for, and whether it had changed."""

    def has_changed(self, box: Box, reader: Job | None = None) -> bool:
        """Whether a block that overlaps `box` differs from what it was at first.

        The program may not change the array while a task has yet to read it. So the answer that was
        found for a `reader` is reused for other readers until that one has ended.
        """
        return any(self._block_has_changed(block, reader) for block in self._blocks_in(box))

    def of(self, box: Box) -> list[tuple[Any, bytes]]:
        """The index and the checksum of each block that overlaps `box`."""
        return [(self._index(block), self._checksums[block]) for block in self._blocks_in(box)]

    def _block_has_changed(self, block: _Block, reader: Job | None) -> bool:
        previous, has_changed = self._last_check.get(block, (None, False))
        if reader is None or previous is None or previous.state is DONE:
            has_changed = self._checksum(block) != self._checksums[block]
            self._last_check[block] = reader, has_changed
        return has_changed

    def _blocks_in(self, box: Box) -> Iterator[_Block]:
        axes = zip(box, self._origin, self._block_shape, strict=True)
        return itertools.product(
            *[range((low - at) // n, (high - 1 - at) // n + 1) for (low, high), at, n in axes]
        )

    def _index(self, block: _Block) -> Any:
        axes = zip(block, self._block_shape, strict=True)
        return *[slice(i * n, (i + 1) * n) for i, n in axes], ...

    def _checksum(self, block: _Block) -> bytes:
        return checksum([self._elements[self._index(block)]])
