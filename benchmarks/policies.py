"""Each policy's makespan for attention on unequal workers, over the lower bound, and for a tiled
Cholesky factorisation on several nodes of GPUs, in seconds. All is modelled.

The clock is virtual, and a task takes its flops and bytes at its device's rates. The makespan runs
from the first submission until the result is back on the host, so it includes every transfer and
the overhead of each task. The bound includes neither.
"""

import argparse
import runpy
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
SETTINGS = {"clock": "virtual", "compute": False, "home": False, "trace_limit": 10**7}

EXAMPLES = Path(__file__).parent.parent / "examples"
PEER_LINK = "peer_link = { latency_seconds = 2e-6, bytes_per_second = 300e9 }\n"
FACTORISATIONS = {
    "4 nodes of 4 GPUs": ({}, 16, 4096),
    "4 nodes of 4 GPUs, with more tiles": ({}, 24, 2048),
    "with a network a quarter as fast": ({"network": 12.5e9}, 16, 2048),
    "with GPUs a tenth as fast": ({"flops": 2e12}, 16, 2048),
    "with peer links of 300 GB/s": ({"more": PEER_LINK}, 16, 4096),
    "2 nodes of 8 GPUs": ({"nodes": 2, "gpus": 8}, 20, 3072),
}
"""The arguments of `cluster`, the tiles along a side of the matrix, and the order of a tile."""


class Greedy:
    """Greedy locality: an idle GPU takes the ready task whose data it can have soonest.

    That beats taking the task that lacks the fewest bytes, and letting the CPUs take any.
    """

    def __init__(self) -> None:
        self.tasks = []

    def push(self, task, view) -> None:
        self.tasks.append(task)

    def pop(self, worker, view):
        if worker.device.kind == "cpu":
            return None
        task = min(self.tasks, key=lambda t: (view.missing(t, worker.device)[1], -t.priority, t.id))
        self.tasks.remove(task)
        return task


def cluster(nodes=4, gpus=4, network=50e9, flops=20e12, more="") -> str:
    """A machine file with the devices and links of examples/cluster.toml."""
    return (
        f"nodes = {nodes}\nnetwork = {{ latency_seconds = 5e-6, bytes_per_second = {network} }}\n"
        + CPU.format("cpu", 8, 1e11)
        + GPU.format("gpu", gpus, flops).replace("16GiB", "80GiB").replace("1e12", "2e12")
        + "watts = 400\nidle_watts = 60\n"
        + more
    )


def makespan(trace: startile.Trace) -> float:
    return max(record.end for record in (*trace.tasks, *trace.transfers))


def factorise(machine: Path, policy: str, tiles: int, tile: int) -> float:
    cholesky = runpy.run_path(str(EXAMPLES / "cholesky.py"))["cholesky"]
    chosen = Greedy() if policy == "greedy" else policy
    # The matrix may be larger than this machine's memory, so it is a file with nothing in it.
    with tempfile.TemporaryFile() as file:
        matrix = np.memmap(file, np.float64, "w+", shape=(tiles * tile,) * 2, order="F")
        with startile.Runtime(machine=machine, policy=chosen, **SETTINGS) as rt:
            cholesky(rt.register(matrix), tile)
    return makespan(rt.trace)


def ratio(machine: Path, policy: str, options: dict, tokens: int) -> float:
    # Pages that nothing touches take no memory.
    q, k, v, out = (np.empty((1, 32, tokens, 128), np.float32) for _ in range(4))
    with startile.Runtime(machine=machine, policy=policy, **SETTINGS) as rt:
        startile.attention(*map(rt.register, (q, k, v)), out=rt.register(out), **options)
    return makespan(rt.trace) / rt.trace.summary().lower_bound


def attention_table(machine: Path, policies: list[str], tokens: int) -> None:
    print(f"Modelled, for 32 heads of {tokens:,} tokens and size 128.\n")
    print(f"| Machine | Call | {' | '.join(policies)} |\n{'|---' * (2 + len(policies))}|")
    for name, text in MACHINES.items():
        machine.write_text(text)
        for call, options in CALLS.items():
            ratios = [ratio(machine, policy, options, tokens) for policy in policies]
            print(f"| {name} | {call} |", " | ".join(f"{x:.2f}" for x in ratios), "|", flush=True)


def cholesky_table(machine: Path, policies: list[str]) -> None:
    print("Modelled seconds, for a Cholesky factorisation in float64.\n")
    print(f"| Machine | Tiles | {' | '.join(policies)} |\n{'|---' * (2 + len(policies))}|")
    for name, (changes, tiles, tile) in FACTORISATIONS.items():
        machine.write_text(cluster(**changes))
        cells = [f"{factorise(machine, policy, tiles, tile):.2f}" for policy in policies]
        print(f"| {name} | {tiles}² of {tile:,}² |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--policies", nargs="+", default=list(BY_NAME), choices=list(BY_NAME))
    parser.add_argument("--only", choices=("attention", "cholesky"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        machine = Path(folder, "machine.toml")
        if args.only != "cholesky":
            attention_table(machine, args.policies, args.tokens)
            print()
        if args.only != "attention":
            cholesky_table(machine, [*args.policies, "greedy"])


if __name__ == "__main__":
    main()
