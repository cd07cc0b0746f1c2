"""What a GPU's worker calls for an attention task.

No kernel touches a user's data before it has passed its self-check on that GPU. If one fails, or
cannot be built, its whole implementation is disabled there, and the task is placed again.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from startile.codelets.cuda import self_check
from startile.kernels.cuda.driver.gpu import Gpu, current
from startile.kernels.cuda.operations import Args, Operations
from startile.kernels.cuda.variant import Variant
from startile.runtime import Declined, Disabled, Report, StartileWarning


class _OutOfMemory(Declined, MemoryError):
    pass


def redone(reason: str) -> Report:
    """The report of a task that the float32 kernel did again, after the implementation that the
    trace names."""
    return Report(notes={"redone_by": "float32", "redone_because": reason})


class OwnKernels:
    """Runs one implementation of a codelet with Startile's own CUDA kernels."""

    overloads: ClassVar[list[object]] = []
    """The kernels built so far. As with Numba, models ignore the time of a task that adds one."""

    def __init__(self, codelet: str, name: str, cache: Path | None, products: str) -> None:
        self.codelet, self._name, self.cache, self._products = codelet, name, cache, products

    def __call__(self, *operands: Any, **args: Any) -> Report | None:
        if (gpu := current()) is None:
            raise Disabled("it needs a startile.Cuda, and not just a device of that kind")
        if reason := gpu.disabled.get((self.codelet, self._name)):
            raise Disabled(reason)
        # The last of a fused codelet's operands is `sequences`, which no GPU kernel takes.
        is_fused = self.codelet in ("flash", "decode", "backward")
        return self.run_on(gpu, operands[:-1] if is_fused else operands, args)

    def run_on(self, gpu: Gpu, operands: tuple[Any, ...], args: Args) -> Report | None:
        operations = Operations(gpu, self._products, partial(self.prepare, gpu))
        if operations.run(self.codelet, operands, args):
            return redone("tensor cores met a NaN or an infinity")
        return None

    def prepare(self, gpu: Gpu, variant: Variant) -> None:
        """Load a variant and put it through its self-check, unless that has been done on this
        GPU."""
        if variant not in gpu.checked:
            self.overloads.append(variant)
            with self.disabling_on_error(gpu, str(variant)):
                gpu.load(variant, self.cache)
                self_check.check_variant(gpu, variant, self.cache)
            gpu.checked.add(variant)

    @contextmanager
    def disabling_on_error(self, gpu: Gpu, kernel: str) -> Iterator[None]:
        """Build and check a kernel inside this block. An error disables the implementation on this
        GPU."""
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error):
                raise _OutOfMemory(f"the GPU has no memory to load and check {kernel}") from error
            is_wrong = isinstance(error, self_check.Mismatch)
            outcome = "failed its self-check" if is_wrong else f"raised {type(error).__name__}"
            reason = gpu.disabled[self.codelet, self._name] = f"{kernel} {outcome}: {error}"
            warnings.warn(
                f"{self.codelet}'s implementation {self._name} is disabled on GPU {gpu.index} "
                f"({gpu.name}), because {reason}",
                StartileWarning,
                stacklevel=1,
            )
            raise Disabled(reason) from error
