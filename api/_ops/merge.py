"""One merge of attentions: checked once, then run forward or backward."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from startile._io.arrays import Data, as_input, as_kind_of, new_like, on_runtime, team_for
from startile._ops.call import like_result
from startile._ops.graph_cache import Entry, graphs, key_bytes, spec_of
from startile._ops.registered import RegisteredArrays, runtime_of
from startile.codelets.merging import submit_merge, submit_merge_gradients
from startile.codelets.options.shapes import check_float
from startile.kernels.tile import MAX_HEAD_SIZE, state_dtype
from startile.runtime import ArgumentError, ArgumentTypeError, Handle, Runtime
from startile.runtime.recorded_call import RecordedCall, can_record_calls, record_call

_SMALL_ELEMENTS = 1 << 18
_RECORDED_ELEMENTS = 1 << 23
"""A larger merge takes so long that submitting its tasks costs little."""


class Merge:
    """One call of `merge_attention`, on the arrays' memory and unseen by any framework."""

    def __init__(self, parts: Sequence[Sequence[Any]], runtime: Runtime | None) -> None:
        pairs = _parse(parts)
        self.runtime = runtime_of([x for pair in pairs for x in pair], runtime)
        self.pairs = [[on_runtime(self.runtime, x) for x in pair] for pair in pairs]
        self._given, self._first = parts[0][0], self.pairs[0][0]
        self._is_small = len(pairs) * math.prod(self._first.shape) <= _SMALL_ELEMENTS

    def forward(self) -> tuple[Any, Any]:
        first = self._first
        out = new_like(first, first.shape, first.dtype)
        lse = new_like(first, first.shape[:-1], state_dtype(first.dtype))
        if not self._run_graph([*itertools.chain(*self.pairs), out, lse]):
            with RegisteredArrays(self.runtime) as registered:
                parts = [_handles(registered.handle, pair) for pair in self.pairs]
                merged = _handles(registered.result, (out, lse))
                submit_merge(registered.submitter(self._is_small), parts, merged)
                registered.wait_for(merged[1:])
        return as_kind_of(self._given, out), as_kind_of(self._given, lse)

    def _run_graph(self, arrays: list[Any]) -> bool:
        """Run the merge as a recorded graph, on each part's out and lse and then the result's.
        Returns False if it has to be submitted."""
        runtime, is_on_host = self.runtime, all(type(x) is np.ndarray for x in arrays)
        elements = len(self.pairs) * math.prod(self._first.shape)
        if not (is_on_host and 0 < elements <= _RECORDED_ELEMENTS and can_record_calls(runtime)):
            return False

        def submit_all(handles: list[Handle], submit: Callable[..., Any]) -> None:
            pairs = zip(handles[::2], handles[1::2], strict=True)
            *parts, merged = [(out, lse[..., None]) for out, lse in pairs]
            submit_merge(submit, parts, merged)

        cache, key = graphs[runtime], ("merge", *map(spec_of, arrays))
        if (entry := cache.get(key)) is None:
            recorded = RecordedCall(runtime, record_call(runtime, arrays, submit_all))
            entry = Entry(recorded, (), {}, (), key_bytes({}))
            cache.keep(key, entry, entry.nbytes)
        return entry.call.run(runtime, arrays, team=team_for(self._given))

    def backward(self, dout: Any, dlse: Any = None) -> list[tuple[Any, Any]]:
        """The (dout, dlse) of each part, given those of the result."""
        runtime, like = self.runtime, (self._first.shape, self._first.dtype)
        dmerged = [like_result(runtime, "dout", as_input("dout", dout), *like)]
        if dlse is not None:
            dmerged.append(like_result(runtime, "dlse", as_input("dlse", dlse), *like, of="lse"))
        dpairs = [[new_like(self._first, x.shape, x.dtype) for x in pair] for pair in self.pairs]
        with RegisteredArrays(runtime) as registered:
            parts = [_handles(registered.handle, pair) for pair in self.pairs]
            dparts = [_handles(registered.result, pair) for pair in dpairs]
            submit = registered.submitter(self._is_small)
            submit_merge_gradients(submit, parts, _handles(registered.handle, dmerged), dparts)
            registered.wait_for([its_dlse for _, its_dlse in dparts])
        return [(as_kind_of(self._given, x), as_kind_of(self._given, y)) for x, y in dpairs]


def _handles(handle_of: Callable[[str, Data], Handle], pair: Sequence[Data]) -> list[Handle]:
    """The handles of an output and of its lse, if it has one, shaped as the codelets take them."""
    return [handle_of("out", pair[0]), *(handle_of("lse", x)[..., None] for x in pair[1:])]


def pairs_of(parts: Any) -> Sequence[Sequence[Any]]:
    if not isinstance(parts, list | tuple) or not all(
        isinstance(part, list | tuple) and len(part) == 2 for part in parts
    ):
        raise ArgumentTypeError("merge_attention takes a list of (out, lse) pairs")
    if not parts:
        raise ArgumentError("merge_attention needs at least one (out, lse) pair")
    return parts


def _parse(parts: Any) -> list[list[Data]]:
    pairs = [[as_input("out", out), as_input("lse", lse)] for out, lse in pairs_of(parts)]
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
