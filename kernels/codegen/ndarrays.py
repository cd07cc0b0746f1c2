"""Reading where an `np.ndarray` lies, in generated code.

Python takes about a microsecond to get an array's address. Generated code reads the array object's
own fields instead, as every compiled extension of NumPy does, and needs no interpreter lock for it.
"""

import ctypes

import numpy as np

from startile.kernels.codegen import ir
from startile.kernels.codegen.ir import Index, Value

FIELDS = _DATA, _SHAPE, _STRIDES = [object.__basicsize__ + 8 * slot for slot in (0, 2, 3)]
"""The offsets in bytes at which NumPy's C API keeps them."""


def address(ndarray: Value) -> Value:
    return ir.load(ir.advance(ndarray, _DATA), ir.I64)


def length(ndarray: Value, axis: Index) -> Value:
    return ir.Words(ir.load(ir.advance(ndarray, _SHAPE), ir.POINTER))[axis]


def stride(ndarray: Value, axis: Index) -> Value:
    return ir.Words(ir.load(ir.advance(ndarray, _STRIDES), ir.POINTER))[axis]


def check_layout() -> None:
    """Raise unless this version of NumPy has those fields where they are expected."""
    probe = np.empty((2, 3))
    data, *geometry = [ctypes.c_void_p.from_address(id(probe) + field).value for field in FIELDS]
    if data != probe.ctypes.data or [
        tuple((ctypes.c_int64 * 2).from_address(pointer or 0)) for pointer in geometry
    ] != [probe.shape, probe.strides]:
        raise RuntimeError(f"NumPy {np.__version__} lays out arrays in a way that is not supported")
