"""The paths that only the GPU's kernels have. The rest is in kernels/test_conformance.py."""

import ml_dtypes
import numpy as np
import pytest

import startile
from calls import OPTIONS, check, random_call
from gpus import shared_gpu
from oracle import assert_accurate, assert_gradients_accurate, dense, random_qkv
from startile.codelets.declarations import absorb, flash, merge
from startile.kernels.cuda import dispatch
from startile.kernels.tile import STATS

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


@pytest.fixture
def tensor_cores():
    if shared_gpu()._gpu.context.capability < 80:
        pytest.skip("needs sm_80")


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [(64, 64, HALVES[0]), (128, 128, HALVES[1]), (72, 40, HALVES[0]), (192, 128, HALVES[1]),
     (256, 256, HALVES[0]), (5, 250, HALVES[1])],
)  # fmt: skip
def test_head_sizes_on_tensor_cores(rt, launched, size, value_size, dtype):
    shapes = {"queries": 75, "keys": 150, "size": size, "value_size": value_size}
    q, k, v = random_qkv(heads=2, kv_heads=1, dtype=dtype, **shapes)
    options = {"causal": True, "q_offset": "bottom_right"}
    out, lse = startile.attention(q, k, v, return_lse=True, tile=(75, 150), **options)
    assert_accurate(out, lse, q, k, v, **options)
    tasks = [(task.codelet, task.implementation) for task in rt.trace.tasks]
    assert tasks == [("flash", f"tensor-{dtype}")]
    assert [x.variant.kernel for x in launched[-2:]] == [
        "forward.tensor_flash",
        "forward.shared_flash",
    ]
    assert (launched[-2].variant.rows == 128) == (max(size, value_size) <= 128)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("dtype", [HALVES[0], np.dtype("f4")], ids=str)
def test_every_option_at_once(rt, launched, dtype, fuse):
    options = [name for name in OPTIONS if name not in ("dilation", "window", "kv_lens")]
    call = random_call(3, dtype=dtype, options=options, layout="bhld", decode=False)
    check(rt, call.changed(how={"fuse": fuse}, q_offset="bottom_right"))
    features = {name for x in launched for name, has in vars(x.variant).items() if has is True}
    wanted = "mask", "bias", "seed", "table", "sinks", "dbias"
    assert features >= {f"has_{name}" for name in wanted}
    assert any(x.variant.changes_scores for x in launched)


@pytest.mark.parametrize("dtype", [HALVES[1], np.dtype("f8")], ids=str)
def test_decoding_splits_its_keys(rt, launched, dtype):
    q, k, v = random_qkv(batch=2, heads=4, kv_heads=1, queries=1, keys=800, dtype=dtype)
    out, lse = startile.attention(q, k, v, return_lse=True)
    assert_accurate(out, lse, q, k, v)
    assert max(launch.tile.parts for launch in launched) == 3


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_tensor_core_lets_no_hidden_value_through(rt, fuse, poison):
    q, k, v = random_qkv(queries=70, dtype=np.float16)
    k[0, 0, 40], v[0, 1, 40] = poison, poison
    out = startile.attention(q, k, v, causal=True, fuse=fuse)
    np.testing.assert_array_equal(np.isfinite(out), np.isfinite(dense(q, k, v, causal=True)[0]))
    assert_accurate(out[:, :, :40], None, *(x[:, :, :40] for x in (q, k, v)), causal=True)
    redone = [task for task in rt.trace.tasks if task.notes.get("redone_by") == "float32"]
    assert {task.implementation for task in redone} == ({"tensor-float16"} if fuse else set())


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
def test_16_bit_dq_does_not_gain_the_mean_of_the_keys(rt, fuse):
    q, k, v = random_qkv(queries=48, size=16)
    q, k, v, dout = (x.astype(HALVES[1]) for x in (q / 8, k + 16, v, v[:, ::-1]))
    _, vjp = startile.attention_vjp(q, k, v, causal=True, fuse=fuse)
    assert_gradients_accurate(vjp(dout), dout, q, k, v, causal=True)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("key", [-1e-4, 1e-5])
def test_float32_that_overflows_float16_is_done_again(rt, fuse, key):
    x = np.ones((1, 1, 4, 16), "f4")
    out = startile.attention(x * 1e5, x * key, x, precision="float16", fuse=fuse)
    np.testing.assert_allclose(out, 1, rtol=1e-3)


def test_a_narrowed_forward_pass_leaves_the_gradients_exact(rt):
    q, k, v = (x * 8 for x in random_qkv())
    _, vjp = startile.attention_vjp(q, k, v, precision="bfloat16")
    assert_gradients_accurate(vjp(v), v, q, k, v)


def test_with_no_memory_for_the_parts_the_keys_are_not_split(rt, launched, monkeypatch):
    def full(shape, dtype):
        raise MemoryError

    q, k, v = random_qkv(queries=1, keys=600)
    startile.attention(q, k, v)
    monkeypatch.setattr(shared_gpu()._gpu, "scratch", full)
    assert_accurate(startile.attention(q, k, v), None, q, k, v)
    assert (max(x.tile.parts for x in launched), launched[-1].tile.parts) == (2, 1)


def test_absorb_adds_to_an_open_state(rt):
    q, k, v = random_qkv(queries=9, keys=30)
    hq, hk, hv = map(rt.register, (q, k, v))
    joined, one = ([rt.zeros((1, 1, 2, 9, n), "f4") for n in (8, STATS)] for _ in range(2))
    for keys in (slice(10), slice(10, 20), slice(20, 30)):
        args = {"queries": 9, "keys": 10, "scale": 8**-0.5}
        operands = hq, hk[:, :, keys], hv[:, :, keys], *(x[0] for x in one)
        rt.submit(flash, *operands, *[[]] * 5, args=args)
        rt.submit(absorb, *one, *(x[0] for x in joined))
    out, lse = rt.empty(q.shape, "f4"), rt.empty((1, 2, 9, 1), "f4")
    rt.submit(merge, *joined, out, lse, [])
    assert_accurate(out.read(), lse.read()[..., 0], q, k, v)


def test_a_page_out_of_range_is_an_error_and_is_not_read(rt):
    q, pool = (rt.register(np.ones((n, 1, 4, 8), "f4")) for n in (1, 2))
    out, lse = rt.empty(q.shape, "f4"), rt.empty((1, 1, 4, 1), "f4")
    table = rt.register(np.array([[1, 2]]))
    rt.submit(flash, q, pool, pool, out, lse, [table], *[[]] * 4, args={"queries": 4, "keys": 8})
    with pytest.raises(startile.TaskError, match="names a page out of range"):
        rt.wait()


def test_a_task_whose_indices_would_overflow_is_refused(rt):
    keys = dispatch.MAX_INDEX + 1
    q, k = (
        rt.zeros((1, 1, 1, 1), "f4"),
        rt.register(np.broadcast_to(np.float32(0), (1, 1, keys, 1))),
    )
    out, lse = (rt.empty(q.shape, "f4") for _ in range(2))
    with pytest.raises(ValueError, match=f"up to {keys - 1:,} rows and keys"):
        rt.submit(flash, q, k, k, out, lse, *[[]] * 5, args={"queries": 1, "keys": keys})
