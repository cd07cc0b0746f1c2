"""The host's time for a repeated call on CUDA tensors, against a driver that does nothing.

It needs no GPU. The tensors lie in host memory and only say that they are on one, so PyTorch's CPU
allocator makes the results. A real driver adds its own time for each launch. The target is 40 µs.
"""

import ctypes
import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from method import command_line, print_header, print_row, take_turns

import startile
import startile.torch
from startile.kernels.codegen import jit, target
from startile.kernels.codegen.control import Function
from startile.kernels.cuda.driver.launcher import Link

NOTHING = jit.Library([Function("nothing", [], lambda: None)], "nothing", target.host(), None)


def tensors(heads: int, kv_heads: int, queries: int, keys: int) -> list[torch.Tensor]:
    shapes = (1, heads, queries, 128), *[(1, kv_heads, keys, 128)] * 2
    return [torch.empty(shape, dtype=torch.float16) for shape in shapes]


def pretend_tensors_are_on(chip: Any) -> None:
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
    torch.Tensor.new_zeros = torch.Tensor.new_empty  # A GPU would not fill them on the host.
    torch._C._cuda_getCurrentRawStream = abs
    chip.holds = bool


def silence_driver(chip: Any) -> None:
    """For the executor's launches. The self-checks still run on the emulator."""
    silent = type(chip._link)(0, *[NOTHING.address("nothing")] * (len(Link) - 1))
    frame = chip.frame

    def redirected(commands: Any, stream: int, alarms: Any = None) -> list[int]:
        words = frame(commands, stream, alarms)
        return words if alarms is not None else [ctypes.addressof(silent), *words[1:]]

    chip.frame = redirected


def main() -> None:
    rounds = command_line(__doc__, rounds=9).parse_args().rounds
    device = startile.Cuda(emulated=True, capability=90)
    pretend_tensors_are_on(chip := device._gpu.context)
    sdpa = startile.torch.scaled_dot_product_attention
    prefill, (q, k, v) = tensors(32, 8, 2048, 2048), tensors(32, 8, 1, 30_000)
    caches = itertools.cycle([(k[:, :, :n], v[:, :, :n]) for n in range(20_000, 30_000)])
    pool, table = k[0].view(-1, 8, 16, 128), np.arange(256)[None]
    lengths, leaves = (
        itertools.cycle(range(1000, 4096)),
        [x.requires_grad_() for x in tensors(32, 32, 2048, 2048)],
    )
    sides = {
        "2,048 tokens, causal": partial(startile.attention, *prefill, causal=True),
        "the same through the SDPA drop-in": partial(
            sdpa, *prefill, is_causal=True, enable_gqa=True
        ),
        "one query on 30,000 keys": partial(startile.attention, q, k, v),
        "one query, on a new number of keys each time": lambda: startile.attention(
            q, *next(caches)
        ),
        "a step over pages, with a new kv_lens": lambda: startile.attention(
            q, pool, pool, page_table=table, kv_lens=[next(lengths)]
        ),
        "both passes through autograd": lambda: torch.autograd.grad(
            sdpa(*leaves), leaves, prefill[0]
        ),
    }
    with startile.Runtime(devices=[device], home=False) as runtime:
        silence_driver(chip)
        for side in sides.values():
            side()
        taken = take_turns(sides, rounds)
        assert {task.notes["timed"] for task in runtime.trace.tasks} == {"launch only"}
    print_header("Measured, with the trace on", "host time, µs")
    for name, seconds in taken.items():
        print_row(name, f"{1e6 * np.median(seconds):.1f}")


if __name__ == "__main__":
    main()
