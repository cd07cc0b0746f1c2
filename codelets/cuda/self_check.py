"""A kernel's first run on a GPU: a small ragged tile, beside the CPU's kernel in float64.

Emulation cannot see a mistake in the compiler, the launch or the hardware. This can. The tile has
the variant's dtypes and features, and more rows and keys than one block takes at a time. A wait
that would never end gives up, so a mistake cannot hang the GPU.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401, since it gives NumPy the name "bfloat16".
import numpy as np

from startile.codelets.caching import load_append
from startile.codelets.contract import CONTRACTS, Contract, Operand
from startile.kernels.abi import DeviceArray
from startile.kernels.cuda import dispatch
from startile.kernels.cuda.driver.gpu import Gpu
from startile.kernels.cuda.launches import Command, Launch, described, named
from startile.kernels.cuda.operations import Operations
from startile.kernels.cuda.parameters import TIMED_OUT, Tile
from startile.kernels.cuda.variant import STAGES, Variant
from startile.kernels.dense import DenseTile, Mods, widened
from startile.kernels.expressions.building import Builder
from startile.kernels.expressions.program import Program
from startile.kernels.storage import is_scaled, row_length
from startile.kernels.tile import CARRY, FINAL_MAX, FINAL_STATS, STATS

_TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "tf32": 1e-2, "float32": 1e-4, "float64": 1e-11}
"""As a share of an output's largest element. A wrong kernel is off by about all of that."""
_PAGE_SLOTS, _CAPTURED_ELEMENTS = 16, 1 << 14
_ABOVE_EVERY_SCORE = 8.0
_PATIENCE_NANOSECONDS = 200_000_000
"""For each wait. It is far more than another process's slice of the GPU's time."""


class Mismatch(ArithmeticError):
    pass


def check_variant(gpu: Gpu, variant: Variant, cache: Path | None) -> None:
    """Load a variant, and raise unless it gives the right results."""
    gpu.context.load(variant, cache)
    operation = next(e.operation for e in dispatch.TABLE if e.kernel == variant.kernel)
    if operation == "copy_views":
        _check_copy(gpu, variant)
    elif operation != "survey":  # That is checked with the kernel that reads its results.
        _check_codelet(gpu, variant, operation, cache)


def _check_copy(gpu: Gpu, variant: Variant) -> None:
    """Two views change places."""
    values = np.random.default_rng(0).integers(0, 2, (2, 1, 2, 9, variant.value_size - 3))
    sample = values.astype(variant.tensors[0][0])
    source, destination = (gpu.scratch(sample.shape, sample.dtype) for _ in range(2))
    gpu.copy_in(source, sample)
    pairs = [(DeviceArray.of(source[n]), DeviceArray.of(destination[1 - n])) for n in range(2)]
    commands, _tables = _operations(gpu).copy_views(pairs, adds=False)
    gpu.start(commands)
    gpu.stream.synchronize()
    gpu.copy_out(found := np.empty_like(sample), destination)
    if not np.array_equal(found, sample[::-1]):
        raise Mismatch("its copy differs from the original")


def _operations(gpu: Gpu) -> Operations:
    return Operations(gpu.context.capability, gpu.context.multiprocessors, gpu.scratch_array)


def _check_codelet(gpu: Gpu, variant: Variant, operation: str, cache: Path | None) -> None:
    codelet = operation.removeprefix("hopper_")
    program, plain = variant.program, CONTRACTS[codelet]
    contract = plain if program is None else plain.with_program(program)
    operands = [x for x in plain.operands if x.name != "sequences"]
    ragged = 8 if variant.aligned else 3
    queries, keys = variant.rows // 2 + 3, variant.block_keys + 9
    if variant.is_hopper:  # Its heads do not share a block, and every stage is to be used twice.
        queries, keys = variant.rows + 3, (2 * STAGES - 1) * variant.keys + 9
    lengths = {
        "1": 1, "r": 3, "b": 1, "h": 2, "g": 1, "q": queries, "k": keys, "f": FINAL_STATS,
        "d": variant.size - ragged, **dict.fromkeys("ec", variant.value_size - ragged),
        "s": FINAL_STATS if FINAL_STATS in plain.stats_columns else STATS,
        "n": _PAGE_SLOTS, **dict.fromkeys("pt", keys // _PAGE_SLOTS + 1),
    }  # fmt: skip
    args: dict[str, Any] = {"queries": queries, "keys": keys, "high": keys - queries + 2}
    args |= {"scale": 2 / lengths["d"] ** 0.5, "first": operation in ("merge", "total")}
    args |= {"dropout": 0.25 * variant.has_seed}
    args |= {"segment": 24} if variant.has_segments else {}

    rng, sample = np.random.default_rng(0), []
    for operand, (dtype, _) in zip(operands, variant.tensors, strict=False):
        is_paged = variant.has_table and operand.axes.startswith("bgk")
        shape = [lengths[a] for a in ("pgn" + operand.axes[3:] if is_paged else operand.axes)]
        is_given = not operand.optional or getattr(variant, f"has_{operand.name}")
        sample.append(_stored(_values(operand, shape, rng), dtype, cache) if is_given else None)
    if program is not None:
        args |= {
            name: zero + (3 if type(zero) is int else 1.5) for name, zero in program.numbers.items()
        }
        args |= {"block_queries": 8, "block_keys": 16}
        sample += None, *_program_sample(variant, program, rng)  # After `sequences`.
        _suit_to_program(
            dict(zip([x.name for x in contract.operands], sample, strict=True)), program, args
        )

    def run(arrays: list[Any]) -> None:
        tile = Tile.of(args, program)._replace(patience=_PATIENCE_NANOSECONDS)
        own = [*map(described, arrays[len(plain.operands) :])]
        commands: Sequence[Command] = [
            launch := Launch.using(variant, named(operation, arrays[: len(operands)]), tile, own)
        ]
        if operation == "backward" and variant.on_tensor_cores:
            _, survey, _ = commands = _operations(gpu).surveyed(launch)
            gpu.context.load(survey.variant, cache)
        gpu.start(commands)
        if gpu.wait_for_alarms()[TIMED_OUT]:
            raise Mismatch("it would have waited for ever at an mbarrier")

    compare(gpu, contract, sample, args, variant.products, run, cache)


def _program_sample(variant: Variant, program: Program, rng: np.random.Generator) -> list[Any]:
    """The captured arrays, the block table and the gradients. An index that is out of range
    loads zero on both sides."""
    captured = []
    for dtype, rank in variant.tensors[-variant.program_tensors :][: len(program.ranks)]:
        shape = [max(2, round(_CAPTURED_ELEMENTS ** (1 / rank)))] * rank
        values = rng.uniform(0.25, 1.0, shape) if "float" in dtype else rng.integers(0, 4, shape)
        captured.append(values.astype(dtype))
    blocks = rng.integers(0, 3, (1, 2, 4, 3), np.uint8) if variant.has_blocks else None
    return [*captured, blocks, *(np.zeros(captured[n].size, variant.real) for n in program.learned)]


def _suit_to_program(sample: dict[str, Any], program: Program, args: Mapping[str, Any]) -> None:
    """Make the products positive, as a logarithm or a root needs, and each saved maximum true."""
    q, k, table = sample["q"], sample["k"], [x for x in [sample["table"]] if x is not None]
    for x in (q, k) if not is_scaled(k.dtype) else ():
        x[...] = abs(x.astype(float)) * q.shape[3] ** -0.25
    if "dout" in sample:
        captured = [sample[f"captured{n}"] for n in range(len(program.ranks))]
        mask, bias, blocks = (
            [] if sample[x] is None else [sample[x]] for x in ("mask", "bias", "blocks")
        )
        unchecked = Builder()
        outputs = unchecked.include(program)[1]
        forward = unchecked.finish({x: outputs[x] for x in outputs.keys() & {"score", "mask"}})
        tile = DenseTile(args, Mods(forward, captured, blocks))
        with np.errstate(all="ignore"):
            scores = tile.scores(widened(q) @ tile.keys(k, table, q).mT, None, mask, bias)
        sample["stats"][..., FINAL_MAX] = 1 + scores.max(-1, where=np.isfinite(scores), initial=0)


def compare(
    gpu: Gpu,
    contract: Contract,
    sample: list[np.ndarray | None],
    args: Mapping[str, Any],
    products: str,
    run: Callable[[list[Any]], None],
    cache: Path | None,
) -> None:
    """Raises a `Mismatch` unless `run` does on the GPU what the codelet does on the CPU."""
    on_gpu: list[Any] = [None if x is None else gpu.scratch(x.shape, x.dtype) for x in sample]
    for destination, source in zip(on_gpu, sample, strict=True):
        if source is not None:
            gpu.copy_in(destination, source)
    run(on_gpu)
    gpu.stream.synchronize()

    exact = [
        x if x is None or x.dtype.kind in "biu" or is_scaled(x.dtype) else x.astype(np.float64)
        for x in sample
    ]
    pairs = zip_longest(contract.operands, exact)  # A sample leaves out `sequences`.
    given: list[Any] = [([] if x is None else [x]) if o.optional else x for o, x in pairs]
    dtypes = [tuple(one.dtype for one in x) if type(x) is list else x.dtype for x in given]
    with suppress(IndexError):  # A program's fault, which leaves the results whole.
        contract.compile(tuple(dtypes), cache)(*given, **args)
    if contract.program and any(np.isnan(x).any() for x in exact if x is not None):
        return  # It is not defined on this sample, and a NaN spreads in each kernel's own way.

    for operand, result, expected in zip(contract.operands, on_gpu, exact, strict=False):
        if operand.mode != "r" and expected is not None:
            gpu.copy_out(found := np.empty(result.shape, result.dtype), result)
            tolerance = max(_TOLERANCES[products], _TOLERANCES[found.dtype.name])
            _expect(operand, found.astype(np.float64), expected, args, tolerance)


def _stored(values: np.ndarray, name: str, cache: Path | None) -> np.ndarray:
    if not is_scaled(dtype := np.dtype(name)):
        return values.astype(dtype)
    (batch, _, keys, size), slots = values.shape, np.arange(values.shape[0] * values.shape[2])
    pool = np.empty((*values.shape[:3], row_length(dtype, size)), dtype)
    operands = values.astype(np.float32), slots.reshape(batch, keys), pool
    load_append(tuple([x.dtype for x in operands]), cache)(*operands)
    return pool


def _values(operand: Operand, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    if operand.kind in ("int64", "index"):
        return rng.permutation(shape[-1]).reshape(shape)
    if operand.kind == "bool":
        return rng.random(shape) < 0.8
    if operand.name in ("dq", "dk", "dv", "dbias"):
        return np.zeros(shape)
    if operand.name not in ("stats", "weights"):
        return rng.uniform(-1.0, 1.0, shape)
    values = rng.uniform(0.5, 1.5, shape)
    if shape[-1] == STATS:
        values[..., CARRY] = 0.0
    elif shape[-1] == FINAL_STATS:
        values[..., FINAL_MAX] = _ABOVE_EVERY_SCORE
    return values


def _expect(
    operand: Operand, found: np.ndarray, expected: np.ndarray, args: Any, tolerance: float
) -> None:
    if operand.name == "scores":  # Those that no query sees may hold anything.
        start, stop = Tile.of(args).visible.span(np.arange(args["queries"])[:, None], np)
        keys = np.arange(args["keys"])
        found, expected = (x[..., (start <= keys) & (keys < stop)] for x in (found, expected))
    allowed = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    if not (is_close := np.isclose(found, expected, rtol=0.0, atol=allowed)).all():
        raise Mismatch(
            f"{operand.name} has {found[~is_close][0]:.6g} where the CPU has "
            f"{expected[~is_close][0]:.6g} ({(~is_close).sum()} of {found.size} elements differ)"
        )
