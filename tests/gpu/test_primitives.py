"""Each primitive as it is compiled, beside its emulation.

What is compiled runs on the GPU if the tests are on hardware, and in the PTX interpreter if not.
"""

import inspect
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import startile
from gpus import ON_HARDWARE, new_gpu
from ptx import probes
from ptx.device import interpreted_gpu
from startile.kernels.abi import DeviceArray
from startile.kernels.cuda import hopper_primitives, parameters, primitives
from startile.kernels.cuda.launches import Launch
from startile.kernels.cuda.variant import THREADS, Variant

UNWRITTEN = 77
TILE = parameters.Tile.of({"high": -(1 << 35), "scale": 0.3, "block_keys": 7, "dropout": 0.6})
TILE = TILE._replace(patience=200_000_000)


class Probe(NamedTuple):
    kernel: str
    products: str
    blocks: int = 1

    def __str__(self):
        return f"{self.kernel}-{self.products}"


PROBES = [
    Probe("integers", "float32", blocks=3),
    *(Probe(k, real) for k in ("reals", "conversions") for real in ("float32", "float64")),
    *(Probe("tensor_cores", products) for products in ("float16", "bfloat16", "tf32")),
    Probe("hopper", "bfloat16"),
]

TOLERANCES = {
    ("approximate", "float32"): 2e-6,
    ("approximate", "float64"): 4e-15,
    ("product", "float32"): 2e-5,
    ("scores", "float32"): 2e-5,
    ("sums", "float32"): 2e-5,
}
"""Relative and absolute, by output and dtype. A chip fuses, approximates and sums in its own way.
All else must agree to the bit."""


def edges():
    """A row of what rounding gets wrong: ties either way for each type, the ends of their ranges,
    and what is no number."""
    ties = [1 + n * 2.0**-bits for bits in (8, 11, 24) for n in (1, 3)]
    ends = [0.0, 2.0**-25, 3 * 2.0**-25, 1e-6, 1e-30, 65519.0, 65520.0, 3e38, 3.4e38, np.inf]
    special = np.array([np.nan, *ties, *ends, *np.negative(ties + ends)])
    row = 3 * np.random.default_rng(1).standard_normal(THREADS)
    row[: 3 * len(special) : 3] = special  # These threads all take part in `conversions`.
    return row[None]


def operands(probe):
    """The inputs and the outputs, by the names of the probe's parameters."""
    rng, real = np.random.default_rng(0), "float64" if probe.products == "float64" else "float32"
    floats = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}

    def outputs(dtype, *names):
        return {name: np.full((4, THREADS), UNWRITTEN, dtype) for name in names}

    x = rng.standard_normal((4, THREADS)).astype(real)
    x[2] = x[0] * x[1]
    if probe.kernel == "integers":
        inputs = {
            "x": rng.integers(-(1 << 63), 1 << 63, (2, THREADS)),
            "flags": rng.random((1, THREADS)) < 0.5,
            "address": np.zeros((1, THREADS), np.int64),
        }
        return inputs, outputs("int64", "places", "chosen", "divided", "voted", "shared", "passed")
    if probe.kernel == "reals":
        names = "shuffled", "chosen", "unfused", "added", "shared", "shared_fours", "passed"
        return {"x": x, "edges": edges().astype(real)}, outputs(real, *names, "approximate")
    if probe.kernel == "conversions":
        results = outputs(real, "loaded", "in_bytes")
        for name, dtype in floats.items():
            results |= outputs(dtype, f"as_{name}")
        with np.errstate(over="ignore"):
            inputs = {name: edges().astype(dtype) for name, dtype in floats.items()}
        inputs["i8"] = edges().astype(np.float32).view(np.int8).reshape(4, THREADS)
        return inputs, results
    if probe.kernel == "hopper":
        lengths = {"q": 128, "k": 60, "v": 30}
        inputs = {
            x: rng.standard_normal((1, 1, n, 56)).astype(probe.products) for x, n in lengths.items()
        }
        results = {name: np.full((64, THREADS), UNWRITTEN, real) for name in ("scores", "sums")}
        return inputs, results | outputs("int64", "gave_up")
    stored = "float32" if probe.products == "tf32" else probe.products
    matrices = rng.standard_normal((8, THREADS)).astype(stored)
    results = outputs("int64", "copied", "plain", "transposed", "words")
    results |= outputs(real, "rounded_edges", "product")
    return {"matrices": matrices, "x": x, "edges": edges().astype(real)}, results


def run(probe, device):
    """The probe's outputs."""
    gpu, (inputs, outputs) = device._gpu, operands(probe)
    arrays = inputs | outputs
    assert [*arrays, "tile"] == [*inspect.signature(getattr(probes, probe.kernel)).parameters]
    tensors = tuple((x.dtype.name, x.ndim) for x in arrays.values())
    tiles = (64, 64, 64, 1, 2) if probe.kernel == "hopper" else ()
    variant = Variant(f"{probes.__name__}.{probe.kernel}", tensors, probe.products, *tiles)
    with gpu.running():
        gpu.context.load(variant, None)
        there = {name: gpu.scratch(x.shape, x.dtype) for name, x in arrays.items()}
        if "address" in arrays:
            arrays["address"][:] = there["x"].data.ptr
            there["x"], _original = gpu.scratch(arrays["x"].shape, "int64"), there["x"]
            gpu.copy_in(_original, ~arrays["x"])
        for name, x in arrays.items():
            gpu.copy_in(there[name], x)
        given = {name: DeviceArray.of(x) for name, x in there.items()}
        gpu.start([Launch(variant, given, TILE, probe.blocks)])
        gpu.stream.synchronize()
        for name, x in outputs.items():
            gpu.copy_out(x, there[name])
    return outputs


@pytest.mark.parametrize("probe", PROBES, ids=str)
def test_compiled_primitives_agree_with_their_emulation(probe):
    device = new_gpu() if ON_HARDWARE else interpreted_gpu(90 if probe.kernel == "hopper" else 80)
    chip = device._gpu.context.capability
    if (probe.kernel == "tensor_cores" and chip < 80) or (probe.kernel == "hopper" and chip != 90):
        pytest.skip(f"sm_{chip} lacks these instructions")
    compiled, differences = run(probe, device), []
    for name, expected in run(probe, startile.Cuda(emulated=True, capability=90)).items():
        assert (expected != UNWRITTEN).any(), name
        found, tolerance = compiled[name], TOLERANCES.get((name, expected.dtype.name))
        if tolerance:
            agrees = np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
        else:
            agrees = bits(found) == bits(expected)
        differences += [
            f"{name}[{row}] of thread {thread} is {found[row, thread]}, not {expected[row, thread]}"
            for row, thread in np.argwhere(~agrees)[:3]
        ]
    assert not differences, "\n".join(differences)


def bits(x):
    """With every NaN the same one."""
    return np.where(x != x, -1, x.view(f"i{x.itemsize}"))


def test_every_primitive_has_a_probe():
    from startile.kernels.cuda.compiling import hopper_intrinsics, intrinsics

    used = {
        name
        for f in vars(probes).values()
        if getattr(f, "__module__", None) == probes.__name__
        for name in f.__code__.co_names
    }
    compiled = {*intrinsics.for_real("float32"), *intrinsics.for_products("float16")}
    compiled |= {*intrinsics.for_threads(THREADS), *hopper_intrinsics.for_products("float16")}
    emulated = {*vars(primitives), *vars(hopper_primitives)}
    assert compiled - emulated == compiled - used == {"quotient", "unroll"}
