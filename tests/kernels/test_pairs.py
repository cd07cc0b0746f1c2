"""Products in bfloat16. Plain IR stands in for any instructions that this machine lacks."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import startile
from harness import host_with_granted_features
from oracle import assert_accurate, assert_gradients_accurate, dense, random_qkv
from startile.codelets import narrowing
from startile.codelets.contract import CONTRACTS
from startile.kernels.codegen import jit, target
from startile.kernels.codegen.target import AMX, AVX2, AVX512, AVX512_BF16, BFDOT, NEON, Target
from startile.kernels.cpu import kernel, wide

pytestmark = pytest.mark.filterwarnings("error::startile.StartileWarning")

BFLOAT16, X86, ARM = np.dtype(ml_dtypes.bfloat16), "x86_64-unknown-linux-gnu", "aarch64-linux-gnu"
HOST = host_with_granted_features()


@pytest.fixture(params=[AVX512_BF16, AMX], ids=lambda unit: unit.name)
def rt(request, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: dataclasses.replace(HOST, unit=AVX512))
    monkeypatch.setattr(target, "host_pairs", lambda: request.param)
    with startile.Runtime(cpu=2, devices=[], home=False) as runtime:
        yield runtime


def products(runtime):
    return {
        task.implementation for task in runtime.trace.tasks if any(CONTRACTS[task.codelet].products)
    }


@pytest.mark.parametrize(
    ("cpu", "features", "unit", "is_granted", "expected"),
    [
        ("znver3", "+avx2", AVX2, True, None),
        ("znver4", "+avx512bf16", AVX512, True, AVX512_BF16),
        ("znver5", "-avx512bf16", AVX512, True, None),
        ("cooperlake", "+avx512bf16", AVX512, True, None),
        ("emeraldrapids", "+avx512bf16,+amx-bf16", AVX512, True, AMX),
        ("emeraldrapids", "+avx512bf16,+amx-bf16", AVX512, False, None),
        ("neoverse-v2", "+bf16", NEON, True, BFDOT),
        ("neoverse-n1", "-bf16", NEON, True, None),
        ("apple-m2", "+bf16", NEON, True, None),
    ],
)
def test_the_processor_decides_and_not_the_feature_alone(cpu, features, unit, is_granted, expected):
    assert target.pairs_for(Target("", cpu, features, unit), lambda: is_granted) == expected


@pytest.mark.parametrize(
    ("on", "instruction", "per_trip"),
    [
        (Target(X86, "znver4", "+avx512bf16", AVX512, AVX512_BF16), r"vdpbf16ps\s.*%zmm", 64),
        (Target(X86, "sapphirerapids", "+amx-bf16", AVX512, AMX), r"tdpbf16ps\s", 4),
        (Target(ARM, "neoverse-v1", "+bf16", NEON, BFDOT), r"bfdot\s+v\d+\.4s", 64),
    ],
    ids=["avx512-bf16", "amx", "bfdot"],
)
def test_the_real_instructions_fill_a_loop_that_spills_nothing(on, instruction, per_trip):
    variant = kernel.Variant(wide.sample_product, narrowing.SAMPLE_ARRAYS, (), on)
    text = jit.assembly(variant.functions[:1], on)
    loops = [
        b for b in re.split(r"\n\.LBB\w+:", text) if len(re.findall(instruction, b)) == per_trip
    ]
    assert loops
    assert not re.search(r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm|\bq\d+, \[sp", loops[0])
    assert ("ldtilecfg" in text) == ("tilerelease" in text) == (on.pairs == AMX)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("where", [0, 37, 199])
def test_a_bad_key_or_value_reaches_exactly_the_rows_that_see_it(rt, fuse, poison, where):
    q, k, v = random_qkv(queries=230, size=9, dtype=BFLOAT16)
    options = {"window": (24, 0), "fuse": fuse}
    clean = startile.attention(q, k, v, **options)
    k[0, 0, where], v[0, 1, where] = poison, poison
    out = startile.attention(q, k, v, **options)
    apart = np.r_[:where, where + 25 : 230]
    np.testing.assert_array_equal(out[:, :, apart], clean[:, :, apart])
    np.testing.assert_array_equal(np.isfinite(out), np.isfinite(dense(q, k, v, window=(24, 0))[0]))
    assert products(rt) == {"bfloat16"}


@pytest.mark.parametrize("poisoned", range(4), ids=["q", "k", "v", "dout"])
def test_a_nan_reaches_only_the_gradients_that_depend_on_it(rt, poisoned):
    q, k, v = random_qkv(queries=70, dtype=BFLOAT16)
    (q, k, v, dout := v[:, ::-1].copy())[poisoned][0, 1, 41, 3] = np.nan
    found = startile.attention_vjp(q, k, v, window=(3, 0))[1](dout)
    assert_gradients_accurate(found, dout, q, k, v, window=(3, 0))
    assert 0 < np.isnan(found.dq).any(-1).sum() <= 4


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
def test_dq_does_not_gain_the_mean_of_the_keys(rt, fuse):
    q, k, v = random_qkv(queries=48, size=16)
    q, k, v, dout = (x.astype(BFLOAT16) for x in (q / 8, k + 16, v, v[:, ::-1]))
    _, vjp = startile.attention_vjp(q, k, v, causal=True, fuse=fuse)
    assert_gradients_accurate(vjp(dout), dout, q, k, v, causal=True)
    assert products(rt) == {"bfloat16"}


@pytest.mark.parametrize("case", ["an outlier key", "few distinct values"])
def test_dq_is_accurate_under_nearly_uniform_attention(rt, case):
    q, k, v = random_qkv(heads=1, queries=32, keys=2048, size=32)
    dout = v[:, :, :32].copy()
    if case == "an outlier key":
        k[:, :, 0], v[:, :, 0] = 10 * k[:, :, 0], 4 * v[:, :, 0]
    else:
        v = v[:, :, np.arange(2048) % 4]
    q, k, v, dout = (x.astype(BFLOAT16) for x in (q / 1000, k, v, dout))
    assert_gradients_accurate(startile.attention_vjp(q, k, v)[1](dout), dout, q, k, v)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "staged"])
@pytest.mark.parametrize("dropout", [0.1, 0.3])
def test_a_row_with_one_key_has_no_dq_under_dropout(rt, fuse, dropout):
    q, k, v = random_qkv(queries=40, size=32, dtype=BFLOAT16)
    options, dout = {"window": (0, 0), "dropout": dropout, "seed": 1}, v[:, ::-1]
    _, vjp = startile.attention_vjp(q, k, v, fuse=fuse, **options)
    assert_gradients_accurate(vjp(dout), dout, q, k, v, **options)


def test_strides_do_not_change_the_bits(rt):
    q, k, v = random_qkv(queries=40, keys=300, size=80, dtype=BFLOAT16)
    out = startile.attention(q, k, v)
    assert_accurate(out, None, q, k, v)
    apart = [np.repeat(x, 2, axis=-1)[..., ::2] for x in (q, k, v)]
    np.testing.assert_array_equal(startile.attention(*apart), out)


def test_float32_is_narrowed_only_when_asked_and_its_gradients_stay_exact(rt):
    q, k, v = random_qkv(queries=70, size=24)
    exact = dense(q, k, v)[0]
    assert np.abs(startile.attention(q, k, v, precision="float16") - exact).max() < 2e-6
    assert "bfloat16" not in products(rt)
    out, vjp = startile.attention_vjp(q, k, v, precision="bfloat16")
    assert 1e-4 < np.abs(out - exact).max() < 2e-2
    assert_gradients_accurate(vjp(v), v, q, k, v)


def test_the_trace_says_why_a_task_was_not_narrowed(rt):
    startile.attention(*random_qkv(dtype=BFLOAT16), precision="float32")
    reasons = {x.implementation: x.ruled_out for x in rt.trace.tasks[0].candidates}
    assert reasons["bfloat16"] == "with precision='float32', bfloat16 is not multiplied in bfloat16"


def test_a_unit_that_fails_its_self_check_is_not_used(monkeypatch):
    on, load = dataclasses.replace(HOST, unit=AVX512, features="", pairs=AMX), kernel.load
    assert narrowing.checked.__wrapped__(on, None) == on

    def with_columns_reversed(variant, cache):
        step = -1 if variant.target.pairs else 1
        return lambda left, right, out: load(variant, cache)(left[:, ::step], right, out)

    monkeypatch.setattr(kernel, "load", with_columns_reversed)
    with pytest.warns(startile.StartileWarning, match="amx-bf16 failed its self-check"):
        assert narrowing.checked.__wrapped__(on, None).pairs is None


@pytest.mark.parametrize(("queries", "fuse"), [(1, True), (40, True), (40, False)])
def test_a_product_that_overflows_only_before_it_is_scaled(rt, queries, fuse):
    q, k, v = random_qkv(queries=queries, keys=9, size=64, dtype=BFLOAT16)
    q[...], k[...] = 5e18, 5e18
    out = startile.attention(q, k, v, scale=0.1, fuse=fuse)
    mean = v.astype(np.float32).mean(2, keepdims=True)
    np.testing.assert_allclose(out.astype(np.float32), np.broadcast_to(mean, out.shape), atol=0.01)
