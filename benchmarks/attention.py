"""startile.attention against PyTorch's scaled_dot_product_attention: float32, all cores."""

import itertools
from functools import partial

import method
import numpy as np
import torch

import startile


def compare(heads: int, length: int, size: int, causal: bool, rounds: int) -> None:
    arrays = np.random.default_rng(0).standard_normal((3, 1, heads, length, size), np.float32)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    sides: dict[str, method.Side] = {
        "torch": partial(sdpa, *map(torch.from_numpy, arrays), is_causal=causal),
        "fused": partial(startile.attention, *arrays, causal=causal),
        "staged": partial(startile.attention, *arrays, causal=causal, fuse=False),
    }
    expected, *ours = (np.asarray(side()) for side in sides.values())
    for result in ours:
        np.testing.assert_allclose(result, expected, atol=1e-5)

    seconds = method.take_turns(sides, rounds).values()
    flops = 4 * heads * length**2 * size / (2 if causal else 1)
    rates = [f"{flops / np.median(side) / 1e9:.0f}" for side in seconds]
    ratios = itertools.starmap(method.ratio, itertools.pairwise(seconds))
    method.print_row("causal" if causal else "none", length, size, *rates, *ratios)


def main() -> None:
    parser = method.command_line(__doc__)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128])
    args = parser.parse_args()

    method.begin(args.rounds)
    print(f"Batch 1, {args.heads} heads. Rates in GFLOP/s.")
    method.print_header(
        "Mask", "Length", "Size", "PyTorch", "Fused", "Staged", "Fused / PyTorch", "Staged / fused"
    )
    with torch.inference_mode():
        for causal, length, size in itertools.product((False, True), args.lengths, args.sizes):
            compare(args.heads, length, size, causal, args.rounds)


if __name__ == "__main__":
    main()
