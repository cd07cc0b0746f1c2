"""The 8-bit formats in which a key/value cache may store its rows.

A row is cut into *groups* of 32 values. Each group is stored as a float32 scale, followed by its
values divided by that scale, so that the largest of them fills the format's range. The last group
has 16 values if those are enough, and is padded with zeros. A group with a NaN or an infinity has
the scale NaN.

The scales lie inside the rows. So an array of these dtypes is paged, moved and spilled like any
other, and only its last axis is longer than the head size.
"""

import numpy as np

from startile.kernels.tile import Number, dtype_name

FLOAT8_UNIT = 2.0**-8
"""A float8 stands for so much of its usual value. Shifted into place, its bits are then those of
the same number as a float16, which processors widen in one instruction."""
SCALED = {"int8": 127.0, "float8_e4m3fn": 448.0 * FLOAT8_UNIT}
"""The dtypes that are stored with scales, each with its largest value."""

GROUP, HALF_GROUP, SCALE_BYTES = 32, 16, 4
GROUP_BYTES = SCALE_BYTES + GROUP


def is_scaled(dtype: np.dtype[np.generic]) -> bool:
    return dtype_name(dtype) in SCALED


def scaled_row_bytes(size: Number) -> Number:
    """The length of a row of `size` values, with its scales and padding."""
    groups, halves = ((size + unit - 1) // unit for unit in (GROUP, HALF_GROUP))
    return groups * SCALE_BYTES + halves * HALF_GROUP


def row_length(dtype: np.dtype[np.generic], size: int) -> int:
    """The last axis of an array of any dtype that stores rows of `size` values."""
    return scaled_row_bytes(size) if is_scaled(dtype) else size


def scale_offset(column: Number) -> Number:
    """Where in its row the scale of a column lies."""
    return (column >> 5) * GROUP_BYTES


def value_offset(column: Number) -> Number:
    return column + ((column >> 5) + 1) * SCALE_BYTES


def decoded(rows: np.ndarray, size: int) -> np.ndarray:
    """The values that stored rows stand for. Scaled ones become float32."""
    if not is_scaled(rows.dtype):
        return rows
    columns = np.arange(size)
    scale_bytes = scale_offset(columns[::GROUP, None]) + np.arange(SCALE_BYTES)
    scales = np.ascontiguousarray(rows[..., scale_bytes.ravel()]).view(np.float32)
    values: np.ndarray = rows[..., value_offset(columns)].astype(np.float32)
    values *= 1.0 if rows.dtype == np.int8 else FLOAT8_UNIT
    values *= scales[..., columns // GROUP]
    return values
