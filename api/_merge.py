"""`merge_attention`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from startile._arrays import (
    Data,
    as_input,
    as_kind_of,
    is_being_compiled,
    is_traced,
    needs_autograd,
    new_like,
    on_runtime,
    uncompiled,
)
from startile._call import like_result
from startile._loan import Loan, runtime_of
from startile.codelets.contract import MAX_HEAD_SIZE
from startile.codelets.merging import submit_merge, submit_merge_gradients
from startile.codelets.shapes import check_float
from startile.kernels.tile import state_dtype
from startile.runtime import ArgumentError, ArgumentTypeError, Handle, Runtime

_SMALL_ELEMENTS = 1 << 18


def merge_attention(
    parts: Sequence[tuple[Any, Any]], *, runtime: Runtime | None = None
) -> tuple[Any, Any]:
    """The (out, lse) of some queries over all keys, from their (out, lse) over each part of them.

    The parts are as `attention(..., return_lse=True)` returns them, in any one layout, and are
    joined in the order given. A row whose lse is -inf saw no key in that part, and adds nothing.
    Tensors that require gradients get them.
    """
    given = [x for part in _pairs(parts) for x in part]
    if is_traced(*given) or needs_autograd(*given):
        from startile._torch_merge import differentiable_merge

        return differentiable_merge(parts, runtime)
    return (uncompiled(merge) if is_being_compiled() else merge)(parts, runtime)


def merge(parts: Sequence[Sequence[Any]], runtime: Runtime | None) -> tuple[Any, Any]:
    """`merge_attention` on the arrays' memory, unseen by any framework."""
    pairs, runtime = parse_parts(parts, runtime)
    first = pairs[0][0]
    out = new_like(first, first.shape, first.dtype)
    lse = new_like(first, first.shape[:-1], state_dtype(first.dtype))
    with Loan(runtime) as loan:
        handles = [_handles(loan.handle, pair) for pair in pairs]
        merged = _handles(loan.result, (out, lse))
        submit_merge(loan.submitter(_is_small(pairs)), handles, merged)
        loan.wait_for(merged[1:])
    return as_kind_of(parts[0][0], out), as_kind_of(parts[0][0], lse)


def merge_gradients(
    parts: Sequence[Sequence[Any]], dout: Any, dlse: Any = None, runtime: Runtime | None = None
) -> list[tuple[Any, Any]]:
    """The (dout, dlse) of each part, given those of what `merge_attention` made of them."""
    pairs, runtime = parse_parts(parts, runtime)
    first = pairs[0][0]
    like = first.shape, first.dtype
    dmerged = [like_result(runtime, "dout", as_input("dout", dout), *like)]
    if dlse is not None:
        dmerged.append(like_result(runtime, "dlse", as_input("dlse", dlse), *like, of="lse"))
    dpairs = [[new_like(first, x.shape, x.dtype) for x in pair] for pair in pairs]
    with Loan(runtime) as loan:
        handles = [_handles(loan.handle, pair) for pair in pairs]
        results = [_handles(loan.result, pair) for pair in dpairs]
        submit = loan.submitter(_is_small(pairs))
        submit_merge_gradients(submit, handles, _handles(loan.handle, dmerged), results)
        loan.wait_for([its_dlse for _, its_dlse in results])
    return [(as_kind_of(parts[0][0], x), as_kind_of(parts[0][0], y)) for x, y in dpairs]


def _handles(handle_of: Callable[[str, Data], Handle], pair: Sequence[Data]) -> list[Handle]:
    """An output and its lse, if there is one, as the codelets take them."""
    return [handle_of("out", pair[0]), *(handle_of("lse", x)[..., None] for x in pair[1:])]


def _is_small(pairs: list[list[Data]]) -> bool:
    return len(pairs) * math.prod(pairs[0][0].shape) <= _SMALL_ELEMENTS


def _pairs(parts: Any) -> Sequence[Sequence[Any]]:
    if not isinstance(parts, list | tuple) or not all(
        isinstance(part, list | tuple) and len(part) == 2 for part in parts
    ):
        raise ArgumentTypeError("merge_attention takes a list of (out, lse) pairs")
    if not parts:
        raise ArgumentError("merge_attention needs at least one (out, lse) pair")
    return parts


def parse_parts(parts: Any, runtime: Runtime | None) -> tuple[list[list[Data]], Runtime]:
    """The checked (out, lse) pairs, and the runtime that is to merge them."""
    pairs = [[as_input("out", out), as_input("lse", lse)] for out, lse in _pairs(parts)]
    first = pairs[0][0]
    if not 1 <= len(first.shape) <= 4 or first.shape[-1] > MAX_HEAD_SIZE:
        raise ArgumentError(
            f"out is {first.shape}: it needs 1 to 4 axes, and a head size up to {MAX_HEAD_SIZE:,}"
        )
    for n, (out, lse) in enumerate(pairs):
        check_float(f"the out of part {n} has", out.dtype)
        check_float(f"the lse of part {n} has", lse.dtype)
        if out.dtype != first.dtype:
            raise ArgumentTypeError(f"part {n} has dtype {out.dtype}, and part 0 {first.dtype}")
        if (out.shape, lse.shape) != (first.shape, first.shape[:-1]):
            raise ArgumentError(
                f"part {n} has out {out.shape} and lse {lse.shape}: "
                f"each must have the shapes {first.shape} and {first.shape[:-1]}"
            )
    runtime = runtime_of([x for pair in pairs for x in pair], runtime)
    return [[on_runtime(runtime, x) for x in pair] for pair in pairs], runtime
