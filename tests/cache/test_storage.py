"""The formats in which a cache stores keys and values, and the kernels that read them in place."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import startile
from caches import random_rows
from gpus import new_gpu, shared_gpu
from oracle import dense
from startile.kernels.codegen import target

FORMATS = {"bfloat16": 2**-8, "float16": 2**-11, "int8": 0.5 / 127, "float8": 2**-4}
"""The most that a value may be off by, as a share of the largest in its group."""


def filled(dtype, size=40, value_size=20, tokens=37, given=np.float32):
    cache = startile.KVCache(2, size, dtype, value_size=value_size, page_size=16)
    k, v = (random_rows((1, 2, tokens, n), given) for n in (size, value_size))
    cache.append([sequence := cache.new()], k, v)
    return cache, sequence, k[0], v[0]


def assert_reads_what_is_stored(cache, sequence, q, most_error=1e-5, **options):
    out = cache.attention(q, [sequence], causal=True, **options)
    k, v = (x[None].astype(np.float64) for x in cache.read(sequence))
    assert out.dtype == q.dtype
    exact = dense(q.astype(np.float64), k, v, causal=True, q_offset="bottom_right")[0]
    np.testing.assert_allclose(out.astype(np.float64), exact, atol=most_error)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("size", [1, 16, 17, 48, 64, 80])
def test_stored_values_are_within_the_formats_step(rt, dtype, size):
    cache, sequence, *given = filled(dtype, size, size)
    for found, exact in zip(cache.read(sequence), given, strict=True):
        for group in (slice(n, n + 32) for n in range(0, size, 32)):
            largest = np.abs(exact[..., group]).max(-1, keepdims=True)
            error = np.abs(found[..., group].astype(np.float32) - exact[..., group])
            assert (error <= 1.001 * FORMATS[dtype] * largest + 1e-7).all()


@pytest.mark.parametrize(("dtype", "largest"), [("int8", 127), ("float8", 448)])
def test_every_code_and_every_tie_rounds_as_in_numpy(rt, dtype, largest):
    cache = startile.KVCache(1, 2, dtype)
    codes = np.arange(256, dtype=np.uint8).view(cache.dtype).astype(np.float32)
    codes = np.unique(codes[np.abs(codes) <= largest])
    ties = (codes[1:] + codes[:-1]) / 2
    values = np.concatenate([codes, ties, np.nextafter(ties, 0), np.nextafter(ties, 999)])
    rows = np.stack([values, np.full_like(values, largest)], -1)[None, None]
    cache.append([a := cache.new()], rows, rows)
    expected = np.rint(rows) if dtype == "int8" else rows.astype(cache.dtype).astype(np.float32)
    np.testing.assert_array_equal(cache.read(a)[0], expected[0])
    each = np.eye(len(values), dtype=bool)
    np.testing.assert_array_equal(cache.attention(0 * rows, [a], mask=each), expected)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("options", [{}, {"fuse": False}], ids=["fused", "staged"])
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.cpu_only), "gpu"])
def test_kernels_read_each_format(dtype, options, device):
    with startile.Runtime(**({"cpu": 0, "devices": [shared_gpu()]} if device == "gpu" else {})):
        cache, sequence, *_ = filled(dtype)
        # Staged, weights may be rounded to the values' 16 bits.
        tolerance = 2 * FORMATS[dtype] if options and "16" in dtype else 1e-5
        for heads, queries in ((2, 1), (6, 1), (4, 35)):
            q = random_rows((1, heads, queries, 40))
            assert_reads_what_is_stored(cache, sequence, q, tolerance, **options)


@pytest.mark.parametrize(
    ("dtype", "given", "tolerance"),
    [
        ("int8", ml_dtypes.bfloat16, 2e-2),
        ("float8", np.float64, 1e-12),
        ("float64", np.float16, 2e-3),
    ],
)
def test_queries_of_another_dtype(rt, dtype, given, tolerance):
    cache, sequence, *_ = filled(dtype, given=given)
    assert_reads_what_is_stored(cache, sequence, random_rows((1, 4, 1, 40), given), tolerance)


@pytest.mark.cpu_only
@pytest.mark.skipif(not target.host().is_x86, reason="it is a target for x86")
def test_a_processor_without_conversions_of_its_own(monkeypatch):
    oldest = dataclasses.replace(target.host(), cpu="x86-64", features="", unit=target.SSE2)
    monkeypatch.setattr(target, "host", lambda: oldest)
    with startile.Runtime(cpu=1, home=False):
        cache, sequence, *_ = filled("float8")
        assert_reads_what_is_stored(cache, sequence, random_rows((1, 4, 1, 40)))


def test_scaled_pages_are_gathered_on_a_gpu_that_cannot_hold_them_all():
    with startile.Runtime(cpu=0, devices=[new_gpu(memory_limit="64KiB")]) as rt:
        cache = startile.KVCache(1, 32, "float8", page_size=16)
        sequences = [cache.new() for _ in range(12)]
        for _ in range(3):
            cache.append(sequences, *random_rows((2, 12, 1, 16, 32)))
        assert_reads_what_is_stored(cache, sequences[0], random_rows((1, 1, 1, 32)))
    assert "gather" in {task.codelet for task in rt.trace.tasks}


@pytest.mark.cpu_only
def test_a_photonic_chip_reads_scaled_rows():
    with startile.Runtime(devices=[startile.Photonic("crossbar-8bit")], clock="virtual") as rt:
        cache, sequence, *_ = filled("int8")
        q = random_rows((1, 2, 30, 40))
        assert_reads_what_is_stored(cache, sequence, q, 0.3, on="photonic", tolerance=0.2)
    assert "photonic" in {task.kind for task in rt.trace.tasks}


@pytest.mark.parametrize("dtype", ["int8", "float8"])
@pytest.mark.parametrize("magnitude", [0.0, 1e-30, 1e30])
def test_scales_follow_any_magnitude(rt, dtype, magnitude):
    cache, rows = startile.KVCache(1, 32, dtype), random_rows((1, 1, 5, 32)) * np.float32(magnitude)
    cache.append([a := cache.new()], 0 * rows, rows)
    out = cache.attention(random_rows((1, 1, 1, 32)), [a])
    np.testing.assert_allclose(out, rows.mean(2, keepdims=True), atol=0.1 * magnitude)


@pytest.mark.parametrize("dtype", ["int8", "float8"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("queries", [2, 20])
def test_a_bad_value_reaches_exactly_the_queries_that_see_it(rt, dtype, poison, queries):
    cache, (k, v) = startile.KVCache(1, 8, dtype), random_rows((2, 1, 1, 30, 8))
    v[0, 0, -1, 3] = poison
    cache.append([a := cache.new()], k, v)
    out = cache.attention(random_rows((1, 1, queries, 8)), [a], causal=True)
    assert np.isnan(out[0, 0, -1]).all()
    assert np.isfinite(out[0, 0, :-1]).all()


def test_a_dtype_may_be_a_name_or_a_dtype(rt):
    torch = pytest.importorskip("torch")
    ways = {
        "int8": ("int8", np.int8, torch.int8),
        "float8_e4m3fn": ("float8", ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn),
        "bfloat16": ("bfloat16", np.dtype(ml_dtypes.bfloat16), torch.bfloat16),
        "float16": ("float16", "f2", ">f2", torch.half),
    }
    for name, all_of_them in ways.items():
        assert {startile.KVCache(1, 8, x).dtype for x in all_of_them} == {np.dtype(name)}


def test_int8_takes_nine_bits_for_a_value(rt):
    cache, *_ = filled("int8", 64, 64, tokens=16)
    assert cache.nbytes * 8 == 9 * (2 * 16 * 128)
