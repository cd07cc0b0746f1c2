"""`attention`: its signature, and results of the kind that came in."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from startile._io.arrays import Data, as_kind_of, copy_of, mark_written
from startile._io.pytorch import (
    draw_seed,
    is_being_compiled,
    is_traced,
    is_unobserved,
    lacks_seed,
    needs_autograd,
    profiled,
    runtime_behind_backward,
    uncompiled,
)
from startile._mods.tracing import trace_mods
from startile._ops.call import Call, refuse_unknown
from startile._ops.forward import forward
from startile.codelets.options.attention import flag
from startile.kernels.tile import LSE
from startile.runtime import Handle, Runtime
from startile.runtime.data.arrays import is_tensor

F = TypeVar("F", bound=Callable[..., Any])


def _attention(
    q: Any, k: Any, v: Any, *, return_lse: Any = False, out: Any = None, **options: Any
) -> Any:
    if options and not KEYWORDS.issuperset(options):
        refuse_unknown(options, KEYWORDS)
    return attend(q, k, v, options, None, return_lse, out)


def attend(
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    label: str | None = None,
    return_lse: Any = False,
    out: Any = None,
) -> Any:
    """`attention`, as the adapters call it. It may add to `options`.

    `label` names the call's tasks. Unlike a `Runtime.label` block, it can be compiled.
    """
    wants_lse = return_lse is not False and flag("return_lse", return_lse)
    if "score_mod" in options or "mask_mod" in options:
        trace_mods(q, options)
    given = (q, k, v, out, *options.values())
    if is_unobserved(*given):
        return attend_unobserved(q, k, v, options, label, wants_lse, out)
    if is_traced(*given) or needs_autograd(*given):
        from startile.torch._operator import attend_as_operator

        return attend_as_operator(q, k, v, options, label, wants_lse, out)
    if is_being_compiled():
        return uncompiled(attend)(q, k, v, options, label, wants_lse, out)
    if is_tensor(q) and options.get("runtime") is None:
        options["runtime"] = runtime_behind_backward()
    with profiled("attention"):
        return attend_unobserved(q, k, v, options, label, wants_lse, out)


def attend_unobserved(
    q: Any, k: Any, v: Any, options: dict[str, Any], label: str | None, wants_lse: bool, out: Any
) -> Any:
    """`attend`, with its tasks run on the arrays' own memory, where PyTorch cannot see them."""
    if "dropout" in options:
        seed_from_torch(q, options)
    if out is None:
        result, stats = forward(q, k, v, options, label)
    else:
        result, stats = call_for(q, k, v, out, options).forward(out)
    return as_returned(q, out, result, stats if wants_lse else None)


def _done_by(implementation: Callable[..., Any]) -> Callable[[F], F]:
    """For a function that only declares the options, so that those not given cost nothing."""

    def replace(declared: F) -> F:
        return cast(F, functools.wraps(declared)(implementation))

    return replace


@_done_by(_attention)
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    q_offset: Any = None,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    bias: Any = None,
    kv_lens: Any = None,
    cu_seqlens: tuple[Any, Any] | None = None,
    page_table: Any = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dilation: Sequence[tuple[int, int]] | None = None,
    dropout: float = 0.0,
    seed: int | Handle | None = None,
    layout: str = "bhld",
    return_lse: bool = False,
    out: Any = None,
    tile: tuple[int, int] | None = None,
    fuse: bool | str = "auto",
    on: str | None = None,
    precision: str = "auto",
    tolerance: float | None = None,
    runtime: Runtime | None = None,
) -> Any:
    """softmax(scale * q k^T) v, as tasks on a runtime.

    Takes NumPy, CuPy or Dask arrays, PyTorch tensors or handles, and returns the kind that `q` is.
    With handles alone it only submits, and on a GPU's arrays it follows their current stream.
    Otherwise it waits. Tensors that require gradients get them.

    Query i stands at position p = i + q_offset, and j is a key's index. Scores pass through scale,
    softcap, `score_mod`, ALiBi and bias, masks, softmax with sinks, and dropout. All restrictions
    intersect, and a query that sees no key gives zeros.

    Args:
        q, k, v: of one dtype: float64, float32, float16 or bfloat16. Any strides. K and V may have
            fewer heads than Q, and V another head size.
        causal: keeps j <= p.
        scale: by default 1 / sqrt(head size).
        q_offset: an integer, one for each sequence, "top_left" or "bottom_right". Needed where
            positions matter and a sequence has more or fewer keys than queries.
        window: (left, right) keeps p - left <= j <= p + right. None is open.
        mask: boolean, True to keep. Broadcasts to (batch, heads, queries, keys).
        bias: added to the scores, and broadcasts likewise. -inf hides a key.
        kv_lens: how many keys of each sequence are valid. The rest are never read.
        cu_seqlens: (cu_q, cu_k), the cumulative lengths of the sequences in layout "thd".
        page_table: (batch, pages) indices into K and V, which are then (pages, heads, page size,
            size). Needs `kv_lens`. It, `kv_lens` and `q_offset` may be handles, which tasks read
            when they run.
        softcap: scores become softcap * tanh(score / softcap).
        alibi: slopes, (heads,) or (batch, heads). Adds -slope * |p - j|.
        sinks: (heads,) logits that join the softmax's denominator and have no value.
        score_mod: a function of (score, batch, head, p, j) that returns the new score, as in
            PyTorch's FlexAttention. It is traced and compiled, and may index arrays.
        mask_mod: likewise, a function of (batch, head, p, j) that returns True to keep.
        dilation: LongNet's patterns, as (segment, rate).
        dropout, seed: which weights drop depends only on (seed, batch, head, i, j). By default
            each call draws a new seed. That follows `torch.manual_seed` if `q` is a tensor. A
            captured graph reads a seed from a handle in each run.
        layout: "bhld" is (batch, heads, length, size), "blhd" (batch, length, heads, size), and
            "thd" (tokens, heads, size).
        return_lse: also return each query's log-sum-exp, shaped like the output less its last axis.
        out: an array or handle to write and return.
        tile: (queries, keys) in a tile.
        fuse: False runs `qk`, `softmax` and `pv` as separate tasks.
        on: a kind of device, or None for any.
        precision: the narrowest type that products may use. "auto" is that of the inputs.
        tolerance: the relative L2 error to accept in the output. A photonic device runs only with
            it, or with `on="photonic"`.
        runtime: by default that of the handles, else `get_runtime()`.
    """


KEYWORDS = frozenset(inspect.signature(attention).parameters)


def seed_from_torch(q: Any, options: dict[str, Any]) -> None:
    """On tensors, dropout without a seed follows `torch.manual_seed`."""
    if is_tensor(q) and lacks_seed(options):
        options["seed"] = int(draw_seed())


def call_for(q: Any, k: Any, v: Any, out: Any, options: dict[str, Any]) -> Call:
    """The checked call. If `out` is a handle, its runtime is the default."""
    if isinstance(out, Handle) and options.get("runtime") is None:
        options = options | {"runtime": out.runtime}
    return Call(q, k, v, **options)


def as_returned(q: Any, out: Any, result: Data, stats: Data | None) -> Any:
    """The output, and the lse if there are `stats`, as the kind of array that `q` is."""
    output = as_kind_of(q, result) if out is None else mark_written(out)
    return output if stats is None else (output, as_kind_of(q, copy_of(stats, (..., LSE))))
