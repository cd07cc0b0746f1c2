"""The tiled Cholesky of examples/, in float64, against LAPACK's multithreaded `dpotrf`.

Both factor the same Fortran-ordered matrix in place, with the same BLAS. The sides take turns, and
a ratio is the median over rounds of the ratio within a round.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from scipy.linalg.lapack import dpotrf

import startile

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from cholesky import cholesky, positive_definite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--order", type=int, default=8192)
    parser.add_argument("--tile", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    original = positive_definite(args.order)
    matrix, expected = original.copy(order="F"), np.linalg.cholesky(original)
    with startile.Runtime(home=False) as rt:
        handle = rt.register(matrix)
        with rt.capture() as graph:
            cholesky(handle, args.tile)
        sides = {
            "dpotrf": lambda: dpotrf(matrix, lower=True, clean=False, overwrite_a=True),
            "submitted": lambda: (cholesky(handle, args.tile), rt.wait()),
            "replayed": graph.run,
        }
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for round in range(1 + args.rounds):  # The first warms up, and is checked.
            for name, side in sides.items():
                matrix[...] = original
                time.sleep(0.2)
                start = time.perf_counter()
                side()
                seconds[name] += [time.perf_counter() - start] * bool(round)
                assert round or np.allclose(np.tril(matrix), expected, rtol=0, atol=1e-11)

    print(f"Measured at order {args.order:,}, in {len(graph)} tasks on tiles of {args.tile}.\n")
    print("| | GFLOP/s | Times dpotrf |\n|---|---|---|")
    for name, own in seconds.items():
        ratio = np.median(np.divide(seconds["dpotrf"], own))
        print(f"| {name} | {args.order**3 / 3e9 / np.median(own):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
