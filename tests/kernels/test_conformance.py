"""One suite over the kernels at every vector width, and on a GPU. LLVM splits vectors that are too
wide for this machine, so each unit's blocking runs here even though its instructions do not."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import startile
from calls import check, fenced, random_call
from gpus import ON_HARDWARE, shared_gpu
from harness import host_with_granted_features
from oracle import (
    DTYPES,
    assert_accurate,
    assert_merge_gradients_accurate,
    dense,
    random_parts,
    random_qkv,
)
from startile.codelets.declarations import backward, decode, flash, merge, pv, qk, softmax
from startile.kernels.codegen import target
from startile.kernels.tile import FINAL_STATS, MAX, OPEN, STATS, SUM, Visibility, state_dtype

pytestmark = pytest.mark.filterwarnings("error::startile.StartileWarning")

HOST = target.host()
TARGETS = [
    dataclasses.replace(HOST, unit=unit) for unit in (target.AVX2, target.AVX512, target.NEON)
]
if HOST.is_x86:
    TARGETS.append(dataclasses.replace(HOST, cpu="x86-64", features="", unit=target.SSE2))
PAIRED = [
    dataclasses.replace(host_with_granted_features(), unit=target.AVX512, pairs=unit)
    for unit in (target.AVX512_BF16, target.AMX)
]
"""Plain IR stands in for the instructions that this machine lacks. Arm's are in test_arm.py."""


@pytest.fixture
def rt(request, monkeypatch):
    """On a CPU target, or a GPU of that capability."""
    if isinstance(request.param, int):
        workers = {"cpu": 0, "devices": [shared_gpu(request.param)]}
    else:
        monkeypatch.setattr(target, "host", lambda: dataclasses.replace(request.param, pairs=None))
        monkeypatch.setattr(target, "host_pairs", lambda: request.param.pairs)
        workers = {"cpu": 2, "devices": [], "home": False}
    with startile.Runtime(**workers) as runtime:
        yield runtime


def on_cpu(on, *values):
    name = "-".join([(on.pairs or on.unit).name, *map(str, values)])
    return pytest.param(on, *values, id=name, marks=pytest.mark.cpu_only)


def on_gpu(capability, *values):
    return pytest.param(capability, *values, id="-".join([f"sm_{capability}", *map(str, values)]))


def is_gpu(rt):
    return rt.devices[0].kind == "cuda"


each_unit = pytest.mark.parametrize("rt", [*map(on_cpu, TARGETS), on_gpu(80)], indirect=True)
# A variant takes seconds to compile, so the units that are not this machine's take float32 and one
# other dtype.
OTHER_DTYPE = {"avx2": DTYPES[3], "avx512": DTYPES[0], "neon": DTYPES[0], "sse2": DTYPES[2]}
each_unit_and_dtype = pytest.mark.parametrize(
    ("rt", "dtype"),
    [
        *(
            on_cpu(on, dtype)
            for on in TARGETS
            for dtype in (DTYPES if on == HOST else (DTYPES[1], OTHER_DTYPE[on.unit.name]))
        ),
        *(on_cpu(on, DTYPES[3]) for on in PAIRED),
        *(on_gpu(80, dtype) for dtype in DTYPES),
        *([] if ON_HARDWARE else [on_gpu(75, DTYPES[2])]),
    ],
    indirect=["rt"],
)


@each_unit_and_dtype
def test_any_mix_of_options_matches_the_oracle_forward_and_backward(rt, dtype):
    """A GPU is slow to emulate, and compiles for each mix. So its dtypes share the seeds out."""
    if not is_gpu(rt):
        for seed in range(12 if rt.devices[0].features else 24):
            check(rt, random_call(seed, dtype=dtype, longest=230 if seed % 4 == 0 else 70))
        return
    for seed in range(DTYPES.index(dtype), 24, len(DTYPES)):
        check(rt, random_call(seed, dtype=dtype, longest=70))
    assert {"qk", "flash", "backward"} <= {task.codelet for task in rt.trace.tasks}


@each_unit_and_dtype
def test_the_gradients_of_a_merge(rt, dtype):
    for shape in [(5,), (2, 3, 37, 19), (40, 1, 70)]:
        parts, dout, dlse = random_parts(shape, dtype)
        _, vjp = startile.merge_attention_vjp(parts)
        for its_dlse in (dlse, None):
            assert_merge_gradients_accurate(vjp(dout, its_dlse), parts, dout, its_dlse)


@each_unit
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
def test_more_queries_than_one_panel(rt, fuse):
    queries, size = (140, 250) if is_gpu(rt) else (700, 300)
    q, k, v = random_qkv(heads=1, queries=queries, size=size)
    out, lse = startile.attention(q, k, v, causal=True, fuse=fuse, tile=(700, 700), return_lse=True)
    assert_accurate(out, lse, q, k, v, causal=True)


@each_unit
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("where", [1, 15, 16, 37, 199])
def test_a_bad_key_or_value_reaches_exactly_the_rows_that_see_it(rt, fuse, poison, where):
    q, k, v = random_qkv(queries=70 if is_gpu(rt) else 200)
    where = min(where, q.shape[2] - 1)
    clean = startile.attention(q, k, v, causal=True, fuse=fuse)
    k[0, 0, where], v[0, 1, where] = poison, poison
    out = startile.attention(q, k, v, causal=True, fuse=fuse)
    np.testing.assert_array_equal(out[:, :, :where], clean[:, :, :where])
    np.testing.assert_array_equal(np.isfinite(out), np.isfinite(dense(q, k, v, causal=True)[0]))


@pytest.mark.parametrize("rt", [*map(on_cpu, TARGETS)], indirect=True)
@pytest.mark.parametrize("queries", [1, 3, 40])
def test_keys_give_the_same_bits_read_in_place_or_from_a_copy(rt, queries):
    q, k, v = random_qkv(queries=queries, keys=300, size=80)
    apart = [np.repeat(x, 2, axis=-1)[..., ::2] for x in (k, v)]
    out, lse = startile.attention(q, k, v, return_lse=True)
    assert_accurate(out, lse, q, k, v)
    np.testing.assert_array_equal(startile.attention(q, *apart), out)


@each_unit
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_state_between_stages_is_as_documented_in_any_layout(rt, order):
    q, k, v = random_qkv(heads=1, queries=40, keys=50)
    shapes = [(1, 1, 40, columns) for columns in (50, STATS, 8, 8, 1)]
    hq, hk, hv = map(rt.register, (q, k, v))
    scores, stats, partial, out, lse = (
        rt.register(np.full(s, np.nan, "f4", order)) for s in shapes
    )
    seen = np.tri(40, 50, 3, dtype=bool)
    step = {"queries": 40, "keys": 50, "high": 3, "scale": 0.5, "first": True}

    rt.submit(qk, hq, hk, scores, [], [], [], [], args=step)
    expected = np.where(seen, 0.5 * q[0, 0] @ k[0, 0].T, -np.inf)
    np.testing.assert_allclose(scores.read()[0, 0][seen], expected[seen], atol=1e-5)

    rt.submit(softmax, scores, stats, [], [], args=step)
    weights = np.exp(expected - expected.max(1, keepdims=True))
    np.testing.assert_allclose(stats.read()[0, 0, :, MAX], expected.max(1), atol=1e-5)
    np.testing.assert_allclose(stats.read()[0, 0, :, SUM], weights.sum(1), rtol=1e-5)
    with scores.acquire("rw") as array:
        np.testing.assert_allclose(array[0, 0][seen], weights[seen], atol=1e-5)
        array[0, 0][~seen] = np.nan  # Hidden entries may hold anything.

    rt.submit(pv, scores, hv, stats, partial, [], [], args=step)
    np.testing.assert_allclose(partial.read()[0, 0], weights @ v[0, 0], atol=1e-5)
    rt.submit(merge, partial[None], stats[None], out, lse, [])
    assert_accurate(out.read(), lse.read()[..., 0], q, k, v, causal=True, q_offset=3, scale=0.5)


lengths = st.integers(1, 70) | st.sampled_from([16, 32, 191, 192, 193, 401])
sizes = st.integers(1, 21) | st.sampled_from([32, 64])
limits = st.integers(-80, 500) | st.sampled_from([-OPEN, OPEN])


@each_unit_and_dtype
def test_no_kernel_steps_outside_its_arrays(rt, dtype):
    """On the CPU a page that faults lies at one end of each. The emulator checks every access."""
    count, sides = (4, st.integers(1, 70)) if is_gpu(rt) else (40, lengths)
    draws = sides, sides, sizes, sizes, limits, limits, st.integers(1, 300), st.randoms()

    @settings(max_examples=count)
    @given(st.tuples(*draws))
    def each(drawn):
        run_every_kernel(rt, dtype, *drawn)

    each()


def run_every_kernel(rt, dtype, queries, keys, size, value_size, low, high, segment, rng):
    def array(rows, columns, dtype):
        return rt.register(
            fenced((1, 1, rows, columns), dtype, rng.random() < 0.7, rng.random() < 0.5)
        )

    shapes = (queries, size), (keys, size), (keys, value_size)
    q, k, v = (array(*shape, dtype) for shape in shapes)
    dq, dk, dv = (array(*shape, state_dtype(dtype)) for shape in shapes)
    out, mask, bias = (
        array(queries, *x) for x in ((value_size, dtype), (keys, bool), (keys, dtype))
    )
    scores, dbias, stats, partial, final = (
        array(queries, n, state_dtype(dtype)) for n in (keys, keys, STATS, value_size, FINAL_STATS)
    )
    v.write(1)
    mask.write(True)
    visible = Visibility(queries, keys, low, high, segment, rng.randrange(9), rng.randrange(-9, 9))
    args, changes = visible._asdict() | {"first": True}, ([mask], [bias])
    starts, stops = visible.span(np.arange(queries)[:, None], np)
    expected = np.broadcast_to(starts < stops, out.shape)

    for fused in (decode, flash):
        rt.submit(fused, q, k, v, out, final, [], *changes, [], [], args=args)
        np.testing.assert_array_equal(out.read(), expected)
    rt.submit(qk, q, k, scores, [], *changes, [], args=args)
    rt.submit(softmax, scores, stats, [], [], args=args)
    rt.submit(pv, scores, v, stats, partial, [], [], args=args)
    rt.submit(merge, partial[None], stats[None], out, final, [])
    np.testing.assert_array_equal(out.read(), expected)
    rt.submit(
        backward,
        q,
        k,
        v,
        out,
        out,
        final,
        [final[..., :1]],
        dq,
        dk,
        dv,
        [dbias],
        [],
        *changes,
        [],
        [],
        args=args,
    )
    rounding = (
        float(ml_dtypes.finfo(dtype).eps) if is_gpu(rt) or rt.devices[0].features else 0
    )  # Of P.
    np.testing.assert_allclose(dv.read().sum(), expected.sum(), rtol=max(1e-4, rounding))
