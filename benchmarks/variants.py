"""Each variant of attention against the best form that PyTorch offers for it, on all cores.

Every plausible form runs in every round, and the speed-up is over the one with the lowest median.
FlexAttention needs a C++ compiler, and a minute or so to compile on the first run.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import method
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import startile
from startile.kernels.cpu.target import host

HEADS = 8
SIZES = (64, 128)
MASKS = {"unmasked": False, "causal": True}

ERROR_ALLOWED = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 2e-2,
}
"""The relative L2 distance up to which two results agree."""

MATRIX_FEATURES_16_BIT = {"amx-bf16", "amx-fp16", "avx512bf16", "avx512fp16", "bf16", "sme"}
"""LLVM's names for the instruction sets that multiply 16-bit numbers without widening them."""


@dataclass(frozen=True)
class Contest:
    """One row. Each side gives a tensor or several, with the same numbers in the same order."""

    title: str
    ours: method.Side
    rivals: dict[str, method.Side]
    work: float
    unit: str = "FLOP"


def backward() -> Iterator[Contest]:
    """The backward pass alone. It counts as five matrix products, where the forward has two."""

    def contest(mask: str, length: int, size: int) -> Contest:
        q, k, v, dout = torch.randn(4, 1, HEADS, length, size)
        _, vjp = startile.attention_vjp(q, k, v, causal=MASKS[mask])

        def ours() -> tuple[Tensor, ...]:
            gradients = vjp(dout)
            return gradients.dq, gradients.dk, gradients.dv

        def autograd(forward: Callable[..., Tensor]) -> method.Side:
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            out = forward(*leaves, is_causal=MASKS[mask])
            return partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)

        rivals = {"SDPA": autograd(sdpa), "plain matmuls": autograd(plain_matmuls)}
        title = f"backward, {mask}, {length:,} tokens, size {size}"
        return Contest(title, ours, rivals, 2.5 * forward_flops(length, size, MASKS[mask]))

    return itertools.starmap(contest, itertools.product(MASKS, (1024, 4096), SIZES))


def decode() -> Iterator[Contest]:
    """One new token over a long cache, which takes as long as reading that cache."""
    heads, kv_heads, keys, size = 32, 8, 16_384, 128
    q = torch.randn(1, heads, 1, size)
    k, v = cache = torch.randn(2, 1, kv_heads, keys, size)
    folded = q.view(1, kv_heads, heads // kv_heads, size)
    contiguous = partial(startile.attention, q, k, v)
    rivals: dict[str, method.Side] = {
        "enable_gqa": partial(sdpa, q, k, v, enable_gqa=True),
        "group folded into the queries": partial(sdpa, folded, k, v),
        "plain matmuls": lambda: (folded * size**-0.5 @ k.mT).softmax(-1) @ v,
        "plain matmuls, keys first": lambda: (k @ (folded * size**-0.5).mT).mT.softmax(-1) @ v,
    }
    title = f"decode, {heads} heads on {kv_heads}, {keys:,} keys, size {size}"
    yield Contest(title, contiguous, rivals, cache.nbytes, "B")

    for page_size in (16, 256):
        table = torch.randperm(keys // page_size)
        pages = torch.empty(2, len(table), kv_heads, page_size, size)
        pages[:, table] = cache.view(2, kv_heads, -1, page_size, size).transpose(1, 2)
        paged = partial(
            startile.attention, q, *pages, page_table=table[None].numpy(), kv_lens=[keys]
        )
        title = f"decode, the same in shuffled pages of {page_size}"
        yield Contest(title, paged, {"Startile, contiguous": contiguous}, cache.nbytes, "B")


def window() -> Iterator[Contest]:
    width, length, size = 256, 4096, 64
    q, k, v = torch.randn(3, 1, HEADS, length, size)
    compiled = torch.compile(flex_attention, dynamic=False)

    def visible(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j < width)

    def flex(block: int) -> method.Side:
        blocks = create_block_mask(visible, None, None, length, length, "cpu", BLOCK_SIZE=block)
        return partial(compiled, q, k, v, block_mask=blocks)

    pairs = sum(min(i + 1, width) for i in range(length))
    yield Contest(
        f"causal window of {width}, {length:,} tokens, size {size}",
        partial(startile.attention, q, k, v, window=(width - 1, 0)),
        {f"FlexAttention, blocks of {block}": flex(block) for block in (32, 64, 128)},
        4 * HEADS * pairs * size,
    )


def in_dtype(name: str, other_forms: dict[str, Callable[..., Tensor]]) -> Iterator[Contest]:
    length, forms = 2048, {"SDPA": sdpa} | other_forms
    for (mask, causal), size in itertools.product(MASKS.items(), SIZES):
        q, k, v = torch.randn(3, 1, HEADS, length, size, dtype=getattr(torch, name))
        yield Contest(
            f"{name}, {mask}, {length:,} tokens, size {size}",
            partial(startile.attention, q, k, v, causal=causal),
            {title: partial(form, q, k, v, is_causal=causal) for title, form in forms.items()},
            forward_flops(length, size, causal),
        )


def packed() -> Iterator[Contest]:
    lengths, size = np.random.default_rng(0).integers(16, 1024, 64, endpoint=True).tolist(), 64
    bounds = np.cumsum([0, *lengths])
    qkv = torch.randn(3, sum(lengths), HEADS, size)
    views = [sequence.transpose(1, 2)[:, None].unbind() for sequence in qkv.split(lengths, dim=1)]
    copies = [tuple(x.contiguous() for x in sequence) for sequence in views]

    def loop(sequences: list[tuple[Tensor, ...]]) -> method.Side:
        return lambda: [sdpa(q, k, v, is_causal=True).transpose(1, 2) for q, k, v in sequences]

    yield Contest(
        f"{len(lengths)} packed causal sequences of 16 to 1,024 tokens, size {size}",
        partial(startile.attention, *qkv, layout="thd", cu_seqlens=(bounds, bounds), causal=True),
        {"a loop over views": loop(views), "a loop over ready copies": loop(copies)},
        sum(forward_flops(length, size, causal=True) for length in lengths),
    )


def upcast_sdpa(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    return sdpa(q.float(), k.float(), v.float(), is_causal=is_causal).to(q.dtype)


def plain_matmuls(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    """Faster than SDPA's own unfused back end, which also guards against empty rows."""
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores.softmax(-1) @ v


def forward_flops(length: int, size: int, causal: bool) -> float:
    return 4 * HEADS * length**2 * size / (2 if causal else 1)


CASES: dict[str, Callable[[], Iterator[Contest]]] = {
    "backward": backward,
    "decode": decode,
    "window": window,
    "float16": partial(in_dtype, "float16", {"SDPA in float32": upcast_sdpa}),
    "bfloat16": partial(in_dtype, "bfloat16", {"SDPA in float32": upcast_sdpa}),
    "float64": partial(in_dtype, "float64", {"plain matmuls": plain_matmuls}),
    "packed": packed,
}


def check_agreement(contest: Contest) -> None:
    """This also warms every side."""

    def numbers(side: method.Side) -> Tensor:
        parts = [result] if isinstance(result := side(), Tensor) else result
        return torch.cat([part.flatten() for part in parts])

    ours = numbers(contest.ours)
    for name, rival in contest.rivals.items():
        theirs = numbers(rival).double()
        error = torch.dist(ours.double(), theirs) / theirs.norm()
        if not error <= ERROR_ALLOWED[ours.dtype]:
            raise SystemExit(f"{contest.title}: Startile and {name} differ by {error:.1e}")


def measure(contest: Contest, rounds: int) -> None:
    seconds = method.take_turns({"ours": contest.ours} | contest.rivals, rounds)
    median = {name: float(np.median(turns)) for name, turns in seconds.items()}
    ms = {name: f"{1e3 * value:.1f}" for name, value in median.items()}
    best, *slower = sorted(contest.rivals, key=median.__getitem__)
    method.print_row(
        contest.title,
        ms["ours"],
        f"{contest.work / median['ours'] / 1e9:.0f} G{contest.unit}/s",
        best,
        ms[best],
        method.ratio(seconds[best], seconds["ours"]),
        "; ".join(f"{name}: {ms[name]}" for name in slower),
    )


def main() -> None:
    parser = method.command_line(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    args = parser.parse_args()
    for name in set(args.cases) - CASES.keys():
        parser.error(f"there is no case {name!r}: choose from {', '.join(CASES)}")

    method.begin(args.rounds)
    present = sorted(f for f in MATRIX_FEATURES_16_BIT if f"+{f}" in host().features.split(","))
    print(f"16-bit matrix instructions: {', '.join(present) or 'none'}.")
    print(f"Batch 1, {HEADS} heads and float32, unless a row says otherwise.")
    method.print_header(
        "Case", "Startile, ms", "Rate", "Best rival", "Its ms", "Speed-up", "Slower rivals, ms"
    )
    for name in args.cases or CASES:
        torch.manual_seed(0)
        for contest in CASES[name]():
            check_agreement(contest)
            measure(contest, args.rounds)


if __name__ == "__main__":
    main()
