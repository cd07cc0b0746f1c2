"""Score and mask functions: against compiled FlexAttention, and against the built-in options.

Compiled FlexAttention needs a C++ compiler. The memory is measured in a new process, on Linux.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import method
import numpy as np
import torch
from memory import status_mib
from torch.nn.attention import flex_attention as flex

import startile
from startile.torch import flex_attention

HEADS, SIZE, TOKENS, LONG = 8, 64, 4096, 16_384
BLOCK_SIZES = (64, 128, 256)
"""PyTorch gets the best of these. Startile gets its default of 128."""

torch._dynamo.config.recompile_limit = 256  # Past it, FlexAttention would run uncompiled.

Functions = tuple[Callable[..., Any] | None, Callable[..., Any] | None]


def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def documents(tokens: int) -> Callable[..., Any]:
    """Causal, in documents of about 700 tokens."""
    starts = torch.rand(tokens, generator=torch.Generator().manual_seed(0)) < 1 / 700
    document = starts.cumsum(0)
    return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)


def relative(table: torch.Tensor) -> Callable[..., Any]:
    reach = table.shape[1] // 2
    return lambda score, b, h, i, j: score + table[h, (i - j).clamp(-reach, reach) + reach]


def programs() -> dict[str, Functions]:
    slopes = torch.exp2(-torch.arange(1.0, HEADS + 1))

    def neighbours(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (abs(i // 64 - j // 64) <= 6) & (abs(i % 64 - j % 64) <= 6)

    return {
        "documents": (None, documents(TOKENS)),
        "prefix LM": (None, lambda b, h, i, j: (j < 1000) | (j <= i)),
        "13 x 13 neighbours in an image": (None, neighbours),
        "ALiBi, causal": (lambda score, b, h, i, j: score - slopes[h] * (i - j), causal),
        "a table of relative positions": (relative(torch.randn(HEADS, 257)), None),
    }


@torch.no_grad()
def against_pytorch(rounds: int) -> None:
    titles = "Compiling, s", "Startile, ms", "FlexAttention, ms", "Its blocks", "Speed over it"
    method.print_header("Program", *titles, "With no BlockMask")
    inputs, ratios = torch.randn(3, 1, HEADS, TOKENS, SIZE), []
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    flex_attention(*inputs, lambda score, *_: -score)  # The kernel that all programs share.
    for name, (score_mod, mask_mod) in programs().items():
        masks = {
            n: mask_mod and flex.create_block_mask(mask_mod, 1, 1, TOKENS, TOKENS, "cpu", n)
            for n in BLOCK_SIZES
        }
        sides: dict[Any, method.Side] = {
            "ours": partial(flex_attention, *inputs, score_mod, masks[128]),
            "plain": partial(startile.attention, *inputs, score_mod=score_mod, mask_mod=mask_mod),
            **{
                n: partial(compiled, *inputs, score_mod, masks[n])
                for n in (BLOCK_SIZES if mask_mod else [128])
            },
        }
        compiling = _seconds(sides["ours"]) - _seconds(sides["ours"])
        for side in sides.values():
            torch.testing.assert_close(side(), sides["ours"](), atol=1e-4, rtol=0)
        seconds = method.take_turns(sides, rounds)
        ours, plain = seconds.pop("ours"), seconds.pop("plain")
        theirs = seconds[best := min(seconds, key=lambda n: np.median(seconds[n]))]
        ratios.append(np.median(theirs / ours))
        times = (f"{np.median(x) * 1e3:.3g}" for x in (ours, theirs))
        speeds = (method.ratio(theirs, x) for x in (ours, plain))
        method.print_row(name, f"{compiling:.1f}", *times, best if mask_mod else "", *speeds)
    print(f"\nThe geometric mean of the speeds is {statistics.geometric_mean(ratios):.2f}.")


def _seconds(side: method.Side) -> float:
    start = time.perf_counter()
    side()
    return time.perf_counter() - start


def against_options(rounds: int) -> None:
    method.print_header("Option", "Built in, ms", "Speed as a function", "The same, both passes")
    inputs = torch.randn(3, 1, HEADS, TOKENS, SIZE)
    blocks = flex.create_block_mask(causal, 1, 1, TOKENS, TOKENS, "cpu")
    pairs = {
        "causal": ({"causal": True}, {"block_mask": blocks}),
        "softcap": ({"softcap": 30.0}, {"score_mod": lambda x, *_: 30 * torch.tanh(x / 30)}),
    }
    for name, (option, function) in pairs.items():
        calls = partial(startile.attention, **option), partial(flex_attention, **function)
        torch.testing.assert_close(*(call(*inputs) for call in calls))
        forward, both = (
            [
                *method.take_turns(
                    {call: partial(run, call, inputs) for call in calls}, rounds
                ).values()
            ]
            for run in (lambda call, x: call(*x), _both_passes)
        )
        milliseconds = f"{np.median(forward[0]) * 1e3:.3g}"
        method.print_row(name, milliseconds, method.ratio(*forward), method.ratio(*both))


def _both_passes(call: Callable[..., Any], inputs: Any, *learned: torch.Tensor) -> Any:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = call(*leaves)
    return torch.autograd.grad(out, [*leaves, *learned], inputs[0])


def memory() -> None:
    """The peak beyond the inputs, the output, the gradients and a process that has imported all."""
    inputs, table = (
        torch.randn(3, 1, HEADS, LONG, SIZE),
        torch.randn(HEADS, 257, requires_grad=True),
    )
    call = partial(startile.attention, score_mod=relative(table), mask_mod=documents(LONG))
    idle = status_mib("VmRSS")
    _both_passes(call, inputs, table)
    extra = status_mib("VmHWM") - idle - 4 * inputs[0].nbytes / 2**20
    seconds = min(_seconds(partial(_both_passes, call, inputs, table)) for _ in range(3))
    print(f"\nBoth passes over {LONG:,} tokens: {extra:.0f} MiB, and {seconds:.2f} s.")


def main() -> None:
    parser = method.command_line(__doc__)
    parser.add_argument("parts", nargs="*", help="any of pytorch, options and memory")
    args = parser.parse_args()
    with startile.Runtime(home=False):  # Nothing has been compiled before.
        if args.parts == ["memory"]:
            memory()
            return
        method.begin()
        parts = {
            "pytorch": partial(against_pytorch, args.rounds),
            "options": partial(against_options, args.rounds),
            "memory": partial(subprocess.run, [sys.executable, __file__, "memory"], check=True),
        }
        for name in args.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
