"""A kernel with a program: the program's functions, and an entry that hands them to the kernel.

The entry's frame has the kernel's operands, then the program's, and then all their scalars. It
copies the kernel's part, fills in the `Hooks`, and calls the kernel at the address in its scalar
"kernel". The hooks get the whole frame as their context.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from startile.kernels import abi
from startile.kernels.codegen import ir, jit
from startile.kernels.codegen.control import Function, either, leave, loop
from startile.kernels.codegen.ir import Value, Variable, where
from startile.kernels.cpu import kernel, narrow
from startile.kernels.cpu.arrays import Array
from startile.kernels.cpu.formats import FORMATS
from startile.kernels.cpu.products import is_hidden
from startile.kernels.cpu.programs import hooks, staging
from startile.kernels.cpu.programs.hooks import Hooks, Region
from startile.kernels.cpu.programs.operations import Captured, Operations
from startile.kernels.cpu.programs.tables import Table
from startile.kernels.expressions.program import Program
from startile.kernels.expressions.sparsity import FULL, HIDDEN, PARTIAL, BlockSize

_OUTPUTS = {"find_keys": "mask", "mask": "mask", "modify": "score", "differentiate": "dscore"}
"""A program has a hook if it has that output."""


@dataclass(frozen=True, slots=True)
class ProgramVariant(kernel.Variant):
    """Its `arrays` end with the captured arrays, the block table and the captured gradients."""

    program: Program
    is_narrow: bool
    """Whether the kernel has a lane for each of a few rows, whatever the processor."""

    @property
    def lanes(self) -> int:
        itemsize = FORMATS[self.arrays[0][0]].wide.itemsize
        return narrow.LANES if self.is_narrow else self.target.unit.lanes(itemsize)

    @property
    def plain(self) -> kernel.Variant:
        own = len(self.program.ranks) + 1 + len(self.program.learned)
        return kernel.Variant(self.generator, self.arrays[:-own], self.records, self.target)

    @property
    def name(self) -> str:
        return f"{self.generator.__name__}_{self.program.name}"

    @property
    def scalars(self) -> dict[str, Any]:
        own = {**BlockSize._field_defaults, **self.program.numbers, "kernel": 0}
        return self.plain.scalars | own

    @property
    def functions(self) -> list[Function]:
        bodies = {name: functools.partial(self._hook, name) for name in self._hooks}
        own = [Function(name, hooks.PARAMETERS, body) for name, body in bodies.items()]
        return [*own, *kernel.Variant.functions.__get__(self)]

    @property
    def _hooks(self) -> list[str]:
        return [name for name, output in _OUTPUTS.items() if output in self.program.outputs]

    def _on_frame(self, frame: Value) -> None:
        plain, words = self.plain, ir.Words(frame)
        operand_words, all_operand_words = (
            sum(abi.operand_words(rank) for _, rank in variant.arrays) for variant in (plain, self)
        )
        given = {name: words[all_operand_words + n] for n, name in enumerate(self.scalars)}
        given |= dict.fromkeys(Hooks._fields, ir.constant(0)) | {"context": ir.to_address(frame)}
        given |= {name: ir.to_address(ir.function(name)) for name in self._hooks}
        copy = ir.Words.on_stack(operand_words + len(plain.scalars))
        ir.copy_bytes(copy.pointer(0), frame, ir.constant(8 * operand_words))
        for n, name in enumerate(plain.scalars, operand_words):
            copy[n] = given[name]
        leave(ir.call_address(given["kernel"], ir.I32, copy.pointer(0)))

    def _hook(self, name: str, context: Value, *words: Value) -> None:
        arrays, scalars = self.unpack(ir.to_pointer(context))
        program, first, real = self.program, len(self.plain.arrays), arrays[0].format.wide
        states = arrays[first + len(program.ranks)]
        gradients = dict(zip(program.learned[::-1], arrays[::-1], strict=False))
        captured = [
            Captured(arrays[first + n], self.arrays[first + n][0], gradients.get(n))
            for n in range(len(program.ranks))
        ]
        region, places = Region(*words[: -2 * hooks.BLOCKS]), words[-2 * hooks.BLOCKS :]
        blocks = [
            Array(ir.to_pointer(address), (region.keys, self.lanes), (stride, real.itemsize), real)
            for address, stride in zip(places[::2], places[1::2], strict=True)
        ]
        size = BlockSize(*map(scalars.get, BlockSize._fields))
        table = Table(replace(states, format=FORMATS["uint8"]), size, region)
        bodies = _Hooks(program, Operations(captured, scalars, real.stored, self.lanes), table)
        getattr(bodies, name)(*blocks)
        leave(ir.cast("zext", bodies.found_fault(), ir.I32))


class _Hooks:
    """The bodies of the functions that `Hooks` describes."""

    def __init__(self, program: Program, operations: Operations, table: Table) -> None:
        self._run = functools.partial(staging.run, program, operations, table.region)
        self._table, self._lanes, self._keys = table, operations.lanes, slice(0, table.region.keys)
        self._can_fail = program.can_fail
        self._are_valid = Variable(ir.broadcast(ir.TRUE, self._lanes))

    def found_fault(self) -> Value:
        return ir.any_lane(~self._are_valid)

    def find_keys(self, results: Array, *_: Array) -> None:
        start, stop, is_full = self._table.find_keys()
        for n, word in enumerate((start, stop, ir.cast("zext", is_full, ir.I64))):
            ir.Words(results.data)[n] = word

    def mask(self, addend: Array, faults: Array, _: Array) -> None:
        for column in self._table.columns():
            states = self._table.of_lanes(column, self._lanes)
            is_full, is_partial = states.equals(FULL), states.equals(PARTIAL)
            rows: Iterable[tuple[Value, Mapping[str, Value]]]
            for is_known in either(column.most.equals(HIDDEN) | column.least.equals(FULL)):
                if is_known:
                    rows = self._unevaluated(column.keys)
                else:
                    rows = self._run(column.keys, lambda j: {}, ("mask", "mask_is_valid"))
                for j, found in rows:
                    _mark(addend[j], is_full | (is_partial & found.get("mask", ir.TRUE)))
                    self._note(faults[j], ~is_partial | found.get("mask_is_valid", ir.TRUE))

    def modify(self, scores: Array, faults: Array, saved: Array) -> None:
        outputs = "score", "saved", "score_is_valid"
        for j, found in self._run(self._keys, lambda j: {"score": scores[j].load()}, outputs):
            for block, name in ((saved, "saved"), (scores, "score")):
                if name in found:
                    block[j].store(found[name])
            if "score_is_valid" in found:
                self._note(faults[j], found["score_is_valid"])

    def differentiate(self, ds: Array, saved: Array, weights: Array) -> None:
        def inputs(j: Value) -> dict[str, Value]:
            is_seen = ~is_hidden(weights[j].load())
            return {"gradient": ds[j].load(), "saved": saved[j].load(), "is_seen": is_seen}

        for j, found in self._run(self._keys, inputs, ("dscore",), accumulates=True):
            ds[j].store(found["dscore"])

    def _unevaluated(self, keys: slice) -> Iterator[tuple[Value, dict[str, Value]]]:
        return ((j, {}) for j in loop(keys.start, keys.stop))

    def _note(self, faults: Array, is_valid: Value) -> None:
        if self._can_fail:
            _mark(faults, ~is_valid)
            self._are_valid.set(self._are_valid & is_valid)


def _mark(row: Array, is_zero: Value) -> None:
    row.store(where(is_zero, ir.constant(0.0, ir.like(is_zero, row.format.stored)), -math.inf))


def load(variant: ProgramVariant, cache: Path | None) -> kernel.Kernel:
    def compiled() -> kernel.Kernel:
        entry = kernel.Kernel(variant, cache)
        entry.scalars["kernel"] = kernel.load(variant.plain, cache).address
        return entry

    return jit.load_once(variant, compiled)
