"""The pieces under the kernels: conversions, exp, log and tanh."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from startile.kernels.codegen import target
from startile.kernels.codegen.control import loop
from startile.kernels.cpu.exponential import exp, log, tanh
from startile.kernels.cpu.kernel import Variant, load

HOST = target.host()
PLAIN_X86 = dataclasses.replace(HOST, cpu="x86-64", features="", unit=target.SSE2)
TARGETS = [HOST, PLAIN_X86] if HOST.is_x86 else [HOST]
LANES = 16


def convert(source, destination):
    for i in loop(0, source.shape[0], LANES):
        destination[i].store(source[i].load(LANES))


def exponential(source, destination):
    for i in loop(0, source.shape[0], LANES):
        destination[i].store(exp(source[i].load(LANES)))


def logarithm(source, destination):
    for i in loop(0, source.shape[0], LANES):
        destination[i].store(log(source[i].load(LANES)))


def hyperbolic_tangent(source, destination):
    for i in loop(0, source.shape[0], LANES):
        destination[i].store(tanh(source[i].load(LANES)))


def apply(generator, source, dtype, on):
    padded = np.resize(source, -(-source.size // LANES) * LANES)
    out = np.empty(padded.shape, dtype)
    variant = Variant(generator, ((source.dtype.name, 1), (out.dtype.name, 1)), (), on)
    load(variant, None)(padded, out)
    return out[: source.size]


@pytest.mark.parametrize("on", TARGETS, ids=lambda on: on.cpu)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_widens_and_every_tie_rounds_as_numpy_does(dtype, on):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(apply(convert, every, np.float32, on), wide)

        ties = (wide / 2 + np.roll(wide, 1) / 2).view(np.uint32)
        random = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32)
        edges = np.array([65519.9, 65520, 3.4e38, -3.4e38, 1e-10, 0, -0.0, np.inf], np.float32)
        values = np.concatenate(
            [wide, *(x.view(np.float32) for x in (ties, ties - 1, ties + 1, random)), edges]
        )
        np.testing.assert_array_equal(
            apply(convert, values, dtype, on).astype(np.float32),
            values.astype(dtype).astype(np.float32),
        )


@pytest.mark.parametrize("on", TARGETS, ids=lambda on: on.cpu)
@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -87), (np.float64, -708)])
def test_exp_is_accurate_and_exact_at_the_ends(dtype, lowest, on):
    x = np.concatenate([np.linspace(lowest, 0, 80_000), np.linspace(-2, 0, 80_000)]).astype(dtype)
    relative = np.abs(apply(exponential, x, dtype, on) / np.exp(x.astype(np.longdouble)) - 1)
    assert np.all(relative <= np.finfo(dtype).eps * (2 + np.abs(x)))

    special = np.array(
        [0, -0.0, -np.inf, -1e30, 2 * lowest, np.finfo(dtype).min, np.nan, -np.nan], dtype
    )
    np.testing.assert_array_equal(
        apply(exponential, special, dtype, on), [1, 1, 0, 0, 0, 0, np.nan, np.nan]
    )


@pytest.mark.parametrize("on", TARGETS, ids=lambda on: on.cpu)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_is_accurate_relative_to_its_size(dtype, on):
    x = np.concatenate(
        [np.geomspace(1e-37, 1e38, 80_000), np.linspace(0.5, 3, 80_000)], dtype=dtype
    )
    truth = np.log(x.astype(np.longdouble))
    error = np.abs(apply(logarithm, x, dtype, on) - truth)
    assert np.all(error <= 1.5 * np.finfo(dtype).eps * np.abs(truth))

    special = np.array([1, 0, np.nan], dtype)
    np.testing.assert_array_equal(apply(logarithm, special, dtype, on), [0, -np.inf, np.nan])


@pytest.mark.parametrize("on", TARGETS, ids=lambda on: on.cpu)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tanh_is_accurate_relative_to_its_size(dtype, on):
    x = np.concatenate([np.geomspace(1e-30, 50, 80_000), np.linspace(-3, -0.01, 80_000)]).astype(
        dtype
    )
    relative = apply(hyperbolic_tangent, x, dtype, on) / np.tanh(x.astype(np.longdouble)) - 1
    assert np.abs(relative).max() <= 3 * np.finfo(dtype).eps

    special = np.array([0, np.inf, -np.inf, 1e30, -1e30, np.finfo(dtype).max, 99, np.nan], dtype)
    np.testing.assert_array_equal(
        apply(hyperbolic_tangent, special, dtype, on), [0, 1, -1, 1, -1, 1, 1, np.nan]
    )


def test_a_finite_float64_stays_finite_in_float32():
    wide = np.array([-1e300, 1e39, -np.inf, np.inf, np.nan, 1.5, -0.0, 3e38])
    top = np.finfo(np.float32).max
    expected = np.array([-top, top, *wide[2:]], np.float32)
    np.testing.assert_array_equal(apply(convert, wide, np.float32, HOST), expected)
