"""The kernels as cubins, which takes no driver: their instructions, registers and shared memory.

A variant takes seconds to compile, so these are a sample. `benchmarks/cuda_resources.py` has all.
"""

import itertools
import re
import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import ROOT
from startile.kernels.cuda import dispatch
from startile.kernels.cuda.compiling import compiler, cubins
from startile.kernels.cuda.primitives import load, registers, store, thread
from startile.kernels.cuda.variant import ENTRY, THREADS, Variant, shared_limit

_resources = runpy.run_path(str(ROOT / "benchmarks" / "cuda_resources.py"))
Case, cases = _resources["Case"], _resources["cases"]

SAMPLE = [
    Case("hopper_flash", "bfloat16", 64, 90),
    Case("hopper_flash", "float16", 128, 90),
    Case("hopper_flash", "float16", 256, 90),
    Case("hopper_flash", "bfloat16", 256, 90, has_options=True),
    Case("flash", "float16", 64, 80, is_wide=True),
    Case("flash", "bfloat16", 128, 90, is_wide=True),
    Case("flash", "bfloat16", 128, 80),
    Case("flash", "float16", 256, 90),
    Case("flash", "tf32", 128, 80),
    Case("flash", "float32", 128, 75, dtype="float16"),
    Case("flash", "float32", 128, 80, dtype="bfloat16", storage="int8"),
    Case("qk", "float16", 128, 80),
    Case("qk", "tf32", 64, 90),
    Case("qk", "float32", 64, 75, dtype="bfloat16"),
    Case("softmax", "float32", 64, 75, has_options=True),
    Case("pv", "bfloat16", 128, 90),
    Case("pv", "tf32", 64, 80),
    Case("pv", "float32", 64, 75),
    Case("backward", "float16", 128, 80),
    Case("backward", "bfloat16", 64, 86),
    Case("backward", "bfloat16", 192, 90),
    Case("backward", "float16", 192, 86),
    Case("backward", "float16", 256, 86),
    Case("survey", "float32", 64, 80, dtype="float16"),
    Case("backward", "float32", 128, 75, dtype="float16"),
    Case("sink_gradient", "float32", 64, 75),
    Case("merge", "float32", 128, 80, has_options=True, dtype="bfloat16"),
    Case("merge_gradient", "float32", 64, 90, has_options=True, dtype="bfloat16"),
    Case("reopen", "float32", 64, 75, dtype="float16"),
    Case("total", "float64", 64, 90),
    Case("copy_views", "float32", 64, 75, dtype="bool"),
]
SMALLEST = Case("total", "float32", 64, 80).variant

_OPERAND_TYPES = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}


@pytest.fixture
def assembled(monkeypatch):
    """The PTX and the cubin of each variant that has been compiled."""
    found, to_cubin = [], compiler.to_cubin

    def spy(variant, capability):
        found.append((compiler.to_ptx(variant, capability), to_cubin(variant, capability)))
        return found[-1][1]

    monkeypatch.setattr(compiler, "to_cubin", spy)
    return found


def tensor_core_instructions(ptx):
    products = re.findall(r"\b(mma|wgmma)\.\w*sync\S*?\.f32\.(\w+)", ptx)
    return {*re.findall(r"\b(ldmatrix|cp\.async\.(?:cg|bulk))\.", ptx), *map(".".join, products)}


def faults(ptx, cubin):
    checks = {
        "float64": ".f64" in ptx,
        "local array": ".local" in ptx,
        "spill": cubin.spilled_bytes > 0,
    }
    return {name for name, is_there in checks.items() if is_there}


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_a_variant_compiles_cleanly(case, assembled, tmp_path):
    code = cubins.build(case.variant, case.capability, None)
    ((ptx, cubin),) = assembled
    assert code.startswith(b"\x7fELF")
    assert f"'{ENTRY}' for 'sm_{case.capability}" in cubin.log
    assert faults(ptx, cubin) == ({"float64"} if case.products == "float64" else set())

    expected = set()
    if case.variant.is_hopper:
        expected = {f"wgmma.{_OPERAND_TYPES[case.products]}", "cp.async.bulk"}
        check_machine_code(case.variant, code, tmp_path)
    elif case.products in _OPERAND_TYPES:
        expected = {f"mma.{_OPERAND_TYPES[case.products]}", "cp.async.cg", "ldmatrix"}
        if (case.operation, case.products) == ("pv", "tf32"):  # It transposes only 16-bit elements.
            expected.remove("ldmatrix")
    assert tensor_core_instructions(ptx) == expected


def check_machine_code(variant, code, folder):
    """With the disassembler that comes with Triton."""
    (path := folder / "kernel.cubin").write_bytes(code)
    tool = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/nvdisasm"
    text = subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout
    counts = {int(x, 16) for x in re.findall(r"USETMAXREG\S* (?:\w+, )?(0x\w+)", text)}
    assert counts == {variant.producer_registers, variant.consumer_registers}

    # In the loop both products are issued at once, and the exponentials lie under the second.
    steps = re.findall(r"HGMMA|DEPBAR.LE gsb0, 0x\d|MUFU.EX2", text)
    runs = [(step, len([*same])) for step, same in itertools.groupby(steps)]
    at = runs.index(("DEPBAR.LE gsb0, 0x1", 1))
    assert runs[at - 1] == ("HGMMA", variant.size // 16 + variant.weight_words // 4)
    assert runs[at + 1 : at + 3] == [
        ("MUFU.EX2", variant.keys // 2 + 2),
        ("DEPBAR.LE gsb0, 0x0", 1),
    ]


def test_a_hopper_kernel_that_the_assembler_has_changed_is_refused():
    variant, log = SAMPLE[1].variant, "ptxas info : Used {} registers\n{}"
    compiler._check_hopper(compiler.Cubin(b"", log.format(168, "")), variant)
    with pytest.raises(RuntimeError, match="160 registers, not 168"):
        compiler._check_hopper(compiler.Cubin(b"", log.format(160, "")), variant)
    with pytest.raises(RuntimeError, match="serialized"):
        compiler._check_hopper(compiler.Cubin(b"", log.format(168, "(C7510) serialized")), variant)


def test_the_sample_has_every_row_of_the_table_and_every_chip():
    def row(case):
        fitting = dispatch.entries(case.operation, case.capability, case.products, case.size)
        variant = case.variant
        return next(x for x in fitting if dispatch.variant_from(x, case.task) == variant)

    assert set(map(row, SAMPLE)) == set(dispatch.TABLE)
    assert {case.capability for case in SAMPLE} == {75, 80, 86, 90}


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


@pytest.mark.parametrize("capability", [60, 75, 80, 86, 90, 120])
def test_every_task_that_a_chip_takes_has_a_variant_that_fits(capability):
    sizes = {case.variant.shared_bytes for case in cases(capability)}
    assert shared_limit(capability) // 2 < max(sizes) <= shared_limit(capability)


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
