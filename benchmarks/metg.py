"""METG(50%), from the Task Bench paper: how short tasks can be before half the throughput is lost.

A graph has columns and steps. Each task reads some results of the step before, spins in a compiled
loop without the GIL, and writes its own result. The loop is made shorter and shorter. Efficiency is
the time that the loops take alone, on one core, over wall time times workers. METG is wall time
times workers over tasks, at the point where efficiency crosses a half.

Startile's time includes submitting. Dask gets a graph that is already built. Results are compared.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import dask.threaded
import numba
import numpy as np
from dask.task_spec import Task, TaskRef
from overhead import WORKERS, timed

import startile

WIDTH = 1 << (4 * WORKERS - 1).bit_length()
LEVELS = WIDTH.bit_length() - 1

Pattern = Callable[[int, int], list[int]]
PATTERNS: dict[str, Pattern] = {
    "stencil": lambda step, i: [j for j in (i - 1, i, i + 1) if 0 <= j < WIDTH],
    "FFT": lambda step, i: [i, i ^ (1 << step % LEVELS)],
    "tree": lambda step, i: [i // 2],
    "all-to-all": lambda step, i: list(range(WIDTH)),
}


@numba.njit(nogil=True)
def spin(x: float, turns: int) -> float:
    for _ in range(turns):
        x = x * 0.999999 + 1e-6
    return x


@startile.codelet(modes=("r", "w"))
def interpreted(inputs: list[np.ndarray], out: np.ndarray, *, turns: int) -> None:
    out[0] = spin(inputs[-1][0], turns)


@startile.codelet(modes=("r", "w"))
@numba.njit(nogil=True)
def compiled(inputs: list[np.ndarray], out: np.ndarray, *, turns: int) -> None:
    out[0] = spin(inputs[-1][0], turns)


def pure(turns: int, *inputs: float) -> float:
    return spin(inputs[-1], turns)


def with_startile(replay: bool, pattern: Pattern, steps: int, turns: int) -> tuple[float, float]:
    cells = np.zeros((steps + 1, WIDTH))
    with startile.Runtime(home=False) as rt:
        handle = rt.register(cells)
        grid = [list(row.partition((1,))) for row in handle]

        def submit(codelet: startile.Codelet) -> None:
            for step in range(steps):
                for i in range(WIDTH):
                    inputs = [grid[step][j] for j in pattern(step, i)]
                    rt.submit(codelet, inputs, grid[step + 1][i], args={"turns": turns})

        if not replay:
            return timed(lambda: (submit(interpreted), rt.wait())), cells[-1, 0]
        with rt.capture() as graph:
            submit(compiled)
        assert graph.compiled
        graph.run()
        return timed(graph.run), cells[-1, 0]


def with_dask(pattern: Pattern, steps: int, turns: int) -> tuple[float, float]:
    graph = {}
    for step in range(steps):
        for i in range(WIDTH):
            inputs = [TaskRef(("x", step - 1, j)) if step else 0.0 for j in pattern(step, i)]
            graph["x", step, i] = Task(("x", step, i), pure, turns, *inputs)
    results: list[tuple[float, ...]] = []
    keys = list(graph)  # All of them, or Dask would skip the leaves of a tree.
    seconds = timed(lambda: results.append(dask.threaded.get(graph, keys, num_workers=WORKERS)))
    return seconds, results[0][-WIDTH]


def metg(side: Callable[..., tuple[float, float]], pattern: Pattern, rounds: int) -> float:
    """In seconds, by halving the loop and interpolating between the last two points."""
    turn_seconds = min(timed(partial(spin, 0.0, 1 << 22)) for _ in range(9)) / (1 << 22)
    turns, before = int(4e-3 / turn_seconds), None
    while True:
        steps = min(400, max(12, int(0.15 * WORKERS / (turns * turn_seconds * WIDTH))))
        runs = [side(pattern, steps, turns) for _ in range(rounds)]
        assert {value for _, value in runs} == {spin(0.0, turns * steps)}
        each = statistics.median(seconds for seconds, _ in runs) * WORKERS / (steps * WIDTH)
        efficiency = turns * turn_seconds / each
        if efficiency < 0.5:
            assert before is not None, "even tasks of 4 ms are under half the throughput"
            return float(np.interp(0.5, [efficiency, before[0]], [each, before[1]]))
        turns, before = turns // 2, (efficiency, each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    sides = with_dask, partial(with_startile, False), partial(with_startile, True)
    print(f"Measured METG(50%) in microseconds, {WIDTH} columns on {WORKERS} workers.\n")
    print("| Graph | Dask, threads | Submitted | Times smaller | Replayed | Times smaller |")
    print("|---" * 6 + "|")
    for name, pattern in PATTERNS.items():
        theirs, *ours = (metg(side, pattern, rounds) * 1e6 for side in sides)
        cells = [f"{one:.3g} | {theirs / one:.3g}" for one in ours]
        print(f"| {name} | {theirs:.3g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
