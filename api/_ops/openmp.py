"""Running tasks on PyTorch's own threads.

After each operator its OpenMP threads spin for milliseconds, on the cores that the workers need. So
a call on tensors has those threads stand in for the workers, which also spares it waking any.

A forked child has none of those threads, and its first parallel operator would wait for them for
ever. So once a call has used them, they are ended before each fork. OpenMP starts them again.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40
"""Among the flags that Linux keeps for a process."""
_OMP_PAUSE_SOFT = 1

_Body = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Body(lambda work: work())


class TorchThreads:
    """A `Team`. Where OpenMP cannot be used, it is the calling thread alone."""

    @property
    def size(self) -> int:
        return sys.modules["torch"].get_num_threads() if _parallel(os.getpid()) else 1

    def share(self, work: Callable[[], None]) -> None:
        raised: list[BaseException] = []

        def guarded() -> None:
            try:
                work()
            except BaseException as error:  # It cannot pass through C, and would be lost.
                raised.append(error)

        # Asked for fewer than it has, GNU's library would end the rest, only to start them again.
        _parallel(os.getpid())(_call, guarded, self.size, 0)
        if raised:
            raise raised[0]


@functools.cache
def _parallel(process: int) -> Any:
    """The entry to a parallel region, in the OpenMP library that PyTorch is linked to. None in a
    forked child, where that library may be waiting for its parent's threads."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        parallel, pause = library.GOMP_parallel, library.omp_pause_resource_all
    except (OSError, AttributeError, ValueError, IndexError):
        return None
    if flags & _FORKED_WITHOUT_EXEC:
        return None

    def end_threads() -> None:
        if os.getpid() == process:  # A child inherits this handler.
            pause(_OMP_PAUSE_SOFT)

    os.register_at_fork(before=end_threads)
    parallel.argtypes = _Body, ctypes.py_object, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel
