"""Which implementation a task gets: by precision, by chip, and after a failed self-check."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import startile
from calls import check, random_call
from gpus import needs_emulation, new_gpu, shared_gpu
from harness import ROOT
from oracle import assert_accurate, dense, random_qkv
from startile import Cuda
from startile.kernels.cuda import primitives
from startile.kernels.cuda.emulation import emulated_driver
from startile.kernels.cuda.source import tensor_cores
from startile.runtime.devices import cuda

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def mixed(device=None, **settings):
    return startile.Runtime(cpu=1, devices=[device or shared_gpu()], home=False, **settings)


def ruled_out(task):
    return {c.implementation: c.ruled_out for c in task.candidates if c.ruled_out}


def planned(capability, dtype, size=64, **options):
    """The tasks of a call on a GPU of that kind, which does not run them."""
    device = Cuda(emulated=True, capability=capability)
    with mixed(device, clock="virtual", compute=False) as runtime:
        q = runtime.empty((8, 4096, size), dtype)
        startile.attention(q, q, q, **options)
    return runtime.trace.tasks


# Together with the CPU


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
def test_tiles_and_stages_spread_over_the_cpu_and_the_gpu(fuse):
    devices = [shared_gpu(), Cuda(1, emulated=True, capability=75)]
    with startile.Runtime(cpu=2, devices=devices, policy="eager", clock="virtual") as runtime:
        for seed in (4, 6):
            call = random_call(seed, dtype=np.float32, fuse=fuse, decode=False)
            check(runtime, call.changed(how={"fuse": fuse, "tile": (16, 16)}))
    forward = {"flash"} if fuse else {"qk", "softmax", "pv", "merge"}
    tasks = runtime.trace.tasks
    ran = {(task.codelet, task.kind) for task in tasks}
    assert ran >= {(name, kind) for name in (*forward, "backward") for kind in ("cpu", "cuda")}
    assert len({task.worker for task in tasks}) == 4
    stages = {(task.group, task.kind) for task in tasks if task.group}
    assert fuse or len(stages) > len(dict(stages)), "no query tile had stages on both"


def test_the_default_policy_tries_both_on_the_wall_clock():
    q, k, v = random_qkv(heads=4, queries=256, size=64, dtype=np.float16)
    with mixed() as runtime:
        out = startile.attention(q, k, v, causal=True, tile=(64, 256))
    assert_accurate(out, None, q, k, v, causal=True)
    assert {task.kind for task in runtime.trace.tasks} == {"cpu", "cuda"}


def test_a_head_size_that_the_gpu_lacks_goes_to_the_cpu_and_the_trace_says_why():
    q, k, v = random_qkv(size=257)
    with mixed() as runtime:
        assert_accurate(startile.attention(q, k, v), None, q, k, v)
        with pytest.raises(ValueError, match="head sizes on a GPU go up to 256"):
            startile.attention(q, k, v, on="cuda")
    (task,) = runtime.trace.tasks
    assert (task.kind, ruled_out(task)["float32"]) == ("cpu", "head sizes on a GPU go up to 256")


def test_a_fast_gpu_gets_few_large_tasks_unless_it_lacks_the_kernel():
    def tasks(size):
        machine = ROOT / "examples/cluster.toml"
        with startile.Runtime(clock="virtual", machine=machine, compute=False) as runtime:
            q = runtime.empty((1, 1024, size), "f2")
            startile.attention(q, q, q)
        return [task.kind for task in runtime.trace.tasks]

    assert tasks(256) == ["cuda"]
    assert len(on_cpus := tasks(264)) > 1
    assert set(on_cpus) == {"cpu"}


def test_a_device_that_only_says_it_is_a_gpu_leaves_attention_to_the_others():
    q, k, v = random_qkv()
    with mixed(startile.Device("fake", "cuda", "fake", 1, 1e15, 1e15)) as runtime:
        assert_accurate(startile.attention(q, k, v), None, q, k, v)
    assert "needs a startile.Cuda" in ruled_out(runtime.trace.tasks[0])["float32"]


# Precision


@pytest.mark.parametrize(
    ("capability", "dtype", "precision", "size", "expected"),
    [
        (80, "f2", "auto", 64, "tensor-float16"),
        (89, BFLOAT16, "auto", 256, "tensor-bfloat16"),
        (90, BFLOAT16, "auto", 256, "hopper-bfloat16"),
        (90, "f4", "auto", 64, "float32"),
        (90, "f8", "auto", 64, "float64"),
        (75, "f2", "auto", 64, "float32"),
        (61, "f2", "auto", 64, "float32"),
        (80, "f4", "tf32", 128, "tensor-tf32"),
        (80, "f4", "tf32", 136, "float32"),
        (80, "f4", "float16", 64, "tensor-float16"),
        (80, "f4", "bfloat16", 64, "tensor-bfloat16"),
        (75, "f4", "bfloat16", 64, "float32"),
        (60, "f4", "float16", 64, "float32"),
        (80, "f2", "float32", 64, "float32"),
        (80, "f2", "tf32", 64, "tensor-tf32"),
        (80, "f2", "bfloat16", 64, "tensor-float16"),
        (80, BFLOAT16, "float16", 64, "tensor-tf32"),
        (80, "f8", "float16", 64, "float64"),
    ],
)
def test_the_type_of_the_products(capability, dtype, precision, size, expected):
    tasks = planned(capability, dtype, size, precision=precision, on="cuda")
    assert {task.implementation for task in tasks if task.codelet == "flash"} == {expected}


def test_the_trace_says_why_the_type_asked_for_was_not_used():
    def reasons(*device_and_dtype, **options):
        return ruled_out(planned(*device_and_dtype, on="cuda", **options)[0])

    assert reasons(75, "f2")["tensor-float16"] == "it needs sm_80, and this is sm_75"
    assert "head size of 200" in reasons(80, "f4", 200, precision="tf32")["tensor-tf32"]
    assert "precision='auto', float32 is multiplied in float32" in reasons(80, "f4")["tensor-tf32"]


@pytest.mark.parametrize(
    ("capability", "dtype", "precision", "problem"),
    [(61, "f4", "float16", "1/64 of its float32 rate"), (86, "f8", "float64", "small fraction")],
)
def test_a_slow_choice_gives_one_warning(capability, dtype, precision, problem):
    device = Cuda(emulated=True, capability=capability)
    with mixed(device, clock="virtual", compute=False) as runtime:
        q = runtime.empty((8, 8), dtype)
        with pytest.warns(startile.StartileWarning, match=problem) as warned:
            [startile.attention(q, q, q, precision=precision) for _ in range(2)]
    assert [warning.filename for warning in warned] == [__file__]


@needs_emulation
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("auto", 0, 2e-6), ("tf32", 1e-4, 2e-3), ("float16", 1e-4, 2e-3), ("bfloat16", 1e-3, 2e-2)],
)
def test_float32_is_rounded_only_as_far_as_was_asked(rt, fuse, precision, least, most):
    q, k, v = random_qkv(queries=70, size=24)
    out = startile.attention(q, k, v, causal=True, fuse=fuse, precision=precision)
    assert least <= np.abs(out - dense(q, k, v, causal=True)[0]).max() <= most


# The self-check


@pytest.fixture
def swapped_halves(monkeypatch):
    """As if an instruction's operands were in the wrong order."""
    monkeypatch.setattr(tensor_cores, "pack", lambda first, second: primitives.pack(second, first))


def disabling():
    warnings.simplefilter("default", startile.StartileWarning)
    return pytest.warns(startile.StartileWarning)


@needs_emulation
@pytest.mark.usefixtures("swapped_halves")
@pytest.mark.parametrize(("fuse", "codelet"), [(True, "flash"), (False, "pv")])
@pytest.mark.parametrize("policy", ["dmdas", "eager", "lws"])
def test_a_wrong_kernel_is_disabled_by_name_and_its_tasks_go_elsewhere(
    monkeypatch, fuse, codelet, policy
):
    monkeypatch.setattr(cuda, "_LAUNCH_SECONDS", 0.0)  # Or tasks this small would not be sent.
    q, k, v = random_qkv(heads=4, dtype=np.float16)
    with disabling() as warned, mixed(new_gpu(), policy=policy, clock="virtual") as runtime:
        outs = [startile.attention(q, k, v, fuse=fuse, tile=(11, 11)) for _ in range(2)]
    for out in outs:
        assert_accurate(out, None, q, k, v)
    (message,) = (str(warning.message) for warning in warned)
    assert message.startswith(f"{codelet}'s implementation tensor-float16 is disabled on GPU 0")
    assert "(float16, head size 32) failed its self-check" in message
    tasks = [task for task in runtime.trace.tasks if task.codelet == codelet]
    assert {(task.kind, task.status) for task in tasks} == {("cpu", "done")}
    assert "failed its self-check" in ruled_out(tasks[-1])["tensor-float16"]


@needs_emulation
@pytest.mark.usefixtures("swapped_halves")
def test_with_nowhere_else_to_go_the_call_fails_and_other_kernels_still_run():
    q, k, v = random_qkv(dtype=np.float16)
    with mixed(new_gpu()) as runtime:
        with disabling(), pytest.raises(startile.TaskError, match="failed its self-check"):
            startile.attention(q, k, v, on="cuda")
        with pytest.raises(ValueError, match=r"nothing can run flash.*failed its self-check"):
            startile.attention(q, k, v, on="cuda")
        assert_accurate(startile.attention(q, k, v, on="cuda", precision="float32"), None, q, k, v)
    assert runtime.trace.tasks[-1].implementation == "float32"


def test_a_kernel_that_cannot_be_built_is_disabled_too():
    def build(variant, capability, cache):
        raise RuntimeError("unsupported .version")

    q, k, v = random_qkv()
    (device := new_gpu())._gpu.context.build = build
    with disabling() as warned, mixed(device, policy="eager", clock="virtual"):
        assert_accurate(startile.attention(q, k, v, tile=(4, 64)), None, q, k, v)
    assert "raised RuntimeError: unsupported .version" in str(warned[0].message)


def test_a_kernel_is_built_once_and_that_run_is_no_sample():
    built, (q, k, v) = [], random_qkv()
    device = Cuda(emulated=True)
    device._gpu.context.build = lambda *given: built.append(given) or emulated_driver.build(*given)
    with mixed(device) as runtime:
        for _ in range(2):
            startile.attention(q, k, v, on="cuda")
    assert ([task.compiled for task in runtime.trace.tasks], len(built)) == ([True, False], 1)
