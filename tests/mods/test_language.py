"""Each operation against PyTorch's, what functions may capture, and the errors of bad ones."""

import dataclasses
import functools
import math
import types

import numpy as np
import pytest
import torch
from scipy import special
from score_mods import assert_near, dense, leaf
from torch.nn import functional

import startile
from gpus import shared_gpu
from oracle import random_qkv
from startile.kernels.codegen import jit


def in_place(x):
    alias = total = x * 2
    alias += x * x
    view = total[None]
    view *= 3
    functional.relu(total, inplace=True)
    return total


ON_REALS = [
    *(getattr(torch, name) for name in [
        "exp", "exp2", "expm1", "erf", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "abs",
        "neg", "sign", "square", "floor", "ceil", "trunc", "round", "sigmoid", "relu",
        "asin", "acos",
    ]),
    *(getattr(functional, name) for name in [
        "gelu", "silu", "softplus", "softsign", "mish", "elu", "leaky_relu", "logsigmoid",
        "hardtanh",
    ]),
    *(lambda x, f=f: f(x + 1.5) for f in (
        torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal,
    )),
    lambda x: functional.gelu(x, approximate="tanh") + functional.softplus(x, 3.0, 1.0),
    lambda x: x**3 + 2**x + (x + 2) ** (x / 2) + (x + 2) ** -0.5 + 1 / (3 - x),
    lambda x: torch.atan2(x, 0.3 - x * x) + torch.hypot(x, x + 1) + torch.lerp(x, x * x, 0.3),
    lambda x: x.clamp(-0.2, 0.4) + x.clamp_min(0.1) + torch.clip(x, max=0.2),
    lambda x: torch.maximum(x, -x) + torch.min(x, x * x) + torch.maximum(x, x),
    lambda x: x.where(x > 0, x * 2) + x.masked_fill(x < 0.3, 1) + x * x.detach(),
    lambda x: x % 0.3 + x.detach() // 0.3 + x.fmod(0.3) + torch.sub(x, x * x, alpha=3),
    lambda x: (x * 8).round() % 0.1 + (x * 8).round().detach() // 0.1 + x.abs() % math.inf,
    lambda x: torch.logaddexp(x, x * x) + torch.fmod(x + 2, x + 1.2) + in_place(x),
    lambda x: (x * 5).type(torch.LongTensor) + (x * 7).type("torch.LongTensor") + x.to("cpu"),
    lambda x: x.isnan() + x.isfinite() * torch.ones_like(x) + (x * 5).long() * x + x.bool(),
]  # fmt: skip
ON_INTEGERS = [
    lambda a, b: (a // b) + 3 * (a % b) + 7 // b + -7 % b,
    lambda a, b: torch.div(a, b, rounding_mode="trunc") + 3 * torch.fmod(a, b) + a / b,
    lambda a, b: (a & b) + 3 * (a | b) + 5 * (a ^ 9) + ~a,
    lambda a, b: (a << abs(b)) % 11 + (a >> abs(b)) + (a << 70) + (a >> 70) + (1 << abs(b)),
    lambda a, b: (a * 0x2545F4914F6CDD1D + b) >> 59,
    lambda a, b: torch.minimum(a, b) + 3 * a.clamp(-2, 4) + a**2 + 2 ** abs(b) + a.sign(),
    lambda a, b: 3 ** (a + 30) % 7 + (-1) ** a + 2**a + (b ** (a * 100) >> 60),
    lambda a, b: (a < b) + 2 * (a >= b) + 4 * ((a == b) ^ (a > 0)) + 8 * torch.logical_or(a, b > 0),
    lambda a, b: torch.where(a > 0, a > b, b > 0) * 2 + (~(a > 0)).float(),
]


def by_head(functions, h, *operands):
    """One program that applies function `h` in head `h`."""
    return sum(torch.where(h == n, f(*operands), 0.0) for n, f in enumerate(functions))


@pytest.mark.parametrize(("dtype", "device"), [("f4", None), ("f8", None), ("f4", shared_gpu)])
def test_functions_of_reals_and_their_derivatives(dtype, device):
    """Each query has one key, so that its lse is its score."""
    x = np.random.default_rng(0).uniform(-0.99, 0.99, (1, len(ON_REALS), 40, 1)).astype(dtype)
    ones, exact = np.ones((1, len(ON_REALS), 1, 1), dtype), leaf(x)
    expected = torch.stack([f(exact[:, n]) for n, f in enumerate(ON_REALS)], 1)
    with startile.Runtime(**{"cpu": 0, "devices": [device()]} if device else {"home": False}):
        (out, lse), vjp = startile.attention_vjp(
            x, ones, ones, score_mod=lambda s, b, h, i, j: by_head(ON_REALS, h, s), return_lse=True
        )
        dx = vjp(np.zeros_like(out), np.ones_like(lse)).dq
    (gradient,) = torch.autograd.grad(expected.sum(), exact)
    for n in range(len(ON_REALS)):
        assert_near(lse[:, n], expected[:, n, :, 0], 20 * np.finfo(dtype).eps, f"function {n}")
        assert_near(dx[:, n], gradient[:, n], 20 * np.finfo(dtype).eps, f"derivative {n}")


@pytest.mark.parametrize("device", [None, shared_gpu])
def test_functions_of_integers(device):
    a, b = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-4, -1, 1, 3])).T
    q, k = (np.zeros((1, len(ON_INTEGERS), n, 1)) for n in (len(a), 1))
    with startile.Runtime(**{"cpu": 0, "devices": [device()]} if device else {"home": False}):
        _, lse = startile.attention(
            q, k, k, return_lse=True,
            score_mod=lambda s, _, h, i, j: by_head(ON_INTEGERS, h, a[i], b[i]),
        )  # fmt: skip
    assert_near(lse[0], torch.stack([f(a, b) for f in ON_INTEGERS]), 1e-7)


def test_extreme_scores(rt):
    x = np.float32([-200, -80, 0, 1e-20, 80, 200, np.inf, np.nan])
    for f in (np.exp, np.log, np.log1p, np.tanh, special.expit, special.erf):
        ones = np.ones((1, 1), np.float32)
        _, lse = startile.attention(
            x[:, None], ones, ones, return_lse=True,
            score_mod=lambda s, *_, f=f: np.clip(f(s), -1e38, 1e38),
        )  # fmt: skip
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(lse, np.clip(f(x), -1e38, 1e38), 1e-5, 3e-7, err_msg=str(f))


def test_rows(rt):
    a, b = torch.randn(2, 33, 5, dtype=torch.float64, generator=torch.manual_seed(0))
    chosen, inputs = torch.randint(33, (33, 3)), [*map(leaf, random_qkv())]
    pairs = [
        (lambda i, j: torch.dot(a[i], b[j]) + a[i] @ b[j], 2 * a @ b.T),
        (
            lambda i, j: a[i][1] * b[j, -1] + a[i, 1:3].sum(),
            a[:, 1:2] * b[:, -1] + a[:, 1:3].sum(1)[:, None],
        ),
        (
            lambda i, j: (a[i] - b[j]).abs().max() + (a[:, 0][j] * b[0]).mean(),
            (a[:, None] - b).abs().amax(-1) + a[:, 0] * b[0].mean(),
        ),
        (
            lambda i, j: (chosen[i] == j.unsqueeze(-1)).any(dim=-1),
            (chosen[:, None] == torch.arange(33)[:, None]).any(-1),
        ),
        (
            lambda i, j: a[i].max(-1).values + b[j].min(dim=0)[1] + b[j].argmax(),
            a.amax(1)[:, None] + b.argmin(1) + b.argmax(1),
        ),
        (
            lambda i, j: functional.embedding(j, a)[2] + divmod(j, 3)[1],
            a[:, 2] + torch.arange(33) % 3,
        ),
        (lambda i, j: a[chosen[j], 0].sum() * b[..., 2][i], a[chosen, 0].sum(1) * b[:, 2:3]),
    ]
    for f, bias in pairs:
        found = startile.attention(*inputs, score_mod=lambda s, _, h, i, j, f=f: s + f(i, j))
        assert_near(found, dense(*inputs, lambda s, *_, bias=bias: s + bias)[0], 1e-12)


def test_tied_maxima_share_the_gradient(rt):
    table, inputs = leaf(np.array([[0.0, 0.0, 0.0, -1.0]] * 33)), [*map(leaf, random_qkv())]
    found = startile.attention(*inputs, score_mod=lambda s, b, h, i, j: s + table[j].amax())
    expected = dense(*inputs, lambda s, *_: s + table.amax(-1))[0]
    assert_near(*(torch.autograd.grad(x.sum(), table)[0] for x in (found, expected)), 1e-11)


@pytest.mark.parametrize("dtype", ["i4", "intp", int, np.int16])
def test_numpys_names_for_a_cast(rt, dtype):
    inputs = random_qkv()
    found = startile.attention(*inputs, score_mod=lambda s, b, h, i, j: s + (j / 4).astype(dtype))
    assert_near(found, startile.attention(*inputs, bias=np.arange(33.0) // 4), 1e-6)


TABLE = np.linspace(0, 3, 33)


class Shared:
    table = TABLE

    def __call__(self, score, b, h, i, j):
        return score + self.table[j]


def global_table(score, b, h, i, j):
    return score + TABLE[j]


@dataclasses.dataclass(frozen=True, slots=True)
class Bias:
    table: np.ndarray

    def __call__(self, score, b, h, i, j):
        return score + self.at(j)

    def at(self, j):
        return self.table[j]


def test_arrays_are_found_wherever_a_function_keeps_them(rt):
    inputs, nested = random_qkv(), types.SimpleNamespace(parts={"a": [TABLE]})
    handle, small = rt.register(TABLE), np.arange(33, dtype=np.int8)
    expected = startile.attention(*inputs, bias=TABLE)
    for function in [
        global_table,
        Bias(TABLE),
        Bias(TABLE).__call__,
        Shared(),
        lambda s, b, h, i, j: s + (np.take(TABLE, j) + TABLE.T.take(j)) / 2,
        functools.partial(lambda s, b, h, i, j, table: s + table[j], table=TABLE),
        lambda s, b, h, i, j, table=TABLE: s + table[j],
        lambda *given: global_table(*given),
        lambda s, b, h, i, j: s + nested.parts["a"][0][j],
        lambda s, b, h, i, j: s + (2 * TABLE)[::-1][-1 - j] / 2 + TABLE[0],
        lambda s, b, h, i, j: s + handle[j],
        lambda s, b, h, i, j: s + small[j] * (3 / (len(small) - 1)),
    ]:
        assert_near(startile.attention(*inputs, score_mod=function), expected, 1e-6)
    assert type(nested.parts["a"][0]) is type(TABLE) is np.ndarray


def test_only_a_new_structure_is_compiled(rt, monkeypatch):
    def attend(length, table, factor, window, is_edited=False):
        def score_mod(score, b, h, i, j):
            return (score - table[j] if is_edited else score + table[j]) * factor + 0 * b * h

        q, k, v = random_qkv(queries=length)
        found = startile.attention(
            q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: abs(i - j) <= window
        )
        bias = table[:length] * factor * (-1 if is_edited else 1)
        options = {"bias": bias, "scale": factor / 8**0.5, "window": (window, window)}
        assert_near(found, startile.attention(q, k, v, **options), 1e-5)

    attend(40, table := np.linspace(0, 1, 700), 1.5, 3)
    compiled, compile_ = [], jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda *code: compiled.append(1) or compile_(*code))
    for arguments in [
        (40, table, 0.5, 3),
        (40, table, 0.5, 9),
        (600, table, 0.5, 200),
        (41, table[:50], 2.0, 1),
    ]:
        attend(*arguments)
        table **= 2
        attend(*arguments)
    assert not compiled
    attend(40, table, 0.5, 3, is_edited=True)
    assert len(compiled) == 1


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


SQUARE, LONG = torch.zeros(4, 4), torch.zeros(4, 300)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "score_mod calls lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), "calls cumsum"),
        (lambda s, b, h, i, j: np.add.reduce(s), "calls add.reduce"),
        (lambda s, b, h, i, j: np.sort(s), "calls sort"),
        (lambda s, b, h, i, j: s if i > j else -s, "control flow"),
        (lambda s, b, h, i, j: max(s, 0), "control flow"),
        (lambda s, b, h, i, j: math.tanh(s), "Python number"),
        (lambda s, b, h, i, j: s + [1, 2][h], "Python number"),
        (lambda s, b, h, i, j: s + np.ones(3)[h], "made before the call"),
        (lambda s, b, h, i, j: s & 1, "not floats"),
        (lambda s, b, h, i, j: torch.tanh(s, out=SQUARE), "tanh with out="),
        (lambda s, b, h, i, j: functional.gelu(s, approximate="x"), "gelu in a way.*'x'"),
        (lambda s, b, h, i, j: s + SQUARE, r"shape \(4, 4\)"),
        (lambda s, b, h, i, j: s + LONG[h].sum(), "row of up to 256"),
        (lambda s, b, h, i, j: s + SQUARE[h], "row of 4"),
        (lambda s, b, h, i, j: s + SQUARE[h, s], "bool or a float"),
        (lambda s, b, h, i, j: s + SQUARE[h, h, h], "3 indices"),
        (lambda s, b, h, i, j: (SQUARE[h] + LONG[h, :3]).sum(), "rows of the lengths"),
        (lambda s, b, h, i, j: s + SQUARE.cfloat()[h, h], "complex64"),
        (lambda s, b, h, i, j: s.to(torch.complex64), "casts to torch.complex64"),
        (lambda s, b, h, i, j: functional.embedding(h, SQUARE, padding_idx=0), "padding_idx"),
        (lambda s, b, h, i, j: SQUARE[h].__setitem__(0, s), "assigns to an item"),
        (lambda s, b, h, i, j: s + 2**70, "64 bits"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), "autograd.Function"),
        (lambda s, b, h, i, j: sum([s] * 5000), "over 4,096 operations"),
        (lambda s, b, h, i, j: None, "must return one value"),
        (3, "must be a function"),
    ],
)
def test_a_bad_function_is_refused_by_name(rt, score_mod, message):
    with pytest.raises(startile.StartileError, match=message):
        startile.attention(*random_qkv(), score_mod=score_mod)
    assert not rt.trace.tasks


def test_a_mask_must_be_boolean(rt):
    with pytest.raises(startile.ArgumentTypeError, match="mask_mod must return a boolean"):
        startile.attention(*random_qkv(), mask_mod=lambda b, h, i, j: i - j)


REVERSED = TABLE[::-1]


@pytest.mark.parametrize(
    "other_use",
    [
        lambda j: TABLE[5],
        lambda j: np.linalg.norm(TABLE),
        lambda j: np.einsum("i,i", TABLE, TABLE),
        lambda j: np.asarray(TABLE).sum(),
        lambda j: TABLE.tolist()[3],
        lambda j: sum(TABLE),
        lambda j: REVERSED[j],
    ],
)
def test_a_gradient_that_would_be_partial_is_refused(rt, other_use):
    out, vjp = startile.attention_vjp(
        *random_qkv(), score_mod=lambda s, b, h, i, j: s + TABLE[j] * other_use(j)
    )
    with pytest.raises(startile.UnsupportedError, match="also computed with in NumPy"):
        vjp(out, captured=[TABLE])
    with pytest.raises(startile.ArgumentError, match="not an array of floats that the functions"):
        vjp(out, captured=[TABLE.copy()])
