"""The commands that make up each codelet. They follow from shapes and args, never from values.

So the host need not look at any result, and can record the commands once and repeat them. Tensor
cores cannot skip a hidden NaN, and float16 may overflow. A kernel that uses them marks the rows or
heads where it met either, and a float32 kernel follows it and *repairs* those alone.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from startile.kernels.abi import DeviceArray
from startile.kernels.cuda import dispatch
from startile.kernels.cuda.launches import Command, Launch, Upload, Zero, operand_names
from startile.kernels.cuda.parameters import TERMS
from startile.kernels.cuda.variant import THREADS
from startile.kernels.expressions.program import Program
from startile.kernels.tile import STATS

Args = Mapping[str, Any]

_BLOCKS_TO_FILL = 2
"""For each multiprocessor."""
_LEAST_PART, _MOST_PARTS = 256, 64
"""The fewest keys or rows that a part of a task is worth blocks of its own for."""


class Operations(NamedTuple):
    capability: int
    multiprocessors: int
    scratch: Callable[[tuple[int, ...], np.dtype[Any]], DeviceArray]
    """Gives a compact array that lasts until the task's commands have run."""
    program: Program | None = None
    of_program: Sequence[Any] = ()
    """The task's operands after `sequences`."""

    def commands(
        self, operation: str, products: str, operands: Sequence[Any], args: Args
    ) -> list[Command]:
        """`operands` are those of the codelet, as `Launch.of` takes them."""
        found: list[Command]
        if operation in ("flash", "hopper_flash"):
            found = [*self._flash(operation, products, operands, args)]
        elif operation == "backward" and products not in dispatch.REALS:
            found = self._tensor_backward(products, operands, args)
        else:
            found = [self._launch(operation, products, operands, args)]
        return [x for x in found if not isinstance(x, Launch) or x.blocks]

    def surveyed(self, backward: Launch) -> tuple[Zero, Launch, Launch]:
        """What the backward pass on tensor cores needs done first, and that pass itself."""
        arrays, tile = dict(backward.arrays), backward.tile
        q, k = arrays["q"], arrays["k"]
        assert q is not None
        assert k is not None
        arrays["terms"] = self.scratch((*q.shape[:3], TERMS), np.dtype(np.float32))
        arrays["marks"] = marks = self.scratch((q.shape[0], k.shape[1]), np.dtype(np.int64))
        survey = self._launch("survey", "float32", [*map(arrays.get, operand_names("survey"))], {})
        return (
            Zero(marks.address, marks.nbytes),
            Launch.using(survey.variant, survey.arrays, tile._replace(parts=1, numbers=())),
            backward._replace(arrays=arrays),
        )

    def copy_views(
        self, pairs: Sequence[tuple[DeviceArray, DeviceArray]], adds: bool
    ) -> tuple[list[Command], list[np.ndarray]]:
        """Copy or add each (source, destination), in one launch for all that are laid out alike.
        The arrays that come with the commands must be kept until those have been started."""
        alike = defaultdict(list)
        for pair in pairs:
            alike[tuple((x.shape, x.strides, x.dtype) for x in pair)].append(pair)
        commands: list[Command] = []
        tables = [np.array([[x.address for x in pair] for pair in some]) for some in alike.values()]
        for ((source, destination), *_), table in zip(alike.values(), tables, strict=True):
            addresses = self.scratch(table.shape, table.dtype)
            operands = source.with_axes(4), destination.with_axes(4), addresses
            real = "float64" if source.dtype == np.float64 else "float32"
            commands.append(Upload(addresses.address, table.nbytes, table.ctypes.data))
            commands.append(self._launch("copy_views", real, operands, {"first": not adds}))
        return commands, tables

    def _flash(
        self, operation: str, products: str, operands: Sequence[Any], args: Args
    ) -> list[Launch]:
        """With too few rows to fill the chip, as in decoding, the keys are split and merged."""
        launches = [whole := self._launch(operation, products, operands, args)]
        q, k, v, out, stats, *optional = whole.arrays.values()
        assert out is not None
        assert stats is not None
        if (parts := self._parts(whole, len(whole.tile.visible.seen_keys))) > 1:
            with suppress(MemoryError):  # Unsplit, it needs no more.
                (batch, *rows, size), dtype = out.shape, stats.dtype
                states = [self.scratch((parts, batch, *rows, n), dtype) for n in (size, STATS)]
                flat = (x.compact(x.address, (parts * batch, *x.shape[2:]), dtype) for x in states)
                launches = [
                    self._launch(operation, products, (q, k, v, *flat, *optional), args, parts),
                    self._launch("merge", dtype.name, (*states, out, stats), {"first": True}),
                ]
        if products not in dispatch.REALS:
            launches.append(self._repair("flash", operands, args))
        return launches

    def _tensor_backward(self, products: str, operands: Sequence[Any], args: Args) -> list[Command]:
        """With too few keys to fill the chip, the rows are split."""
        whole = self._launch("backward", products, operands, args)
        q, k = whole.arrays["q"], whole.arrays["k"]
        if q is None or k is None or not whole.blocks:
            return []
        if not q.shape[3]:  # There is no dq to add its padding to.
            return [self._launch("backward", "float32", operands, args)]
        tile = whole.tile._replace(parts=self._parts(whole, q.shape[1] // k.shape[1] * q.shape[2]))
        zero, survey, backward = self.surveyed(
            Launch.using(whole.variant, whole.arrays, tile, whole.of_program)
        )
        return [zero, survey, backward, self._repair("backward", [*backward.arrays.values()], args)]

    def _parts(self, whole: Launch, length: int) -> int:
        wanted = _BLOCKS_TO_FILL * self.multiprocessors // max(1, whole.blocks)
        wanted //= whole.variant.threads // THREADS
        return max(1, min(wanted, length // _LEAST_PART, _MOST_PARTS))

    def _repair(self, operation: str, operands: Sequence[Any], args: Args) -> Launch:
        launch = self._launch(operation, "float32", operands, args)
        return launch._replace(tile=launch.tile._replace(repairs=1))

    def _launch(
        self, operation: str, products: str, operands: Sequence[Any], args: Args, parts: int = 1
    ) -> Launch:
        own = (self.program, self.of_program) if "mask" in operand_names(operation) else (None, ())
        return Launch.of(operation, products, self.capability, operands, args, parts, *own)
