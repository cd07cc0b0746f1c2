"""`merge_attention`: join attentions of the same queries over different keys, by their lse."""

import sys
from collections.abc import Sequence
from typing import Any

from startile._io.pytorch import is_being_compiled, is_traced, needs_autograd, profiled, uncompiled
from startile._ops.merge import Merge, pairs_of
from startile.runtime import Runtime, UnsupportedError


def merge_attention(
    parts: Sequence[tuple[Any, Any]], *, runtime: Runtime | None = None
) -> tuple[Any, Any]:
    """The (out, lse) of some queries over all keys, from their (out, lse) over each part of them.

    The parts are as `attention(..., return_lse=True)` returns them, in any one layout, and are
    joined in the order given. A row whose lse is -inf saw no key in that part, and adds nothing.
    It has gradients in PyTorch and JAX.
    """
    given = [x for part in pairs_of(parts) for x in part]
    if is_traced(*given) or needs_autograd(*given):
        from startile.torch._merge import differentiable_merge

        return differentiable_merge(parts, runtime)
    if is_being_compiled():
        return uncompiled(merge_attention)(parts, runtime=runtime)  # type: ignore[no-any-return]
    if (jax := sys.modules.get("jax")) is not None and isinstance(given[0], jax.Array):
        if runtime is not None:
            raise UnsupportedError("JAX arrays take no runtime=: use a `with Runtime()` block")
        from startile.jax._merge import merge_attention as merge_in_jax

        return merge_in_jax(parts)
    with profiled("merge_attention"):
        return Merge(parts, runtime).forward()
