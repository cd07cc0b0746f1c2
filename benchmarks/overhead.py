"""Wall time per empty task, from the first submit until all are done: dmdas, trace on, all cores.

Models are stored, in a temporary home. Each figure is the median over fresh runtimes, with the
range beside it. The sizes take turns, so that a machine's slow spells fall on both.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import numpy as np

import startile


@startile.codelet(modes=("r",))
def look(x: np.ndarray) -> None:
    pass


@startile.codelet(modes=("rw",))
def touch(x: np.ndarray) -> None:
    pass


GRAPHS = {
    "independent, reading one handle": (look, 1),
    "one chain": (touch, 1),
    "64 chains, on tiles of one array": (touch, 64),
}


def microseconds(codelet: startile.Codelet, handles: int, tasks: int) -> float:
    with tempfile.TemporaryDirectory() as home, startile.Runtime(policy="dmdas", home=home) as rt:
        tiles = list(rt.register(np.zeros(handles)).partition((1,)))
        start = time.perf_counter()
        for i in range(tasks):
            rt.submit(codelet, tiles[i % handles])
        rt.wait()
        seconds = time.perf_counter() - start
        assert rt.trace.recorded == tasks
    return seconds / tasks * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("Measured microseconds per task.\n")
    print("| Graph | " + " | ".join(f"{tasks:,} tasks" for tasks in args.tasks) + " |")
    print("|---" * (1 + len(args.tasks)) + "|")
    for name, graph in GRAPHS.items():
        runs: dict[int, list[float]] = {tasks: [] for tasks in args.tasks}
        for _, tasks in itertools.product(range(args.rounds), args.tasks):
            runs[tasks] += [microseconds(*graph, tasks) for _ in range(max(1, 100_000 // tasks))]
        cells = [
            f"{statistics.median(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in runs.values()
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
