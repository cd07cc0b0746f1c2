"""`attention`: check a call, give its arrays handles, submit its tasks, and return the result."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from startile._arrays import as_kind_of, as_operand, in_native_order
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

# The CPU multiplies in float32 or wider, which is within what each of these allows.
_PRECISIONS = ("auto", "float32", "tf32", "float16", "bfloat16")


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
            needs it when Q and K differ in length.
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
        "dropout": None if isinstance(dropout, int | float) and dropout == 0 else dropout,
    }  # fmt: skip
    for name, value in unsupported.items():
        if value is not None:
            raise UnsupportedError(f"attention's option {name} is not supported in this version")
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ArgumentError(f"precision={precision!r} is not one of {', '.join(_PRECISIONS)}")
    wants_lse = flag("return_lse", return_lse)

    call = Call(
        q, k, v, out, runtime, on,
        causal=causal, scale=scale, q_offset=q_offset, layout=layout, tile=tile, fuse=fuse,
    )  # fmt: skip
    result, lse = call.run()
    result = as_kind_of(q, result) if out is None else out
    return (result, as_kind_of(q, lse)) if wants_lse else result


class Call:
    """An attention call that has passed every check, and is planned but not started."""

    def __init__(
        self, q: Any, k: Any, v: Any, out: Any, runtime: Any, on: Any = None, **options: Any
    ) -> None:
        named = {"q": q, "k": k, "v": v}
        self._inputs = [in_native_order(as_operand(name, x)) for name, x in named.items()]
        self._options = Options.parse(*self._inputs, **options)
        self._shape = (*self._inputs[0].shape[:-1], self._options.value_size)
        self._out = None if out is None else as_operand("out", out)
        if self._out is not None and (self._out.shape, self._out.dtype) != (
            self._shape,
            self._options.dtype,
        ):
            raise ArgumentError(
                f"out is {self._out.dtype} {self._out.shape}, "
                f"and the result is {self._options.dtype} {self._shape}"
            )
        self._runtime = _runtime_of([*self._inputs, self._out], runtime)
        device = self._runtime.devices[0]
        if on is not None and (not isinstance(on, str) or on != device.kind):
            raise ArgumentError(f"on={on!r}, but this runtime's workers are all {device.kind!r}")
        self.plan = plan(self._options, device.workers, device.flops_per_second)

    def run(self) -> tuple[np.ndarray | Handle, np.ndarray | Handle]:
        """The output and the lse."""
        runtime, dtype = self._runtime, self._options.dtype
        empty = runtime.empty if isinstance(self._inputs[0], Handle) else np.empty
        out = empty(self._shape, dtype) if self._out is None else self._out
        lse = empty(self._shape[:-1], state_dtype(dtype))

        operands, lent = [*self._inputs, out, lse], []
        try:
            handles = []
            for operand in operands:
                if not isinstance(operand, Handle):
                    lent.append(operand := runtime.register(operand))
                handles.append(operand)
            self._submit(handles, wait=bool(lent))
        except KeyboardInterrupt:
            runtime.cancel()
            raise
        finally:
            for handle in lent:
                handle.discard()
        return out, lse

    def _submit(self, handles: list[Handle], wait: bool) -> None:
        *inputs, out, lse = handles
        if self._out is not None:
            for name, handle in zip("qkv", inputs, strict=True):
                if out.overlaps(handle):
                    raise ArgumentError(f"out overlaps {name}: give the result memory of its own")
        for handle in inputs:
            handle.check("r")
        out.check("w")

        inline = wait and self.plan.is_one_task
        submit = self._runtime.run if inline else self._runtime.submit
        Graph.of(self._options, submit, *handles).submit_all(self.plan)
        if wait and not inline:
            with lse.acquire("r"):  # Every task leads to one that writes both `out` and `lse`.
                pass


def _runtime_of(operands: list[Any], runtime: Any) -> Runtime:
    if runtime is not None and not isinstance(runtime, Runtime):
        raise ArgumentTypeError(f"runtime must be a Runtime, not {runtime!r}")
    owners = {x.runtime for x in operands if isinstance(x, Handle)}
    if runtime is not None:
        owners.add(runtime)
    if len(owners) > 1:
        raise ArgumentError("a handle belongs to another runtime: one call uses one runtime")
    return owners.pop() if owners else get_runtime()
