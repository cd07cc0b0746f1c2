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
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
"""Among the flags that Linux keeps for a process."""
_OMP_PAUSE_SOFT = 1


class TorchThreads:
    """A `Team`. Where OpenMP cannot be used, it is the calling thread alone."""

    def entry(self) -> tuple[int, int]:
        # Asked for fewer than it has, GNU's library would end the rest, only to start them again.
        address = _parallel(os.getpid())
        return (address, sys.modules["torch"].get_num_threads()) if address else (0, 1)


@functools.cache
def _parallel(process: int) -> int | None:
    """The address of `GOMP_parallel` in the OpenMP library that PyTorch is linked to. None in a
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
    return ctypes.cast(parallel, ctypes.c_void_p).value
