"""Whether a long mixed load leaves memory, threads and file handles flat.

Eight threads share the default runtime. Each draws attention calls of any shape, dtype and
options, forward and backward, on arrays and handles, and now and then a graph of its own codelets,
a failure, a captured graph or a short-lived runtime that spills. One call in ten is checked against
the tests' oracle. The exit status is 1 if a result is wrong or a resource is not flat.
"""

import argparse
import gc
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

import startile

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import calls
from harness import copy, explode, increment

THREADS = 8
SAMPLES = 20
CHECKED_SHARE = 0.1
MEMORY_SLACK = 0.03
"""How far the last quarter's memory may lie above that of the quarter before."""


class Sample(NamedTuple):
    seconds: float
    errands: int
    tasks: int
    mebibytes: float
    threads: int
    files: int


def attend(draw: random.Random, runtime: startile.Runtime) -> None:
    call = calls.random_call(draw.getrandbits(32), longest=draw.choice([12, 40, 40, 150, 400]))
    is_backward = draw.random() < 0.4
    if draw.random() < CHECKED_SHARE:
        (calls.check_backward if is_backward else calls.check_forward)(runtime, call)
    else:
        (call.backward if is_backward else call.forward)(runtime)


def count(draw: random.Random, runtime: startile.Runtime) -> None:
    shape = draw.randint(1, 300), draw.randint(1, 300)
    x, y = runtime.zeros(shape), runtime.register(np.empty(shape))
    for tile in x.partition([draw.randint(n // 4 + 1, n + 1) for n in shape]).flat:
        runtime.submit(increment, tile)
    runtime.submit(copy, x, y)
    assert (y.read() == 1).all()


def fail(draw: random.Random, runtime: startile.Runtime) -> None:
    try:
        runtime.run(explode, runtime.zeros(draw.randint(1, 10_000)))
    except startile.TaskError:
        return
    raise AssertionError("a failure went unreported")


def replay(draw: random.Random, runtime: startile.Runtime) -> None:
    arrays = np.random.default_rng(0).random((3, 2, draw.randint(20, 200), 16), np.float32)
    handles = [*map(runtime.register, arrays)]
    with runtime.capture() as graph:
        out = startile.attention(*handles, causal=True, on="cpu")
    for _ in range(3):
        graph.run()
    assert np.allclose(out.read(), startile.attention(*arrays, causal=True), atol=1e-5)


def spill(draw: random.Random, _: startile.Runtime) -> None:
    with startile.Runtime(cpu=2, memory_limit="1MiB") as own:
        x = own.zeros((draw.randint(200, 400), 1024))
        for rows in x.partition((16, -1)).flat:
            own.submit(increment, rows)
        assert (x.read() == 1).all()


WEIGHTS = {attend: 90, count: 6, fail: 1, replay: 2, spill: 1}


def soak(seconds: float, seed: int) -> list[Sample]:
    """The threads pause for each sample, so that it shows what is kept and not what is in use."""
    runtime, process = startile.get_runtime(), psutil.Process()
    draws = [random.Random(f"{seed} {thread}") for thread in range(THREADS)]
    samples, errands, start = [], itertools.count(), time.monotonic()

    def work(draw: random.Random, pause: threading.Event) -> None:
        while not pause.is_set():
            (errand,) = draw.choices([*WEIGHTS], [*WEIGHTS.values()])
            errand(draw, runtime)
            next(errands)

    print("| Seconds | Errands | Tasks | RSS, MiB | Threads | Files |")
    print("|---" * len(Sample._fields) + "|")
    for number in range(SAMPLES):
        pause = threading.Event()
        with ThreadPoolExecutor(THREADS) as pool:
            futures = [pool.submit(work, draw, pause) for draw in draws]
            try:
                left = start + (number + 1) * seconds / SAMPLES - time.monotonic()
                wait(futures, left, FIRST_EXCEPTION)
            finally:
                pause.set()
        for future in futures:
            future.result()
        gc.collect()
        sample = Sample(
            time.monotonic() - start, next(errands) - number, runtime.trace.tasks_run,
            process.memory_info().rss / 2**20,
            threading.active_count(), process.num_fds(),
        )  # fmt: skip
        print("|", " | ".join(f"{value:,.0f}" for value in sample), "|", flush=True)
        samples.append(sample)
    return samples


def is_flat(samples: list[Sample], resource: str, slack: float) -> bool:
    """The first half of the run is for the caches and the trace to fill. Counts go by their
    least, since the models may be being saved to a file."""
    values, quarter = [getattr(sample, resource) for sample in samples], len(samples) // 4
    typical = median if slack else min
    before, last = typical(values[-2 * quarter : -quarter]), typical(values[-quarter:])
    flat = last <= before * (1 + slack)
    print(f"{resource}: {before:,.0f}, then {last:,.0f}: {'flat' if flat else 'GROWING'}")
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["STARTILE_HOME"] = home  # The user's own models stay as they are.
        samples = soak(60 * options.minutes, options.seed)
        dropped = startile.get_runtime().trace.dropped
        startile.get_runtime().close()
    print("\nMeasured, in the third quarter of the run and in the last:")
    slacks = {"mebibytes": MEMORY_SLACK, "threads": 0, "files": 0}
    verdicts = [is_flat(samples, resource, slack) for resource, slack in slacks.items()]
    if not dropped:
        print("The run was too short to fill the trace, which grows until it is full.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
