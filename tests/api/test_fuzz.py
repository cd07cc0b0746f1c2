"""Kernels use raw pointers, so no argument may send one out of bounds. Every array here touches a
page that faults: a call is either refused before any task, or runs to its end."""

import random
from collections import Counter

import numpy as np
import pytest

import startile
from calls import OPTIONS, check, fenced, random_call, read
from oracle import GRADIENTS

INTEGERS = [
    *(sign * n for sign in (1, -1) for n in (0, 1, 2, 7, 41, 1000, 2**32, 10**30, 10**400)),
    *(sign * (2**bits + d) for sign in (1, -1) for bits in (31, 62, 63, 64) for d in (-1, 0)),
]
REALS = [np.nan, np.inf, -np.inf, -0.0, 0.5, 1 - 2**-53, 5e-324, 1e-45, 3e38, 1e308]
STRANGERS = [None, True, "", "top_left", b"1", (), [], [[]], [None], {}, 1j, range(2), object()]
NAMES = [*OPTIONS, "q", "k", "v", "q_offset", "cu_seqlens", "seed", "layout", "tile"]


def fence(draw, x):
    if not isinstance(x, np.ndarray) or x.dtype == object:
        return x
    copy = fenced(x.shape, x.dtype, draw.random() < 0.7, draw.random() < 0.3)
    copy[...] = x
    return copy


def hostile(draw, value):
    """Mostly a near miss of `value`, since what is plainly wrong is refused at once."""
    if draw.random() < 0.15 or value is None or isinstance(value, str):
        return draw.choice(draw.choice([INTEGERS, REALS, STRANGERS, ["bhld", "blhd", "thd"]]))
    if isinstance(value, np.ndarray):
        return hostile_array(draw, value)
    if isinstance(value, list | tuple):
        if not value or draw.random() < 0.2:
            return draw.choice([value[1:], value[::-1], value * 2, [value]])
        items, i = list(value), draw.randrange(len(value))
        items[i] = hostile(draw, items[i])
        return type(value)(items)
    if isinstance(value, bool):
        return draw.choice([not value, np.bool_(value), int(value), np.array([value, value])])
    if isinstance(value, int):
        return draw.choice([value - 1, value + 1, draw.choice(INTEGERS), draw.choice(INTEGERS)])
    return draw.choice(REALS)


def hostile_array(draw, x):
    if not x.ndim or not x.size:
        return x[None]
    if x.dtype.kind in "iu" and draw.random() < 0.6:
        x, info, i = x.copy(), np.iinfo(x.dtype), draw.randrange(x.size)
        near = [int(x.flat[i]) + d for d in (-1, 1, 16, 2**32)]
        x.flat[i] = np.clip(draw.choice([*near, -1, info.min, info.max]), info.min, info.max)
        return x
    axis = draw.randrange(x.ndim)
    with np.errstate(all="ignore"):
        return draw.choice(
            [
                np.delete(x, -1, axis),
                np.concatenate([x, x.take([0], axis)], axis),
                x.take([0], axis),
                x.take([], axis),
                x.take(0, axis),
                x[None],
                x.swapaxes(0, axis),
                np.flip(x, axis),
                x.real.astype(draw.choice([bool, "i1", "u8", ">i4", "c8", object])),
                np.full_like(x, draw.choice(REALS)) if x.dtype.kind in "fV" else ~x.astype(bool),
            ]
        )


def attempt(rt, function, *arguments, **options):
    """The result, or None if the call was refused."""
    rt.wait()
    rt.trace.clear()
    try:
        return function(*arguments, **options)
    except (startile.ArgumentError, startile.ArgumentTypeError):
        rt.wait()
        assert rt.trace.tasks == []
        return None


@pytest.mark.parametrize("first", range(8000, 8040, 20))
def test_valid_calls_stay_inside_their_arrays(rt, first):
    draw = random.Random(first)
    for seed in range(first, first + 20):
        call = random_call(seed, longest=40 if seed % 10 else 130).mapped(lambda x: fence(draw, x))
        check(rt, call)
        out = fence(draw, call.dout)
        startile.attention(*call.qkv, **call.meaning, **call.how, out=out)
        np.testing.assert_array_equal(out.astype(float), call.forward(rt)[0].astype(float))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_a_hostile_argument_is_refused_or_harmless(rt, name):
    draw, outcomes = random.Random(name), Counter()
    for seed in range(32):
        options = {name, *draw.sample(OPTIONS, draw.randint(0, 5))}
        layout = "thd" if name == "cu_seqlens" else None
        call = random_call(seed, dtype=np.float32, longest=14, options=options, layout=layout)
        arguments = {"q": call.q, "k": call.k, "v": call.v} | call.meaning | call.how
        for changed in [name, *draw.sample(sorted(arguments), draw.random() < 0.2)]:
            arguments[changed] = hostile(draw, arguments.get(changed))
        arguments = {key: fence(draw, value) for key, value in arguments.items()}

        out = attempt(rt, startile.attention, **arguments)
        both = attempt(rt, startile.attention_vjp, **arguments)
        assert (out is None) == (both is None)
        outcomes["refused" if out is None else "ran"] += 1
        if out is not None:
            assert out.shape == (*arguments["q"].shape[:-1], arguments["v"].shape[-1])
            attempt(rt, both[1], fence(draw, hostile(draw, out)))
            gradients = both[1](fence(draw, out))
            for gradient in GRADIENTS:
                assert np.shape(getattr(gradients, gradient)) == np.shape(
                    arguments.get(gradient[1:])
                )
    assert outcomes.keys() == {"refused", "ran"}


def test_hostile_states_are_refused_or_merged(rt):
    draw, outcomes = random.Random(0), Counter()
    for _ in range(300):
        shape = [draw.randint(1, 19) for _ in range(draw.randint(2, 3))]
        states = [(np.ones(shape, "f4"), np.ones(shape[:-1], "f4"))] * draw.randint(1, 3)
        if draw.random() < 0.7:
            states[-1] = hostile(draw, states[-1])
        states = [tuple(fence(draw, x) for x in s) if isinstance(s, tuple) else s for s in states]
        result = attempt(rt, startile.merge_attention, states)
        outcomes["refused" if result is None else "ran"] += 1
        if result is not None:
            assert [read(x).shape for x in result] == [x.shape for x in states[0]]
    assert outcomes.keys() == {"refused", "ran"}
