"""`attention_vjp` and `merge_attention_vjp`: results with their gradient functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from startile._functions.attention import KEYWORDS, as_returned, call_for, seed_from_torch
from startile._io.arrays import as_kind_of, copy_of
from startile._io.pytorch import (
    is_being_compiled,
    is_traced,
    profiled,
    uncompiled,
)
from startile._mods.tracing import trace_mods
from startile._ops.call import Gradients, refuse_unknown
from startile._ops.merge import Merge
from startile._ops.saved import SavedInputs
from startile.codelets.options.attention import flag
from startile.codelets.options.mods import CAPTURED
from startile.runtime import ArgumentError, ArgumentTypeError, Handle, Runtime, UnsupportedError
from startile.runtime.base.checks import shown
from startile.runtime.data.arrays import is_tensor

F = TypeVar("F", bound=Callable[..., Any])


def _never_traced(function: F) -> F:
    """Refuse PyTorch's tracers, which would keep the function's result as a constant. Its
    profiler gets a row for the function."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_being_compiled():
            return uncompiled(call)(*arguments, **options)
        given = _items([*arguments, *options.values()], levels=3)
        if is_traced(*(x for x in given if not (is_tensor(x) and x.is_meta))):  # Refused later.
            raise UnsupportedError(
                f"{function.__name__} cannot be traced or transformed by PyTorch, or take a "
                "tensor subclass: use attention and merge_attention under autograd"
            )
        with profiled(function.__name__):
            return function(*arguments, **options)

    return cast(F, call)


def _items(value: Any, levels: int) -> Iterator[Any]:
    """Flatten up to `levels` of nested lists or tuples."""
    if levels and isinstance(value, list | tuple):
        for item in value:
            yield from _items(item, levels - 1)
    else:
        yield value


@_never_traced
def attention_vjp(
    q: Any, k: Any, v: Any, *, return_lse: bool = False, out: Any = None, **options: Any
) -> tuple[Any, Callable[..., Gradients]]:
    """What `attention` returns for the same arguments, to rounding, and its gradient function.

    `vjp(dout, dlse=None)` gives the gradients of sum(out * dout) + sum(lse * dlse), as `dq`, `dk`,
    `dv`, `dbias` and `dsinks`. With `captured=[table]`, `dcaptured` lists those of some arrays that
    `score_mod` reads. It may be called any number of times. If an input has changed since, it
    either raises `StateError` or still gives the gradients of this call.
    """
    refuse_unknown(options, KEYWORDS)
    seed_from_torch(q, options)
    read_by_numpy = trace_mods(q, options)
    arrays = [x for name, x in options.items() if name.startswith(CAPTURED)]
    wants_lse, call = flag("return_lse", return_lse), call_for(q, k, v, out, options)
    result, stats = call.forward(out, for_backward=not call.repeats_forward)
    returned = as_returned(q, out, result, stats if wants_lse else None)

    saved = SavedInputs(call.runtime)
    call.inputs = {
        name: saved.save(name, x, call.parts_of(name)) for name, x in call.inputs.items()
    }
    if call.repeats_forward:
        result = stats = None
    if isinstance(stats, Handle):  # The returned lse is a view of it.
        stats = saved.save("the lse", stats)
    if result is not None:  # The output is the caller's to change.
        result = saved.save("the output", result) if isinstance(result, Handle) else copy_of(result)
    inputs = q, k, v, options.get("bias"), options.get("sinks")

    @_never_traced
    def vjp(dout: Any, dlse: Any = None, *, captured: Sequence[Any] = ()) -> Gradients:
        numbers = _numbers_of(captured, arrays, read_by_numpy)
        saved.check()
        found = call.backward(result, stats, dout, dlse, learned=(learned := sorted({*numbers})))
        rows = dict(zip(learned, found.dcaptured, strict=True))
        return Gradients.of(
            (
                None if x is None else as_kind_of(q, x, like)
                for x, like in zip(found, inputs, strict=True)
            ),
            (as_kind_of(q, rows[n]).reshape(arrays[n].shape) for n in numbers),
        )

    return returned, vjp


def _numbers_of(wanted: Any, arrays: list[Any], read_by_numpy: list[np.ndarray]) -> list[int]:
    """Where each of the wanted arrays is among those that a call has captured."""
    if not isinstance(wanted, list | tuple):
        raise ArgumentTypeError(f"captured must be a list of arrays, not {shown(wanted)}")
    places = {id(array): n for n, array in enumerate(arrays)}
    for n, array in enumerate(wanted):
        if is_tensor(array):
            raise UnsupportedError(
                "a captured tensor gets its gradient from autograd: call attention"
            )
        others = [*read_by_numpy, *(x for x in arrays if x is not array)]
        if isinstance(array, np.ndarray) and any(
            isinstance(x, np.ndarray) and np.shares_memory(x, array) for x in others
        ):
            raise UnsupportedError(
                f"captured[{n}] is also computed with in NumPy or read through a view, which its "
                "gradient would miss: index it with a traced value first, or capture the result"
            )
        if id(array) not in places or "float" not in array.dtype.name:
            raise ArgumentError(f"captured[{n}] is not an array of floats that the functions read")
    return [places[id(array)] for array in wanted]


@_never_traced
def merge_attention_vjp(
    parts: Sequence[tuple[Any, Any]], *, runtime: Runtime | None = None
) -> tuple[tuple[Any, Any], Callable[..., list[tuple[Any, Any]]]]:
    """What `merge_attention` returns, and its gradient function.

    `vjp(dout, dlse=None)` gives a (dout, dlse) for each part. Like that of `attention_vjp`, it
    never uses a part that has changed.
    """
    merge = Merge(parts, runtime)
    merged, saved = merge.forward(), SavedInputs(merge.runtime)
    merge.pairs = [
        [saved.save(f"the out of part {n}", out), saved.save(f"the lse of part {n}", lse)]
        for n, (out, lse) in enumerate(merge.pairs)
    ]

    @_never_traced
    def vjp(dout: Any, dlse: Any = None) -> list[tuple[Any, Any]]:
        saved.check()
        return merge.backward(dout, dlse)

    return merged, vjp
