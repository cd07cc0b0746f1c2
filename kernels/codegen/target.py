"""The vector units that kernels are generated for, and which of them this machine has."""

import ctypes
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True, slots=True)
class VectorUnit:
    """A register blocking: a product keeps `rows` x `vectors` accumulators in registers."""

    name: str
    vector_bytes: int
    rows: int
    vectors: int

    def lanes(self, itemsize: int) -> int:
        """How many queries a block holds."""
        return self.vectors * self.vector_bytes // itemsize


SSE2 = VectorUnit("sse2", 16, rows=4, vectors=2)
AVX2 = VectorUnit("avx2", 32, rows=6, vectors=2)
AVX512 = VectorUnit("avx512", 64, rows=8, vectors=2)
NEON = VectorUnit("neon", 16, rows=4, vectors=4)


@dataclass(frozen=True, slots=True)
class PairUnit:
    """Instructions that multiply pairs of bfloat16. See `pairs.py`."""

    name: str
    feature: str
    """LLVM's name for them."""
    depth: int = 1
    """How many pairs of the summed axis one instruction takes."""
    spare_rows: int = 0
    """How many rows a product may read past the last of its left operand."""


AMX = PairUnit("amx-bf16", "+amx-bf16", depth=16, spare_rows=32)
AVX512_BF16 = PairUnit("avx512-bf16", "+avx512bf16")
BFDOT = PairUnit("bfdot", "+bf16")
PAIR_UNITS = AMX, AVX512_BF16, BFDOT

_FAST_AT_PAIRS = ("znver", "neoverse-v", "neoverse-n")
"""How the names start of the processors whose dot products outrun their multiply-adds. Intel's
have half the rate of those (tpp-mlir, pull request 1025), and Zen 4's twice (IREE, 15089)."""
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@dataclass(frozen=True, slots=True)
class Target:
    """A processor to compile for.

    Any unit runs on any processor, since LLVM splits vectors that are too wide. That is how one
    machine tests them all.
    """

    triple: str
    cpu: str
    features: str
    unit: VectorUnit
    pairs: PairUnit | None = None
    """With one, products are taken in bfloat16. AMX needs the lanes of `AVX512`."""

    @property
    def has_pair_instructions(self) -> bool:
        return self.pairs is not None and self.pairs.feature in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def scales_by_powers(self) -> bool:
        """Whether it has instructions to take a number's fraction, and to multiply by 2^n."""
        return self.unit == AVX512 and "+avx512dq" in self.features.split(",")

    @property
    def converts_float16(self) -> bool:
        """Whether the processor has instructions to widen and narrow float16."""
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features.split(",")


@functools.cache
def host() -> Target:
    """This machine, with its widest vector unit and no pair unit."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not tell. The processor's name then implies them.
        features = ""
    has = set(features.split(","))
    if not triple.startswith("x86_64"):
        unit = NEON
    elif {"+avx512f", "+avx512vl", "+avx512bw", "+avx512dq"} <= has:
        unit = AVX512
    elif {"+avx2", "+fma"} <= has:
        unit = AVX2
    else:
        unit = SSE2
    return Target(triple, llvm.get_host_cpu_name(), features, unit)


@functools.cache
def host_pairs() -> PairUnit | None:
    """The pair unit that makes this machine faster, if it has one."""
    return pairs_for(host(), _may_use_amx)


def pairs_for(on: Target, may_use_amx: Callable[[], bool]) -> PairUnit | None:
    has = set(on.features.split(","))
    if on.unit == AVX512 and AMX.feature in has and may_use_amx():
        return AMX
    unit = {AVX512: AVX512_BF16, NEON: BFDOT}.get(on.unit)
    return unit if unit and unit.feature in has and on.cpu.startswith(_FAST_AT_PAIRS) else None


def _may_use_amx() -> bool:
    """Linux grants a process the tiles only if it asks."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)
