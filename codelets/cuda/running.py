"""What a GPU's worker calls for a task, and what a recorded call takes its commands from.

No kernel touches a user's data before it has passed its self-check on that GPU. If one fails, or
cannot be built, its whole implementation is disabled there, and the task is placed again.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from startile.codelets.contract import CONTRACTS
from startile.codelets.cuda import self_check
from startile.kernels.abi import DeviceArray
from startile.kernels.cuda.driver.gpu import Gpu, current
from startile.kernels.cuda.launches import Command, Launch
from startile.kernels.cuda.operations import Args, Operations
from startile.kernels.cuda.parameters import BAD_MASK, BAD_SCORE, NO_SUCH_PAGE, REPAIRED
from startile.kernels.cuda.variant import Variant
from startile.kernels.expressions.program import Program, invalid_program
from startile.runtime import Declined, Disabled, Report, StartileWarning

Scratch = Callable[[tuple[int, ...], np.dtype[Any]], DeviceArray]


class _OutOfMemory(Declined, MemoryError):
    pass


def redone(reason: str) -> Report:
    """The report of a task that the float32 kernel did again, in whole or in part, after the
    implementation that the trace names."""
    return Report(notes={"redone_by": "float32", "redone_because": reason})


class OnGpu:
    """Runs one implementation of a codelet."""

    overloads: ClassVar[list[object]] = []
    """The kernels built so far. As with Numba, models ignore the time of a task that adds one."""

    def __init__(self, codelet: str, name: str, cache: Path | None) -> None:
        self.codelet, self._name, self.cache = codelet, name, cache

    def __call__(self, *operands: Any, **args: Any) -> Report | None:
        if (gpu := current()) is None:
            raise Disabled("it needs a startile.Cuda, and not just a device of that kind")
        self.check_enabled(gpu)
        return self.run_on(gpu, operands, args)

    def run_on(self, gpu: Gpu, operands: Sequence[Any], args: Args) -> Report | None:
        raise NotImplementedError

    def check_enabled(self, gpu: Gpu) -> None:
        if reason := gpu.context.disabled.get((self.codelet, self._name)):
            raise Disabled(reason)

    def prepared(self, gpu: Gpu, commands: Sequence[Command]) -> Sequence[Command]:
        """The commands, once each of their kernels has been loaded and checked on this GPU."""
        for command in commands:
            if isinstance(command, Launch) and command.variant not in gpu.context.checked:
                with nullcontext() if current() is gpu else gpu.running(), gpu.context.checking:
                    self._load_and_check(gpu, command.variant)
        return commands

    @contextmanager
    def disabling_on_error(self, gpu: Gpu, kernel: str) -> Iterator[None]:
        """Build and check a kernel inside this block. An error disables the implementation on this
        GPU."""
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error):
                raise _OutOfMemory(f"the GPU has no memory to load and check {kernel}") from error
            chip, is_wrong = gpu.context, isinstance(error, self_check.Mismatch)
            outcome = "failed its self-check" if is_wrong else f"raised {type(error).__name__}"
            reason = chip.disabled[self.codelet, self._name] = f"{kernel} {outcome}: {error}"
            warnings.warn(
                f"{self.codelet}'s implementation {self._name} is disabled on GPU {chip.index} "
                f"({chip.name}), because {reason}",
                StartileWarning,
                stacklevel=1,
            )
            raise Disabled(reason) from error

    def _load_and_check(self, gpu: Gpu, variant: Variant) -> None:
        self.check_enabled(gpu)
        if variant not in gpu.context.checked:
            self.overloads.append(variant)
            with self.disabling_on_error(gpu, str(variant)):
                self_check.check_variant(gpu, variant, self.cache)
            gpu.context.checked.add(variant)


class OwnKernels(OnGpu):
    """An implementation of an attention codelet with Startile's own kernels."""

    def __init__(
        self,
        codelet: str,
        name: str,
        cache: Path | None,
        operation: str,
        products: str,
        program: Program | None = None,
    ) -> None:
        """A kernel that fails its self-check with one program is still tried with others."""
        super().__init__(codelet, f"{name} with program {program.name}" if program else name, cache)
        self._operation, self._products, self._program = operation, products, program

    def run_on(self, gpu: Gpu, operands: Sequence[Any], args: Args) -> Report | None:
        gpu.start(self.commands(gpu, operands, args, gpu.scratch_array))
        alarms = gpu.wait_for_alarms()
        if alarms[NO_SUCH_PAGE]:
            raise IndexError(f"the page table of {self.codelet} names a page out of range")
        if alarms[BAD_SCORE] or alarms[BAD_MASK]:
            raise invalid_program("mask_mod" if alarms[BAD_MASK] else "score_mod")
        return redone("tensor cores met a NaN or an infinity") if alarms[REPAIRED] else None

    def commands(
        self, gpu: Gpu, operands: Sequence[Any], args: Args, scratch: Scratch
    ) -> Sequence[Command]:
        """What a task puts on a stream. Raises `Declined` if it must run in another way."""
        self.check_enabled(gpu)
        plain = CONTRACTS[self.codelet].operands
        operands, of_program = operands[: len(plain)], operands[len(plain) :]
        if plain[-1].name == "sequences":
            operands = operands[:-1]  # No GPU kernel takes it.
        elif self.codelet in ("merge", "total"):
            args = {"first": True}
        chip = gpu.context.capability, gpu.context.multiprocessors
        operations = Operations(*chip, scratch, self._program, of_program)
        if self._operation == "hopper_flash" and not all(map(_suits_tma, operands[:3])):
            raise Declined("TMA needs dense rows at multiples of 16 bytes, and no broadcasting")
        try:
            commands = operations.commands(self._operation, self._products, operands, args)
        except MemoryError as error:
            raise _OutOfMemory("the GPU has no memory for what it keeps of each row") from error
        return self.prepared(gpu, commands)


class ViewCopies(OnGpu):
    """An implementation that copies or adds many small views in one launch. Of the codelet's two
    operands, one that is not a list stands for the views along its first axis."""

    def __init__(self, codelet: str, source: int, adds: bool, cache: Path | None) -> None:
        super().__init__(codelet, "views", cache)
        self._source, self._adds = source, adds

    def run_on(self, gpu: Gpu, operands: Sequence[Any], args: Args) -> None:
        sources, destinations = (_views(operands[n]) for n in (self._source, 1 - self._source))
        chip, pairs = gpu.context, [*zip(sources, destinations, strict=True)]
        operations = Operations(chip.capability, chip.multiprocessors, gpu.scratch_array)
        commands, _tables = operations.copy_views(pairs, self._adds)
        gpu.start(self.prepared(gpu, commands))


def _views(operand: Any) -> list[DeviceArray]:
    if isinstance(operand, list):
        return [*map(DeviceArray.of, operand)]
    address, (count, *shape), (step, *strides), dtype, _ = DeviceArray.of(operand)
    return [DeviceArray.at(address + n * step, shape, strides, dtype) for n in range(count)]


def _suits_tma(operand: Any) -> bool:
    array = DeviceArray.of(operand)
    pairs = zip(array.shape, array.strides, strict=True)
    return array.is_aligned and all(stride or n == 1 for n, stride in pairs)
