import re
import sys
import threading

import numpy as np
import pytest

import startile
from startile.kernels.codegen import control, ir, jit, target
from startile.kernels.cpu import fused
from startile.kernels.cpu.kernel import Variant, load
from startile.kernels.cpu.programs.hooks import Hooks
from startile.kernels.scoring import Scoring
from startile.kernels.tile import Origin, Paging, Purpose, Visibility

AVX2 = target.Target("x86_64-unknown-linux-gnu", "haswell", "+f16c", target.AVX2)
AVX512 = target.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+f16c", target.AVX512)
NEON = target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", target.NEON)


@pytest.mark.parametrize(
    ("on", "multiply_add", "stack"),
    [
        (AVX2, r"vfmadd\w+ps\s.*%ymm", r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm"),
        (AVX512, r"vfmadd\w+ps\s.*%zmm", r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm"),
        (NEON, r"fmla\s+v\d+\.4s", r"\bq\d+, \[sp"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_both_products_compile_to_full_width_loops_that_spill_no_vector(on, multiply_add, stack):
    floats = ("float32", 4)
    arrays = (*[floats] * 5, ("int64", 2), ("bool", 4), floats, ("int64", 1))
    arrays += (("int64", 2),)
    variant = Variant(
        fused.flash, arrays, (Visibility, Scoring, Origin, Paging, Purpose, Hooks), on
    )
    text = jit.assembly(variant.functions, on)
    per_trip = 4 * on.unit.rows * on.unit.vectors
    loops = [
        b for b in re.split(r"\n\.LBB\w+:", text) if len(re.findall(multiply_add, b)) == per_trip
    ]
    assert len([loop for loop in loops if not re.search(stack, loop)]) >= 2


def seven(out):
    out[0].store(ir.constant(7.0, ir.F64))


SEVEN = Variant(seven, (("float64", 1),), (), target.host())


@pytest.fixture
def load_afresh(monkeypatch):
    """Loads as a new process would, and says whether that took compiling."""
    compiled, compile_ = [], jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda *code: compiled.append(1) or compile_(*code))

    def compiles(cache):
        compiled.clear()
        monkeypatch.setattr(jit, "_loaded", {})
        load(SEVEN, cache)(out := np.zeros(1))
        assert out[0] == 7
        return bool(compiled)

    return compiles


def test_the_cache_is_used_until_it_is_damaged_or_the_source_changes(
    load_afresh, tmp_path, monkeypatch
):
    assert [load_afresh(tmp_path), load_afresh(tmp_path)] == [True, False]
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [load_afresh(tmp_path), load_afresh(tmp_path)] == [True, False]
    monkeypatch.setattr(jit, "source_version", lambda backend: "edited")
    assert load_afresh(tmp_path)


def test_an_unwritable_cache_only_warns(load_afresh, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="cannot cache kernels"):
        assert load_afresh(tmp_path / "file" / "kernels")


def wait_for_flag(flags):
    """Sets flags[0], then spins until flags[1] is set or it has tried long enough."""
    flags[0].store(ir.constant(1.0, ir.F64))
    limit = ir.Variable(ir.constant(2_000_000))
    for _ in control.loop(0, 2_000_000):
        with control.when(limit > 0):
            ir.call("usleep", ir.I32, ir.constant(10, ir.I32))
            with control.when(flags[1].load() > 0.0):
                flags[2].store(flags[1].load())
                limit.set(ir.constant(0))


def test_python_runs_while_a_kernel_does():
    kernel = load(Variant(wait_for_flag, (("float64", 1),), (), target.host()), None)
    thread = threading.Thread(target=kernel, args=[flags := np.zeros(3)])
    thread.start()
    while not flags[0]:
        pass
    flags[1] = 1
    thread.join()
    assert flags[2] == 1


def test_subnormals_work_again_after_a_kernel(rt):
    startile.attention(*np.ones((3, 4, 4), np.float32))  # Small, so on this thread.
    assert sys.float_info.min / 4 > 0
