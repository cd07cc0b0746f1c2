"""The kernels as cubins, which takes no driver: their instructions, registers and shared memory.

A variant takes seconds to compile, so these are a sample. `benchmarks/cuda_resources.py` has all.
"""

import dataclasses
import re
import runpy

import pytest

from harness import ROOT
from startile.kernels.cuda import dispatch
from startile.kernels.cuda.compiling import compiler, cubins
from startile.kernels.cuda.primitives import load, registers, store, thread
from startile.kernels.cuda.variant import ENTRY, THREADS, Variant

_resources = runpy.run_path(str(ROOT / "benchmarks" / "cuda_resources.py"))
Case, cases = _resources["Case"], _resources["cases"]

SAMPLE = [
    Case("flash", "float16", 64, 80, is_wide=True),
    Case("flash", "float16", 128, 80, is_wide=True),
    Case("flash", "bfloat16", 64, 90, is_wide=True),
    Case("flash", "float16", 128, 90, is_wide=True),
    Case("flash", "bfloat16", 128, 80),
    Case("flash", "bfloat16", 64, 90, has_options=True, is_aligned=False),
    Case("flash", "float16", 256, 90),
    Case("flash", "tf32", 128, 80),
    Case("flash", "float32", 128, 75, has_options=True, dtype="float16"),
    Case("flash", "float64", 128, 80),
    Case("qk", "float16", 128, 80),
    Case("qk", "tf32", 64, 90),
    Case("qk", "float32", 64, 75, dtype="bfloat16"),
    Case("softmax", "float32", 64, 75, has_options=True),
    Case("pv", "bfloat16", 128, 90),
    Case("pv", "tf32", 64, 80),
    Case("pv", "float32", 128, 75),
    Case("backward", "float32", 128, 75, dtype="float16"),
    Case("backward", "float32", 64, 90, has_options=True, dtype="bfloat16"),
    Case("sink_gradient", "float32", 64, 75),
    Case("merge", "float32", 128, 80, has_options=True, dtype="bfloat16"),
    Case("merge_gradient", "float32", 64, 90, has_options=True, dtype="bfloat16"),
    Case("reopen", "float32", 64, 75, dtype="float16"),
    Case("total", "float64", 64, 90),
]
SMALLEST = Case("total", "float32", 64, 80).variant

_OPERAND_TYPES = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}


@pytest.fixture
def assembled(monkeypatch):
    """The PTX and the cubin of each variant that has been compiled."""
    found, to_cubin = [], compiler.to_cubin

    def spy(ptx, capability):
        found.append((ptx, to_cubin(ptx, capability)))
        return found[-1][1]

    monkeypatch.setattr(compiler, "to_cubin", spy)
    return found


def tensor_core_instructions(ptx):
    products = re.findall(r"\bmma\.sync\S*\.f32\.(\w+)\.\w+\.f32", ptx)
    return {*re.findall(r"\b(ldmatrix|cp\.async)\.", ptx), *(f"mma.{x}" for x in products)}


def faults(ptx, cubin):
    checks = {
        "float64": ".f64" in ptx,
        "local array": ".local" in ptx,
        "spill": cubin.spilled_bytes > 0,
    }
    return {name for name, is_there in checks.items() if is_there}


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_a_variant_compiles_cleanly(case, assembled):
    code = cubins.build(case.variant, case.capability, None)
    ((ptx, cubin),) = assembled
    assert code.startswith(b"\x7fELF")
    assert f"'{ENTRY}' for 'sm_{case.capability}'" in cubin.log
    assert faults(ptx, cubin) == ({"float64"} if case.products == "float64" else set())

    expected = set()
    if case.products in _OPERAND_TYPES:
        expected = {f"mma.{_OPERAND_TYPES[case.products]}", "cp.async", "ldmatrix"}
        if (case.operation, case.products) == ("pv", "tf32"):  # It transposes only 16-bit elements.
            expected.remove("ldmatrix")
    assert tensor_core_instructions(ptx) == expected
    assert ("cp.async.cg" in ptx) == (bool(expected) and case.is_aligned)


def test_the_sample_has_every_row_of_the_table_and_every_chip():
    def row(case):
        fitting = dispatch.entries(case.operation, case.capability, case.products, case.size)
        variant = case.variant
        return next(
            x for x in fitting if x[-3:] == (variant.kernel, variant.keys, variant.warp_tiles)
        )

    assert set(map(row, SAMPLE)) == set(dispatch.TABLE)
    assert {case.capability for case in SAMPLE} == {75, 80, 90}


def test_chips_before_sm_80_get_no_tensor_core_kernel():
    assert not any(case.variant.on_tensor_cores for case in cases(75))
    with pytest.raises(RuntimeError, match="sm_80"):
        cubins.build(Case("qk", "float16", 32, 80).variant, 75, None)


def copy(x, out, tile):
    store(out, thread(), load(x, thread(), True), True)


def index_registers_by_thread(x, out, tile):
    own = registers(64)
    for i in range(64):
        own[i] = load(x, i, True)
    store(out, thread(), own[thread() % 64], True)


def hold_too_much(x, out, tile):
    own = registers(300)
    for i in range(300):
        own[i] = load(x, i * THREADS + thread(), True)
    for i in range(300):
        store(out, i * THREADS + thread(), own[i], True)


@pytest.mark.parametrize(
    ("kernel", "dtype", "expected"),
    [
        (copy, "float32", set()),
        (copy, "float64", {"float64"}),
        (index_registers_by_thread, "float32", {"local array"}),
        (hold_too_much, "float32", {"spill"}),
    ],
)
def test_a_planted_fault_is_found(kernel, dtype, expected, assembled):
    tensors = (dtype, 1), ("float32", 1)
    cubins.build(Variant(f"{__name__}.{kernel.__name__}", tensors, "float32"), 80, None)
    assert faults(*assembled[0]) == expected


def fits(variant, capability):
    """The least that any chip of its generation gives a block."""
    return variant.shared_bytes <= (99 if capability >= 80 else 48) << 10


@pytest.mark.parametrize("entry", dispatch.TABLE, ids=lambda x: f"{x.operation}-{x.products[0]}")
def test_shared_memory_fits_at_the_largest_head_size(entry):
    size, capability = min(entry.most_size, 4096), entry.least_capability
    for products in entry.products:
        variant = Case(entry.operation, products, size, capability, entry.warp_tiles == 2).variant
        assert (variant.keys, variant.warp_tiles) == (entry.keys, entry.warp_tiles)
        assert fits(variant, capability)


def test_a_larger_variant_would_not_fit():
    wide = Case("flash", "float16", 128, 80, is_wide=True).variant
    assert not fits(wide, 75)
    assert not fits(dataclasses.replace(wide, size=256, value_size=256), 80)


def test_a_cubin_is_compiled_once_for_each_chip(tmp_path, assembled):
    first = [cubins.build(SMALLEST, chip, tmp_path) for chip in (80, 90)]
    assert first[0] != first[1]
    assert [cubins.build(SMALLEST, chip, tmp_path) for chip in (80, 90)] == first
    assert len(assembled) == 2


def test_variants_of_one_kernel_are_cached_apart(tmp_path):
    other = Case("total", "float64", 64, 80).variant
    assert cubins.build(SMALLEST, 80, tmp_path) != cubins.build(other, 80, tmp_path)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-9], lambda x: x[:99] + bytes([x[99] ^ 1]) + x[100:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_cubin_is_compiled_again(tmp_path, assembled, damage):
    cubins.build(SMALLEST, 80, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    again = [cubins.build(SMALLEST, 80, tmp_path) for _ in range(2)]
    assert len(assembled) == 2
    assert again == [assembled[1][1].code] * 2
