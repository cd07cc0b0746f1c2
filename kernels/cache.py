"""Compiled kernels on disk.

A file holds a checksum and then the code. One that fails its checksum is compiled and written
again, so files are written in place: a killed process leaves no temporary file behind.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path


@functools.cache
def source_version(backend: str) -> str:
    """A hash of all the source that shapes a back end's kernels, so any edit outdates them."""
    here = Path(__file__).parent
    others = {"cpu": ("codegen", "expressions"), "codegen": ()}.get(backend, ("expressions",))
    folders = backend, *others
    files = sorted([*here.glob("*.py"), *(f for d in folders for f in (here / d).rglob("*.py"))])
    return version_of(*files)


def version_of(*files: Path) -> str:
    """A hash of these source files."""
    return hashlib.blake2b(b"".join(map(Path.read_bytes, files)), digest_size=8).hexdigest()


def cached(folder: Path | None, name: str, key: object, compile: Callable[[], bytes]) -> bytes:
    """`repr(key)` must hold all that the code depends on."""
    if folder is None:
        return compile()
    path = folder / f"{name}-{_checksum(repr(key).encode()).hex()[:16]}.bin"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    checksum, code = stored[:32], stored[32:]
    if checksum == _checksum(code):
        return code

    code = compile()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_checksum(code) + code)
    except OSError as error:
        warnings.warn(
            f"cannot cache kernels in {folder} ({error.strerror}): each process will compile them",
            RuntimeWarning,
            stacklevel=1,
        )
    return code


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
