"""`merge_attention`."""

import math
from collections.abc import Sequence
from typing import Any

from startile._arrays import Data, as_input, as_kind_of, needs_autograd, new_like, on_runtime
from startile._loan import Loan, runtime_of
from startile.codelets.contract import MAX_HEAD_SIZE
from startile.codelets.forward import submit_merge
from startile.codelets.shapes import check_float
from startile.kernels.tile import state_dtype
from startile.runtime import ArgumentError, ArgumentTypeError, Runtime, UnsupportedError

_SMALL_ELEMENTS = 1 << 18


def merge_attention(
    parts: Sequence[tuple[Any, Any]], *, runtime: Runtime | None = None
) -> tuple[Any, Any]:
    """The (out, lse) of some queries over all keys, from their (out, lse) over each part of them.

    The parts are as `attention(..., return_lse=True)` returns them, in any one layout, and are
    joined in the order given. A row whose lse is -inf saw no key in that part, and adds nothing.
    """
    pairs = _parse(parts)
    runtime = runtime_of([x for pair in pairs for x in pair], runtime)
    pairs = [[on_runtime(runtime, x) for x in pair] for pair in pairs]
    first = pairs[0][0]
    out = new_like(first, first.shape, first.dtype)
    lse = new_like(first, first.shape[:-1], state_dtype(first.dtype))
    with Loan(runtime) as loan:
        handles = [(loan.handle("out", x), loan.handle("lse", y)[..., None]) for x, y in pairs]
        results = loan.result("out", out), loan.result("lse", lse)[..., None]
        submit = loan.submitter(len(pairs) * math.prod(first.shape) <= _SMALL_ELEMENTS)
        submit_merge(submit, handles, *results)
        loan.wait_for(results[1:])
    return as_kind_of(parts[0][0], out), as_kind_of(parts[0][0], lse)


def _parse(parts: Any) -> list[list[Data]]:
    if not isinstance(parts, list | tuple) or not all(
        isinstance(part, list | tuple) and len(part) == 2 for part in parts
    ):
        raise ArgumentTypeError("merge_attention takes a list of (out, lse) pairs")
    if not parts:
        raise ArgumentError("merge_attention needs at least one (out, lse) pair")
    if needs_autograd(*(x for part in parts for x in part)):
        raise UnsupportedError("merge_attention has no gradient: detach the tensors")
    pairs = [[as_input("out", out), as_input("lse", lse)] for out, lse in parts]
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
    return pairs
