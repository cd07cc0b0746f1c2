"""Compile a kernel generator to machine code, cache it, and make it callable from Python.

A compiled kernel is a C function of `np.ndarray` objects. The last holds its scalars, since ctypes
is slow to pass them singly. It runs without the interpreter lock, and checks nothing: its caller
vouches for dtypes and shapes.
"""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from startile.kernels.cache import cached, source_version
from startile.kernels.codegen import control, ir
from startile.kernels.codegen.target import Target
from startile.kernels.cpu import arrays
from startile.kernels.cpu.formats import FORMATS


@dataclass(frozen=True, slots=True)
class Variant:
    """A generator, with the (dtype name, ndim) of each array that it takes, and after those its
    records: named tuples of scalars, whose defaults give their types."""

    generator: Callable[..., None]
    arrays: tuple[tuple[str, int], ...]
    records: tuple[Any, ...]
    target: Target

    @property
    def name(self) -> str:
        return self.generator.__name__

    @property
    def scalars(self) -> dict[str, Any]:
        return scalars_of(self.records)


def scalars_of(records: tuple[Any, ...]) -> dict[str, Any]:
    """The records' fields laid end to end, with their defaults."""
    return {name: value for record in records for name, value in record._field_defaults.items()}


class Kernel:
    """Loaded machine code. Call it with the arrays in order, and any of the scalars by name.

    An optional array comes as a list of one or none.
    """

    def __init__(self, variant: Variant, code: bytes) -> None:
        _check_ndarray_layout()
        empty = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(empty, _machine(variant.target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._name, self._defaults = variant.name, variant.scalars
        codes = ["d" if type(default) is float else "q" for default in self._defaults.values()]
        self._pack = struct.Struct("".join(codes)).pack
        prototype = ctypes.CFUNCTYPE(
            ctypes.c_int32, *[ctypes.py_object] * (len(variant.arrays) + 1)
        )
        self._address = int(self._engine.get_function_address(variant.name))
        self._function = prototype(self._address)

    def __call__(self, *operands: np.ndarray | list[np.ndarray], **scalars: float) -> None:
        if status := self._function(*self._in_order(operands, scalars)):
            self.check(status)

    def lower(self, *operands: Any, **scalars: float) -> tuple[int, list[Any]]:
        """The same call for compiled code to make: the function's address, and its arguments."""
        return self._address, self._in_order(operands, scalars)

    def _in_order(self, operands: tuple[Any, ...], scalars: dict[str, float]) -> list[Any]:
        values = [x if type(x) is not list else x[0] if x else _ABSENT for x in operands]
        words = self._pack(*map(scalars.get, self._defaults, self._defaults.values()))
        values.append(np.frombuffer(words))
        return values

    def check(self, status: int) -> None:
        if status == control.OUT_OF_MEMORY:
            raise MemoryError(f"no memory for the workspace of the {self._name} kernel")
        if status == control.NO_SUCH_PAGE:
            raise IndexError(f"the page table of the {self._name} kernel names a page out of range")


_ABSENT = np.empty((0,) * 8)
_loaded: dict[Variant, Kernel] = {}
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child could never finish another thread's compile.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


def load(variant: Variant, cache: Path | None) -> Kernel:
    """The kernel from memory, else from the folder `cache`, else freshly compiled."""
    with _loading:
        if variant not in _loaded:
            tools = source_version("cpu"), llvm.llvm_version_info, arrays.DATA_FIELD
            key = tools, variant.arrays, variant.scalars, variant.target
            code = cached(cache, variant.name, key, functools.partial(_compile, variant))
            _loaded[variant] = Kernel(variant, code)
        return _loaded[variant]


def assembly(variant: Variant) -> str:
    """The kernel as text, for any target that LLVM knows."""
    return str(_machine(variant.target).emit_assembly(_optimise(variant)))


def _compile(variant: Variant) -> bytes:
    return bytes(_machine(variant.target).emit_object(_optimise(variant)))


def _optimise(variant: Variant) -> Any:
    def body(*parameters: ir.Value) -> None:
        unpacked = [
            arrays.Array.from_ndarray(ndarray, ndim, FORMATS[dtype])
            for ndarray, (dtype, ndim) in zip(parameters[:-1], variant.arrays, strict=True)
        ]
        words = arrays.Array.from_ndarray(parameters[-1], 1, FORMATS["int64"])
        scalars = {
            name: ir.load(words[n].data, ir.F64 if type(default) is float else ir.I64)
            for n, (name, default) in enumerate(variant.scalars.items())
        }
        records = [record(*map(scalars.get, record._fields)) for record in variant.records]
        variant.generator(*unpacked, *records)

    types = [ir.POINTER] * (len(variant.arrays) + 1)
    machine = _machine(variant.target)
    module = llvm.parse_assembly(control.define(variant.name, types, body, variant.target))
    module.data_layout = str(machine.target_data)
    module.verify()
    # The generators vectorise and unroll for themselves. LLVM's attempts only add compile time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )


def _check_ndarray_layout() -> None:
    probe = np.empty((2, 3))
    fields = (arrays.DATA_FIELD, arrays.SHAPE_FIELD, arrays.STRIDES_FIELD)
    found = [ctypes.c_void_p.from_address(id(probe) + field).value for field in fields]
    if found[0] != probe.ctypes.data or [
        tuple((ctypes.c_int64 * 2).from_address(address or 0)) for address in found[1:]
    ] != [probe.shape, probe.strides]:
        raise RuntimeError(f"NumPy {np.__version__} lays out arrays in a way that is not supported")
