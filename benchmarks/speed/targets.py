"""The speeds that Startile aims for, and whether a run reached them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

import method
import numpy as np

from speed.cases import ARRAYS, DROP_IN, IN_FLOAT32, STAGED, in_pages
from speed.contest import PYTORCH, Result


@dataclass(frozen=True)
class Target:
    """A bound on a figure's geometric mean over groups of rows, in which each group counts once.

    A target that is an upper bound holds for each row, so it goes by the worst.
    """

    title: str
    groups: tuple[str, ...]
    figure: Callable[[Result], float]
    bound: float
    style: str
    upper: bool = False


def _lag(result: Result, seconds: np.ndarray) -> float:
    return 1e6 * float(np.median(seconds - result.peers[PYTORCH][1]))


def _over_float32(result: Result) -> float:
    return 1 / result.relative_speed(IN_FLOAT32)


def _paged_share(result: Result) -> float:
    return float(np.median(result.at_ceiling / result.variants[in_pages(16)]))


SHARE, TIMES, LAG = "{:.1%}", "{:.2f}x", "{:+.0f} µs"
FORWARD = ("unmasked", "causal")
BFLOAT16, BFLOAT16_BACKWARD = ("bfloat16-unmasked", "bfloat16-causal"), ("bfloat16-backward",)
KINDS = (*FORWARD, "backward", "window", "packed", "decode", "float16", "float64")

TARGETS = (
    Target("unmasked, of the matmul ceiling", ("unmasked",), Result.share, 0.88, SHARE),
    Target("unmasked, over the best peer", ("unmasked",), Result.speed_up, 1.1, TIMES),
    Target("causal, of the matmul ceiling", ("causal",), Result.share, 0.85, SHARE),
    Target("backward, of the matmul ceiling", ("backward",), Result.share, 0.88, SHARE),
    Target("decode, of the memory ceiling", ("decode",), Result.share, 0.85, SHARE),
    Target("decode in pages of 16, of that ceiling", ("decode",), _paged_share, 0.8, SHARE),
    Target("a window, of the matmul ceiling", ("window",), Result.share, 0.8, SHARE),
    Target("packed, of the matmul ceiling", ("packed",), Result.share, 0.8, SHARE),
    Target("bfloat16, over float32", BFLOAT16, _over_float32, 1.6, TIMES),
    Target("bfloat16, over the best peer", BFLOAT16, Result.speed_up, 1.15, TIMES),
    Target("bfloat16 backward, over float32", BFLOAT16_BACKWARD, _over_float32, 1.6, TIMES),
    Target("bfloat16 backward, over PyTorch", BFLOAT16_BACKWARD, Result.speed_up, 1.15, TIMES),
    Target(f"{STAGED}, of fused", FORWARD, lambda r: r.relative_speed(STAGED), 0.85, TIMES),
    Target(
        "small calls on tensors, behind PyTorch", ("small",),
        lambda r: _lag(r, r.ours), 10, LAG, upper=True,
    ),
    Target(
        f"small calls {DROP_IN}, behind PyTorch", ("small",),
        lambda r: _lag(r, r.variants[DROP_IN]), 10, LAG, upper=True,
    ),
    Target(
        f"small calls {ARRAYS}, behind PyTorch", ("small",),
        lambda r: _lag(r, r.variants[ARRAYS]), 10, LAG, upper=True,
    ),
    Target("eight kinds, over the best peer", KINDS, Result.speed_up, 1.5, TIMES),
    Target(
        "distilgpt2, attention in a prefill, over PyTorch", ("model-attention",),
        Result.speed_up, 1.2, TIMES,
    ),
    Target(
        "language models, time per token, beyond PyTorch's", ("model-token",),
        lambda r: 1 / r.speed_up() - 1, 0.0, "{:+.1%}", upper=True,
    ),
)  # fmt: skip


def rows_of(group: str, names: Iterable[str]) -> list[str]:
    """Those whose names begin with the group's words."""
    return [name for name in names if f"{name}-".startswith(f"{group}-")]


def report(results: Mapping[str, Result], every_name: Iterable[str]) -> None:
    method.print_header("Target", "Wanted", "Got", "Range over rows", "Verdict")
    for target in TARGETS:
        groups = [
            [target.figure(results[name]) for name in rows]
            for group in target.groups
            if (rows := rows_of(group, results))
        ]
        if not (figures := [figure for group in groups for figure in group]):
            continue
        got = max(figures) if target.upper else geometric_mean(map(geometric_mean, groups))
        met = got <= target.bound if target.upper else got >= target.bound
        rows = sum(len(rows_of(group, every_name)) for group in target.groups)
        if len(figures) < rows:
            verdict = f"none: only {len(figures)} of {rows} rows were run"
        elif target.figure is Result.share and max(figures) > 1:
            verdict = "none: a row beat its ceiling, so the cores were not quiet"
        else:
            verdict = "met" if met else "missed"
        show = target.style.format
        method.print_row(
            target.title,
            f"{'at most' if target.upper else 'at least'} {show(target.bound)}",
            show(got),
            f"{show(min(figures))} to {show(max(figures))}" if len(figures) > 1 else "",
            verdict,
        )
