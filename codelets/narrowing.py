"""Which CPU tasks multiply in bfloat16, and the check that comes before the first one.

It follows from a task's dtypes and precision, and from the processor. So each task has one CPU
implementation, and a repeated call gives the same bits.
"""

import dataclasses
import functools
import warnings
from pathlib import Path

import numpy as np

from startile.kernels.codegen.target import AMX, PAIR_UNITS, Target
from startile.kernels.cpu import kernel, wide
from startile.runtime import Device, StartileWarning

SAMPLE_ARRAYS = ("bfloat16", 2), ("bfloat16", 2), ("float32", 2)
_TOLERANCE = 1e-5
"""As a share of the largest result. The sample's factors are exact in bfloat16."""


def why_not_narrowed(codelet: str, dtype: str, precision: str, device: Device) -> str | None:
    """None if the task's products are taken in bfloat16. `dtype` is that of its factors."""
    unit = next((x for x in PAIR_UNITS if x.name in device.features), None)
    if unit is None:
        return "this processor multiplies no faster in bfloat16"
    allowed = {"bfloat16": ("auto", "bfloat16"), "float32": ("bfloat16",)}.get(dtype, ())
    if precision not in allowed:
        return f"with precision={precision!r}, {dtype} is not multiplied in bfloat16"
    if dtype == "float32" and codelet in ("decode", "backward"):
        return f"{codelet} does not narrow float32"
    return "AMX has no use for so few queries" if (codelet, unit) == ("decode", AMX) else None


@functools.cache
def checked(on: Target, cache: Path | None) -> Target:
    """The target, if its pair unit gives the float32 kernel's products. Otherwise the target
    without that unit, after a warning."""
    import ml_dtypes  # Slow to import.

    rng, plain = np.random.default_rng(0), dataclasses.replace(on, pairs=None)
    left = rng.integers(-9, 9, (2 * wide.SAMPLE_ROWS, 70)).astype(ml_dtypes.bfloat16)
    found = []
    for target in (on, plain):
        sample = kernel.load(kernel.Variant(wide.sample_product, SAMPLE_ARRAYS, (), target), cache)
        found.append(np.full((wide.SAMPLE_ROWS, 5), np.nan, np.float32))
        sample(left[: wide.SAMPLE_ROWS], left[-5:], found[-1])
    if np.abs(found[0] - found[1]).max() <= _TOLERANCE * np.abs(found[1]).max():
        return on
    warnings.warn(
        f"{on.pairs and on.pairs.name} failed its self-check on this processor, so the "
        "implementations called bfloat16 multiply in float32",
        StartileWarning,
        stacklevel=1,
    )
    return plain
