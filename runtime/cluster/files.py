"""Having workers read a mapped file themselves, if they see the same one.

The client sends the file's path and the checksums of the blocks that are wanted. A worker that
finds no such file, or other contents, is sent the data from then on.
"""

import asyncio
import mmap
import operator
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from startile.runtime.cluster.checksums import BlockChecksums
from startile.runtime.cluster.program import Bundle, within
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.transport import RetryableError, Transport
from startile.runtime.cluster.versions import Load, Location, Replica, Version
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.data.boxes import Box
from startile.runtime.data.checksum import checksum


class FilePart(NamedTuple):
    """A box of a version that lies in a file."""

    path: str
    offset: int
    """Of the version's first element, in bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    wanted: tuple[Any, ...]
    blocks: list[tuple[Any, bytes]]
    """The index and the checksum of each block that overlaps the box."""


class MappedFiles:
    def __init__(self, transport: Transport, retries: Retries) -> None:
        self._transport, self._retries = transport, retries
        self._unseen: weakref.WeakKeyDictionary[WorkerState, set[str]] = weakref.WeakKeyDictionary()
        self._reading: dict[Replica, asyncio.Future[None]] = {}

    async def read_there(self, loads: Sequence[Load], ws: WorkerState) -> None:
        """Give a location to each of the loads' replicas that the worker can read from a file."""
        wanted: dict[Replica, FilePart] = {}
        for holding, _, replica in loads:
            version = holding.version
            if version.checksums is None or replica is None or replica.ws is not ws:
                continue
            is_there = replica.location is not None and replica.location.key.is_available
            if not is_there and replica not in self._reading:
                part = _part_of(version, version.checksums, replica.box)
                if part is not None and part.path not in self._unseen.get(ws, ()):
                    wanted[replica] = part
        if wanted:
            self._reading |= dict.fromkeys(wanted, asyncio.ensure_future(self._read(wanted, ws)))
        if reading := {self._reading[x] for _, _, x in loads if x and x in self._reading}:
            await asyncio.wait(reading)

    async def _read(self, wanted: dict[Replica, FilePart], ws: WorkerState) -> None:
        key = self._transport.task("upload", ws, 0, read_files, [*wanted.values()])
        key.target, count = ws, self._transport.task("output", ws, 0, operator.length_hint, key)
        try:
            if await self._retries.guard(self._transport.gather(count), [key, count]):
                for item, replica in enumerate(wanted):
                    replica.location = Location(key, item, replica.box)
            else:
                self._unseen.setdefault(ws, set()).update(part.path for part in wanted.values())
        except RetryableError:  # The batch that wants them finds that out for itself.
            self._transport.abandon([key, count])
        finally:
            for replica in wanted:
                del self._reading[replica]


def read_files(parts: list[FilePart]) -> Bundle:
    """On a worker: a copy of each part, or nothing if any is not as the client sees it."""
    found = []
    for path, offset, shape, strides, dtype, wanted, blocks in parts:
        try:
            with open(path, "rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            elements = np.ndarray(shape, dtype, pages, offset, strides)
        except (OSError, ValueError, TypeError):
            return ()
        found.append((elements[wanted].copy("K"), None))
        if any(checksum([elements[block]]) != expected for block, expected in blocks):
            return ()
    return (*found,)


def _part_of(version: Version, checksums: BlockChecksums, box: Box) -> FilePart | None:
    """None if the file's name is not known, as only `np.memmap` keeps it."""
    assert version.value is not None
    elements = version.value[0]
    base: Any = elements
    while isinstance(base.base, np.ndarray):
        base = base.base
    if not isinstance(base, np.memmap) or base.filename is None:
        return None
    offset = base.offset + elements.ctypes.data - base.ctypes.data
    geometry = elements.shape, elements.strides, elements.dtype, within(box, version.box)
    return FilePart(os.fspath(base.filename), offset, *geometry, checksums.of(box))
