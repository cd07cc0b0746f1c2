"""Attention on a GPU, beside PyTorch's flash and cuDNN back ends, in float16.

Shapes follow FlashAttention's benchmarks: 16,384 tokens in a batch, and heads that add up to 2,048
columns. A causal call counts half the flops, and the backward pass 2.5 times the forward one's. The
targets on an H100, at 16,384 tokens and head size 128, are to be above cuDNN forward and above
PyTorch's flash back end, which is FlashAttention-2, backward.

Each figure is of whole calls that follow each other, with one wait after the last. The sides take
turns as in method.py.
"""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from method import Side, command_line, print_header, print_row, take_turns
from torch.nn.attention import SDPBackend, sdpa_kernel

import startile

TOKENS, COLUMNS, CALLS = 16384, 2048, 10
BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


class Bench:
    def __init__(self, runtime: startile.Runtime, rounds: int, emulated: bool) -> None:
        self._runtime, self._rounds, self._emulated = runtime, rounds, emulated
        self._calls = 1 if emulated else CALLS
        self._backend: Any = None
        self._choice = ExitStack()

    def forward(self, length: int, size: int, causal: bool) -> None:
        q, k, v = self._inputs(length, size)
        ours, theirs = (partial(x, q, k, v, causal=causal) for x in (startile.attention, _pytorch))
        _check(ours(), theirs())
        seconds = self._seconds(ours, self._backends(lambda: theirs))
        self._print_rates("forward", q, causal, 2, seconds)

    def backward(self, length: int, size: int, causal: bool) -> None:
        inputs = [x.requires_grad_() for x in self._inputs(length, size)]

        def pass_of(attend: Callable[..., Any]) -> Side:
            out = attend(*inputs, causal=causal)
            return partial(torch.autograd.grad, out, inputs, inputs[0].detach(), retain_graph=True)

        for pair in zip((ours := pass_of(startile.attention))(), pass_of(_pytorch)(), strict=True):
            _check(*pair)
        seconds = self._seconds(ours, self._backends(partial(pass_of, _pytorch)))
        self._print_rates("backward", inputs[0], causal, 5, seconds)

    def decoding(self, length: int, size: int) -> None:
        q, k, v = self._inputs(length, size)
        ours, theirs = (
            partial(x, q[:, :, :1], k, v, causal=False) for x in (startile.attention, _pytorch)
        )
        _check(ours(), theirs())
        seconds = self._seconds(ours, self._backends(lambda: theirs))
        print_row(length, size, *(_figure(1e6 * x) for x in seconds))

    def _print_rates(self, name: str, q: Any, causal: bool, products: int, seconds: Any) -> None:
        length, size = q.shape[2:]
        flops = 2 * products * q.numel() * length / (1 + causal)
        tasks = (task for task in reversed(self._runtime.trace.tasks) if task.codelet != "total")
        rates = (_figure(flops / x / 1e12) for x in seconds)
        print_row(name, length, size, causal, *rates, next(tasks).implementation)

    def _inputs(self, length: int, size: int) -> list[torch.Tensor]:
        shape = (1, 1) if self._emulated else (TOKENS // length, COLUMNS // size)
        where = {"device": "cpu" if self._emulated else "cuda", "dtype": torch.float16}
        return [torch.randn(*shape, length, size, **where) for _ in range(3)]

    def _backends(self, prepare: Callable[[], Side]) -> dict[str, Side]:
        """Those that PyTorch can run here. A backward pass keeps its forward pass's back end."""
        found = {}
        for name, backend in BACKENDS.items():
            with suppress(RuntimeError), sdpa_kernel(backend):
                (side := prepare())()
                found[name] = partial(self._under, backend, side)
        return found

    def _under(self, backend: Any, side: Side) -> None:
        """The choice stays in force, so that only the first call of a turn pays for making it."""
        if backend != self._backend:
            self._choice.close()
            self._choice.enter_context(sdpa_kernel(backend))
            self._backend = backend
        side()

    def _choose_freely(self) -> None:
        self._choice.close()
        self._backend = None

    def _finished(self, side: Side) -> None:
        for _ in range(self._calls):
            side()
        if not self._emulated:
            torch.cuda.synchronize()

    def _seconds(self, ours: Side, theirs: dict[str, Side]) -> np.ndarray:
        """Of one call: ours, and then each back end's or NaN."""
        sides = {name: partial(self._finished, x) for name, x in ({"ours": ours} | theirs).items()}
        taken = take_turns(sides, self._rounds)
        self._choose_freely()
        return (
            np.array([np.median(taken.get(x, np.nan)) for x in ("ours", *BACKENDS)]) / self._calls
        )


def _pytorch(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _check(ours: Any, theirs: Any) -> None:
    allowed = 1e-2 * theirs.abs().max().item()
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=allowed, rtol=0)


def _figure(x: float) -> str:
    return "n/a" if np.isnan(x) else f"{x:.3g}"


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    parser.add_argument("--emulated", action="store_true", help="rehearse on tiny shapes")
    options = parser.parse_args()
    lengths, sizes = ((128,), (64,)) if options.emulated else ((TOKENS, 2048), (128, 64, 256))
    try:
        device = (
            startile.Cuda(emulated=True, capability=90) if options.emulated else startile.Cuda()
        )
    except startile.ArgumentError as error:
        parser.exit(2, f"{error}\n")
    if options.emulated:
        print("A rehearsal on the CPU: these figures say nothing of any GPU.")
    print(f"Measured on {device.model}, with PyTorch {torch.__version__}.")

    with startile.Runtime(cpu=0, devices=[device]) as runtime:
        bench, names = Bench(runtime, options.rounds, options.emulated), ("Startile", *BACKENDS)
        rates = [f"{name}, TFLOP/s" for name in names]
        print_header("pass", "tokens", "head size", "causal", *rates, "Startile ran")
        for size, length, causal in itertools.product(sizes, lengths, (False, True)):
            bench.forward(length, size, causal)
            bench.backward(length, size, causal)
        print_header("one query on keys", "head size", *(f"{name}, µs" for name in names))
        for size, length in itertools.product(sizes, lengths):
            bench.decoding(length, size)


if __name__ == "__main__":
    main()
