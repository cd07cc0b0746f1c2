"""The vector units that kernels are generated for, and which of them this machine has."""

import functools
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
class Target:
    """A processor to compile for.

    Any unit runs on any processor, since LLVM splits vectors that are too wide. That is how one
    machine tests them all.
    """

    triple: str
    cpu: str
    features: str
    unit: VectorUnit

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
    """This machine, with its widest vector unit."""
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
