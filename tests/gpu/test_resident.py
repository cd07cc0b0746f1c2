"""Arrays that are on the GPU already: CuPy's and PyTorch's come and go with no copy."""

import contextvars
import functools
import threading
import types

import ml_dtypes
import numpy as np
import pytest

import startile
from calls import random_call
from gpus import ON_HARDWARE, address, needs_emulation, shared_gpu, to_gpu
from oracle import assert_accurate, assert_gradients_accurate, random_qkv
from startile import Cuda

pytestmark = pytest.mark.usefixtures("cupy")


@startile.codelet(("rw",))
def double(x):
    x *= 2


double.implementation("cuda")(double.implementations[0].function)


def on_gpu(values):
    return to_gpu(np.ascontiguousarray(values))


@pytest.fixture
def both():
    with startile.Runtime(cpu=1, devices=[shared_gpu()]) as runtime:
        yield runtime


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_attention_moves_nothing_and_returns_the_same_kind(rt, dtype):
    q, k, v = random_qkv(dtype=dtype)
    given = [*map(on_gpu, (q, k, v))]
    (out, lse), vjp = startile.attention_vjp(*given, causal=True, return_lse=True)
    gradients = vjp(on_gpu(dout := q[::-1, ::-1]))
    assert {type(x) for x in (out, lse, *gradients[:3])} == {type(given[0])}
    assert [t for t in rt.trace.transfers if t.source is not None] == []
    assert_accurate(out.get(), lse.get(), q, k, v, causal=True)
    fetched = types.SimpleNamespace(
        **{n: x if x is None else x.get() for n, x in gradients._asdict().items()}
    )
    assert_gradients_accurate(fetched, dout, q, k, v, causal=True)


def test_the_gradient_of_a_scalar_bias_is_a_scalar(rt):
    given = [*map(on_gpu, random_qkv())]
    assert startile.attention_vjp(*given, bias=0.5)[1](given[0]).dbias.get().shape == ()


def test_a_stream_that_the_user_chose_stays_current(rt, cupy):
    (chosen := cupy.cuda.Stream()).use()
    try:
        handle = rt.register(on_gpu(np.ones(3)))
        rt.run(double, handle)
        shared_gpu().copy_out(np.empty(3), handle._view.root.residence.view(handle._view.array))
        startile.attention(*map(on_gpu, random_qkv(size=40, queries=3)))
        assert cupy.cuda.get_current_stream().ptr == chosen.ptr
    finally:
        chosen.synchronize()
        with chosen:
            pass


def test_a_gradient_function_keeps_its_inputs_as_they_were(rt):
    q, k, v = random_qkv()
    mask = np.tri(33, dtype=bool)
    given = dict(zip(("q", "k", "v", "mask"), map(on_gpu, (q, k, v, mask)), strict=True))
    _, vjp = startile.attention_vjp(**given)
    for array in given.values():
        (handle := rt.register(array)).write(np.zeros((), handle.dtype))
        rt.wait()
        handle.discard()
    assert not given["k"].get().any()
    fetched = {n: x if x is None else x.get() for n, x in vjp(on_gpu(q))._asdict().items()}
    assert_gradients_accurate(types.SimpleNamespace(**fetched), q, q, k, v, mask=mask)


def test_a_paged_cache_is_read_in_place_and_its_tables_may_be_there_too(rt):
    options = ["page_table", "causal", "alibi", "mask"]
    call = random_call(5, dtype=np.float16, options=options, layout="bhld", fuse=True)
    moved = {
        name: on_gpu(call.meaning[name]) for name in ("page_table", "kv_lens", "alibi", "mask")
    }
    out = startile.attention(*map(on_gpu, call.qkv), **call.meaning | moved)
    assert_accurate(out.get(), None, *call.qkv, **call.meaning)
    assert "gather" not in {task.codelet for task in rt.trace.tasks}


def test_out_and_merge_attention(rt):
    q, k, v = random_qkv()
    halves = [[on_gpu(x)[:, :, part] for x in (k, v)] for part in (slice(9), slice(9, None))]
    room = on_gpu(np.zeros_like(q))
    parts = [
        startile.attention(on_gpu(q), *kv, return_lse=True, out=out)
        for kv, out in zip(halves, (room, None), strict=True)
    ]
    assert parts[0][0] is room
    assert_accurate(*(x.get() for x in startile.merge_attention(parts)), q, k, v)
    with pytest.raises(ValueError, match="out overlaps q"):
        startile.attention(room, *halves[0], out=room[::-1])


def test_the_cpu_gets_copies_and_the_result_goes_back(both):
    q, k, v = random_qkv()
    out = startile.attention(on_gpu(q), on_gpu(k), v, on="cpu")
    assert_accurate(out.get(), None, q, k, v)
    out = startile.attention(q, on_gpu(k), on_gpu(v))
    assert_accurate(out, None, q, k, v)


def test_a_registered_array_is_used_in_place_and_kept_up_to_date(both):
    array = on_gpu(np.arange(12.0).reshape(3, 4))
    handle, seen = both.register(array[:, ::-2]), []
    note = startile.Codelet("note", ("r",))
    note.implementation("cuda")(lambda x: seen.append(x.data.ptr))
    both.submit(note, handle[1])
    both.submit(double, handle[1:], on="cuda")
    both.submit(double, handle[:2], on="cpu")
    handle[2, 0].write(-1)
    both.wait()
    assert seen == [address(array) + 7 * 8]
    assert array.get()[:, ::-2].tolist() == handle.read().tolist() == [[6, 2], [28, 20], [-1, 18]]
    assert repr(handle._view.array) == "<float64[3, 2] on a GPU>"


def test_overlapping_registrations_may_only_be_read(rt):
    array = on_gpu(np.zeros(8))
    one, _other = rt.register(array[:5]), rt.register(array[4:])
    with pytest.raises(ValueError, match="shares memory"):
        rt.submit(double, one)


def test_an_array_with_no_elements(rt):
    q, k, v = random_qkv(queries=0, keys=5)
    assert startile.attention(*map(on_gpu, (q, k, v))).shape == q.shape


def test_a_runtime_without_that_gpu_refuses_it():
    with startile.Runtime(cpu=1, devices=[]), pytest.raises(ValueError, match="add it to devices="):
        startile.attention(*map(on_gpu, random_qkv()))


def test_another_gpu_can_work_on_it():
    other = Cuda(1, emulated=True, capability=75)
    there = startile.Codelet("there", ("rw",))
    can_run = lambda *_, device: device.model == other.model  # noqa: E731
    there.implementation("cuda", can_run=can_run)(double.implementations[0].function)
    with startile.Runtime(cpu=0, devices=[shared_gpu(), other]) as runtime:
        runtime.submit(there, runtime.register(array := on_gpu(np.arange(3.0))))
    assert array.get().tolist() == [0, 2, 4]
    assert [t.destination for t in runtime.trace.transfers] == [other.node, shared_gpu().node]


def still_being_written(cupy, values):
    """An array of zeros, a stream that has yet to put the values in it, and how to name that."""
    array, source = on_gpu(np.zeros_like(values)), on_gpu(values)
    if not ON_HARDWARE:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.copyto(array, source)
        return array, stream
    square = cupy.ones((8192, 8192), "f4")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(8):
            square @ square
        cupy.copyto(array, source)
    stream.operands = square, source
    return array, stream


@pytest.mark.parametrize("on", ["cuda", "cpu"])
def test_work_follows_the_stream_that_is_still_writing_the_array(both, cupy, on):
    q, k, v = random_qkv()
    startile.attention(q, k, v, on=on)  # Nothing is left to compile meanwhile.
    late, stream = still_being_written(cupy, v)
    with stream:
        out = startile.attention(q, k, late, on=on)
    assert_accurate(out, None, q, k, v)


@needs_emulation
def test_what_cannot_be_used_is_refused_by_name(rt):
    array = on_gpu(np.zeros((4, 4), "f4"))
    interface = array.__cuda_array_interface__

    def exporting(**changes):
        return types.SimpleNamespace(__cuda_array_interface__=interface | changes)

    with pytest.raises(TypeError, match="has a mask"):
        rt.register(exporting(mask=array))
    with pytest.raises(ValueError, match="not aligned"):
        rt.register(exporting(data=(address(array) + 1, False), shape=(2,)))
    with pytest.raises(ValueError, match="read-only"):
        rt.submit(double, rt.register(exporting(data=(address(array), True))))
    with pytest.raises(TypeError, match=r"pass cupy\.asarray"):
        startile.attention(exporting(), array, array)


# PyTorch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_tensors_with_gradients(rt, torch_on_gpu, dtype):
    torch, moved = torch_on_gpu
    generator = torch.Generator().manual_seed(0)
    *inputs, dout = torch.randn(4, 1, 20, 2, 8, generator=generator).to(getattr(torch, dtype))

    def results(attend, prepare):
        leaves = [prepare(x).requires_grad_() for x in inputs]
        out = attend(*(x.transpose(1, 2) for x in leaves), is_causal=True)
        return out, *torch.autograd.grad(out, leaves, prepare(dout).transpose(1, 2))

    ours = results(startile.torch.scaled_dot_product_attention, moved)
    theirs = results(torch.nn.functional.scaled_dot_product_attention, torch.Tensor.double)
    assert ours[0].is_cuda
    assert [t for t in rt.trace.transfers if t.source is not None] == []
    close = functools.partial(torch.testing.assert_close, rtol=0)
    for one, other in zip(ours, theirs, strict=True):
        close(one.cpu().double(), other, atol=1e-5 if dtype == "float32" else 3e-2)


def test_a_checkpoint_redone_on_one_of_autograds_threads_finds_the_callers_runtime(rt):
    torch = pytest.importorskip("torch")
    context, x = contextvars.copy_context(), torch.ones(1, 1, 4, 8)

    def as_autograd_would():
        torch._C._stash_obj_in_tls("context", context)
        try:
            startile.torch.scaled_dot_product_attention(x, x, x)
        finally:
            torch._C._stash_obj_in_tls("context", None)

    (thread := threading.Thread(target=as_autograd_would)).start()
    thread.join()
    assert [task.kind for task in rt.trace.tasks] == ["cuda"]
