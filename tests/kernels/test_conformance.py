"""One suite over the five kernels at every vector width. LLVM splits vectors that are too wide for
this machine, so the blocking of each unit runs here even though its instructions do not."""

import ctypes
import dataclasses
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import startile
from oracle import DTYPES, assert_accurate, dense, random_qkv
from startile.codelets import flash, merge, pv, qk, softmax
from startile.kernels.cpu import target
from startile.kernels.tile import MAX, STATS, SUM, state_dtype

HOST = target.host()
TARGETS = [
    dataclasses.replace(HOST, unit=unit) for unit in (target.AVX2, target.AVX512, target.NEON)
]
if HOST.is_x86:
    TARGETS.append(dataclasses.replace(HOST, cpu="x86-64", features="", unit=target.SSE2))


@pytest.fixture(params=TARGETS, ids=lambda on: on.unit.name)
def rt(request, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: request.param)
    with startile.Runtime(cpu=2, home=False) as runtime:
        yield runtime


lengths = st.integers(1, 70) | st.sampled_from([16, 32, 191, 192, 193, 401])
sizes = st.integers(1, 21) | st.sampled_from([32, 64])


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=25)
@given(
    lengths,
    lengths,
    sizes,
    sizes,
    st.none() | st.integers(-40, 200),
    st.none() | st.tuples(lengths, st.integers(20, 99)),
)
def test_matches_the_oracle(rt, dtype, fuse, queries, keys, size, value_size, offset, tile):
    q, k, v = random_qkv(1, 2, 1, queries, keys, size, value_size, dtype)
    options = {"causal": offset is not None, "q_offset": offset or 0}
    out, lse = startile.attention(q, k, v, **options, fuse=fuse, tile=tile, return_lse=True)
    assert_accurate(out, lse, q, k, v, **options)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
def test_more_queries_than_one_panel(rt, fuse):
    q, k, v = random_qkv(heads=1, queries=700, size=300)
    out, lse = startile.attention(q, k, v, causal=True, fuse=fuse, tile=(700, 700), return_lse=True)
    assert_accurate(out, lse, q, k, v, causal=True)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("where", [1, 15, 16, 37, 199])
def test_a_bad_key_or_value_reaches_exactly_the_rows_that_see_it(rt, fuse, poison, where):
    q, k, v = random_qkv(queries=200)
    clean = startile.attention(q, k, v, causal=True, fuse=fuse)
    k[0, 0, where], v[0, 1, where] = poison, poison
    out = startile.attention(q, k, v, causal=True, fuse=fuse)
    np.testing.assert_array_equal(out[:, :, :where], clean[:, :, :where])
    np.testing.assert_array_equal(np.isfinite(out), np.isfinite(dense(q, k, v, causal=True)[0]))


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_state_between_stages_is_as_documented_in_any_layout(rt, order):
    q, k, v = random_qkv(heads=1, queries=40, keys=50)
    shapes = [(1, 1, 40, columns) for columns in (50, STATS, 8, 8, 1)]
    hq, hk, hv = map(rt.register, (q, k, v))
    scores, stats, partial, out, lse = (
        rt.register(np.full(s, np.nan, "f4", order)) for s in shapes
    )
    seen, step = np.tri(40, 50, 3, dtype=bool), {"diagonal": 3, "first": True}

    rt.submit(qk, hq, hk, scores, args={"scale": 0.5, "diagonal": 3})
    expected = np.where(seen, 0.5 * q[0, 0] @ k[0, 0].T, -np.inf)
    np.testing.assert_allclose(scores.read()[0, 0][seen], expected[seen], atol=1e-5)

    rt.submit(softmax, scores, stats, args=step)
    weights = np.exp(expected - expected.max(1, keepdims=True))
    np.testing.assert_allclose(stats.read()[0, 0, :, MAX], expected.max(1), atol=1e-5)
    np.testing.assert_allclose(stats.read()[0, 0, :, SUM], weights.sum(1), rtol=1e-5)
    with scores.acquire("rw") as array:
        np.testing.assert_allclose(array[0, 0][seen], weights[seen], atol=1e-5)
        array[0, 0][~seen] = np.nan  # Hidden entries may hold anything.

    rt.submit(pv, scores, hv, stats, partial, args=step)
    np.testing.assert_allclose(partial.read()[0, 0], weights @ v[0, 0], atol=1e-5)
    rt.submit(merge, partial[None], stats[None], out, lse)
    assert_accurate(out.read(), lse.read()[..., 0], q, k, v, causal=True, q_offset=3, scale=0.5)


def fenced(shape, dtype, at_end, transposed):
    """Zeros that touch, at one end, a page which faults on any access."""
    page, nbytes = mmap.PAGESIZE, int(np.prod(shape)) * dtype.itemsize
    inside = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in (0, page + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), page, 0) == 0
    start = page + (inside - nbytes) * at_end
    return (
        memory[start : start + nbytes].view(dtype).reshape(shape, order="F" if transposed else "C")
    )


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@settings(max_examples=40)
@given(lengths, lengths, sizes, sizes, st.integers(-80, 500), st.randoms())
def test_no_kernel_steps_outside_its_arrays(
    rt, dtype, queries, keys, size, value_size, diagonal, rng
):
    def array(rows, columns, dtype):
        return rt.register(
            fenced((1, 1, rows, columns), dtype, rng.random() < 0.7, rng.random() < 0.5)
        )

    q, k, v = array(queries, size, dtype), array(keys, size, dtype), array(keys, value_size, dtype)
    out = array(queries, value_size, dtype)
    scores, stats, partial, lse = (
        array(queries, n, state_dtype(dtype)) for n in (keys, STATS, value_size, 1)
    )
    v.write(1)
    scaled, step = {"scale": 1.0, "diagonal": diagonal}, {"diagonal": diagonal, "first": True}
    expected = np.broadcast_to((np.arange(queries) + diagonal >= 0)[:, None], out.shape)

    rt.submit(flash, q, k, v, out, lse, args=scaled)
    np.testing.assert_array_equal(out.read(), expected)
    rt.submit(qk, q, k, scores, args=scaled)
    rt.submit(softmax, scores, stats, args=step)
    rt.submit(pv, scores, v, stats, partial, args=step)
    rt.submit(merge, partial[None], stats[None], out, lse)
    np.testing.assert_array_equal(out.read(), expected)
