"""What the cores can do at best: the fastest of many ways to multiply matrices, and to read memory.

A ceiling is a call, not a number. It takes its turn in the rounds of each case, so a share of it
compares two rates of the same moment.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import method
import numba
import numpy as np
import threadpoolctl
import torch
from torch import Tensor

from speed import ort, ov, peak, zen
from startile.kernels.codegen.target import host

ORDERS = (512, 1024, 2048)
STREAMS = (4, 8, 16)
FEATURES = {
    torch.bfloat16: ("amx-bf16", "avx512bf16", "bf16"),
    torch.float16: ("amx-fp16", "avx512fp16", "fullfp16"),
}
"""LLVM's names for the instruction sets that multiply a 16-bit dtype without widening it."""


@dataclass(frozen=True)
class Ceiling:
    title: str
    form: str
    call: method.Side
    work: float
    unit: str

    def rate(self) -> float:
        return self.work / method.turn(self.call)


def instruction_sets(dtype: torch.dtype) -> list[str]:
    """Those of the dtype's `FEATURES` that this processor has."""
    return [name for name in FEATURES[dtype] if f"+{name}" in host().features.split(",")]


@functools.cache
def matmul(dtype: torch.dtype) -> Ceiling:
    """A 16-bit dtype is also multiplied in float32, in case that is faster."""
    if dtype in FEATURES and not instruction_sets(dtype):
        return matmul(torch.float32)
    cores, blas = torch.get_num_threads(), threadpoolctl.ThreadpoolController()
    title = f"matmul, {str(dtype).removeprefix('torch.')}"

    def one_per_core(a: Tensor, b: Tensor, c: Tensor) -> None:
        with blas.limit(limits=1, user_api="blas"):
            _on_every_core(np.matmul, a.numpy(), b.numpy(), c.numpy())

    def ways(n: int) -> Iterable[Ceiling]:
        many = torch.randn(3, cores, n, n, dtype=dtype)
        a, b, c = many[:, 0]
        stacked = many[0].flatten(0, 1)
        calls = [
            ("PyTorch", partial(torch.mm, a, b, out=c), 1),
            ("PyTorch, a product to a core", partial(torch.bmm, *many[:2], out=many[2]), cores),
        ]
        if dtype not in FEATURES:
            calls += [
                ("NumPy", partial(np.matmul, a.numpy(), b.numpy(), c.numpy()), 1),
                ("NumPy, a product to a core", partial(one_per_core, *many), cores),
                ("ONNX Runtime", ort.matmul(stacked, b), cores),
            ]
        if dtype in ov.TYPES:
            calls.append(("OpenVINO", ov.matmul(stacked, b), cores))
        if zen.TAKES_PART and dtype in (torch.float32, torch.bfloat16):
            calls.append(("zentorch", partial(torch.ops.zentorch.zentorch_mm, stacked, b), cores))
        for name, call, products in calls:
            yield Ceiling(title, f"{name}, order {n:,}", call, 2 * n**3 * products, "FLOP")

    widened = [matmul(torch.float32)] if dtype in FEATURES else []
    return _fastest([*widened, *(way for n in ORDERS for way in ways(n))])


def instructions(dtype: torch.dtype) -> Ceiling:
    """The `peak` on every core."""
    (name, run, flops), cores = peak.for_one_core(dtype), torch.get_num_threads()
    call = partial(_on_every_core, lambda _: run(), range(cores))
    return Ceiling(f"peak, {str(dtype).removeprefix('torch.')}", name, call, flops * cores, "FLOP")


def memory(data: Tensor) -> Ceiling:
    """Reading these very bytes, which then meet the same caches and pages as in the case."""
    cores, rows = torch.get_num_threads(), data.view(torch.float32).view(-1, 4096)
    ones = torch.ones(4096)
    ways = {
        "PyTorch's sum": rows.sum,
        "PyTorch's matrix-vector product": partial(torch.mv, rows, ones),
        "NumPy's matrix-vector product": partial(np.matmul, rows.numpy(), ones.numpy()),
    }
    for streams in STREAMS:
        words = rows.numpy().view(np.uint64).ravel()
        words = words[: len(words) - len(words) % (cores * streams)].reshape(cores, streams, -1)
        ways[f"{streams} streams to a core"] = partial(_on_every_core, _reader(streams), words)
    title = f"reading {data.nbytes >> 20} MiB"
    return _fastest([Ceiling(title, name, call, data.nbytes, "B") for name, call in ways.items()])


@functools.cache
def _reader(streams: int) -> Callable[[np.ndarray], int]:
    """One stream does not keep enough reads in flight to fill a core's path to memory."""

    @numba.njit(nogil=True)
    def read(words: np.ndarray) -> int:
        total = np.uint64(0)
        for i in range(words.shape[1]):
            for stream in range(streams):
                total ^= words[stream, i]
        return total

    return read


def _on_every_core(function: Callable[..., Any], *arguments: Any) -> None:
    list(_threads().map(function, *arguments))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())


def _fastest(ways: list[Ceiling]) -> Ceiling:
    """A turn for each, and three more for the best few, since one turn may be unlucky."""
    for way in ways:
        way.call()
    best = sorted(ways, key=Ceiling.rate)[-5:]
    rates = np.median([[way.rate() for way in best] for _ in range(3)], axis=0)
    return best[rates.argmax()]
