"""The PTX interpreter, on matrix products that Triton has compiled.

Our kernels, the emulator and the interpreter could all share one misreading of the manual. Triton's
code is known to work on GPUs, so this pins the layouts of registers, descriptors and swizzles.
"""

import json
import os
import re
import struct
import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest

from harness import ROOT
from ptx import hopper
from ptx.device import launch
from ptx.parsing import TYPES, parse
from startile.kernels.cuda.emulation.allocations import Allocations
from startile.kernels.cuda.emulation.tensor_maps import TensorMap

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")

M, N, K = 128, 128, 192


class Case(NamedTuple):
    capability: int
    dtype: str
    loads_a: str
    loads_b: str
    is_b_transposed: bool
    is_a_in_registers: bool


CASES = {
    Case(80, "fp16", "pointer", "pointer", False, False): r"ldmatrix\S*\.trans.*mma\.sync",
    Case(80, "bf16", "pointer", "pointer", True, False): r"cp\.async\.cg.*mma\.sync",
    # As our scores are made, and then our sums.
    Case(90, "fp16", "tma", "tma", True, False): r"bulk\.tensor.*wgmma[^;]*1, 1, 0, 0;",
    Case(90, "bf16", "tma", "tma", False, True): r"bulk\.tensor.*wgmma[^;]*\}, \{[^;]*1, 1, 1;",
    # Here Triton swizzles one operand with its own arithmetic, so TMA's swizzle must agree with it.
    Case(90, "fp16", "pointer", "tma", False, False): r"cp\.async\.cg.*wgmma[^;]*1, 1, 0, 1;",
}
"""Each with instructions that its PTX must have."""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    done = subprocess.run(
        [sys.executable, "-P", ROOT / "tests/ptx/triton_products.py"],
        input=json.dumps([*CASES]), capture_output=True, text=True,
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return dict(zip(CASES, json.loads(done.stdout), strict=True))


def error_of(case, kernel):
    """The largest in the product."""
    memory, rng = Allocations(), np.random.default_rng(0)
    dtype, maps = TYPES[case.dtype.replace("fp", "f")], iter(kernel["maps"] or ())

    def placed(values):
        array = memory.new(values.nbytes).view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    def parameters(array, how):
        """After a tensor map, Triton passes the shape and the strides."""
        if how == "pointer":
            return [struct.pack("<Q", array.ctypes.data)]
        box = next(maps)
        tensor = TensorMap(
            array.ctypes.data, 2, 16 << box["swizzle"], array.shape[::-1], array.strides[::-1],
            tuple(box["block_size"][::-1]),
        )  # fmt: skip
        assert tensor.is_valid
        return [tensor.pack(), *(struct.pack("<q", n) for n in (*array.shape, array.shape[1], 1))]

    a = placed(rng.standard_normal((M, K)).astype(dtype))
    b = placed(rng.standard_normal((N, K) if case.is_b_transposed else (K, N)).astype(dtype))
    c = placed(np.full((M, N), np.nan, np.float32))
    given = [*parameters(a, case.loads_a), *parameters(b, case.loads_b), *parameters(c, "pointer")]
    scratch = [bytes(8)] * 2
    launch(
        parse(kernel["ptx"]), kernel["threads"], kernel["shared_bytes"], 1, given + scratch,
        memory.find,
    )  # fmt: skip
    left, right = (x.astype(np.float64) for x in (np.abs(a) if case.is_a_in_registers else a, b))
    return np.abs(c - left @ (right.T if case.is_b_transposed else right)).max()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_tritons_product_comes_out_right(compiled, case):
    assert re.search(CASES[case], compiled[case]["ptx"], re.S)
    assert error_of(case, compiled[case]) < 1e-4


def test_a_misreading_that_tma_and_wgmma_shared_would_be_caught(compiled, monkeypatch):
    monkeypatch.setattr(hopper, "_swizzled", lambda address, width_bytes: address)
    monkeypatch.setattr(hopper, "_operand_addresses", hopper._operand_addresses.__wrapped__)
    case = [*CASES][-1]
    assert error_of(case, compiled[case]) > 1
