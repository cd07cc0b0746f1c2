"""Checksums, by which to tell that a user's array has changed without keeping a copy of it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from startile.runtime.data.arrays import raw, unexpanded

_IN_CONTIGUOUS_RUNS: dict[str, Any] = {
    "flags": ["external_loop", "buffered", "grow_inner", "zerosize_ok"],
    "op_flags": ["readonly", "contig"],
    "buffersize": 1 << 14,
}
"""Arguments for `np.nditer` that gather scattered elements in a buffer which fits in the cache."""


def checksum(arrays: Iterable[np.ndarray]) -> bytes:
    """128 bits that depend on every bit of every element. A broadcast axis is read once."""
    state = xxhash.xxh3_128()
    for array in arrays:
        for run in np.nditer(raw(unexpanded(array)), **_IN_CONTIGUOUS_RUNS):
            state.update(run)  # type: ignore[arg-type]
    return state.digest()
