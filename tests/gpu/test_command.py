"""`make gpu` and its benchmarks, as far as they go with no GPU."""

import os

import on_gpu
import pytest

from harness import ROOT
from startile.kernels.cuda import dispatch


def test_every_test_file_that_uses_a_gpu_is_in_a_part():
    listed = {path for files in on_gpu.PARTS.values() for path in files}
    others = {
        path.stem
        for path in (ROOT / "tests/gpu").glob("test_*.py")
        if f"tests/gpu/{path.name}" not in listed
    }
    assert all((ROOT / path).exists() for path in listed)
    assert others == {
        f"test_{x}" for x in ("command", "compiled", "emulator", "interpreter", "ptx")
    }


def test_it_prints_versions_first_and_goes_on_past_a_failure(monkeypatch, capfd):
    scripts = {"primitives": "raise SystemExit(1)", "speed": "print('ran')"}
    monkeypatch.setattr(on_gpu, "arguments_of", lambda part, *_: ["-c", scripts[part]])
    assert on_gpu.main(["primitives", "speed", "--emulated"]) == 1
    first, *rest = capfd.readouterr().out.splitlines()
    assert "numba-cuda 0." in first
    assert "ran" in rest
    assert [line.partition(",")[0] for line in rest[-2:]] == ["primitives failed", "speed passed"]


def test_a_part_that_takes_too_long_is_ended():
    sleeping = ["-c", "import time; time.sleep(600)"]
    assert on_gpu.outcome_of(sleeping, os.environ, seconds=0.1) == "ran out of time"


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_tuner_tries_the_tables_own_tiles_and_prints_its_form(monkeypatch, size):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import cuda_tiles

    tried = [*cuda_tiles.candidates(90, size)]
    assert [eval(cuda_tiles.as_source(x).strip(), vars(dispatch))[0] for x in tried] == tried
    for operation in ("hopper_flash", "flash", "backward"):
        own = dispatch.entries(operation, 90, "float16", size)[0]
        assert own._replace(most_size=size, splits_weights=operation != "hopper_flash") in tried
