"""The implementation of `flash` and `backward` that calls cuDNN, and which tasks it takes.

It takes only those whose meaning cuDNN's documented options express. Where the data turns out to
be such that cuDNN's result cannot be trusted, our own kernel does the task again.
"""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from startile.codelets.contract import CONTRACTS, TAKES_NO_PROGRAM, Args, Contract, Dtypes, Shapes
from startile.codelets.cuda import self_check
from startile.codelets.cuda.running import OnGpu, OwnKernels, redone
from startile.kernels.cuda import cudnn, dispatch
from startile.kernels.cuda.driver.gpu import Gpu
from startile.kernels.cuda.parameters import Tile
from startile.kernels.scoring import SCORE_OPERANDS, Scoring
from startile.kernels.tile import FINAL_MAX, FINAL_STATS, FINAL_SUM, LSE, OPEN, Visibility
from startile.runtime import Report

_MOST_MATRICES = 65535
"""Sequences, or heads: all that a grid's second and third axes hold."""
_MOST_WINDOWED_KEYS = 1 << 24
"""cuDNN finds a window's left edge in float32."""
_SCALES = 1e-30, 1e30
"""Positive and finite in float32."""
_SAMPLE_QUERIES, _SAMPLE_KEYS = 67, 137
_ABOVE_EVERY_SCORE = 5.0
_UNTIMED_BUILDS = 32
"""Each shape needs a graph. Past so many the shapes keep changing, and building counts as part of a
task's time, so that the cost models turn to our own kernels."""
_builds: weakref.WeakKeyDictionary[Gpu, int] = weakref.WeakKeyDictionary()


def refusals(
    contract: Contract, shapes: Shapes, dtypes: Dtypes, args: Args, capability: int
) -> Iterator[str]:
    """The reasons why cuDNN cannot take a task. Use only the first: each check relies on those
    before it."""
    if capability < cudnn.LEAST_CAPABILITY:
        yield f"it needs sm_{cudnn.LEAST_CAPABILITY}, and this is sm_{capability}"
    named = {operand.name: x for operand, x in zip(contract.operands, dtypes, strict=True)}
    factors = [name for name in ("q", "k", "v", "dout") if name in named]
    dtype, precision = named["q"].name, args.get("precision", "auto")
    if dtype not in dispatch.HALVES or any(named[name] != named["q"] for name in factors):
        yield f"it needs {', '.join(factors)} all in float16 or all in bfloat16"
    if dispatch.wanted(dtype, precision) != dtype:
        yield f"it multiplies in {dtype}, and precision={precision!r} asks for more"
    if precision == "auto" and ("dout" in named or args.get("for_backward")):
        yield f"its 16-bit rounding can spoil dq, which only precision={dtype!r} accepts"

    tile = Tile.of(args)
    if contract.program is not None:
        yield TAKES_NO_PROGRAM
    options = {name: name for name in SCORE_OPERANDS}
    options |= {"table": "page table", "sequences": "table of sequences", "seed": "dropout"}
    options |= {"dbias": "bias", "dlse": "gradient of the lse"}
    yield from (f"it takes no {word}" for name, word in options.items() if named.get(name))
    changed = (name for name in Scoring._fields if name != "scale" and args.get(name))
    yield from (f"it takes no {name}" for name in changed)
    if not _SCALES[0] < tile.scale < _SCALES[1]:
        yield f"it needs a scale between {_SCALES[0]} and {_SCALES[1]}, not {tile.scale}"
    yield from _bad_lengths(contract.lengths(shapes, args), "dout" in named, capability)
    yield from _bad_visibility(tile.visible)


def _bad_lengths(lengths: Mapping[str, int], is_backward: bool, capability: int) -> Iterator[str]:
    most, sizes = cudnn.most_size(is_backward, capability), (lengths["d"], lengths["e"])
    if any(size % cudnn.SIZE_STEP or not 0 < size <= most for size in sizes):
        yield f"its head sizes here are multiples of {cudnn.SIZE_STEP} up to {most}, not {sizes}"
    if not all(0 < lengths[axis] <= _MOST_MATRICES for axis in "bh"):
        yield f"it takes from 1 to {_MOST_MATRICES:,} sequences and heads"
    longest = max(lengths["q"], lengths["k"])
    if math.prod((lengths["b"], lengths["h"], longest, max(sizes))) > dispatch.MAX_INDEX:
        yield f"its arrays have up to {dispatch.MAX_INDEX:,} elements"


def _bad_visibility(visible: Visibility) -> Iterator[str]:
    if visible != Visibility(*visible[:4]):
        yield "it takes no segments"
    queries, keys = visible.queries, len(visible.seen_keys)
    if any(start >= stop for start, stop in map(visible.span, (0, queries - 1))):
        yield "it needs every query to see a key"
    if min(queries, keys) < 2:
        yield "it needs at least two queries and two keys"
    if cudnn.Band.of(visible).left is not None and not queries <= keys <= _MOST_WINDOWED_KEYS:
        yield f"with a window it needs as many keys as queries, and up to {_MOST_WINDOWED_KEYS:,}"


class _Kind(NamedTuple):
    """A class of cuDNN graphs, all of which one self-check stands for."""

    is_backward: bool
    dtype: str
    size: int
    value_size: int
    is_grouped: bool
    low: int
    """The lower limit of the sample's band, which is open if the task's is."""
    high: int
    """The upper limit of the sample's band, which is aligned as the task's is."""

    @classmethod
    def of(cls, problem: cudnn.Problem) -> "_Kind":
        (q, _, v, *_), band = problem.layouts, problem.band
        shift = _SAMPLE_KEYS - _SAMPLE_QUERIES
        high = shift + 9 if band.right else shift if band.from_bottom else 0
        return cls(
            problem.is_backward, q.dtype, q.shape[3], v.shape[3], q.shape[1] > v.shape[1],
            -OPEN if band.left is None else -20, OPEN if band.right is None else high,
        )  # fmt: skip

    def sample(self) -> tuple[list[np.ndarray | None], dict[str, Any]]:
        """The operands and args of a small task of this kind."""
        rng = np.random.default_rng(0)
        rows, keys = (1, 2, _SAMPLE_QUERIES), (1, 1 if self.is_grouped else 2, _SAMPLE_KEYS)
        shapes = (*rows, self.size), (*keys, self.size), (*keys, self.value_size)
        q, k, v, out, dout = (
            rng.uniform(-1.0, 1.0, shape).astype(self.dtype)
            for shape in (*shapes, *[(*rows, self.value_size)] * 2)
        )
        args: dict[str, Any] = {"queries": rows[2], "keys": keys[2], "scale": 2 / self.size**0.5}
        args |= {"low": self.low, "high": self.high}
        if not self.is_backward:
            return [q, k, v, out, np.zeros((*rows, 1), np.float32), *[None] * 4], args
        stats = np.full((*rows, FINAL_STATS), _ABOVE_EVERY_SCORE, np.float32)
        stats[..., FINAL_SUM] = rng.uniform(0.5, 1.5, rows)
        stats[..., LSE] = stats[..., FINAL_MAX] + np.log(stats[..., FINAL_SUM])
        gradients = [np.zeros(shape, np.float32) for shape in shapes]
        return [q, k, v, out, dout, stats, None, *gradients, *[None] * 5], args


class Cudnn(OnGpu):
    """Runs a task with cuDNN. If the result cannot be trusted, our float32 kernel does the task
    again, since it never multiplies a hidden key."""

    def __init__(self, codelet: str, cache: Path | None) -> None:
        super().__init__(codelet, "cudnn", cache)
        self._own = OwnKernels(codelet, "cudnn", cache, codelet, "float32")
        self._pass = cudnn.Passes.backward if codelet == "backward" else cudnn.Passes.forward

    def run_on(self, gpu: Gpu, operands: Sequence[Any], args: Args) -> Report | None:
        passes = cudnn.Passes(gpu, partial(self.prepared, gpu), partial(self._building, gpu))
        try:
            if self._pass(passes, operands, args):
                return None
            reason = "cuDNN met a NaN, an infinity or scores too large for its lse"
        except MemoryError:  # Our own kernels need neither.
            reason = "the GPU had no memory for cuDNN's copies or its workspace"
        self._own.run_on(gpu, operands, args)
        return redone(reason)

    @contextmanager
    def _building(self, gpu: Gpu, problem: cudnn.Problem) -> Iterator[None]:
        kind, _builds[gpu] = _Kind.of(problem), _builds.get(gpu, 0) + 1
        if kind not in gpu.context.checked or _builds[gpu] <= _UNTIMED_BUILDS:
            self.overloads.append(problem)
        with self.disabling_on_error(gpu, str(problem)):
            if kind not in gpu.context.checked:
                self._check(gpu, kind)
                gpu.context.checked.add(kind)
            yield

    def _check(self, gpu: Gpu, kind: _Kind) -> None:
        passes = cudnn.Passes(gpu, partial(self.prepared, gpu), lambda problem: nullcontext())
        sample, args = kind.sample()

        def run(arrays: list[Any]) -> None:
            if not self._pass(passes, arrays, args):
                raise self_check.Mismatch("its results are not finite, or far too large")

        self_check.compare(gpu, CONTRACTS[self.codelet], sample, args, kind.dtype, run, self.cache)
