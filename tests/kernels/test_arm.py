"""The NEON kernels, as Arm's own instructions under qemu-user, against the oracle."""

import dataclasses

import arm
import ml_dtypes
import numpy as np
import pytest

import startile
from calls import check, random_call
from startile.kernels.codegen import target
from startile.kernels.cpu import kernel
from startile.kernels.cpu.programs import entry

pytestmark = [
    pytest.mark.skipif(not arm.IS_INSTALLED, reason=f"needs {arm.QEMU} and {arm.LINKER}"),
    pytest.mark.filterwarnings("error::startile.StartileWarning"),
]


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Those that the test has loaded. The runtime takes itself to be on a processor with bfdot."""
    found = {}

    def load(variant, cache):
        on = dataclasses.replace(arm.TARGET, pairs=variant.target.pairs)
        if (variant := dataclasses.replace(variant, target=on)) not in found:
            found[variant] = arm.ArmKernel(variant, tmp_path)
        return found[variant]

    monkeypatch.setattr(kernel, "load", load)
    monkeypatch.setattr(entry, "load", load)
    monkeypatch.setattr(target, "host_pairs", lambda: target.BFDOT)
    yield found
    for one in found.values():
        one.close()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_random_calls_match_the_oracle(kernels, dtype):
    with startile.Runtime(cpu=1, devices=[], home=False) as runtime:
        for seed in range(6):
            check(runtime, random_call(seed, dtype=np.dtype(dtype), longest=40))
    ran = {variant.generator.__name__ for variant in kernels}
    assert ran >= {"flash", "decode", "qk", "softmax", "pv", "merge", "backward"}
    narrowed = {task.codelet for task in runtime.trace.tasks if task.implementation == "bfloat16"}
    assert narrowed == (
        set() if dtype is np.float32 else {"flash", "decode", "qk", "pv", "backward"}
    )
