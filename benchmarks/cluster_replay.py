"""Captured graphs on two one-thread worker processes, and the bytes that a stencil moves.

The solver is `examples/conjugate_gradient.py` with two strips, which sends five messages one after
another in an iteration. An iteration's compute is the time of its tasks on the busier worker, from
the trace, and the rest is what the cluster adds. The clock runs around `graph.run`.
"""

import sys
import time
from pathlib import Path

import numba
import numpy as np
from method import command_line, print_header, print_row

import startile

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import conjugate_gradient

SIDE, TILE = 1024, 256


def spread(values: list[float], digits: int = 2) -> str:
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def timed(rt: startile.Runtime, graph: startile.CapturedGraph, times: int) -> tuple[float, float]:
    """Seconds for each run, and those of its tasks on the busier worker."""
    rt.trace.clear()
    start = time.perf_counter()
    assert graph.run(times=times) == times
    seconds = time.perf_counter() - start
    busy = [total.busy for total in rt.trace.summary(by="worker").values()]
    return seconds / times, max(busy) / times


def solver(rt: startile.Runtime, rounds: int) -> None:
    print_header("solver's grid", "workers used", "ms an iteration", "beyond its compute")
    for side in (256, 512, 1024, 2048):
        b = np.random.default_rng(0).standard_normal((side, side))
        graph, *_ = conjugate_gradient.capture(rt, b, strips=2, tolerance=0.0)
        graph.run(times=20)
        whole, compute = 1e3 * np.array([timed(rt, graph, 400) for _ in range(rounds)]).T
        used = len({task.worker for task in rt.trace.tasks})
        print_row(f"{side} by {side}", used, spread(whole), spread(whole - compute))


@startile.codelet(modes=("rw",))
@numba.njit(nogil=True)
def add_one(x: np.ndarray) -> None:
    x += 1


def small_tasks(rt: startile.Runtime, rounds: int) -> None:
    print_header("µs a task, in 16 chains", "`run()`", "`run(times=100)`")
    for tasks in (1000, 10_000):
        chains = rt.zeros((16, 4))
        with rt.capture() as graph:
            for n in range(tasks):
                rt.submit(add_one, chains[n % 16])
        graph.run(times=5)
        cells = [[1e6 * timed(rt, graph, n)[0] / tasks for _ in range(rounds)] for n in (1, 100)]
        assert chains.read().sum() == 4 * tasks * (5 + 101 * rounds)
        print_row(f"{tasks:,} tasks", *map(spread, cells))


@startile.codelet(modes=("r", "w"))
def jacobi(a: np.ndarray, b: np.ndarray) -> None:
    b[...] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])


def sweeps(rt: startile.Runtime, u: startile.Handle, v: startile.Handle, grouped: bool) -> None:
    for source, target in ((u, v), (v, u)):
        for i, j in np.ndindex(SIDE // TILE, SIDE // TILE):
            around = source[i * TILE : (i + 1) * TILE + 2, j * TILE : (j + 1) * TILE + 2]
            tile = target[1:-1, 1:-1][i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE]
            rt.submit(jacobi, around, tile, group=i * TILE * 2 // SIDE if grouped else None)


def stencil(rt: startile.Runtime, pairs: int) -> None:
    print_header(f"{2 * pairs} sweeps", "workers used", "bytes over the halo's", "ms a sweep")
    for is_replayed, grouped in ((False, True), (False, False), (True, True), (True, False)):
        u, v = (rt.register(np.ones((SIDE + 2, SIDE + 2))) for _ in range(2))
        rt.trace.clear()
        start = time.perf_counter()
        if is_replayed:
            with rt.capture() as graph:
                sweeps(rt, u, v, grouped)
            graph.run(times=pairs)
        for _ in range(0 if is_replayed else pairs):
            sweeps(rt, u, v, grouped)
        rt.wait()
        seconds = time.perf_counter() - start
        between = [x.bytes for x in rt.trace.transfers if "host" not in (x.source, x.destination)]
        print_row(
            f"{'replayed' if is_replayed else 'submitted'}, {'with' if grouped else 'no'} groups",
            len({task.worker for task in rt.trace.tasks}),
            f"{sum(between) / (2 * pairs) / (2 * SIDE * 8):.1f}", f"{500 * seconds / pairs:.1f}",
        )  # fmt: skip


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    parser.add_argument("--only", choices=["solver", "small", "stencil"])
    options = parser.parse_args()
    with startile.Runtime(cluster=2, cpu=1, home=False) as rt:
        print(f"Measured on {rt.devices[0].model}.")
        if options.only in (None, "solver"):
            solver(rt, options.rounds)
        if options.only in (None, "small"):
            small_tasks(rt, options.rounds)
        if options.only in (None, "stencil"):
            stencil(rt, pairs=150)


if __name__ == "__main__":
    main()
