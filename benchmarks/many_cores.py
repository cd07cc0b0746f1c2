"""How attention's plans fit processors of 64 and 128 cores, and what each worker costs the caller.

The first table is modelled. The tiling and the policy are the real ones, on the virtual clock, with
no overhead for a task, as in a repeated call. Each core has its own share of the memory's rate,
and no memory is further than any other. Efficiency is one core's time over the cores' total.

The second is measured here, with more workers than cores.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import startile

MACHINE = """task_overhead_seconds = 0.0
[[device]]
kind = "cpu"
workers = {}
flops_per_second = 1.6e11
bytes_per_second = 5e9
"""
CORES = (64, 128)


def forward(heads: int, kv_heads: int, queries: int, keys: int, **options: object) -> Callable:
    def call(rt: startile.Runtime) -> None:
        q, out = (empty(rt, heads, queries) for _ in range(2))
        startile.attention(q, *(empty(rt, kv_heads, keys) for _ in range(2)), out=out, **options)

    return call


def both_passes(heads: int, tokens: int) -> Callable:
    def call(rt: startile.Runtime) -> None:
        q, k, v, dout = (empty(rt, heads, tokens) for _ in range(4))
        startile.attention_vjp(q, k, v, causal=True)[1](dout)

    return call


def empty(rt: startile.Runtime, heads: int, tokens: int) -> startile.Handle:
    return rt.register(np.empty((1, heads, tokens, 128), np.float32))  # Untouched, so free.


CALLS = {
    "32 heads of 8,192 tokens, causal": forward(32, 8, 8192, 8192, causal=True),
    "32 heads of 1,024 tokens, causal": forward(32, 8, 1024, 1024, causal=True),
    "1 head of 32,768 tokens": forward(1, 1, 32_768, 32_768),
    "32 heads, a window of 256 in 32,768": forward(32, 8, 32_768, 32_768, window=(255, 0)),
    "one query of 32 heads on 131,072 keys": forward(32, 8, 1, 131_072),
    "one query of 32 heads on 16,384 keys": forward(32, 8, 1, 16_384),
    "both passes, 32 heads of 8,192 tokens": both_passes(32, 8192),
}


def modelled(call: Callable, cores: int) -> tuple[float, int]:
    """The makespan in seconds, and the number of tasks."""
    with tempfile.TemporaryDirectory() as folder:
        (machine := Path(folder, "machine.toml")).write_text(MACHINE.format(cores))
        settings = {"clock": "virtual", "compute": False, "home": False, "trace_limit": 10**7}
        with startile.Runtime(machine=machine, **settings) as rt:
            call(rt)
    return max(task.end for task in rt.trace.tasks), len(rt.trace.tasks)


def callers_seconds(workers: int) -> float:
    """The calling thread's processor time in a repeated call of 256 tiny tasks."""
    q, k = np.zeros((1024, 8), np.float32), np.zeros((8, 8), np.float32)
    with startile.Runtime(cpu=workers, devices=[]):
        seconds = []
        for _ in range(500):
            start = time.thread_time()
            startile.attention(q, k, k, tile=(4, 8))
            seconds.append(time.thread_time() - start)
    return float(np.median(seconds))


def main() -> None:
    titles = [f"{cores} cores: {what}" for cores in CORES for what in ("ms", "tasks", "efficiency")]
    print(f"Modelled.\n\n| Call, size 128 | {' | '.join(titles)} |\n{'|---' * (1 + len(titles))}|")
    for name, call in CALLS.items():
        alone, cells = modelled(call, 1)[0], []
        for cores in CORES:
            seconds, tasks = modelled(call, cores)
            cells += f"{1e3 * seconds:.3g}", f"{tasks:,}", f"{alone / cores / seconds:.0%}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\nMeasured.\n\n| Workers | The caller's µs |\n|---|---|")
    for workers in (1, 16, *CORES):
        print(f"| {workers} | {1e6 * callers_seconds(workers):.0f} |")


if __name__ == "__main__":
    main()
