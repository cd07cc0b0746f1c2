"""Whole attention calls drawn from a seed, and arrays in awkward or guarded memory."""

import contextlib
import ctypes
import math
import mmap
import random
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import startile
from oracle import DTYPES, assert_accurate, assert_gradients_accurate, places

OPTIONS = (
    "causal", "scale", "window", "mask", "bias", "kv_lens", "page_table", "softcap", "alibi",
    "sinks", "dilation", "dropout",
)  # fmt: skip
LAYOUTS = ("bhld", "blhd", "thd")
OPERANDS = ("q", "k", "v", "dout", "mask", "bias", "sinks")
"""The arguments that may be handles."""


@dataclass(frozen=True)
class Call:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    dout: np.ndarray
    meaning: dict
    """The options that decide the answer."""
    how: dict
    """`tile` and `fuse`."""
    handles: frozenset = frozenset()
    """The operands to pass as handles."""
    drawn_from: int | None = None

    @property
    def qkv(self):
        return self.q, self.k, self.v

    @property
    def operands(self):
        named = vars(self) | self.meaning
        return {name: named[name] for name in OPERANDS if named.get(name) is not None}

    def changed(self, **changes):
        """The same call with other fields or meaning options."""
        fields = {name: changes.pop(name) for name in vars(self) if name in changes}
        return replace(self, **{"meaning": self.meaning | changes} | fields)

    def mapped(self, function):
        """The same call with `function` applied to each operand."""
        return self.changed(**{name: function(x) for name, x in self.operands.items()})

    def arguments(self, rt):
        """(dout, keyword arguments)."""
        operands = {n: rt.register(x) if n in self.handles else x for n, x in self.operands.items()}
        dout = operands.pop("dout")
        return dout, self.meaning | self.how | operands | {"runtime": rt, "return_lse": True}

    def forward(self, rt):
        """(out, lse) as arrays."""
        return tuple(map(read, startile.attention(**self.arguments(rt)[1])))

    def draw_dlse(self):
        dtype = np.float64 if self.q.dtype == np.float64 else np.float32
        return np.random.default_rng(0).standard_normal(self.dout.shape[:-1]).astype(dtype)

    def backward(self, rt, dlse=None):
        """(out, lse, gradients). `dlse` is a handle if `dout` is."""
        dout, arguments = self.arguments(rt)
        results, vjp = startile.attention_vjp(**arguments)
        if dlse is not None and "dout" in self.handles:
            dlse = rt.register(dlse)
        return *map(read, results), vjp(dout, dlse)

    def __repr__(self):
        named = dict(zip("qkv", self.qkv, strict=True)) | self.meaning | self.how
        texts = (
            f"{name}={x.dtype}{list(x.shape)}" if name in self.operands else f"{name}={x}"
            for name, x in named.items()
        )
        return f"Call {self.drawn_from}: {', '.join(texts)}, handles={sorted(self.handles)}"


def read(x):
    return x.read() if isinstance(x, startile.Handle) else x


@contextlib.contextmanager
def _naming(call):
    try:
        yield
    except Exception as error:
        error.add_note(repr(call))
        raise


def check_forward(rt, call):
    with _naming(call):
        assert_accurate(*call.forward(rt), *call.qkv, **call.meaning)


def check_backward(rt, call):
    """Every third call drawn gives the lse a gradient too."""
    with _naming(call):
        dlse = call.draw_dlse() if (call.drawn_from or 0) % 3 == 1 else None
        out, lse, gradients = call.backward(rt, dlse)
        assert_accurate(out, lse, *call.qkv, **call.meaning)
        assert_gradients_accurate(gradients, call.dout, *call.qkv, dlse=dlse, **call.meaning)


def check(rt, call):
    """Both entry points, since they may choose different kernels."""
    check_forward(rt, call)
    check_backward(rt, call)


def assert_matches_finite_differences(gradients, call, attend):
    """Along random directions in each float64 input. `attend` gives a call's output."""
    rng, step = np.random.default_rng(0), 1e-6
    for name in sorted(call.operands.keys() - {"dout", "mask"}):
        x, gradient = call.operands[name], read(gradients[f"d{name}"])
        for direction in rng.standard_normal((2, *x.shape)):
            above, below = (
                attend(call.changed(**{name: x + h * direction})) for h in (step, -step)
            )
            slope = ((above - below) * call.dout).sum() / (2 * step)
            np.testing.assert_allclose(
                (gradient * direction).sum(), slope, 1e-6, 1e-6, err_msg=name
            )


def random_call(seed, *, dtype=None, longest=40, options=None, layout=None, decode=None, fuse=None):
    """A valid call with up to `longest` queries and keys a sequence. What is None is drawn.

    `options` names those of OPTIONS to use. `decode` asks for at most 8 queries a key head.
    Slots of K and V that belong to no sequence hold NaN.
    """
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    dtype = np.dtype(draw.choice(DTYPES) if dtype is None else dtype)
    layout = layout or draw.choice(LAYOUTS)
    decode = draw.random() < 0.3 if decode is None else decode
    if options is None:
        share = draw.choice([0.15, 0.3, 0.6])
        options = [name for name in OPTIONS if draw.random() < share]

    def length(most):
        edges = [n + d for n in (8, 16, 32, 64, 96, 128, 192, 256, 384) for d in (-1, 0, 1)]
        edge = draw.choice([1, *(n for n in edges if n <= most)])
        return edge if draw.random() < 0.25 else draw.randint(1, most)

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    def integers(values):
        kind = draw.choice([list, np.int32, np.int64])
        return np.asarray(values).tolist() if kind is list else np.array(values, kind)

    most = 3 if longest <= 100 else 2
    batch, kv_heads, group = draw.randint(1, most), draw.randint(1, most), draw.randint(1, most + 1)
    heads = kv_heads * group
    size, value_size = (draw.choice([draw.randint(1, 21)] * 4 + [32, 64]) for _ in range(2))
    most_queries = 8 // group if decode else longest
    if layout == "thd":
        queries, keys = (
            [length(n) * (draw.random() < 0.85) for _ in range(batch)]
            for n in (most_queries, longest)
        )
    else:
        queries, keys = [length(most_queries)] * batch, [length(longest)] * batch
    if not decode and draw.random() < 0.3:
        keys = queries

    def array(lengths, heads, size):
        if layout == "thd":
            return normal(sum(lengths) + spare, heads, size)
        axes = (heads, lengths[0]) if layout == "bhld" else (lengths[0], heads)
        return normal(batch, *axes, size)

    spare, meaning, width = draw.choice([0, 0, 3]), {"layout": layout}, max(keys)
    q, dout = array(queries, heads, size), array(queries, heads, value_size)
    k, v = array(keys, kv_heads, size), array(keys, kv_heads, value_size)
    if layout == "thd":
        cu_q, cu_k = (integers(np.cumsum([0, *lengths])) for lengths in (queries, keys))
        meaning["cu_seqlens"] = cu_q, None if "page_table" in options else cu_k
    if "kv_lens" in options:
        keys = [draw.choice([0, n, *(draw.randint(0, n) for _ in range(6))]) for n in keys]
    if "kv_lens" in options or "page_table" in options:
        meaning["kv_lens"] = integers(keys)
    if "page_table" in options:
        page = draw.choice([1, 3, 7, 16, 16, 48])
        entries = -(-width // page) + draw.randint(not width, 1)
        pages, width = batch * entries + 1, entries * page
        k, v = normal(pages, kv_heads, page, size), normal(pages, kv_heads, page, value_size)
        in_order, shared = np.arange(pages), rng.integers(0, pages, pages)
        order = draw.choice([in_order, shared, rng.permutation(pages)])
        used = np.arange(entries) * page < np.array(keys)[:, None]
        meaning["page_table"] = integers(np.where(used, order[1:].reshape(batch, entries), -1))
    unused = ~slots_in_use(q, k, meaning)
    k[unused], v[unused] = np.nan, np.nan

    scores = (batch, heads, max(queries), width)
    meaning |= _score_options(draw, rng, options, scores, dtype)
    positional = {"causal", "window", "alibi", "dilation"} & set(options)
    if (positional and keys != queries) or draw.random() < 0.2:
        offsets = [draw.randint(-n // 2 - 1, m + 1) for n, m in zip(queries, keys, strict=True)]
        choices = ["top_left", "bottom_right", "bottom_right", offsets[0], integers(offsets)]
        meaning["q_offset"] = draw.choice(choices)

    tile = tuple(draw.randint(n // 5 + 1, n + 2) for n in scores[2:])
    how = {"tile": draw.choice([None, tile]), "fuse": draw.random() < 0.6 if fuse is None else fuse}
    share = draw.choice([0, 0, 0.5, 1])
    handles = frozenset(name for name in OPERANDS if draw.random() < share)
    call = Call(q, k, v, dout, meaning, how, handles, seed)
    return call.mapped(lambda x: draw.choice(STRIDINGS)(x)) if draw.random() < 0.5 else call


def smooth_call(seed):
    """A small float64 call for finite differences, every third one with all the options."""
    call = random_call(seed, dtype=np.float64, longest=12, options=None if seed % 3 else OPTIONS)
    if (bias := call.meaning.get("bias")) is None:
        return call
    return call.changed(bias=np.where(bias < -1e30, -np.inf, bias))  # It would swallow a step.


def _score_options(draw, rng, options, scores, dtype):
    batch, heads, _, keys = scores

    def broadcastable():
        return tuple(n if draw.random() < 0.7 else 1 for n in scores)[
            draw.choice([0, 0, 1, 2, 3]) :
        ]

    def pattern(shape, share):
        """Scattered, or in blocks so that whole tiles go."""
        side = draw.choice([1, 1, keys // 3 + 1])
        rows = (
            np.arange(n) // (side if axis > -3 else 1) for axis, n in enumerate(shape, -len(shape))
        )
        return (rng.random(shape) < share)[np.ix_(*rows)]

    def bias():
        values = rng.standard_normal(broadcastable()).astype(dtype)
        if draw.random() < 0.5:
            values[pattern(values.shape, 0.3)] = -np.inf
        if draw.random() < 0.2 and dtype != np.float16:  # Its plain formula would excuse anything.
            values[pattern(values.shape, 0.1)] = ml_dtypes.finfo(dtype).min
        return values

    def sinks():
        values = np.where(rng.random(heads) < 0.15, -np.inf, 1 + 2 * rng.standard_normal(heads))
        return values.astype(dtype)

    def reach():
        return draw.choice([None, 0, draw.randint(0, 5), *[draw.randint(0, keys)] * 3])

    def dilation():
        segments = (draw.randint(1, keys + 4) for _ in range(draw.randint(1, 3)))
        return [(w, draw.randint(1, min(w, 4))) for w in segments]

    drawers = {
        "causal": lambda: True,
        "scale": lambda: draw.choice([0.0, -0.4, 0.1, 0.75]),
        "window": lambda: (reach(), reach()),
        "mask": lambda: pattern(broadcastable(), draw.choice([0.3, 0.7, 0.9])),
        "bias": bias,
        "softcap": lambda: draw.choice([0.5, 2, 50.0]),
        "alibi": lambda: rng.integers(1, 64, draw.choice([(heads,), (batch, heads)])) / 256,
        "sinks": sinks,
        "dilation": dilation,
        "dropout": lambda: draw.choice([0.1, 0.5, 0.75]),
    }
    drawn = {name: drawer() for name, drawer in drawers.items() if name in options}
    return drawn | ({"seed": draw.getrandbits(64)} if "dropout" in drawn else {})


def slots_in_use(q, k, meaning):
    """Which rows of K and V belong to a sequence, shaped like them less the last axis."""
    placing = {n: meaning.get(n) for n in ("layout", "kv_lens", "cu_seqlens", "page_table")}
    used = np.zeros(k.shape[:-1], bool)
    for _, keys in places(q, k, **placing):
        used[keys] = True
    return used


def _unaligned(x):
    shifted = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


STRIDINGS = [
    np.ascontiguousarray,
    np.asfortranarray,
    _unaligned,
    lambda x: np.ascontiguousarray(x.mT).mT if x.ndim > 1 else x,
    lambda x: x.repeat(2, axis=-1)[..., ::2],
    lambda x: np.flip(np.flip(x).copy()),
]


def fenced(shape, dtype, at_end, transposed):
    """Zeros that touch, at one end, a page which faults on any access."""
    page, nbytes = mmap.PAGESIZE, math.prod(shape) * np.dtype(dtype).itemsize
    inside = -(-nbytes // page)
    memory = _pages(inside + 2)
    _protect(memory, [0, inside + 1])
    start = page + (inside * page - nbytes) * at_end
    flat = memory.reshape(-1)[start : start + nbytes].view(dtype)
    return flat.reshape(shape, order="F" if transposed else "C")


def sealed(x, readable):
    """A copy of `x` with each row at the end of its own page, which faults unless `readable`."""
    memory = _pages(readable.size + 1)
    rows = memory[:-1].view(x.dtype)[:, -x.shape[-1] :].reshape(x.shape, copy=False)
    rows[...] = x
    _protect(memory, [*np.flatnonzero(~readable), -1])
    return rows


def _pages(count):
    return np.frombuffer(mmap.mmap(-1, count * mmap.PAGESIZE), np.uint8).reshape(count, -1)


def _protect(memory, pages):
    mprotect = ctypes.CDLL(None).mprotect
    for page in pages:
        assert mprotect(ctypes.c_void_p(memory[page].ctypes.data), mmap.PAGESIZE, 0) == 0
