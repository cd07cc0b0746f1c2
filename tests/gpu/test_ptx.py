"""Whole calls on the kernels as they are compiled, with their PTX interpreted.

Each kernel also passes its self-check that way. A variant takes seconds to compile, so few are.
"""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import startile
from calls import Call
from gpus import needs_emulation
from oracle import assert_accurate, assert_gradients_accurate, random_qkv
from ptx.device import compiled, interpreted_gpu

pytestmark = needs_emulation


def plain_call(dtype, how, meaning=None, **shape):
    q, k, v = random_qkv(dtype=dtype, kv_heads=1, **shape)
    dout = np.random.default_rng(1).standard_normal(q.shape).astype(dtype)
    return Call(q, k, v, dout, meaning or {}, {"fuse": True} | how)


def wide_call():
    causal = {"causal": True, "q_offset": "bottom_right"}
    return plain_call(np.float16, {"tile": (75, 150)}, causal, queries=75, keys=150, size=24)


def interpret(function, capability=80, edit=str):
    """Its results, and the variants that ran by their kernels' names. The oracle must be asked
    afterwards, or it would take its pattern of dropout from the same kernels."""
    device = interpreted_gpu(capability, edit)
    if capability == 90:
        device._gpu.context.disabled["flash", "tensor-float16"] = "Hopper's kernel is under test"
    with startile.Runtime(cpu=0, devices=[device], home=False) as rt:
        results = function(rt)
    return results, {x.kernel.removeprefix("forward."): x for x in device._gpu.context.checked}


def check_forward(call):
    results, variants = interpret(call.forward)
    assert_accurate(*results, *call.qkv, **call.meaning)
    return variants


def test_the_wide_forward():
    variant = check_forward(wide_call())["tensor_flash"]
    assert variant.warp_tiles == 2
    assert variant.aligned


def hopper_call():
    causal = {"causal": True, "q_offset": "bottom_right"}
    return plain_call(
        np.float16, {"tile": (70, 150)}, causal, heads=1, queries=70, keys=150, size=72
    )


def test_hopper_forward_and_float16_backward():
    (out, lse, gradients), variants = interpret((call := hopper_call()).backward, 90)
    assert_accurate(out, lse, *call.qkv, **call.meaning)
    assert_gradients_accurate(gradients, call.dout, *call.qkv, **call.meaning)
    assert variants["hopper.flash"].has_split_weights
    assert variants["tensor_backward.backward"].warp_groups == 2


def test_a_wait_that_would_never_end_disables_the_kernel():
    """Here a stage expects more bytes than come. They all arrive, so the results are right."""
    more = r"{ .reg .b32 n; add.s32 n, \2, 16; \1 n; }"
    edit = functools.partial(re.sub, r"(mbarrier\.arrive\.expect_tx[^;]*\],) (%\w+);", more)
    with (
        pytest.warns(startile.StartileWarning, match="hopper.flash.*would have waited for ever"),
        pytest.raises(startile.StartileError),
    ):
        interpret(hopper_call().backward, 90, edit)


def test_tf32_products():
    call = plain_call(ml_dtypes.bfloat16, {"precision": "float16"}, queries=20, keys=45)
    assert check_forward(call)["tensor_flash"].tf32


def test_split_keys_in_float64():
    call = plain_call(np.float64, {"tile": (2, 530)}, queries=2, keys=530, size=5)
    assert check_forward(call).keys() == {"shared_flash", "merging.merge"}


@pytest.mark.parametrize("dtype", ["int8", "float8"])
def test_rows_that_are_stored_with_scales(dtype):
    q, k, v = random_qkv(heads=1, queries=3, keys=20, size=40)

    def step(rt):
        cache = startile.KVCache(1, 40, dtype, page_size=8)
        cache.append([sequence := cache.new()], k, v)
        return cache.attention(q, [sequence]), *cache.read(sequence)

    (out, *stored), variants = interpret(step)
    assert variants["shared_flash"].is_scaled
    assert_accurate(out, None, q, *(x[None] for x in stored))


def test_the_separate_stages():
    call = plain_call(np.float16, {"fuse": False, "tile": (35, 40)}, queries=35, keys=70)
    assert check_forward(call).keys() == {"qk", "softmax", "pv", "merging.merge"}


def test_every_feature_forward_and_backward():
    rng, dtype = np.random.default_rng(2), ml_dtypes.bfloat16
    k, v = rng.standard_normal((2, 7, 1, 16, 13)).astype(dtype)
    call = plain_call(dtype, {"tile": (37, 48)}, batch=2, queries=37, size=13).changed(
        k=k, v=v, page_table=[[5, 0, 3], [6, 2, 1]], kv_lens=[48, 41], causal=True,
        q_offset="bottom_right", dilation=[(24, 1)], mask=rng.random((2, 1, 37, 48)) < 0.8,
        bias=rng.standard_normal((2, 37, 48)).astype(dtype), alibi=[1 / 8, 1 / 32], softcap=2.0,
        sinks=np.array([0.5, -1], dtype), dropout=0.25, seed=(1 << 63) + 12345,
    )  # fmt: skip
    (out, lse, gradients), variants = interpret(lambda rt: call.backward(rt, call.draw_dlse()))
    assert_accurate(out, lse, *call.qkv, **call.meaning)
    assert_gradients_accurate(
        gradients, call.dout, *call.qkv, dlse=call.draw_dlse(), **call.meaning
    )

    assert variants.keys() >= {"tensor_flash", "tensor_backward.backward", "backward.backward"}
    features = [name for name in vars(variants["tensor_flash"]) if name.startswith("has_")]
    features.remove("has_blocks")  # It has a test of its own.
    assert [name for name in features if not any(vars(x)[name] for x in variants.values())] == []


@pytest.mark.parametrize(
    ("pattern", "replacement", "complaint"),
    [
        (r"(cvt\.rn\.f16x2\.f32 %\w+), (%\w+), (%\w+)", r"\1, \3, \2", "failed its self-check"),
        (r"(mma\.\S+ \{.*?\}, \{)(%\w+), (%\w+)", r"\1\3, \2", "failed its self-check"),
        (r"\.trans\b", "", "failed its self-check"),
        (r"cp\.async\.wait_all;", "", "failed its self-check"),
        (r"\.entry \w+\(", r"\g<0>.param .u64 extra,", r"\d+ parameters were passed, for"),
        (r"ex2\.approx", "sin.approx", "unknown instruction sin.approx"),
    ],
    ids=["halves", "fragments", "transposition", "wait", "parameters", "unknown"],
)
def test_a_mistake_in_the_ptx_is_caught(pattern, replacement, complaint):
    device = interpreted_gpu(edit=lambda text: re.sub(pattern, replacement, text))
    with (
        startile.Runtime(cpu=0, devices=[device], home=False) as rt,
        pytest.warns(startile.StartileWarning, match=f"tensor_flash.*{complaint}"),
        pytest.raises(startile.StartileError),
    ):
        wide_call().forward(rt)


def test_a_program_with_a_block_table_and_a_learned_array():
    import score_mods

    inputs = random_qkv(heads=1, queries=20, keys=512)
    _, variants = interpret(
        lambda rt: score_mods.check("documents", *inputs, window=(None, 0), q_offset=0)
    )
    assert variants["shared_flash"].has_blocks
    assert variants["backward.backward"].program.learned == [0]


def test_every_operation_of_the_language_compiles():
    """It is emulated, since the interpreter lacks the tables of CUDA's maths library."""

    def score_mod(s, b, h, i, j):
        wrapped = (abs(i - j) * 3 // 2 % 5 << 1 >> 1 ^ j & 3 | i).clamp(0, 40) + 2 ** (j % 3)
        x = sum(f(np.tanh(s) / 2) for f in (np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh))
        x += sum(f(abs(s) + 1) for f in (np.log, np.log2, np.log10, np.log1p, np.sqrt, np.sin))
        x += sum(f(-abs(s)) for f in (np.exp, np.exp2, np.expm1, np.cos, special.erf))
        x += np.tan(np.tanh(s)) + np.arctan2(s, 2.0) + 1.5**s + np.floor(j / 4) + np.rint(i / 3)
        return x + (j * 1.0) % 0.75 + np.where((j > 2) & (i <= 7), wrapped / 9, (j / 2).astype(int))

    inputs = random_qkv(heads=1, queries=9, keys=12)
    with startile.Runtime(cpu=0, devices=[device := startile.Cuda(emulated=True)], home=False):
        found = startile.attention(*inputs, score_mod=score_mod)
    (variant,) = [x for x in device._gpu.context.checked if x.kernel.endswith("shared_flash")]
    assert "__cudart_i2opi_f" in compiled(variant, 80)  # The table that reduces a sine's argument.
    np.testing.assert_allclose(found, startile.attention(*inputs, score_mod=score_mod), atol=1e-4)
