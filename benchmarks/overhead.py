"""Wall time per empty task on all cores, beside Dask's threaded scheduler and StarPU.

Submitted: from the first submit until all are done, under dmdas with the trace on and the models
stored, in a fresh runtime. The codelet is a Python function, or a Numba one. Replayed: one
`graph.run()` after the first, with the trace on. Dask: `dask.threaded.get` on a graph that is
already built. StarPU: `tasks_overhead` from Debian's starpu-examples, if that is installed. Each
figure is a median, with the range beside it, and the sides take turns so that a machine's slow
spells fall on all.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask.threaded
import numba
import numpy as np
from dask.task_spec import Task, TaskRef

import startile

WORKERS = startile.get_runtime().devices[0].workers


def nothing(x: np.ndarray | None = None) -> None:
    pass


GRAPHS = {
    "independent, reading one handle": ("r", 1),
    "one chain": ("rw", 1),
    "64 chains, on tiles of one array": ("rw", 64),
}
COMPILED = numba.njit(nothing, nogil=True)


def submit_all(rt: startile.Runtime, codelet: startile.Codelet, chains: int, tasks: int) -> None:
    tiles = list(rt.register(np.zeros(chains)).partition((1,)))
    for i in range(tasks):
        rt.submit(codelet, tiles[i % chains])


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def submitted(function: Callable[..., None], mode: str, chains: int, tasks: int) -> float:
    codelet = startile.codelet((mode,))(function)
    with tempfile.TemporaryDirectory() as home, startile.Runtime(policy="dmdas", home=home) as rt:
        seconds = timed(lambda: (submit_all(rt, codelet, chains, tasks), rt.wait()))
        assert rt.trace.tasks_run == tasks
    return seconds / tasks


def replayed(mode: str, chains: int, tasks: int) -> float:
    with startile.Runtime(home=False) as rt:
        with rt.capture() as graph:
            submit_all(rt, startile.codelet((mode,))(COMPILED), chains, tasks)
        assert graph.compiled
        graph.run()
        seconds = statistics.median(timed(graph.run) for _ in range(9))
        assert rt.trace.tasks_run == 10 * tasks
    return seconds / tasks


def with_dask(mode: str, chains: int, tasks: int) -> float:
    graph = {
        i: Task(i, nothing, TaskRef(i - chains) if mode == "rw" and i >= chains else None)
        for i in range(tasks)
    }
    results = list(range(tasks - chains if mode == "rw" else 0, tasks))
    return timed(partial(dask.threaded.get, graph, results, num_workers=WORKERS)) / tasks


def with_starpu(program: Path, policy: str, tasks: int) -> float:
    with tempfile.TemporaryDirectory() as home:
        settings = {"STARPU_HOME": home, "STARPU_SCHED": policy, "STARPU_NCPU": str(WORKERS)}
        command = [str(program), "-i", str(tasks), "-b", "1"]
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    return float(re.findall(r"Per task: ([\d.]+) usecs", result.stderr)[-1]) * 1e-6


def print_row(name: str, sides: list[Callable[[], float]], rounds: int) -> None:
    runs = zip(*[[side() * 1e6 for side in sides] for _ in range(rounds)], strict=True)
    cells = [f"{statistics.median(x):.3g} ({min(x):.3g} to {max(x):.3g})" for x in runs]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only-submitted", action="store_true")
    args = parser.parse_args()

    COMPILED(np.zeros(1))
    COMPILED(np.broadcast_to(0.0, 1))  # A task that only reads gets a read-only array.
    sides = {
        "Submitted, Python": partial(submitted, nothing),
        "Submitted, compiled": partial(submitted, COMPILED),
    }
    if not args.only_submitted:
        sides |= {"Replayed": replayed, "Dask, threads": with_dask}
    print(f"Measured microseconds per task, for {args.tasks:,} tasks on {WORKERS} workers.\n")
    print(f"| Graph | {' | '.join(sides)} |\n{'|---' * (1 + len(sides))}|")
    for name, graph in GRAPHS.items():
        print_row(name, [partial(side, *graph, args.tasks) for side in sides.values()], args.rounds)

    program = next(Path("/usr/lib").glob("*/starpu/examples/tasks_overhead"), None)
    if program is None:
        print("\nStarPU is not installed: apt-get install starpu-examples")
    elif not args.only_submitted:
        print("\n| | lws | dmdas |\n|---|---|---|")
        runs = [partial(with_starpu, program, policy, args.tasks) for policy in ("lws", "dmdas")]
        print_row("StarPU, one chain", runs, args.rounds)


if __name__ == "__main__":
    main()
