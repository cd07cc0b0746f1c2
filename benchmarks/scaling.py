"""Time per token of a causal window and of LongNet's dilation. If cost is linear, it is constant.

All lengths take turns within each round, so a machine that slows down does not look like growth.
"""

import itertools
from functools import partial
from typing import Any

import method
import numpy as np

import startile

SIZE = 64
WIDTH = 256
PATTERNS = [(512, 1), (2048, 4), (8192, 16)]
CASES: dict[str, dict[str, Any]] = {
    "window": {"window": (WIDTH - 1, 0)},
    "dilation": {"dilation": PATTERNS, "causal": True},
}
FORMS = (True, False)
"""The values of `fuse`."""


def times_seen(case: str, head: int, i: int) -> np.ndarray:
    """How often query i attends to each key up to itself."""
    j = np.arange(i + 1)
    if case == "window":
        return i - j < WIDTH
    joined = [
        (j // w == i // w) & (j % w % r == head % r) & (i % w % r == head % r) for w, r in PATTERNS
    ]
    return np.asarray(np.sum(joined, axis=0))


def check_last_rows(case: str, qkv: np.ndarray, out: np.ndarray) -> None:
    """Compare with the definition, on enough queries to meet every pattern."""
    head, length = len(out) - 1, out.shape[1]
    q, k, v = qkv[:, head]
    for i in range(length - max(r for _, r in PATTERNS), length):
        seen = times_seen(case, head, i)
        (j,) = seen.nonzero()
        weights = seen[j] * np.exp(k[j] @ q[i] / np.sqrt(SIZE))
        np.testing.assert_allclose(out[head, i], weights @ v[j] / weights.sum(), atol=1e-5)


def measure(case: str, qkv: np.ndarray, lengths: list[int], rounds: int, reuse: bool) -> None:
    sides: dict[tuple[int, bool], method.Side] = {}
    room = np.empty_like(qkv[0])
    for length, fuse in itertools.product(lengths, FORMS):
        prefix, out = qkv[:, :, :length], room[:, :length] if reuse else None
        sides[length, fuse] = partial(
            startile.attention, *prefix, out=out, fuse=fuse, **CASES[case]
        )
        check_last_rows(case, prefix, sides[length, fuse]())

    seconds = method.take_turns(sides, rounds)
    per_token = {(length, fuse): turns / length for (length, fuse), turns in seconds.items()}
    for length in lengths:
        times = [f"{1e6 * np.median(per_token[length, fuse]):.2f}" for fuse in FORMS]
        growth = [method.ratio(per_token[length, f], per_token[lengths[0], f]) for f in FORMS]
        method.print_row(case, f"{length:,}", *times, *growth)


def main() -> None:
    parser = method.command_line(__doc__, rounds=5)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2**n for n in range(14, 19)])
    parser.add_argument("--out", action="store_true", help="reuse one array for the output")
    args = parser.parse_args()

    method.begin()
    print(f"Batch 1, {args.heads} heads of size {SIZE}, float32, causal.")
    print(f"The window is {WIDTH} keys, and the dilation {PATTERNS}.")
    print("Microseconds per token, and their growth since the shortest length.")
    method.print_header("Case", "Length", "Fused", "Staged", "Fused growth", "Staged growth")
    shape = (3, args.heads, max(args.lengths), SIZE)
    qkv = np.random.default_rng(0).standard_normal(shape, np.float32)
    for case in CASES:
        measure(case, qkv, sorted(args.lengths), args.rounds, args.out)


if __name__ == "__main__":
    main()
