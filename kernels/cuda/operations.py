"""The launches that make up each codelet. A function here takes its codelet's operands."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from startile.kernels.cuda.driver.gpu import Gpu
from startile.kernels.cuda.launches import Launch
from startile.kernels.cuda.parameters import NO_SUCH_PAGE, NOT_FINITE
from startile.kernels.cuda.variant import Variant
from startile.kernels.tile import STATS

Args = Mapping[str, Any]

_BLOCKS_TO_FILL = 2
"""For each multiprocessor."""
_LEAST_PART_KEYS, _MOST_PARTS = 256, 64


class Operations:
    """For one task. `prepare` is called before each launch, and loads the variant or raises."""

    def __init__(self, gpu: Gpu, products: str, prepare: Callable[[Variant], None]) -> None:
        self._gpu, self._products, self._prepare = gpu, products, prepare
        self._real = "float64" if products == "float64" else "float32"

    def run(self, codelet: str, operands: tuple[Any, ...], args: Args) -> bool:
        """Whether tensor cores met what is not finite, so that it was all done again in float32."""
        self._start(codelet, self._products, operands, args)
        is_redone = bool(self._gpu.wait_for_alarms()[NOT_FINITE]) and self._products != self._real
        if is_redone:
            self._start(codelet, self._real, operands, args)  # See `source/tensor_cores.py`.
        if self._gpu.wait_for_alarms()[NO_SUCH_PAGE]:
            raise IndexError(f"the page table of the {codelet} kernel names a page out of range")
        return is_redone

    def _start(self, codelet: str, products: str, operands: tuple[Any, ...], args: Args) -> None:
        if codelet in ("flash", "decode"):
            self._flash(products, operands, args)
        elif codelet == "absorb":
            self._launch(self._plan("merge", products, (*operands, []), {}))
        else:
            args = {"first": True} if codelet in ("merge", "total") else args
            self._launch(self._plan(codelet, products, operands, args))

    def _flash(self, products: str, operands: tuple[Any, ...], args: Args) -> None:
        """With too few rows to fill the chip, as in decoding, the keys are split and merged."""
        q, k, v, out, stats, *optional = operands
        whole = self._plan("flash", products, operands, args)
        wanted = _BLOCKS_TO_FILL * self._gpu.multiprocessors // max(1, whole.blocks)
        parts = min(wanted, len(whole.tile.visible.seen_keys) // _LEAST_PART_KEYS, _MOST_PARTS)
        batch, *rows = q.shape[:3]
        states = []
        with suppress(MemoryError):  # Unsplit, it needs no more.
            shapes = [(parts, batch, *rows, n) for n in (out.shape[3], STATS) if parts > 1]
            states = [self._gpu.scratch(shape, stats.dtype) for shape in shapes]
        if not states:
            self._launch(whole)
            return
        flat = (x.reshape(parts * batch, *x.shape[2:]) for x in states)
        split = self._plan("flash", products, (q, k, v, *flat, *optional), args)
        self._launch(split._replace(tile=split.tile._replace(parts=parts)))
        self._launch(self._plan("merge", self._real, (*states, out, stats, []), {"first": True}))

    def _plan(self, operation: str, products: str, operands: tuple[Any, ...], args: Args) -> Launch:
        return Launch.of(operation, products, self._gpu.capability, operands, args)

    def _launch(self, launch: Launch) -> None:
        if launch.blocks:
            self._prepare(launch.variant)
            self._gpu.launch(launch)
