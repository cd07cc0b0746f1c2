"""What `attention_vjp` spends on guarding its inputs, beside the two passes themselves.

The guard takes checksums after the forward pass, and again before the backward pass. Both are timed
in place, so they find the cache as the passes left it.
"""

import time
from unittest import mock

import numpy as np
from method import begin, command_line, print_header, print_row

import startile
from startile._ops import saved as _saved

CASES = {
    "8 heads of 64 tokens": (8, 64, 64, {}),
    "8 heads of 1,024 tokens, causal": (8, 1024, 1024, {"causal": True}),
    "8 heads of 4,096 tokens": (8, 4096, 4096, {}),
    "a window of 256 in 4,096 tokens": (8, 4096, 4096, {"window": (255, 0)}),
    "one query on 16,384 keys": (8, 1, 16384, {}),
}
CALLS = 5


def measure(heads: int, queries: int, keys: int, options: dict, rounds: int) -> np.ndarray:
    """For each round, the seconds of both passes with the guard, and of the guard alone."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((heads, n, 64), np.float32) for n in (queries, keys, keys))
    seconds = np.zeros((rounds + 1, 2))

    def timed(method):
        def call(*arguments):
            start, result = time.perf_counter(), method(*arguments)
            row[1] += time.perf_counter() - start
            return result

        return call

    guard = _saved.SavedInputs
    with mock.patch.multiple(guard, save=timed(guard.save), check=timed(guard.check)):
        for row in seconds:
            start = time.perf_counter()
            for _ in range(CALLS):
                startile.attention_vjp(q, k, v, **options)[1](q)
            row[0] = time.perf_counter() - start
    return seconds[1:] / CALLS  # The first round warms up.


def main() -> None:
    rounds = command_line(__doc__).parse_args().rounds
    begin()
    print_header("Call, float32 of size 64", "Both passes, ms", "The guard's share")
    for name, case in CASES.items():
        whole, guard = measure(*case, rounds).T
        print_row(name, f"{np.median(whole) * 1e3:.3g}", f"{np.median(guard / whole):.1%}")


if __name__ == "__main__":
    main()
