"""Transformers' continuous batching, `generate_batch`, with its attention on Startile.

Transformers keeps the pages there, and gives attention each request's keys end to end, with no
mask. It admits only implementations whose names it knows, and has no hook for others. So two
methods of its manager are wrapped. They do nothing more for a model that is not on Startile.
"""

import contextvars
import functools
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from startile._functions.attention import attend as attend_with_options
from startile.runtime import UnsupportedError
from startile.transformers._models import is_startile, wrap_method

KEYWORDS = ("logits_indices", "logits_processor_args", "read_index", "write_index")
"""Those that it passes to a model, and that the cache or the sampler has use for."""


@functools.cache
def allow_continuous_batching() -> None:
    for wrapper in (_switch_to_cb_friendly_attn, _start):
        wrap_method(ContinuousBatchingManager, wrapper)


def _switch_to_cb_friendly_attn(
    original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """Leave a model on Startile as it is."""
    if not is_startile(model.config._attn_implementation):
        original(manager, model, *args, **kwargs)
    elif not (model._supports_attention_backend or model._supports_flash_attn):
        raise UnsupportedError(
            f"{type(model).__name__} does not promise to tell attention where each request ends, "
            "which continuous batching needs: use generate, or attn_implementation='sdpa'"
        )


def _start(original: Any, manager: Any) -> None:
    """Let the manager's thread use the runtime that is current here."""
    if is_startile(manager.model.config._attn_implementation):
        context, loop = contextvars.copy_context(), type(manager)._run_generation_loop
        manager._run_generation_loop = functools.partial(context.run, loop, manager)
    try:
        original(manager)
    finally:
        vars(manager).pop("_run_generation_loop", None)


def attend(
    module: Any,
    cu_q: Tensor,
    cu_k: Tensor | dict[str, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    label: str,
    return_lse: bool = False,
) -> Any:
    """Causal attention within each request. The window is the one by which Transformers keeps the
    layer's pages. Queries and keys may be padded after the last request."""
    if "mask" in options or options.get("bias") is not None:
        raise UnsupportedError(
            f"{type(module).__name__} has a mask or a bias of its own, which Startile cannot split "
            "among the requests of a continuous batch: use generate"
        )
    window, kinds = (getattr(module.config, x, None) for x in ("sliding_window", "layer_types"))
    usual = "full_attention" if window is None else "sliding_attention"
    kind = kinds[module.layer_idx] if kinds else usual
    options.update(
        layout="thd",
        cu_seqlens=(cu_q, cu_k[kind] if isinstance(cu_k, dict) else cu_k),
        causal=True,
        q_offset="bottom_right",
        window=(window - 1, 0) if window and kind == "sliding_attention" else None,
    )
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    result = attend_with_options(*packed, options, label, return_lse)  # type: ignore[call-arg]
    return tuple([x[None] for x in result]) if return_lse else result[None]
