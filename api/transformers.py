"""Startile as an attention implementation of Hugging Face transformers."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from startile._call import Call
from startile._torch_operator import autocast, differentiable_attention
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError

__all__ = ["register"]

_OPTIONS = ("tile", "fuse", "on", "precision", "tolerance", "runtime")

# Models hand every keyword of their `forward` to attention. These have no bearing on it, or have
# had their effect on the mask and on q and k already.
_IRRELEVANT = frozenset({
    "cache_position", "decoder_input_ids", "deterministic", "encoder_attention_mask",
    "encoder_hidden_states", "input_ids", "labels", "logits_to_keep", "max_length_k",
    "max_length_q", "num_items_in_batch", "output_hidden_states", "output_router_logits",
    "position_ids", "return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache",
})  # fmt: skip

# Transformers reads such a name as one of its own implementations, or as a kernel to download.
_RESERVED = re.compile(r"^eager$|flash|sdpa|flex_attention|[/|]")


def register(name: str = "startile", *, ignore: Iterable[str] = (), **options: Any) -> None:
    """Make `attn_implementation=name` run a model's attention on Startile.

    Args:
        ignore: keywords that a model passes to attention, and that do not change its result.
            One that Startile does not know is otherwise refused.
        options: how `startile.attention` is to run: `tile`, `fuse`, `on`, `precision`,
            `tolerance` and `runtime`.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f"name must be text, not {name!r}")
    if not name or _RESERVED.search(name):
        raise ArgumentError(f"transformers gives name={name!r} a meaning of its own: use another")
    if isinstance(ignore, str) or not isinstance(ignore, Iterable):
        raise ArgumentTypeError(f"ignore must be a list of keywords, not {ignore!r}")
    for option in options:
        if option not in _OPTIONS:
            raise ArgumentTypeError(
                f"register has no option {option!r}: it takes {', '.join(_OPTIONS)}, "
                "and the model decides the rest"
            )
    if options:
        Call(*np.zeros((3, 1, 1)), **options)  # Bad values fail here, not deep inside a model.

    AttentionInterface.register(name, _Attention(options, _IRRELEVANT.union(ignore)))
    AttentionMaskInterface.register(name, _mask)  # Without one, padding would be ignored.


class _Attention:
    """What a model calls for each layer: (batch, heads, length, size) in, heads third out."""

    def __init__(self, options: Mapping[str, Any], irrelevant: frozenset[str]) -> None:
        self._options, self._irrelevant = options, irrelevant

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        *,
        is_causal: bool | None = None,
        sliding_window: int | tuple[int, int] | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        output_attentions: bool | None = False,
        **others: Any,
    ) -> tuple[Tensor, None]:
        self._refuse(module, output_attentions, others)
        q, k, v = autocast(query, key, value)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        batch, queries, _, _ = q.shape
        if batch != k.shape[0]:  # Learned queries serve the whole batch.
            q = q.expand(k.shape[0], -1, -1, -1)
        # Between tokens the weights push all this code out of the caches, so each option counts.
        options = {"scale": scaling, "layout": "blhd", "label": _label(module), **self._options}
        if dropout or softcap is not None or s_aux is not None or position_bias is not None:
            options.update(dropout=dropout, softcap=softcap, sinks=s_aux, bias=position_bias)
        is_packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
        bounds = _bounds(cu_seq_lens_q, cu_seq_lens_k) if is_packed else None

        if attention_mask is not None:  # It holds causality and the window, but may lack packing.
            mask = None if bounds is None else _same_sequence(q, k, bounds)
            if not attention_mask.is_floating_point():
                mask = attention_mask if mask is None else attention_mask & mask
            elif position_bias is None:
                options["bias"] = attention_mask
            else:
                options["bias"] = position_bias + attention_mask
            return differentiable_attention(q, k, v, mask=mask, **options), None

        # One query is the newest token. More are the first, even if a static cache is longer.
        if queries == 1 and bounds is None and sliding_window is None:
            return differentiable_attention(q, k, v, **options), None
        causal = _is_causal(module) if is_causal is None else is_causal
        options.update(causal=bool(causal), window=_window(sliding_window))
        if bounds is not None:
            return _packed(q, k, v, bounds, options), None
        options["q_offset"] = "bottom_right" if queries == 1 else "top_left"
        return differentiable_attention(q, k, v, **options), None

    def _refuse(self, module: Any, output_attentions: Any, others: Mapping[str, Any]) -> None:
        config = getattr(module, "config", None)
        if output_attentions or getattr(config, "output_attentions", False):
            raise UnsupportedError(
                "output_attentions=True asks for weights that Startile never holds all at once: "
                "use attn_implementation='eager' to see them"
            )
        for keyword, value in others.items():
            if value is not None and keyword not in self._irrelevant:
                raise UnsupportedError(
                    f"{type(module).__name__} passes attention the keyword {keyword!r}, which "
                    "Startile does not know. If it cannot change the result, "
                    f"call register(ignore=[{keyword!r}])"
                )


def _label(module: Any) -> str:
    index = getattr(module, "layer_idx", None)
    return type(module).__name__ if index is None else f"layer {index}"


def _is_causal(module: Any) -> bool:
    """For a layer that got no mask. Only SDPA's convention lets that stand for a causal one."""
    config = getattr(module, "config", None)
    follows_sdpa = config is None or _written_for(type(config)) == "sdpa"
    return follows_sdpa and getattr(module, "is_causal", True)


def _window(width: int | tuple[int, int] | None) -> tuple[int | None, ...] | None:
    """A width counts the query's own position. A pair is FlashAttention's, where -1 is open."""
    if isinstance(width, tuple):
        return tuple(None if side < 0 else side for side in width)
    return None if width is None else (width - 1, width - 1)


def _bounds(cu_q: Tensor | None, cu_k: Tensor | None) -> tuple[Tensor, Tensor]:
    if cu_q is None or cu_k is None:
        raise ArgumentError("cu_seq_lens_q and cu_seq_lens_k go together: pass both")
    return cu_q, cu_k


def _same_sequence(q: Tensor, k: Tensor, cu_seqlens: tuple[Tensor, Tensor]) -> Tensor:
    """The mask that keeps packed sequences apart."""
    if q.shape[0] != 1:
        raise UnsupportedError(
            f"cu_seq_lens_q with a mask needs the sequences in one row, not {q.shape[0]}"
        )
    of_query, of_key = (
        torch.bucketize(torch.arange(x.shape[1]), bounds, right=True)
        for x, bounds in zip((q, k), cu_seqlens, strict=True)
    )
    return of_query[:, None] == of_key


def _packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: tuple[Tensor, Tensor], options: dict[str, Any]
) -> Tensor:
    """Sequences that lie end to end, as a padding-free collator leaves them."""
    if options.get("bias") is not None:
        raise UnsupportedError("position_bias cannot be cut by cu_seq_lens_q: pad the batch")
    options.update(layout="thd", cu_seqlens=cu_seqlens, q_offset="bottom_right")
    out = differentiable_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
    return out.unflatten(0, q.shape[:2])


def _mask(*, config: Any = None, **arguments: Any) -> Any:
    """The cheapest mask that the model is written to handle."""
    implementation = _written_for(type(config))
    if implementation == "its own":
        raise UnsupportedError(
            f"{type(config).__name__.removesuffix('Config')} models compute attention themselves, "
            "and would never call Startile: use attn_implementation='eager'"
        )
    if implementation != "sdpa":  # Its layers' `is_causal` may be wrong, so cannot stand in.
        arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    if implementation == "eager":  # Such a model may do arithmetic on its mask.
        return eager_mask(config=config, **arguments)
    return sdpa_mask(config=config, **arguments)  # Boolean, or None if `is_causal` says it all.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _written_for(config_class: type) -> str:
    return _survey_models(config_class)  # The compiler would look through a cache to its function.


@functools.cache
def _survey_models(config_class: type) -> str:
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]
    stock = [model for model in models if model.__module__.startswith("transformers.")]
    if stock and not any(model._can_set_attn_implementation() for model in stock):
        return "its own"
    if not models or any(model._supports_sdpa for model in models):
        return "sdpa"
    return "flex" if any(model._supports_flex_attn for model in models) else "eager"


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
