"""Each policy's makespan over the lower bound, for attention on unequal workers. All is modelled.

The clock is virtual, and a task takes its flops and bytes at its device's rates. The makespan runs
from the first submission until the result is back on the host, so it includes every transfer and
the overhead of each task. The bound includes neither.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import startile
from startile.runtime.scheduler.policies import BY_NAME

CPU = '[[device]]\nkind = "cpu"\nname = "{}"\nworkers = {}\nflops_per_second = {}\nbytes_per_second = 2e10\n'  # noqa: E501
GPU = """[[device]]
kind = "cuda"
name = "{}"
stand_in = "cpu"
count = {}
flops_per_second = {}
bytes_per_second = 1e12
memory_bytes = "16GiB"
link = {{ latency_seconds = 1e-5, bytes_per_second = 25e9 }}
"""
MACHINES = {
    "4 fast and 8 slow cores": CPU.format("fast", 4, 1e11) + CPU.format("slow", 8, 3e10),
    "8 cores, 1 GPU as fast as 20": CPU.format("cpu", 8, 1e11) + GPU.format("gpu", 1, 2e12),
    "16 cores, 2 GPUs as fast as 50 and 2 as 15": (
        CPU.format("cpu", 16, 1e11) + GPU.format("new", 2, 5e12) + GPU.format("old", 2, 1.5e12)
    ),
}
CALLS = {"unmasked": {}, "causal": {"causal": True}, "staged": {"causal": True, "fuse": False}}


def ratio(machine: Path, policy: str, options: dict, tokens: int) -> float:
    # Pages that nothing touches take no memory.
    q, k, v, out = (np.empty((1, 32, tokens, 128), np.float32) for _ in range(4))
    settings = {"clock": "virtual", "compute": False, "home": False, "trace_limit": 10**7}
    with startile.Runtime(machine=machine, policy=policy, **settings) as rt:
        startile.attention(*map(rt.register, (q, k, v)), out=rt.register(out), **options)
    end = max(record.end for record in (*rt.trace.tasks, *rt.trace.transfers))
    return end / rt.trace.summary().lower_bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--policies", nargs="+", default=list(BY_NAME))
    args = parser.parse_args()

    print(f"Modelled, for 32 heads of {args.tokens:,} tokens and size 128.\n")
    print(f"| Machine | Call | {' | '.join(args.policies)} |\n{'|---' * (2 + len(args.policies))}|")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in MACHINES.items():
            (machine := Path(folder, "machine.toml")).write_text(text)
            for call, options in CALLS.items():
                ratios = [ratio(machine, policy, options, args.tokens) for policy in args.policies]
                print(
                    f"| {name} | {call} |", " | ".join(f"{x:.2f}" for x in ratios), "|", flush=True
                )


if __name__ == "__main__":
    main()
