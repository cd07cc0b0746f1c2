"""Matrix products for Triton to compile. Its PTX is known to work on GPUs, so running it tests the
interpreter's reading of the manual.

It reads a JSON list of arguments for `compiled`, and writes a list of the results. That takes a
process of its own, since Triton has its own LLVM. Every kernel computes C = A B in float32.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

M, N, K, STEP = map(tl.constexpr, (128, 128, 192, 64))


@triton.jit
def tile(matrix, row, column, rows: tl.constexpr, columns: tl.constexpr, pitch: tl.constexpr):
    i, j = row + tl.arange(0, rows), column + tl.arange(0, columns)
    return matrix + i[:, None] * pitch + j[None, :]


@triton.jit
def product(a, b, c, loads_a: tl.constexpr, loads_b: tl.constexpr, is_b_transposed: tl.constexpr,
            is_a_in_registers: tl.constexpr):  # fmt: skip
    """An operand is a tensor descriptor if it `loads` by "tma", and otherwise a pointer."""
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, K, STEP):
        left = a.load([0, k]) if loads_a == "tma" else tl.load(tile(a, 0, k, M, STEP, K))
        if is_a_in_registers:
            left = tl.abs(left)
        if is_b_transposed:
            right = (b.load([0, k]) if loads_b == "tma" else tl.load(tile(b, 0, k, N, STEP, K))).T
        else:
            right = b.load([k, 0]) if loads_b == "tma" else tl.load(tile(b, k, 0, STEP, N, N))
        total = tl.dot(left, right, total)
    tl.store(tile(c, 0, 0, M, N, N), total)


def compiled(capability, dtype, loads_a, loads_b, is_b_transposed, is_a_in_registers):
    constants = {
        "loads_a": loads_a, "loads_b": loads_b, "is_b_transposed": is_b_transposed,
        "is_a_in_registers": is_a_in_registers,
    }  # fmt: skip
    boxes = [M.value, STEP.value], [STEP.value, N.value][:: -1 if is_b_transposed else 1]
    kinds = [
        f"tensordesc<{dtype}{box}>" if how == "tma" else f"*{dtype}"
        for how, box in zip((loads_a, loads_b), boxes, strict=True)
    ]
    signature = dict(zip("abc", [*kinds, "*fp32"], strict=True))
    aligned = {
        (n,): [["tt.divisibility", 16]] for n, x in enumerate(signature.values()) if "*" in x
    }
    source = ASTSource(
        product, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    options = {"num_warps": 8 if capability == 90 else 4, "num_stages": 3}
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return {
        "ptx": kernel.asm["ptx"], "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared, "maps": kernel.metadata.tensordesc_meta,
    }  # fmt: skip


if __name__ == "__main__":
    json.dump([compiled(*case) for case in json.load(sys.stdin)], sys.stdout)
