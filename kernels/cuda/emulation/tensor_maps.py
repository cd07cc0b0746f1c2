"""Emulated tensor maps, which describe an array to TMA. The driver's own are opaque, so these have
a format of their own. The rules are those of `cuTensorMapEncodeTiled` in the CUDA driver's manual.
"""

import struct
from typing import NamedTuple

from startile.kernels.cuda.parameters import MAP_BYTES

_MOST_AXES = 5
_FORMAT = struct.Struct(f"<QBBH{_MOST_AXES}Q{_MOST_AXES}Q{_MOST_AXES}H")


class TensorMap(NamedTuple):
    """Axes are listed from the innermost."""

    address: int
    item_bytes: int
    swizzle_bytes: int
    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes. The first is `item_bytes`."""
    box: tuple[int, ...]

    @property
    def is_valid(self) -> bool:
        row_bytes = self.box[0] * self.item_bytes
        return (
            self.address % 16 == row_bytes % 16 == 0
            and row_bytes <= (self.swizzle_bytes or row_bytes)
            and all(0 < n <= 1 << 32 for n in self.lengths)
            and all(0 < n < 1 << 40 and n % 16 == 0 for n in self.strides[1:])
            and all(0 < n <= 256 for n in self.box)
        )

    def pack(self) -> bytes:
        padded = (n for x in self[3:] for n in (*x, *[0] * (_MOST_AXES - len(x))))
        head = self.address, len(self.box), self.item_bytes, self.swizzle_bytes
        return _FORMAT.pack(*head, *padded).ljust(MAP_BYTES, b"\0")

    @classmethod
    def unpack(cls, data: bytes) -> "TensorMap":
        address, axes, item_bytes, swizzle_bytes, *rest = _FORMAT.unpack_from(data)
        lengths, strides, box = (tuple(rest[n * _MOST_AXES :][:axes]) for n in range(3))
        return cls(address, item_bytes, swizzle_bytes, lengths, strides, box)
