"""The rows of the suite. A name is the row's kind, and then its mask, length and head size."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import startile
from speed import ceilings, ort, ov, pytorch, zen
from speed.contest import OPENVINO, ORT, PYTORCH, ZENTORCH, Contest
from speed.problem import Form, Forms, Problem, end_to_end, in_a_loop

HEADS = 8
LENGTHS = (1024, 2048, 4096, 8192, 16_384)
SIZES = (64, 128)
MASKS = {"unmasked": False, "causal": True}
STAGED, ARRAYS, DROP_IN = "fuse=False", "on NumPy arrays", "through the SDPA drop-in"
IN_FLOAT32, SAVING = "on float32 inputs", "under attention_vjp"

LEGEND = f"""\
Batch 1, float32 and {HEADS} heads, with as few as one head to a core above 4,096 tokens.
decode: one query of 32 heads on 8. window: the last 256 keys. packed: 64 causal sequences of 16 to
1,024 tokens. Backward is that pass alone, and counts as five products where forward has two.
A row is held to its dtype's matmul ceiling, and decode to a read of its own keys and values."""


def forward(causal: bool, length: int, size: int) -> Contest:
    heads = HEADS if length <= 4096 else min(HEADS, max(2, torch.get_num_threads()))
    problem = Problem(*torch.randn(3, 1, heads, length, size), causal)
    return _plain(problem, {STAGED: _ours(problem, fuse=False)})


def in_dtype(dtype: torch.dtype, causal: bool, length: int, size: int) -> Contest:
    qkv = torch.randn(3, 1, HEADS, length, size, dtype=dtype)
    variants = {}
    if dtype == torch.bfloat16:
        saving = Form(partial(startile.attention_vjp, *qkv, causal=causal), lambda both: both[0])
        variants = {IN_FLOAT32: _ours(Problem(*qkv.float(), causal)), SAVING: saving}
    return _plain(Problem(*qkv, causal), variants)


def window(length: int, size: int) -> Contest:
    return _plain(Problem(*torch.randn(3, 1, HEADS, length, size), causal=True, window=256), {})


def small(queries: int, keys: int) -> Contest:
    problem = Problem(torch.randn(1, HEADS, queries, 64), *torch.randn(2, 1, HEADS, keys, 64))
    tensors = problem.q, problem.k, problem.v
    on_arrays = Form(partial(startile.attention, *(x.numpy() for x in tensors)), torch.from_numpy)
    drop_in = Form(partial(startile.torch.scaled_dot_product_attention, *tensors))
    return _plain(problem, {ARRAYS: on_arrays, DROP_IN: drop_in})


def backward(dtype: torch.dtype, causal: bool, length: int, size: int) -> Contest:
    def ours(q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Form:
        _, vjp = startile.attention_vjp(q, k, v, causal=causal)
        return Form(partial(vjp, dout), lambda d: end_to_end([d.dq, d.dk, d.dv]))

    inputs = torch.randn(4, 1, HEADS, length, size, dtype=dtype)
    problem = Problem(*inputs[:3], causal)
    return Contest(
        ours(*inputs),
        {PYTORCH: pytorch.backward(problem, inputs[3])},
        2.5 * problem.flops,
        ceilings.matmul(dtype),
        {} if dtype == torch.float32 else {IN_FLOAT32: ours(*inputs.float())},
    )


def training(dtype: torch.dtype, length: int, size: int) -> Contest:
    """Both passes, causal, through PyTorch's autograd."""

    def both_passes(attend: Callable[..., Tensor], inputs: Tensor) -> Form:
        qkv = [x.detach().requires_grad_() for x in inputs[:3]]
        return Form(lambda: torch.autograd.grad(attend(*qkv), qkv, inputs[3]), end_to_end)

    inputs = torch.randn(4, 1, HEADS, length, size, dtype=dtype)
    ours = partial(startile.attention, causal=True)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return Contest(
        both_passes(ours, inputs),
        {PYTORCH: {"SDPA": both_passes(sdpa, inputs)}},
        3.5 * Problem(*inputs[:3], causal=True).flops,
        ceilings.matmul(dtype),
        {IN_FLOAT32: both_passes(ours, inputs.float())},
    )


def decode(dtype: torch.dtype, keys: int, size: int) -> Contest:
    """One new token over a long cache, which takes as long as reading that cache."""
    q = torch.randn(1, 4 * HEADS, 1, size, dtype=dtype)
    cache = torch.randn(2, 1, HEADS, keys, size, dtype=dtype)
    problem = Problem(q, *cache)

    def paged(page_size: int) -> Form:
        table = torch.randperm(keys // page_size)
        pages = torch.empty(2, len(table), HEADS, page_size, size, dtype=dtype)
        pages[:, table] = cache.view(2, HEADS, -1, page_size, size).transpose(1, 2)
        return _ours(Problem(q, *pages), page_table=table[None].numpy(), kv_lens=[keys])

    variants = {in_pages(page_size): paged(page_size) for page_size in (16, 256)}
    return Contest(_ours(problem), _peers(problem), cache.nbytes, ceilings.memory(cache), variants)


def in_pages(page_size: int) -> str:
    return f"in shuffled pages of {page_size}"


def packed(size: int) -> Contest:
    """No peer has packed sequences on a CPU, short of a mask, so each loops over them."""
    lengths = np.random.default_rng(0).integers(16, 1024, 64, endpoint=True).tolist()
    bounds = np.cumsum([0, *lengths])
    qkv = torch.randn(3, sum(lengths), HEADS, size)
    sequences = [part.transpose(1, 2)[:, None] for part in qkv.split(lengths, dim=1)]
    views = [Problem(*part, causal=True) for part in sequences]
    copies = [Problem(*part.contiguous(), causal=True) for part in sequences]

    def by_sequence(out: Tensor) -> Tensor:
        return end_to_end([part.transpose(0, 1) for part in out.split(lengths)])

    ours = partial(startile.attention, *qkv, layout="thd", cu_seqlens=(bounds, bounds), causal=True)
    peers = {
        PYTORCH: {
            "SDPA on views": in_a_loop([*map(pytorch.sdpa, views)]),
            "SDPA on ready copies": in_a_loop([*map(pytorch.sdpa, copies)]),
        },
        ORT: {"GroupQueryAttention": in_a_loop([*map(ort.group_query, copies)])},
        OPENVINO: {
            "SDPA": in_a_loop([*map(ov.sdpa, copies)]),
            "SDPA by blocks": in_a_loop([ov.by_blocks(p, 256) for p in copies]),
        },
        ZENTORCH: {"SDPA": in_a_loop([*map(zen.sdpa, copies)])} if zen.TAKES_PART else {},
    }
    flops = sum(problem.flops for problem in views)
    return Contest(Form(ours, by_sequence), peers, flops, ceilings.matmul(qkv.dtype))


def _plain(problem: Problem, variants: Forms) -> Contest:
    ceiling = ceilings.matmul(problem.q.dtype)
    return Contest(_ours(problem), _peers(problem), problem.flops, ceiling, variants)


def _ours(p: Problem, **options: object) -> Form:
    if p.causal:
        options |= {"window": (p.window - 1, 0)} if p.window else {"causal": True}
    return Form(partial(startile.attention, p.q, p.k, p.v, **options))


def _peers(problem: Problem) -> dict[str, Forms]:
    modules = {PYTORCH: pytorch, ORT: ort, OPENVINO: ov, ZENTORCH: zen}
    return {name: module.forward(problem) for name, module in modules.items()}


def _grid(prefix: str, case: Callable[..., Contest], lengths: tuple[int, ...]) -> dict:
    return {
        f"{prefix}{mask}-{length}-{size}": partial(case, MASKS[mask], length, size)
        for mask, length, size in itertools.product(MASKS, lengths, SIZES)
    }


CASES: dict[str, Callable[[], Contest]] = {
    **_grid("", forward, LENGTHS),
    **_grid("backward-", partial(backward, torch.float32), (1024, 4096)),
    "decode-16384-128": partial(decode, torch.float32, 16_384, 128),
    "small-64-tokens": partial(small, 64, 64),
    "small-16-tokens": partial(small, 16, 16),
    "small-1-on-40": partial(small, 1, 40),
    "small-1-on-256": partial(small, 1, 256),
    "window-4096-64": partial(window, 4096, 64),
    "packed-64": partial(packed, 64),
    **_grid("float16-", partial(in_dtype, torch.float16), (2048,)),
    **_grid("bfloat16-", partial(in_dtype, torch.bfloat16), (2048,)),
    **_grid("bfloat16-backward-", partial(backward, torch.bfloat16), (2048,)),
    "bfloat16-training-2048-128": partial(training, torch.bfloat16, 2048, 128),
    "bfloat16-decode-16384-128": partial(decode, torch.bfloat16, 16_384, 128),
    **_grid("float64-", partial(in_dtype, torch.float64), (2048,)),
}
