"""How the speed benchmarks measure, so that they all do it alike.

The sides take turns, and each waits until the other's spinning threads have fallen asleep. A turn
is the median of as many calls as fit in a tenth of a second. A ratio is the median over rounds
of the ratio within a round, so it holds on a machine whose speed drifts.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import threadpoolctl
import torch

import startile

TURN_SECONDS = 0.1
QUIET_SECONDS = 0.02
LONGEST_PAUSE_SECONDS = 0.5

Name = TypeVar("Name")
Side = Callable[[], Any]


def command_line(description: str | None, rounds: int = 9) -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    return parser


def begin() -> None:
    """Give every library the same cores, and say which."""
    cpu, *gpus = startile.get_runtime().devices
    if gpus:
        raise SystemExit("This measures the CPU: hide the GPUs with CUDA_VISIBLE_DEVICES=")
    torch.set_num_threads(cpu.workers)
    threadpoolctl.threadpool_limits(cpu.workers)
    print(f"Measured on {cpu.workers} cores of {cpu.model}, with PyTorch {torch.__version__}.")


def take_turns(sides: Mapping[Name, Side], rounds: int) -> dict[Name, np.ndarray]:
    """Each side's seconds per call, in each round."""
    seconds = np.array([[turn(side) for side in sides.values()] for _ in range(rounds)])
    return dict(zip(sides, seconds.T, strict=True))


def ratio(numerators: np.ndarray, denominators: np.ndarray) -> str:
    return f"{np.median(numerators / denominators):.2f}"


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def settle() -> None:
    """Wait for the threads that a library left spinning to fall asleep."""
    deadline = time.perf_counter() + LONGEST_PAUSE_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - used < QUIET_SECONDS / 10:
            return


def turn(side: Side) -> float:
    """The median seconds per call."""
    settle()
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or not seconds:
        side()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
