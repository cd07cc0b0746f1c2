"""A variant: all that is fixed when a kernel is compiled. Kernels read it as `V`."""

import functools
import math
import threading
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from startile.kernels.expressions.program import Program
from startile.kernels.storage import SCALED

ENTRY = "kernel"
"""The name of the one function in each cubin."""
THREADS = 128
"""In a warp group: four warps."""
WIDTH = 32
"""Head sizes are padded to a multiple of this. Shared-memory kernels stage so many columns."""

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "tf32": 4, "float32": 4, "float64": 8}
"""The types in which products can be taken."""

DIRECTORY_BYTES = 2048
"""Where the tiles of `source/staged.py` begin in shared memory."""
_PADDING_BYTES = 16
"""After each row in shared memory, so that eight rows start in different banks."""

PANEL_COLUMNS, STAGES = 64, 2
"""Of the tiles in `source/hopper.py`."""
_MBARRIER_BYTES = 128
_REGISTERS = 65536
"""Of a multiprocessor."""


def shared_limit(capability: int) -> int:
    """The most bytes of shared memory that a block may have, from the CUDA programming guide."""
    kibibytes = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
    return kibibytes.get(capability, 99 if capability >= 80 else 48) << 10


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
    """That a warp group takes at a time."""
    warp_tiles: int = 1
    """Of 16 rows. With two, each fragment of K and V that a warp reads is used twice."""
    warp_groups: int = 1
    """That multiply. On Hopper each has its own rows, and in the backward pass its own keys."""

    program: Program | None = None
    """Its operands are the last of the `tensors`, and reach the kernel inside its `Tile`."""
    has_mask: bool = False
    has_bias: bool = False
    has_blocks: bool = False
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
    """Whether q, k, v and dout can be copied to shared memory as they are, 16 bytes at a time."""

    def __str__(self) -> str:
        features = [name[4:] for name, on in vars(self).items() if name[:4] == "has_" and on]
        features += [f"program {self.program.name}"] if self.program else []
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
    def is_scaled(self) -> bool:
        """Whether K and V are stored with scales, as `kernels/storage.py` describes."""
        return any(dtype in SCALED for dtype, _ in self.tensors)

    @property
    def stores_int8(self) -> bool:
        return any(dtype == "int8" for dtype, _ in self.tensors)

    @property
    def tf32(self) -> bool:
        return self.products == "tf32"

    @property
    def has_narrow_range(self) -> bool:
        return self.products == "float16"

    @property
    def is_hopper(self) -> bool:
        return "hopper" in self.kernel

    @property
    def threads(self) -> int:
        return THREADS * (self.warp_groups + self.is_hopper)

    @property
    def box_rows(self) -> tuple[int, ...]:
        """For each tensor, the rows in a box of its tensor map, or 0 if it has none."""
        mapped = (self.rows, self.keys, self.keys) if self.is_hopper else ()
        return (*mapped, *[0] * (len(self.tensors) - len(mapped)))

    # The program

    @property
    def changes_scores(self) -> bool:
        return self.program is not None and "score" in self.program.outputs

    @property
    def has_mask_mod(self) -> bool:
        return self.program is not None and "mask" in self.program.outputs

    @property
    def can_fail(self) -> bool:
        return self.program is not None and self.program.can_fail

    @property
    def captured_arrays(self) -> int:
        return len(self.program.ranks) if self.program else 0

    @property
    def program_tensors(self) -> int:
        """The captured arrays, the block table and the gradients."""
        return self.captured_arrays + 1 + len(self.program.learned) if self.program else 0

    # What a thread holds. See `source/rows.py`.

    @property
    def rows(self) -> int:
        return 64 * self.warp_tiles * (self.warp_groups if self.is_hopper else 1)

    @property
    def block_keys(self) -> int:
        return self.keys * (1 if self.is_hopper else self.warp_groups)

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
        return self.size * self.item_bytes + _PADDING_BYTES * (not self.is_hopper)

    @property
    def v_pitch(self) -> int:
        return self.value_size * self.item_bytes + _PADDING_BYTES * (not self.is_hopper)

    @property
    def k_tile(self) -> int:
        return self.rows * self.k_pitch

    @property
    def v_tile(self) -> int:
        return self.k_tile + self._held_keys * self.k_pitch

    @property
    def _v_end(self) -> int:
        return self.v_tile + self._held_keys * self.v_pitch

    @property
    def _held_keys(self) -> int:
        return self.block_keys * (STAGES if self.is_hopper else 1)

    # See `source/tensor_backward.py`. After V come dout, P, dS in two parts, and dq's row offsets.

    @property
    def dout_tile(self) -> int:
        return self._v_end

    @property
    def p_pitch(self) -> int:
        return 2 * self.block_keys + _PADDING_BYTES

    @property
    def p_tile(self) -> int:
        return self.dout_tile + self.rows * self.v_pitch

    @property
    def ds_tile(self) -> int:
        return self.p_tile + self.rows * self.p_pitch

    @property
    def ds_rest_tile(self) -> int:
        return self.ds_tile + self.rows * self.p_pitch

    @property
    def dq_rows(self) -> int:
        return self.ds_rest_tile + self.rows * self.p_pitch

    @property
    def column_warps(self) -> int:
        """How many of a group's four warps lie side by side in its dk and dv."""
        return 2 if self.keys >= 32 else 4

    @property
    def warp_columns(self) -> int:
        return self.size // self.column_warps

    @property
    def key_tiles(self) -> int:
        """Of 16 keys, in a warp's dk and dv."""
        return self.keys * self.column_warps // 64

    @property
    def dq_tiles(self) -> int:
        return 1 if self.size % (64 * self.warp_groups) else 2

    # See `source/hopper.py`. After V come the mbarriers.

    @property
    def mbarriers(self) -> int:
        return self._v_end

    @property
    def weight_words(self) -> int:
        return self.own_keys * (1 + self.has_split_weights)

    @property
    def takes_turns(self) -> bool:
        """At larger head sizes the products hide the softmax by themselves."""
        return self.value_size <= 128

    @property
    def launch_registers(self) -> int:
        """What each thread has when a block starts, if it has the multiprocessor to itself."""
        return _REGISTERS // self.threads // 8 * 8

    @property
    def producer_registers(self) -> int:
        return 24 if self.warp_groups == 2 else 32

    @property
    def consumer_registers(self) -> int:
        spare = (self.warp_groups + 1) * self.launch_registers - self.producer_registers
        return spare // self.warp_groups // 8 * 8

    # Shared memory elsewhere. See `source/staged.py`.

    @property
    def pitch(self) -> int:
        return (WIDTH + 4) * self.real_bytes

    @property
    def shared_bytes(self) -> int:
        """What a block asks for limits how many share a multiprocessor."""
        if self.kernel.startswith(("merging.", "forward.softmax", "tensor_backward.survey")):
            return 0
        if self.kernel == "tensor_backward.backward":
            return self.dq_rows + 8 * self.threads
        if self.is_hopper:
            return self.mbarriers + _MBARRIER_BYTES
        staged = DIRECTORY_BYTES + (64 + 64 + WIDTH) * self.pitch
        return max(staged, self._v_end if self.on_tensor_cores else 0)

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        derived = [name for name, x in vars(Variant).items() if isinstance(x, property)]
        return {name: getattr(self, name) for name in (*self.__dataclass_fields__, *derived)}


V = cast(Variant, threading.local())
"""The compiler puts a constant in the place of `V.name`. The emulator sets it for its thread."""
