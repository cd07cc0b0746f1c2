"""What a local cluster puts on disk, arranged so that a kill leaves no data behind.

Each worker spills to a file that has no name. Dask also wants a folder, which is private. The
client holds a lock in it, so a later run can tell that a folder's owner has died, and remove it.
"""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed.spill import SpillBuffer
from distributed.utils import ensure_memoryview
from filelock import lock_descriptor

from startile.runtime.memory.disk import Extents

_PREFIX, _LOCK = "startile-cluster-", "startile.lock"


class ScratchFolder:
    """A new folder in `parent`, or in the temporary folder. Those of dead runs are removed."""

    def __init__(self, parent: Path | None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        for path in parent.glob(f"{_PREFIX}*/{_LOCK}"):
            with suppress(OSError):  # Another run may have just removed it.
                if path.parent.lstat().st_uid == os.getuid():
                    with path.open("rb+") as file:
                        if lock_descriptor(file.fileno(), blocking=False):
                            shutil.rmtree(path.parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = (self.path / "new.lock").open("wb")
        # Other runs see the file only once it is locked, so never on a file system without locks.
        with suppress(OSError):
            lock_descriptor(self._lock.fileno())
            os.rename(self._lock.name, self.path / _LOCK)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def spill_buffer(worker_local_directory: str, target_bytes: int, most_bytes: int | bool) -> Any:
    """Dask's own store for a worker's data, with an `UnnamedFile` for its file of each key."""
    buffer = SpillBuffer(worker_local_directory, target_bytes, most_bytes)
    buffer._slow_uncached.d = UnnamedFile(worker_local_directory)
    return buffer


class UnnamedFile(MutableMapping[Any, Any]):
    """Takes a list of buffers for each key, and gives them back joined."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._free, self._lock = Extents(), threading.Lock()
        self._extents: dict[Any, tuple[int, int]] = {}
        """The start and length of each value, in bytes."""

    def __setitem__(self, key: Any, frames: Sequence[Any]) -> None:
        views = [ensure_memoryview(frame) for frame in frames]
        nbytes = sum(map(len, views))
        with self._lock:
            self._file.seek(start := self._free.take(nbytes))
            try:
                for view in views:
                    while view:
                        view = view[self._file.write(view) :]
            except OSError:  # The disk is full, and Dask keeps the value in memory.
                self._free.give_back(start, nbytes)
                raise
            self._extents[key] = start, nbytes

    def __getitem__(self, key: Any) -> bytearray:
        with self._lock:
            start, nbytes = self._extents[key]
            self._file.seek(start)
            view = memoryview(value := bytearray(nbytes))
            while view:
                view = view[self._file.readinto(view) :]
        return value

    def __delitem__(self, key: Any) -> None:
        with self._lock:
            self._free.give_back(*self._extents.pop(key))
            if not self._extents:
                self._file.truncate(0)

    def __contains__(self, key: object) -> bool:
        return key in self._extents

    def __iter__(self) -> Iterator[Any]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)
