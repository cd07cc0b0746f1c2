"""A variant's cubin: from the cache, and only if it is not there from the compiler."""

import functools
from importlib import metadata
from pathlib import Path

from startile.kernels.cache import cached, source_version
from startile.kernels.cuda.variant import Variant

_TOOLS = ("numba-cuda", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12")


def build(variant: Variant, capability: int, cache: Path | None) -> bytes:
    def compile() -> bytes:
        from startile.kernels.cuda.compiling import compiler  # Numba is slow to import.

        return compiler.to_cubin(variant, capability).code

    key = source_version("cuda"), _tool_versions(), variant, capability
    return cached(cache, f"{variant.kernel}-sm_{capability}", key, compile)


@functools.cache
def _tool_versions() -> list[str]:
    return [one.version for name in _TOOLS for one in metadata.distributions(name=name)]
