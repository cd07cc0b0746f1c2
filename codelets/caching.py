"""The codelets with which tasks follow a growing cache. Only the CPU has them.

`append` writes new rows into a pool of pages. `bounds` reads the lengths and offsets of a call, and
writes the table of sequences that the call's other tasks take.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from startile.codelets.contract import Args, Dtypes, Shapes
from startile.kernels.cache import source_version
from startile.kernels.codegen import target
from startile.kernels.cpu import appending, bounding, kernel
from startile.kernels.tile import Band, Origin, Visibility, dtype_name
from startile.runtime import Bucket, Codelet, Work


def load_append(dtypes: Dtypes, cache: Path | None) -> kernel.Kernel:
    """The kernel, for the dtypes of (rows, slots, pool). It trusts their shapes."""
    arrays = tuple(zip(map(dtype_name, dtypes), (4, 2, 4), strict=True))
    return kernel.load(kernel.Variant(appending.append, arrays, (), target.host()), cache)


def _load_bounds(dtypes: Dtypes, cache: Path | None) -> kernel.Kernel:
    given = [(dtype_name(x[0]) if x else "int64", 1) for x in dtypes[1:]]
    records = Visibility, Origin, Band
    variant = kernel.Variant(bounding.bounds, (("int64", 3), *given), records, target.host())
    return kernel.load(variant, cache)


def _cost(shapes: Shapes, dtypes: Dtypes, args: Args) -> Work:
    return Work(bytes=2 * math.prod(shapes[0]) * dtypes[0].itemsize)


def _footprint(shapes: Shapes, dtypes: Dtypes, args: Mapping[str, Any]) -> Bucket:
    return Bucket(math.prod(shapes[0]).bit_length())


def _declare(name: str, modes: tuple[str, ...], load: Callable[..., kernel.Kernel]) -> Codelet:
    codelet = Codelet(name, modes, cost=_cost, footprint=_footprint)
    add_cpu = partial(codelet.implementation, "cpu", version=source_version("cpu"), compiles=True)
    add_cpu(name=target.host().unit.name)(load)
    return codelet


append = _declare("append", ("r", "r", "rw"), load_append)
extend_pages, fill_pages = (_declare("append", ("r", "r", "rw"), load_append) for _ in range(2))
"""`append` for a cache on a cluster, which does not wait. The second leaves its pages full."""
extend_pages.outlives_cancel = fill_pages.outlives_cancel = True
fill_pages.is_final = True
bounds = _declare("bounds", ("w", "r", "r"), _load_bounds)
