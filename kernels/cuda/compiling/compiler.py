"""From a variant to PTX with Numba-CUDA, and from PTX to a cubin. Neither step needs a driver."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda refers to it, and NumPy 2.5 has dropped it.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from numba import cuda
from numba.cuda import types
from numba.cuda.compiler import compile_cuda
from numba.cuda.dispatcher import CUDADispatcher

from cuda.bindings import nvjitlink
from startile.kernels.cuda import parameters, source
from startile.kernels.cuda.compiling import intrinsics
from startile.kernels.cuda.compiling.specialise import Specialiser
from startile.kernels.cuda.variant import ENTRY, THREADS, Variant

_REGISTER_USAGE_LEVELS = (5, 7, 3)
"""The assembler's default comes first."""
_device_functions: dict[Any, Any] = {}
"""They are kept as NVVM IR, which is the same for every chip."""


class Cubin(NamedTuple):
    code: bytes
    log: str
    """What the assembler said of registers and spills."""

    @property
    def registers(self) -> int:
        """Of each thread."""
        return self._most(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        return self._most(r"(\d+) bytes spill stores")

    @property
    def local_bytes(self) -> int:
        """For spills, and for arrays that could not stay in registers."""
        return self._most(r"(\d+) bytes stack frame")

    def _most(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)))


def to_ptx(variant: Variant, capability: int) -> str:
    chip = divmod(capability, 10)
    jit = partial(_DeviceFunction, capability=chip)
    specialiser = Specialiser(variant, jit, _device_functions)
    kernel = specialiser.function(source.kernel(variant.kernel))
    ptx, _ = cuda.compile_ptx(kernel, _signature(variant), cc=chip, launch_bounds=THREADS)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return str(ptx.replace(mangled, ENTRY))


def to_cubin(ptx: str, capability: int) -> Cubin:
    """The assembler fills every register with loads made early, and then may spill a few. Whether
    it does turns on small things, so other settings are tried."""
    tried = []
    for level in _REGISTER_USAGE_LEVELS:
        tried.append(_assemble(ptx, capability, level))
        if not tried[-1].spilled_bytes:
            break
    return min(tried, key=lambda cubin: cubin.spilled_bytes)


def _assemble(ptx: str, capability: int, level: int) -> Cubin:
    options = [f"-arch=sm_{capability}", "-verbose", "-no-cache"]
    options.append(f"-Xptxas=--register-usage-level={level}")
    linker, data = nvjitlink.create(len(options), options), ptx.encode() + b"\0"

    def fetched(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), ENTRY)
        nvjitlink.complete(linker)
        return Cubin(fetched("linked_cubin"), fetched("info_log").decode())
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(f"{error}: {fetched('error_log').decode().strip(chr(0))}") from None
    finally:
        nvjitlink.destroy(linker)


class _DeviceFunction(CUDADispatcher):  # type: ignore[misc]
    """`cuda.jit` would ask the driver which chip to compile for."""

    def __init__(self, function: Any, capability: tuple[int, int]) -> None:
        super().__init__(function, targetoptions={"device": True, "opt": True})
        self._capability = capability

    def compile_device(self, args: Any, return_type: Any = None) -> Any:
        if args not in self.overloads:
            result = compile_cuda(
                self.py_func, return_type, args, forceinline=True, nvvm_options={"opt": 3},
                cc=self._capability,
            )  # fmt: skip
            self.overloads[args] = result
            result.target_context.insert_user_function(
                result.entry_point, result.fndesc, [result.library]
            )
        return self.overloads[args]


def _signature(variant: Variant) -> tuple[Any, ...]:
    numbers = {name: types.CPointer(stored) for name, stored in intrinsics.STORED.items()}
    numbers |= {"int": types.int64, "real": intrinsics.STORED[np.dtype(variant.real).name]}

    def record(kind: Any, fields: list[Any]) -> Any:
        return types.BaseTuple.from_types(fields, None if kind is parameters.axes else kind)

    return tuple(parameters.assemble(variant, numbers.__getitem__, record))
