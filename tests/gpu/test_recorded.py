"""Calls on a GPU's arrays: launched from a recorded graph on the caller's stream, with no wait."""

import types
import weakref

import numpy as np
import pytest

import startile
from calls import OPTIONS, random_call
from gpus import needs_emulation, needs_hardware, shared_gpu, to_gpu
from oracle import assert_accurate, assert_gradients_accurate, dense, random_qkv
from startile._ops import call as call_module
from startile.kernels.cuda.emulation import emulated_driver

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.fixture
def recordings(monkeypatch):
    found, record = [], call_module.record_call
    monkeypatch.setattr(call_module, "record_call", lambda *x: found.append(1) or record(*x))
    return found


def are_all_launched(runtime):
    return {task.notes.get("timed") for task in runtime.trace.tasks} == {"launch only"}


def assign(cupy, array, values):
    cupy.copyto(array, to_gpu(values))


def test_one_graph_serves_new_arrays_of_any_aligned_strides(rt, recordings):
    for seed, heads in enumerate([slice(2), slice(None, None, 2), slice(1, 3)]):
        q, k, v = random_qkv(heads=4, dtype=np.float16, seed=seed)
        out = startile.attention(*(to_gpu(x)[:, heads] for x in (q, k, v)), causal=True)
        assert_accurate(out.get(), None, *(x[:, heads] for x in (q, k, v)), causal=True)
    assert (len(recordings), len(rt.trace.tasks), are_all_launched(rt)) == (1, 3, True)
    assert "beside its arrays" in str(rt.trace.explain(rt.trace.tasks[0].id))


def test_rows_that_are_not_aligned_get_a_graph_of_their_own(rt, recordings):
    q, k, v = random_qkv(size=24, dtype=np.float16)
    for columns in (slice(8), slice(1, 9), slice(8, 16), slice(None, 16, 2), slice(7, None, -1)):
        out = startile.attention(*(to_gpu(x)[..., columns] for x in (q, k, v)))
        assert_accurate(out.get(), None, *(x[..., columns] for x in (q, k, v)))
    assert len(recordings) == 2


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_forward_and_backward(rt, seed):
    """Tables, temporaries and zeroed sums all lie in the arena."""
    options = [*OPTIONS][seed % 2 :: 2] if seed < 4 else None
    one = random_call(seed, dtype=np.float16, options=options, fuse=seed != 1, longest=20)
    arrays = {name: one.meaning.get(name) for name in ("mask", "bias", "sinks")}
    moved = {n: to_gpu(np.ascontiguousarray(x)) for n, x in arrays.items() if x is not None}
    given = [to_gpu(np.ascontiguousarray(x)) for x in (*one.qkv, one.dout)]
    for _ in range(2):
        call = call_module.Call(*given[:3], **one.meaning | one.how | moved)
        out, stats = call.forward(for_backward=True)
        found = call.backward(out, stats, given[3])
    assert are_all_launched(rt)
    fetched = {n: x and x.owner.get() for n, x in found._asdict().items()}
    with startile.Runtime(cpu=1, devices=[]):
        assert_accurate(out.owner.get(), None, *one.qkv, **one.meaning)
        assert_gradients_accurate(
            types.SimpleNamespace(**fetched), one.dout, *one.qkv, **one.meaning
        )


def test_a_growing_cache_and_new_seeds_need_no_new_graph(rt, recordings):
    q, k, v = random_qkv(queries=1, keys=600, dtype=np.float16)
    outs = {}
    for keys in (560, 561, 570):
        given = to_gpu(q), to_gpu(k[:, :, :keys].copy()), to_gpu(v)[:, :, :keys]
        outs[keys] = startile.attention(*given, dropout=0.5, seed=keys).get()
    assert len(recordings) == 1
    with startile.Runtime(cpu=1, devices=[]):
        for keys, out in outs.items():
            assert_accurate(out, None, q, k[:, :, :keys], v[:, :, :keys], dropout=0.5, seed=keys)


@needs_emulation
def test_a_call_goes_on_the_callers_stream_and_does_not_wait(rt, cupy):
    q, k, v = random_qkv(dtype=np.float16)
    given = [to_gpu(x) for x in (q, k, 0 * v)]
    startile.attention(*given).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assign(cupy, given[2], v)
        out = startile.attention(*given)
        assert len(stream.pending) == 3  # The copy, the kernel, and the one that would repair it.
        assert_accurate(out.get(), None, q, k, v)


def test_a_cuda_graph_repeats_a_call_and_its_repair(rt, cupy):
    q, k, v = random_qkv(dtype=np.float16)
    given = [to_gpu(0 * x) for x in (q, k, v)]
    v[0, 0, 20] = np.nan
    with cupy.cuda.Stream(non_blocking=True) as stream:
        startile.attention(*given, causal=True).get()
        stream.begin_capture()
        out = startile.attention(*given, causal=True)
        graph = stream.end_capture()
        for array, values in zip(given, (q, k, v), strict=True):
            assign(cupy, array, values)
        graph.launch(stream)
        found = out.get()
    np.testing.assert_array_equal(np.isnan(found), np.isnan(dense(q, k, v, causal=True)[0]))
    assert_accurate(found[:, :, :20], None, *(x[:, :, :20] for x in (q, k, v)), causal=True)


def test_cupys_pool_never_gets_back_what_a_graph_writes(rt, cupy, monkeypatch):
    made, empty = [], cupy.empty
    monkeypatch.setattr(cupy, "empty", lambda *x: made.append(weakref.ref(y := empty(*x))) or y)
    given = [*map(to_gpu, random_qkv(queries=1, keys=600))]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        startile.attention(*given).get()
        stream.begin_capture()
        startile.attention(*given)
        stream.end_capture()
    assert [x() is not None for x in made] == [False] * 3 + [True] * 3  # Output, lse and arena.


@pytest.mark.parametrize(
    ("first", "then", "reason"),
    [
        ({}, {"causal": True}, "make the same call once before capturing"),
        ({"dropout": 0.5}, {"dropout": 0.5}, "dropout, alibi, page_table and block masks come"),
        ({"bias": 1.0}, {"bias": 1.0}, "it needs the scheduler"),
    ],
)
def test_what_a_cuda_graph_would_leave_out_raises(rt, cupy, first, then, reason):
    given = [*map(to_gpu, random_qkv())]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        startile.attention(*given, **first).get()
        stream.begin_capture()
        try:
            with pytest.raises(startile.StateError, match=f"CUDA graph: {reason}"):
                startile.attention(*given, **then)
        finally:
            stream.end_capture()


def test_a_registered_array_goes_through_the_scheduler_until_it_is_discarded(rt):
    given = [*map(to_gpu, random_qkv())]
    startile.attention(*given)
    handle = rt.register(given[1][:, 1])
    startile.attention(*given)
    handle.discard()
    del handle
    startile.attention(*given)
    assert ["timed" in task.notes for task in rt.trace.tasks] == [True, False, True]


@pytest.mark.parametrize("settings", [{"policy": "eager"}, {"clock": "virtual"}])
def test_another_policy_or_clock_sees_every_task(settings):
    with startile.Runtime(cpu=0, devices=[shared_gpu()], **settings) as runtime:
        out = startile.attention(*map(to_gpu, qkv := random_qkv()))
    assert_accurate(out.get(), None, *qkv)
    assert not any(task.notes for task in runtime.trace.tasks)


def test_the_cost_models_learn_nothing_from_a_launch():
    with startile.Runtime(cpu=0, devices=[shared_gpu()], home=False) as runtime:
        given = [*map(to_gpu, qkv := random_qkv())]
        for _ in range(12):
            startile.attention(*given)
        assert are_all_launched(runtime)
        startile.attention(*qkv)
    assert {x.source for x in runtime.trace.tasks[-1].candidates if not x.ruled_out} == {"prior"}


@needs_emulation
def test_a_launch_that_the_driver_refuses_raises(rt, monkeypatch):
    startile.attention(*(given := [*map(to_gpu, random_qkv())]))
    monkeypatch.setattr(emulated_driver.EmulatedDriver, "cuLaunchKernel", lambda *_: 1)
    with pytest.raises(
        startile.TaskError, match="launch on GPU 0 failed with CUDA_ERROR_INVALID_V"
    ):
        startile.attention(*given)
    assert shared_gpu()._gpu.cupy.gpu.pushes == 0


def test_pytorchs_two_passes_are_launched_too(rt, torch_on_gpu):
    torch, moved = torch_on_gpu
    q, k, v = random_qkv(dtype=np.float16)
    leaves = [moved(torch.from_numpy(x)).requires_grad_() for x in (q, k, v)]
    out = startile.torch.scaled_dot_product_attention(*leaves, is_causal=True)
    found = torch.autograd.grad(out, leaves, leaves[0].detach())
    fetched = dict(zip(("dq", "dk", "dv"), (x.cpu().numpy() for x in found), strict=True))
    gradients = types.SimpleNamespace(**fetched, dbias=None, dsinks=None)
    assert_gradients_accurate(gradients, q, q, k, v, causal=True)
    assert are_all_launched(rt)
    assert [task.codelet for task in rt.trace.tasks].count("total") == 4


@needs_hardware
def test_pytorch_captures_a_call(rt, torch_on_gpu):
    torch, moved = torch_on_gpu
    q, k, v = random_qkv(dtype=np.float16)
    given = [moved(torch.from_numpy(0 * x)) for x in (q, k, v)]
    startile.attention(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = startile.attention(*given)
    for tensor, values in zip(given, (q, k, v), strict=True):
        tensor.copy_(torch.from_numpy(values))
    graph.replay()
    assert_accurate(out.cpu().numpy(), None, q, k, v)
