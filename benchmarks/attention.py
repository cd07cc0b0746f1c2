"""startile.attention against PyTorch's scaled_dot_product_attention: float32, all cores.

The sides take turns, each after a pause that lets the other's spinning threads fall asleep. A turn
is the median of as many calls as fit in a quarter of a second. A ratio is the median over rounds.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import threadpoolctl
import torch

import startile

TURN_SECONDS = 0.25
PAUSE_SECONDS = 0.2


def turn(function: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def ceilings(rounds: int) -> str:
    a, b, c = np.ones((3, 2048, 2048), np.float32)
    matmul = min(turn(partial(np.matmul, a, b, out=c)) for _ in range(rounds))
    large = torch.ones(1 << 28)
    read = min(turn(large.sum) for _ in range(rounds))
    flops, nbytes = 2 * 2048**3 / matmul, large.nbytes / read
    return f"matmul {flops / 1e9:.0f} GFLOP/s, memory {nbytes / 1e9:.0f} GB/s"


def compare(heads: int, length: int, size: int, causal: bool, rounds: int) -> str:
    arrays = np.random.default_rng(0).standard_normal((3, 1, heads, length, size), np.float32)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    sides = {
        "torch": partial(sdpa, *map(torch.from_numpy, arrays), is_causal=causal),
        "fused": partial(startile.attention, *arrays, causal=causal),
        "staged": partial(startile.attention, *arrays, causal=causal, fuse=False),
    }
    expected, *ours = (np.asarray(side()) for side in sides.values())
    for result in ours:
        np.testing.assert_allclose(result, expected, atol=1e-5)

    seconds = np.array([[turn(side) for side in sides.values()] for _ in range(rounds)]).T
    flops = 4 * heads * length**2 * size / (2 if causal else 1)
    rates = " | ".join(f"{flops / np.median(side) / 1e9:.0f}" for side in seconds)
    ratios = " | ".join(f"{np.median(a / b):.2f}" for a, b in itertools.pairwise(seconds))
    return f"| {'causal' if causal else 'none'} | {length} | {size} | {rates} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    (cpu,) = startile.get_runtime().devices
    torch.set_num_threads(cpu.workers)
    threadpoolctl.threadpool_limits(cpu.workers)
    print(f"Measured on {cpu.workers} cores of {cpu.model}, with PyTorch {torch.__version__}.")
    print(f"Ceilings, best of {args.rounds} turns: {ceilings(args.rounds)}.")
    print(f"Batch 1, {args.heads} heads. Rates in GFLOP/s.\n")
    print("| Mask | Length | Size | PyTorch | Fused | Staged | Fused / PyTorch | Staged / fused |")
    print("|---" * 8 + "|")
    with torch.inference_mode():
        for causal, length, size in itertools.product((False, True), args.lengths, args.sizes):
            print(compare(args.heads, length, size, causal, args.rounds), flush=True)


if __name__ == "__main__":
    main()
