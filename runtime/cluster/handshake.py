"""What a worker is asked before it is used: its versions, and the speed of its links."""

import functools
import hashlib
import importlib.metadata
import math
import os
import platform
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from startile.runtime.devices import Link

_LIBRARIES = ("numpy", "numba", "cloudpickle", "dask", "distributed")
_PARTS = ("startile", "startile.codelets", "startile.kernels", "startile.runtime")
_PINGS = 3
_SMALLEST_BYTES, _LARGEST_BYTES = 1 << 14, 1 << 20
_ENOUGH_SECONDS = 0.02


def versions(_: Any = None) -> dict[str, str]:
    """This process's build of Startile, and its libraries' minor versions.

    Functions travel as bytecode and pickles, which are compatible only within a minor version.
    """
    found = {"Python": platform.python_version()} | _installed()
    minor = {name: ".".join(version.split(".")[:2]) for name, version in found.items()}
    return minor | {"Startile": f"build {_source_hash()}"}


def mismatch(theirs: dict[str, str]) -> str | None:
    """Describe how another process's `versions` differ from ours. None if they are the same."""
    ours = versions()
    differences = [
        f"{name} {theirs.get(name)}, and this process {version}"
        for name, version in ours.items()
        if theirs.get(name) != version
    ]
    return f"it has {'; '.join(differences)}" if differences else None


def source_files() -> dict[str, Path]:
    """The code and presets, by their path in the package. An editable install may have its parts in
    separate folders."""
    return {
        "/".join([*part.split("."), *path.relative_to(folder).parts]): path
        for part in _PARTS
        for folder in importlib.import_module(part).__path__
        for path in Path(folder).rglob("[!.]*")
        if path.suffix in (".py", ".toml")
    }


async def measure(echo: Callable[[bytes], Awaitable[Any]]) -> Link:
    """Measure a link by round trips: empty ones, then ever larger ones until the bandwidth
    shows."""

    async def seconds(data: bytes) -> float:
        start = perf_counter()
        await echo(data)
        return (perf_counter() - start) / 2

    latency, nbytes = min([await seconds(b"") for _ in range(_PINGS)]), _SMALLEST_BYTES
    while True:
        data, extra = os.urandom(nbytes), math.inf  # Dask may be set to compress.
        for _ in range(2):
            extra = min(extra, await seconds(data) - latency)
        if extra > _ENOUGH_SECONDS or nbytes >= _LARGEST_BYTES:
            return Link(latency, nbytes / max(extra, latency / 4))
        nbytes *= 8


async def measure_peer(worker: Any, address: str) -> Link:
    return await measure(lambda data: worker.rpc(address).echo(data=data))


async def reach_peer(worker: Any, address: str) -> None:
    await worker.rpc(address).echo(data=b"")


@functools.cache
def _installed() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _LIBRARIES}


@functools.cache
def _source_hash() -> str:
    """A hash of the names and contents of the package's files, wherever it is installed."""
    digest = hashlib.blake2b(digest_size=8)
    for name, path in sorted(source_files().items()):
        text = path.read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{name} {len(text)}\n".encode() + text)
    return digest.hexdigest()
