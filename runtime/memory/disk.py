"""The spill file. Each root that spills gets an extent of it, in which it lies in C order.

The file has no name, so it goes when the process does, however that ends. It is read and written,
not mapped: a full disk is then an error and not a signal.
"""

import tempfile
from bisect import bisect
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from startile.runtime.base.errors import FileError
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout

_SLAB_BYTES = 1 << 18
_PAGES_BYTES = 1 << 14
"""A range of the file this short is read whole, since skipping its unwanted parts saves nothing."""

Visit = Callable[[Box, np.ndarray], None]


class Extents:
    """Allocates ranges of the spill file by first fit, and joins neighbouring gaps."""

    def __init__(self) -> None:
        self._gaps = [(0, 1 << 63)]

    def take(self, nbytes: int) -> int:
        i = next(i for i, (start, end) in enumerate(self._gaps) if end - start >= nbytes)
        start, end = self._gaps[i]
        self._gaps[i : i + 1] = [(start + nbytes, end)] if start + nbytes < end else []
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        gaps, end = self._gaps, start + nbytes
        first = last = bisect(gaps, (start, end))
        if first and gaps[first - 1][1] == start:
            first, start = first - 1, gaps[first - 1][0]
        if last < len(gaps) and gaps[last][0] == end:
            last, end = last + 1, gaps[last][1]
        gaps[first:last] = [(start, end)]


class SpillFile:
    """The file that holds spilled roots. One thread at a time may read or write it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: FileIO | None = None
        self._slab = np.zeros(_SLAB_BYTES, np.uint8)

    def read(
        self, extent: int, frame: tuple[int, ...], box: Box, dtype: np.dtype[Any], take: Visit
    ) -> None:
        """Read `box` of the root that starts at `extent`, and pass it to `take` a part at a
        time."""
        for part, position, raw, array in self._parts(extent, frame, box, dtype):
            self._read(position, raw)
            take(part, array)

    def write(
        self, extent: int, frame: tuple[int, ...], box: Box, dtype: np.dtype[Any], fill: Visit
    ) -> None:
        """Store the box, as `fill` supplies it a part at a time."""
        for part, position, raw, array in self._parts(extent, frame, box, dtype):
            if array.nbytes < len(raw):
                self._read(position, raw)
            fill(part, array)
            self._write(position, raw)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _parts(
        self, extent: int, frame: tuple[int, ...], box: Box, dtype: np.dtype[Any]
    ) -> Iterator[tuple[Box, int, memoryview, np.ndarray]]:
        """Split `box` into parts that are read or written in one call. For each, yield its box, its
        first byte's position in the file, a buffer for that range, and the part as a view of the
        buffer."""
        strides = [stride * dtype.itemsize for stride in Layout.whole(frame).strides]
        shape = boxes.lengths(box)
        span = dtype.itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        wanted = boxes.volume(box) * dtype.itemsize
        if span > max(_PAGES_BYTES, dtype.itemsize, min(_SLAB_BYTES, 4 * wanted)):
            axis = next(axis for axis, n in enumerate(shape) if n > 1)
            (low, high), middle = box[axis], sum(box[axis]) // 2
            for half in ((low, middle), (middle, high)):
                yield from self._parts(extent, frame, (*box[:axis], half, *box[axis + 1 :]), dtype)
            return
        position = extent + sum(low * step for (low, _), step in zip(box, strides, strict=True))
        slab = self._slab[:span] if span <= _SLAB_BYTES else np.zeros(span, np.uint8)
        yield box, position, slab.data, np.ndarray(shape, dtype, slab, 0, strides)

    def _read(self, position: int, raw: memoryview) -> None:
        """Fill `raw` from the file. Bytes past the end of the file are left as they are."""
        try:
            file = self._at(position)
            while raw and (count := file.readinto(raw)):
                raw = raw[count:]
        except OSError as error:
            raise FileError(f"cannot read the spill file in {self.folder}: {error}") from error

    def _write(self, position: int, raw: memoryview) -> None:
        try:
            file = self._at(position)
            while raw:
                raw = raw[file.write(raw) :]
        except OSError as error:
            raise FileError(
                f"cannot spill to {self.folder}: {error.strerror}. "
                "Free some space, choose another spill_dir, or raise memory_limit"
            ) from error

    def _at(self, position: int) -> FileIO:
        """The file, made at first use and set to `position`. Windows has no `pread` or `pwrite`."""
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=self.folder)  # noqa: SIM115
        self._file.seek(position)
        return self._file
