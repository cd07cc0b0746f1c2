"""`startile demo`."""

import shlex
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from startile import Runtime, attention
from startile.cli import values
from startile.cli.output import (
    ClusterOption,
    JsonFlag,
    duration,
    print_json,
    print_table,
    printable,
)
from startile.runtime.base.atomic import check_writable

_SHAPE = (1, 12, 1024, 64)
_REPEATS = 9
_TOLERANCE = 1e-5


def demo(
    trace: Annotated[Path, typer.Option(help="Where to save the trace.")] = Path(
        "startile-demo.json"
    ),
    cpu: Annotated[int | None, typer.Option(help="CPU workers. Default: every core.")] = None,
    cluster: ClusterOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run one causal attention layer of GPT-2's size, staged and fused, and check it."""
    check_writable(trace)
    q, k, v = np.random.default_rng(0).standard_normal((3, *_SHAPE), np.float32)
    with Runtime(cpu=cpu, cluster=values.cluster(cluster)) as runtime:
        forms = {"staged": False, "fused": True}
        seconds = {name: _time(q, k, v, fuse) for name, fuse in forms.items()}
        runtime.trace.clear()  # Keep one run of each, placed by what the timed runs taught.
        outputs = {}
        for name, fuse in forms.items():
            with runtime.label(name):
                outputs[name] = attention(q, k, v, causal=True, fuse=fuse)
    runtime.trace.save(trace)

    expected = _plain_attention(q, k, v)  # Last, since BLAS's threads spin on after it.
    batch, heads, length, size = _SHAPE
    runs: dict[str, dict[str, Any]] = {}
    for name, output in outputs.items():
        workers = sorted(str(task.worker) for task in runtime.trace.tasks if task.label == name)
        runs[name] = {
            "measured_seconds": seconds[name],
            "measured_gflops": 2 * batch * heads * length**2 * size / seconds[name] / 1e9,
            "largest_error": float(np.abs(output - expected).max()),
            "tasks_per_worker": {worker: workers.count(worker) for worker in workers},
        }
    correct = all(run["largest_error"] <= _TOLERANCE for run in runs.values())

    if as_json:
        print_json({"shape": _SHAPE, "runs": runs, "correct": correct, "trace": str(trace)})
    else:
        print(f"Causal attention: {heads} heads, {length} tokens, head size {size}, float32.")
        print(f"Times are measured: the median of {_REPEATS} warm runs.\n")
        print_table(
            ("", "time", "GFLOP/s", "largest error", "tasks per worker"), map(_row, runs.items())
        )
        verdict = "Both match" if correct else "MISMATCH with"
        print(f"\n{verdict} plain float64 attention, to {_TOLERANCE}.")
        print(f"Saved the trace. Try: startile trace summary {printable(shlex.quote(str(trace)))}")
    if not correct:
        raise typer.Exit(1)


def _time(q: np.ndarray, k: np.ndarray, v: np.ndarray, fuse: bool) -> float:
    seconds = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        attention(q, k, v, causal=True, fuse=fuse)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])  # The first run compiles.


def _row(named_run: tuple[str, dict[str, Any]]) -> tuple[str, ...]:
    name, run = named_run
    tasks = ", ".join(f"{count} on {worker}" for worker, count in run["tasks_per_worker"].items())
    speed = duration(run["measured_seconds"]), f"{run['measured_gflops']:.0f}"
    return name, *speed, f"{run['largest_error']:.1e}", tasks


def _plain_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = q.astype(np.float64) @ k.mT / np.sqrt(q.shape[-1])
    scores[..., ~np.tri(q.shape[-2], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights @ v / weights.sum(-1, keepdims=True))
