"""Attention's options as the flat arguments of a PyTorch operator, and back.

Whatever may change from call to call is a tensor, so that a compiled graph serves every value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from startile._io.arrays import bfloat16
from startile._io.pytorch import (
    holds_tensor,
    is_recording,
)
from startile._ops.blocks import BlockLists
from startile.codelets.options.mods import CAPTURED, Source
from startile.runtime import ArgumentTypeError, Handle, Runtime, UnsupportedError
from startile.runtime.data.arrays import unexpanded
from startile.torch._library import number_of

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? alibi, "
    "Tensor? q_offsets, Tensor? kv_lens, Tensor? cu_q, Tensor? cu_k, Tensor? page_table, "
    "Tensor? seed, bool causal, float? scale, str? alignment, int? left, int? right, "
    "float? softcap, int[]? dilation, float dropout, str layout, int[]? tile, bool? fuse, "
    "str? on, str precision, float? tolerance, int? runtime, str? label, bool for_backward, "
    "str? program=None, SymInt[]? integers=None, Tensor? reals=None, int[]? block_size=None, "
    "Tensor[]? block_lists=None, Tensor[]? captured=None"
)
TENSORS = 13
"""How many arguments are single tensors. They come first, led by those that have gradients."""
DIFFERENTIABLE = 5


class Arguments(NamedTuple):
    """The fields of `SCHEMA`. Those without a note are `attention`'s options of the same name."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    alibi: Tensor | None = None
    q_offsets: Tensor | None = None
    """`q_offset`, when it is numbers."""
    kv_lens: Tensor | None = None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    page_table: Tensor | None = None
    seed: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    alignment: str | None = None
    """`q_offset`, when it is a name."""
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    dilation: Sequence[int] | None = None
    """The (segment, rate) pairs, flattened."""
    dropout: float = 0.0
    layout: str = "bhld"
    tile: Sequence[int] | None = None
    fuse: bool | None = None
    """None stands for "auto"."""
    on: str | None = None
    precision: str = "auto"
    tolerance: float | None = None
    runtime: int | None = None
    """The number of the runtime's `Site`. None is the runtime that is current when the operator
    runs."""
    label: str | None = None
    """The tasks' label. None is the label that is current when the operator runs."""
    for_backward: bool = True
    """False allows a faster kernel, after which a backward pass must repeat the forward one."""
    program: str | None = None
    integers: Sequence[int] | None = None
    reals: Tensor | None = None
    """The fields of the `Source` that stands for `score_mod` and `mask_mod`."""
    block_size: Sequence[int] | None = None
    block_lists: Sequence[Tensor] | None = None
    captured: Sequence[Tensor] | None = None

    @classmethod
    def pack(
        cls,
        q: Any,
        k: Any,
        v: Any,
        *,
        bias: Any = None,
        sinks: Any = None,
        mask: Any = None,
        alibi: Any = None,
        q_offset: Any = None,
        kv_lens: Any = None,
        cu_seqlens: Any = None,
        page_table: Any = None,
        seed: Any = None,
        window: Any = None,
        dilation: Any = None,
        fuse: Any = "auto",
        runtime: Runtime | None = None,
        source: Source | None = None,
        block_lists: BlockLists | None = None,
        **unchanged: Any,
    ) -> "Arguments":
        names = [name for name in unchanged if name.startswith(CAPTURED)]
        captured = [as_tensor("a captured array", unchanged.pop(name)) for name in names]
        if is_recording(torch):
            _check_constants(window=window, dilation=dilation, **unchanged)
        alignment, q_offsets = (q_offset, None) if isinstance(q_offset, str) else (None, q_offset)
        cu_q, cu_k = (None, None) if cu_seqlens is None else cu_seqlens
        left, right = (None, None) if window is None else window
        if isinstance(seed, int | np.integer):
            seed = (int(seed) + 2**63) % 2**64 - 2**63  # The 64 bits that count, as an int64.
        return cls(
            as_tensor("q", q),
            as_tensor("k", k),
            as_tensor("v", v),
            bias=as_tensor("bias", bias, torch.float64),
            sinks=as_tensor("sinks", sinks, torch.float64),
            mask=as_tensor("mask", mask),
            alibi=as_tensor("alibi", alibi, torch.float64),
            q_offsets=as_tensor("q_offset", q_offsets),
            kv_lens=as_tensor("kv_lens", kv_lens),
            cu_q=as_tensor("cu_seqlens", cu_q),
            cu_k=as_tensor("cu_seqlens", cu_k),
            page_table=as_tensor("page_table", page_table),
            seed=as_tensor("seed", seed),
            alignment=alignment,
            left=left,
            right=right,
            dilation=None if dilation is None else [n for a, b in dilation for n in (a, b)],
            fuse=None if isinstance(fuse, str) and fuse == "auto" else fuse,
            runtime=number_of(runtime),
            **unchanged,
            **_lists(source, block_lists, captured) if source is not None else {},
        )

    def options(self) -> dict[str, Any]:
        """The keywords of `Call`, but for `runtime`."""
        pairs, mods = self.dilation, dict[str, Any]()
        if self.program is not None:
            mods = {f"{CAPTURED}{n}": x for n, x in enumerate(self.captured or ())}
            reals = () if self.reals is None else self.reals.tolist()
            mods["source"] = Source(self.program, (*(self.integers or ()),), (*reals,))
        if self.block_size is not None and self.block_lists is not None:
            mods["block_lists"] = BlockLists(self.block_size, self.block_lists)
        return mods | {
            "causal": self.causal,
            "scale": self.scale,
            "q_offset": self.alignment if self.q_offsets is None else self.q_offsets.tolist(),
            "window": None if self.left is self.right is None else (self.left, self.right),
            "mask": self.mask,
            "bias": self.bias,
            "kv_lens": self.kv_lens,
            "cu_seqlens": None if self.cu_q is None else (self.cu_q, self.cu_k),
            "page_table": self.page_table,
            "softcap": self.softcap,
            "alibi": self.alibi,
            "sinks": self.sinks,
            "dilation": [*zip(pairs[::2], pairs[1::2], strict=True)] if pairs else pairs,
            "dropout": self.dropout,
            "seed": None if self.seed is None else int(self.seed),
            "layout": self.layout,
            "tile": self.tile,
            "fuse": "auto" if self.fuse is None else self.fuse,
            "on": self.on,
            "precision": self.precision,
            "tolerance": self.tolerance,
        }


def _lists(source: Source, blocks: BlockLists | None, captured: list[Tensor]) -> dict[str, Any]:
    return {
        "program": source.text,
        "integers": [*source.integers] or None,
        "reals": _reals(source.reals) if source.reals else None,
        "block_size": None if blocks is None else [*blocks.size],
        "block_lists": None if blocks is None else [*blocks.arrays],
        "captured": captured or None,
    }


def _reals(numbers: Sequence[float]) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    # Only in arithmetic with a tensor does a float stay an input of the compiled graph.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * x for x in numbers])


def _check_constants(**options: Any) -> None:
    for name, value in options.items():
        if holds_tensor(value):
            raise ArgumentTypeError(
                f"{name} holds a tensor, and a traced program would keep its present value: "
                "pass Python numbers"
            )


def as_tensor(name: str, value: Any, float_dtype: torch.dtype | None = None) -> Any:
    """Return a tensor or None as it is. Copy anything else into a tensor, since autograd could not
    see it change."""
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, Handle):
        raise UnsupportedError(f"{name} is a handle, which PyTorch cannot follow: read() it")
    if isinstance(value, list | tuple) and holds_tensor(value):  # A tracer must see them used.
        return torch.stack([as_tensor(name, item, float_dtype) for item in value])
    if not isinstance(value, np.ndarray):
        return torch.tensor(value, dtype=float_dtype, device="cpu")
    if torch.compiler.is_compiling():
        return torch.from_numpy(value)
    copy = unexpanded(value).astype(value.dtype.newbyteorder("="))
    if copy.dtype == bfloat16():
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).expand(value.shape)
    return torch.from_numpy(copy).expand(value.shape)
