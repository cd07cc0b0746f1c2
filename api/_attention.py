"""`attention`: check a call, give its arrays handles, submit its tasks, and return the result."""

import difflib
import functools
import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from startile._arrays import as_kind_of, as_operand, in_native_order, mark_written
from startile.codelets.graph import Graph
from startile.codelets.options import Options, flag
from startile.codelets.plan import plan
from startile.kernels.tile import state_dtype
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Handle,
    Runtime,
    UnsupportedError,
    get_runtime,
)

P = ParamSpec("P")
R = TypeVar("R")

_PRECISIONS = ("auto", "float64", "float32", "tf32", "float16", "bfloat16")


def _naming_unknown_options(function: Callable[P, R]) -> Callable[P, R]:
    known = inspect.signature(function).parameters.keys()

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() - known:
            hints = [f": did you mean {m!r}?" for m in difflib.get_close_matches(name, known, n=1)]
            raise ArgumentTypeError(f"{function.__name__} has no option {name!r}{''.join(hints)}")
        return function(*args, **kwargs)

    return checked


@_naming_unknown_options
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    q_offset: Any = None,
    window: None = None,
    mask: None = None,
    bias: None = None,
    kv_lens: None = None,
    cu_seqlens: None = None,
    page_table: None = None,
    softcap: None = None,
    alibi: None = None,
    sinks: None = None,
    dilation: None = None,
    dropout: float = 0.0,
    seed: None = None,
    layout: str = "bhld",
    return_lse: bool = False,
    out: Any = None,
    tile: tuple[int, int] | None = None,
    fuse: bool | str = "auto",
    on: str | None = None,
    precision: str = "auto",
    tolerance: None = None,
    runtime: Runtime | None = None,
) -> Any:
    """softmax(scale * q k^T) v, as tasks on a runtime.

    Takes NumPy arrays, PyTorch tensors or handles, and returns the kind that `q` is. With handles
    alone it only submits. Otherwise it waits.

    Args:
        q, k, v: of one dtype: float64, float32, float16 or bfloat16. Any strides. K and V may have
            fewer heads than Q, and V another head size.
        causal: query i sees the keys j <= i + q_offset. A query that sees none gives zeros.
        scale: by default 1 / sqrt(head size).
        q_offset: an integer, one for each sequence, "top_left" or "bottom_right". Causal attention
            needs it when Q and K differ in length. Without `causal`, positions do not matter.
        layout: "bhld" is (batch, heads, length, size), and "blhd" (batch, length, heads, size).
        return_lse: also return each query's log-sum-exp, shaped like the output less its last axis.
        out: an array or handle to write and return.
        tile: (queries, keys) in a tile.
        fuse: False runs `qk`, `softmax` and `pv` as separate tasks. Otherwise they are `flash`.
        on: "cpu", or None for any device.
        precision: the narrowest type that products may use.
        runtime: by default that of the handles, else `get_runtime()`.

    The other options take only their defaults in this version.
    """
    unsupported = {
        "window": window, "mask": mask, "bias": bias, "kv_lens": kv_lens, "cu_seqlens": cu_seqlens,
        "page_table": page_table, "softcap": softcap, "alibi": alibi, "sinks": sinks,
        "dilation": dilation, "seed": seed, "tolerance": tolerance,
        "dropout": None if isinstance(dropout, Real) and dropout == 0 else dropout,
    }  # fmt: skip
    for name, value in unsupported.items():
        if value is not None:
            raise UnsupportedError(f"attention's option {name} is not supported in this version")
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ArgumentError(f"precision={precision!r} is not one of {', '.join(_PRECISIONS)}")
    wants_lse = flag("return_lse", return_lse)

    call = Call(
        q, k, v, _runtime_of([q, k, v, out], runtime), on,
        causal=causal, scale=scale, q_offset=q_offset, layout=layout, tile=tile, fuse=fuse,
    )  # fmt: skip
    if precision == "float64" and call.dtype != np.float64:
        raise UnsupportedError(f"precision='float64' needs float64 inputs, not {call.dtype}")
    result, lse = call.run(out)
    result = as_kind_of(q, result) if out is None else mark_written(out)
    return (result, as_kind_of(q, lse)) if wants_lse else result


class Call:
    """An attention call whose inputs and options have passed every check, planned but not run."""

    def __init__(
        self, q: Any, k: Any, v: Any, runtime: Runtime, on: Any = None, **options: Any
    ) -> None:
        named = {"q": q, "k": k, "v": v}
        self._inputs = [in_native_order(as_operand(name, x)) for name, x in named.items()]
        self._options = Options.parse(*self._inputs, **options)
        self.shape = (*self._inputs[0].shape[:-1], self._options.value_size)
        self.dtype = self._options.dtype
        self._runtime = runtime
        device = runtime.devices[0]
        if on is not None and (not isinstance(on, str) or on != device.kind):
            raise ArgumentError(f"on={on!r}, but this runtime's workers are all {device.kind!r}")
        self.plan = plan(self._options, device.workers, device.flops_per_second)

    def run(self, given_out: Any = None) -> tuple[np.ndarray | Handle, np.ndarray | Handle]:
        """The output and the lse."""
        runtime = self._runtime
        empty = runtime.empty if isinstance(self._inputs[0], Handle) else np.empty
        out = empty(self.shape, self.dtype) if given_out is None else as_operand("out", given_out)
        lse = empty(self.shape[:-1], state_dtype(self.dtype))
        handles, lent = [], []
        try:
            for operand in (*self._inputs, out, lse):
                if not isinstance(operand, Handle):
                    lent.append(operand := runtime.register(operand))
                handles.append(operand)
            for name, handle in zip("qkv", handles, strict=False):
                _check(name, handle, "r")
            if given_out is not None:
                self._check_out(*handles[:4])
            inline = bool(lent) and self.plan.is_one_task
            submit = runtime.run if inline else runtime.submit
            Graph.of(self._options, submit, *handles).submit_all(self.plan)
            if lent and not inline:
                handles[-1].wait()  # Every task leads to one that writes both `out` and `lse`.
        except KeyboardInterrupt:
            runtime.cancel()
            raise
        finally:
            for handle in lent:
                handle.discard()
        return out, lse

    def _check_out(self, q: Handle, k: Handle, v: Handle, out: Handle) -> None:
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            result = f"{self.dtype} {self.shape}"
            raise ArgumentError(f"out is {out.dtype} {out.shape}, and the result is {result}")
        for name, handle in (("q", q), ("k", k), ("v", v)):
            if out.overlaps(handle):
                raise ArgumentError(f"out overlaps {name}: give the result memory of its own")
        _check("out", out, "w")


def _check(name: str, handle: Handle, mode: str) -> None:
    try:
        handle.check(mode)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None


def _runtime_of(operands: list[Any], runtime: Any) -> Runtime:
    if runtime is not None and not isinstance(runtime, Runtime):
        raise ArgumentTypeError(f"runtime must be a Runtime, not {runtime!r}")
    owners = {x.runtime for x in operands if isinstance(x, Handle)}
    if runtime is not None:
        owners.add(runtime)
    if len(owners) > 1:
        raise ArgumentError("a handle belongs to another runtime: one call uses one runtime")
    return owners.pop() if owners else get_runtime()
