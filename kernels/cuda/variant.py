"""A variant: all that is fixed when a kernel is compiled. Kernels read it as `V`."""

import functools
import math
import threading
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

ENTRY = "kernel"
"""The name of the one function in each cubin."""
THREADS = 128
"""In every block: four warps."""
WIDTH = 32
"""Head sizes are padded to a multiple of this. Shared-memory kernels stage so many columns."""

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "tf32": 4, "float32": 4, "float64": 8}
"""The types in which products can be taken."""

DIRECTORY_BYTES = 2048
"""Where the tiles of `source/staged.py` begin in shared memory."""
_PADDING_BYTES = 16
"""After each row in shared memory, so that eight rows start in different banks."""


@dataclass(frozen=True)
class Variant:
    kernel: str
    """A function of `source`, as "module.name"."""
    tensors: tuple[tuple[str, int], ...]
    """The dtype and the number of axes of each one that it takes."""
    products: str
    size: int = WIDTH
    value_size: int = WIDTH
    keys: int = WIDTH
    """That a block takes at a time."""
    warp_tiles: int = 1
    """Of 16 rows. With two, each fragment of K and V that a warp reads is used twice."""

    has_mask: bool = False
    has_bias: bool = False
    has_slopes: bool = False
    has_softcap: bool = False
    has_seed: bool = False
    has_table: bool = False
    has_segments: bool = False
    has_sinks: bool = False
    has_dbias: bool = False
    has_dlse: bool = False
    has_split_weights: bool = False
    """What rounding takes off the weights is multiplied by V too. See `source/tensor_cores.py`."""
    scales_first: bool = True
    """Otherwise the softmax applies the scale, with the multiplication that it needs anyway."""
    aligned: bool = False
    """Whether q, k and v can be copied to shared memory as they are, 16 bytes at a time."""

    def __str__(self) -> str:
        features = [name[4:] for name, on in vars(self).items() if name[:4] == "has_" and on]
        shape = f"head size {max(self.size, self.value_size)}"
        return f"{self.kernel}({', '.join([self.products, shape, *features])})"

    @property
    def real(self) -> Any:
        """The type of scores and sums."""
        return np.float64 if self.products == "float64" else np.float32

    @property
    def real_bytes(self) -> int:
        return 8 if self.products == "float64" else 4

    @property
    def on_tensor_cores(self) -> bool:
        return self.products not in ("float32", "float64")

    @property
    def may_overflow(self) -> bool:
        """Whether its first two operands are narrowed to a type with less range."""
        return self.products == "float16" and any(x != "float16" for x, _ in self.tensors[:2])

    @property
    def tf32(self) -> bool:
        return self.products == "tf32"

    # What a thread holds. See `source/rows.py`.

    @property
    def rows(self) -> int:
        return 64 * self.warp_tiles

    @property
    def own_rows(self) -> int:
        return 2 * self.warp_tiles

    @property
    def own_keys(self) -> int:
        return self.keys // 4

    @property
    def own_columns(self) -> int:
        return self.value_size // 4

    @property
    def row_lanes(self) -> int:
        """The threads that share a row in a kernel with no keys."""
        return self.own_columns & -self.own_columns

    # Shared memory on tensor cores: Q, then K, then V.

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.products]

    @property
    def chunk(self) -> int:
        """The elements in 16 bytes."""
        return 16 // self.item_bytes

    @property
    def piece(self) -> int:
        """The elements that a thread copies at a time: a chunk, or else a word."""
        return self.chunk if self.aligned else self.chunk // 4

    @property
    def copy_lanes(self) -> int:
        """The threads that copy one row."""
        return math.gcd(8, self.size // self.chunk, self.value_size // self.chunk)

    @property
    def k_pitch(self) -> int:
        return self.size * self.item_bytes + _PADDING_BYTES

    @property
    def v_pitch(self) -> int:
        return self.value_size * self.item_bytes + _PADDING_BYTES

    @property
    def k_tile(self) -> int:
        return self.rows * self.k_pitch

    @property
    def v_tile(self) -> int:
        return self.k_tile + self.keys * self.k_pitch

    # Shared memory elsewhere. See `source/staged.py`.

    @property
    def pitch(self) -> int:
        return (WIDTH + 4) * self.real_bytes

    @property
    def shared_bytes(self) -> int:
        """What a block asks for limits how many share a multiprocessor."""
        if self.kernel.startswith(("merging.", "forward.softmax")):
            return 0
        staged = DIRECTORY_BYTES + (64 + 64 + WIDTH) * self.pitch
        return max(staged, self.v_tile + self.keys * self.v_pitch if self.on_tensor_cores else 0)

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        derived = [name for name, x in vars(Variant).items() if isinstance(x, property)]
        return {name: getattr(self, name) for name in (*self.__dataclass_fields__, *derived)}


V = cast(Variant, threading.local())
"""The compiler puts a constant in the place of `V.name`. The emulator sets it for its thread."""
