"""Time each tensor-core kernel's candidate tile sizes on a GPU, and print the best as rows for
`kernels/cuda/dispatch.py`.

A candidate must compile, fit the chip and pass its self-check. Its rate is the geometric mean over
2,048 and 8,192 tokens, plain and causal, in float16, with 16,384 tokens in a batch and heads that
add up to 2,048 columns.
"""

import argparse
import itertools
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
from cuda_resources import Case
from method import print_header, print_row

import startile
from startile.codelets.cuda import self_check
from startile.kernels.abi import DeviceArray
from startile.kernels.cuda import dispatch
from startile.kernels.cuda.compiling import cubins
from startile.kernels.cuda.dispatch import HALVES, HOPPER, TENSOR_CORES, Entry
from startile.kernels.cuda.driver.gpu import Gpu
from startile.kernels.cuda.launches import Command, Launch, named
from startile.kernels.cuda.operations import Operations
from startile.kernels.cuda.parameters import Tile
from startile.kernels.cuda.variant import Variant, shared_limit
from startile.kernels.tile import FINAL_STATS, OPEN

TOKENS, COLUMNS, LAUNCHES = 16384, 2048, 5
_MOST_HELD = 224
"""Of a thread's registers, for scores and sums. More would leave none for addresses."""


def candidates(capability: int, size: int) -> Iterator[Entry]:
    for keys, groups in itertools.product(range(64, 193, 16), (2, 3)):
        held = keys // 2 + keys // 4 + size // 2
        if capability == HOPPER and held <= (_MOST_HELD if groups == 2 else 144):
            fields = "hopper_flash", HALVES, HOPPER, size, "hopper.flash", keys, 1, groups
            yield Entry(*fields, splits_weights=False)  # That form is not timed.
    for keys, tiles in itertools.product((32, 64, 128), (1, 2)):
        if tiles * (keys + size) // 2 <= _MOST_HELD:
            yield Entry("flash", HALVES, TENSOR_CORES, size, "forward.tensor_flash", keys, tiles)
    for keys, groups in itertools.product((16, 32, 64), (1, 2)):
        if keys + keys * size // 64 <= _MOST_HELD:
            kernel = "tensor_backward.backward"
            yield Entry("backward", HALVES, TENSOR_CORES, size, kernel, keys, 1, groups)


def as_source(entry: Entry) -> str:
    least = "HOPPER" if entry.least_capability == HOPPER else "TENSOR_CORES"
    defaults = Entry._field_defaults.items()
    tiles = [f"{name}={getattr(entry, name)}" for name, x in defaults if getattr(entry, name) != x]
    fields = f'"{entry.operation}"', "HALVES", least, str(entry.most_size), f'"{entry.kernel}"'
    return f"    Entry({', '.join([*fields, *tiles])}),"


class Timer:
    """Inside `gpu.running()`, for one head size. All the shapes lie in the same memory."""

    def __init__(self, gpu: Gpu, size: int, lengths: tuple[int, ...], rows: int) -> None:
        self._gpu, self._size, self._lengths, self._rows = gpu, size, lengths, rows
        values = np.random.default_rng(0).standard_normal(rows * size, np.float32)
        self._halves = [self._placed(np.roll(values, n).astype(np.float16)) for n in range(5)]
        self._sums = [self._placed(np.zeros_like(values)) for _ in range(3)]
        self._stats = self._placed(np.ones(rows * FINAL_STATS, np.float32))

    def flops_per_second(self, operation: str, variant: Variant) -> float:
        rates = []
        for length, is_causal in itertools.product(self._lengths, (False, True)):
            commands = self._commands(operation, variant, length, is_causal)
            seconds = min(self._seconds(commands * LAUNCHES) for _ in range(3)) / LAUNCHES
            products = 5 if operation == "backward" else 2
            rates.append(
                2 * products * self._rows * length * self._size / (1 + is_causal) / seconds
            )
        return statistics.geometric_mean(rates)

    def _commands(
        self, operation: str, variant: Variant, length: int, is_causal: bool
    ) -> list[Command]:
        def shaped(array: DeviceArray, columns: int = self._size) -> DeviceArray:
            shape = 1, self._rows // length, length, columns
            return DeviceArray.compact(array.address, shape, array.dtype)

        (*qkv, out, dout), stats = map(shaped, self._halves), shaped(self._stats, FINAL_STATS)
        args = {"queries": length, "keys": length, "high": 0 if is_causal else OPEN}
        tile = Tile.of(args | {"scale": self._size**-0.5})
        if operation != "backward":
            return [Launch.using(variant, named(operation, [*qkv, out, stats]), tile)]
        operands = [*qkv, out, dout, stats, None, *map(shaped, self._sums)]
        chip = self._gpu.context
        operations = Operations(chip.capability, chip.multiprocessors, self._gpu.scratch_array)
        return [*operations.surveyed(Launch.using(variant, named(operation, operands), tile))]

    def _seconds(self, commands: list[Command]) -> float:
        start = perf_counter()
        self._gpu.start(commands)
        self._gpu.stream.synchronize()
        return perf_counter() - start

    def _placed(self, values: np.ndarray) -> DeviceArray:
        self._gpu.copy_in(array := self._gpu.scratch(values.shape, values.dtype), values)
        return DeviceArray.of(array)


def tune(gpu: Gpu, size: int, cache: Path, is_rehearsal: bool) -> dict[Entry, float]:
    """The rate of each candidate that works."""
    capability, variants, rates = gpu.context.capability, {}, {}
    for entry in candidates(capability, size):
        task = Case(entry.operation, "float16", size, capability, is_wide=True).task
        if (variant := dispatch.variant_from(entry, task)).shared_bytes <= shared_limit(capability):
            variants[entry] = variant
    if not is_rehearsal:  # A failure shows again below.
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            for variant in variants.values():
                pool.submit(cubins.build, variant, capability, cache)
    lengths, rows = ((32,), 32) if is_rehearsal else ((2048, 8192), TOKENS * COLUMNS // size)
    with gpu.running():
        timer = Timer(gpu, size, lengths, rows)
        for entry, variant in variants.items():
            try:
                self_check.check_variant(gpu, variant, cache)
                rates[entry] = timer.flops_per_second(entry.operation, variant)
                outcome = f"{rates[entry] / 1e12:.3g}"
            except (RuntimeError, self_check.Mismatch) as error:
                outcome = str(error).splitlines()[0]
            print_row(
                entry.kernel, size, variant.rows, variant.block_keys, variant.threads, outcome
            )
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=(128, 64, 256), help="head sizes")
    parser.add_argument("--emulated", action="store_true", help="rehearse on tiny shapes")
    options = parser.parse_args()
    try:
        device = startile.Cuda(
            **{"emulated": True, "capability": HOPPER} if options.emulated else {}
        )
    except startile.ArgumentError as error:
        parser.exit(2, f"{error}\n")
    if device._gpu.context.capability < TENSOR_CORES:
        parser.exit(2, f"the {device.model} has none of these kernels\n")
    print("A rehearsal on the CPU." if options.emulated else f"Measured on {device.model}.")
    print_header("kernel", "head size", "rows", "keys", "threads", "TFLOP/s")
    with startile.Runtime(cpu=0, devices=[device]) as runtime:
        best: list[Entry] = []
        for size in options.sizes:
            rates = tune(device._gpu, size, runtime.home / "kernels", options.emulated)
            for operation in dict.fromkeys(entry.operation for entry in rates):
                best.append(max((x for x in rates if x.operation == operation), key=rates.get))
    print(
        "\nThe winners. Put each before the rows of its operation that it is to take over from:\n"
    )
    print(*map(as_source, sorted(best)), sep="\n")


if __name__ == "__main__":
    main()
