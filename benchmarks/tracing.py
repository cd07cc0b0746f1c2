"""The trace: what recording costs, how fast a huge one is summarised, and how true a simulation is.

cost: the time spent in the recorder, clocked in place, over that of the attention calls. That is
an upper bound, since another worker computes meanwhile. Streaming adds the writer's time.
summary: `startile trace summary` in a new process, on a streamed run of staged attention.
simulation: the makespan of `trace.simulate()` under the run's own policy, over the run's.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import startile
from startile.runtime.graphs import log
from startile.runtime.trace.recorder import Recorder

Program = Callable[[startile.Runtime], Any]


def attention(shape: tuple[int, ...], **options: Any) -> Callable[[], Any]:
    arrays = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    return partial(startile.attention, *arrays, **options)


@contextmanager
def clocked(owner: Any, method: str) -> Iterator[list[float]]:
    original, seconds = getattr(owner, method), [0.0]

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        original(*args)
        seconds[0] += time.perf_counter() - start

    with mock.patch.object(owner, method, timed):
        yield seconds


def cost(folder: Path, args: argparse.Namespace) -> None:
    def share(call: Callable[[], Any], **settings: Any) -> str:
        with (
            clocked(Recorder, "add") as adding,
            clocked(log, "report") as reporting,
            clocked(Recorder, "flush") as writing,
        ):
            with startile.Runtime(**settings):
                call()
                adding[0] = reporting[0] = writing[0] = 0.0
                start = time.perf_counter()
                while (seconds := time.perf_counter() - start) < 4.0:
                    call()
            return f"{(adding[0] + reporting[0] + writing[0]) / seconds:.2%}"

    print("\n| Call | In memory | With `trace_file` |\n|---|---|---|")
    for title, call in {
        "8 heads of 4,096 tokens": attention((1, 8, 4096, 64)),
        "8 heads of 1,024 tokens, causal": attention((1, 8, 1024, 64), causal=True),
        "the same, `fuse=False`": attention((1, 8, 1024, 64), causal=True, fuse=False),
        "8 heads of 64 tokens": attention((1, 8, 64, 64)),
    }.items():
        streamed = share(call, trace_file=folder / "cost.json")
        print(f"| {title} | {share(call)} | {streamed} |", flush=True)


def summary(folder: Path, args: argparse.Namespace) -> None:
    path = args.keep or folder / "huge.json"
    if not path.exists():
        with startile.Runtime(cpu=8, clock="virtual", compute=False, trace_file=path) as rt:
            q = rt.register(np.zeros((1, 1, 4096, 64), np.float32))
            while rt.trace.tasks_run < args.tasks:
                startile.attention(q, q, q, causal=True, fuse=False, tile=(128, 128))
                rt.wait()
    start = time.perf_counter()
    command = [sys.executable, "-m", "startile", "trace", "summary", str(path)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    tasks = text.partition(" tasks ran")[0].split()[-1]
    print(
        f"\n{tasks} tasks in {path.stat().st_size / 1e9:.2f} GB: summarised in {seconds:.1f} s "
        f"({usage.ru_utime:.1f} user, {usage.ru_stime:.1f} system), with a peak of "
        f"{usage.ru_maxrss / 2**20:.1f} GiB"
    )


@startile.codelet(("rw",))
def nudge(x: np.ndarray) -> None:
    x += 1


def tiny_tasks(rt: startile.Runtime) -> None:
    handles = [rt.zeros(16) for _ in range(16)]
    for handle in handles * 200:
        rt.submit(nudge, handle)
    rt.wait()


def calls(length: int = 2048, **options: Any) -> Program:
    call = attention((1, 8, length, 64), causal=True, **options)
    return lambda _: [call() for _ in range(4)]


def replays(rt: startile.Runtime, graphs: dict[startile.Runtime, Any]) -> None:
    if rt not in graphs:
        q = rt.register(np.random.default_rng(0).standard_normal((1, 8, 1024, 64), np.float32))
        with rt.capture() as graphs[rt]:
            startile.attention(q, q, q, causal=True, fuse=False)
    for _ in range(5):
        graphs[rt].run()


def simulation(folder: Path, args: argparse.Namespace) -> None:
    small = attention((1, 8, 64, 64))
    machine = Path(__file__).parent.parent / "examples" / "cluster.toml"
    (folder / "two.toml").write_text(machine.read_text().replace("nodes = 64", "nodes = 2"))
    runs: dict[str, tuple[dict[str, Any], Program]] = {
        "fused attention": ({}, calls()),
        "staged attention": ({}, calls(fuse=False)),
        "staged, under `eager`": ({"policy": "eager"}, calls(fuse=False)),
        "staged, under `lws`, tiles of 128": (
            {"policy": "lws"},
            calls(fuse=False, tile=(128, 128)),
        ),
        "staged, under a `memory_limit` of 8 MiB": ({"memory_limit": "8MiB"}, calls(fuse=False)),
        "200 small calls": ({}, lambda _: [small() for _ in range(200)]),
        "3,200 tiny tasks": ({}, tiny_tasks),
        "replayed": ({}, partial(replays, graphs={})),
        "virtual, 16 GPUs": (
            {"clock": "virtual", "machine": folder / "two.toml"},
            calls(fuse=False),
        ),
        "a cluster of two": ({"cluster": 2}, calls()),
        "the same, 8,192 tokens": ({"cluster": 2}, calls(8192)),
    }
    print("\n| Run | Median | Range |\n|---|---|---|")
    for title, (settings, program) in runs.items():
        ratios = []
        with startile.Runtime(**settings) as rt:
            program(rt)
            for _ in range(args.rounds):
                rt.trace.clear()
                program(rt)
                simulated = rt.trace.simulate().summary()
                ratios.append(simulated.makespan / rt.trace.summary().makespan)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {title} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (cost, summary, simulation)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="where the huge trace is, or is to be kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else parts:
            parts[name](Path(folder), args)


if __name__ == "__main__":
    main()
