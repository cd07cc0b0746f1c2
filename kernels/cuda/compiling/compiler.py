"""From a variant to a cubin, through Numba-CUDA, NVVM and nvJitLink. None needs a driver."""

import functools
import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda refers to it, and NumPy 2.5 has dropped it.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from numba.cuda import types
from numba.cuda.compiler import compile_cuda, kernel_fixup
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.dispatcher import CUDADispatcher

from cuda.bindings import nvjitlink
from startile.kernels.cuda import parameters, source
from startile.kernels.cuda.compiling import intrinsics
from startile.kernels.cuda.compiling.specialise import Specialiser
from startile.kernels.cuda.variant import ENTRY, Variant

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


def to_cubin(variant: Variant, capability: int) -> Cubin:
    """The assembler fills every register with loads made early, and then may spill a few. Whether
    it does turns on small things, so other settings are tried."""
    code, tried = _to_code(variant, capability), []
    for level in _REGISTER_USAGE_LEVELS:
        option = f"-Xptxas=--register-usage-level={level}"
        tried.append(Cubin(*_link(code, variant, capability, option)))
        if not tried[-1].spilled_bytes:
            break
    cubin = min(tried, key=lambda cubin: cubin.spilled_bytes)
    if variant.is_hopper:
        _check_hopper(cubin, variant)
    return cubin


def to_ptx(variant: Variant, capability: int) -> str:
    """What `to_cubin` has the assembler take."""
    code = _to_code(variant, capability)
    ptx = _link(code, variant, capability, "-ptx")[0] if variant.is_hopper else code
    return ptx.decode().strip("\0")


def _check_hopper(cubin: Cubin, variant: Variant) -> None:
    """The assembler only remarks on it when it drops `setmaxnreg` or serialises `wgmma`. And
    consumers would wait for ever for registers that their block was never given."""
    if remark := re.search(r".*\(C75\d\d\).*", cubin.log):
        raise RuntimeError(remark[0].strip())
    if cubin.registers != variant.launch_registers:
        raise RuntimeError(f"it has {cubin.registers} registers, not {variant.launch_registers}")


@functools.lru_cache(maxsize=4)
def _to_code(variant: Variant, capability: int) -> bytes:
    """PTX, or for Hopper LTO-IR. Given PTX, nvJitLink would drop `setmaxnreg`."""
    chip = (*divmod(capability, 10), "a" if variant.is_hopper else "")
    jit = partial(_DeviceFunction, capability=chip)
    function = Specialiser(variant, jit, _device_functions).function(source.kernel(variant.kernel))
    with global_compiler_lock:
        compiled = compile_cuda(function, None, _signature(variant), nvvm_options={}, cc=chip)
        kernel = compiled.library.get_function(compiled.fndesc.llvm_func_name)
        kernel_fixup(kernel, debug=False)
        nvvm.set_launch_bounds(kernel, (variant.threads, 1)[: 1 + variant.is_hopper])
        modules = [*compiled.library.llvm_strs]
    if variant.is_hopper:
        modules = [_with_tensor_maps(text, kernel, variant) for text in modules]
    modules = [text.replace(kernel.name, ENTRY) for text in modules]
    options = {"gen-lto": None} if variant.is_hopper else {}
    return bytes(nvvm.compile_ir(modules, opt=3, arch=f"compute_{capability}{chip[2]}", **options))


def _with_tensor_maps(text: str, kernel: Any, variant: Variant) -> str:
    """Numba passes a pointer for each. Make that the address of a `__grid_constant__` parameter."""
    if "!nvvm.annotations" not in text or f'@"{kernel.name}"' not in text:
        return text
    places = [n for n, size in enumerate(parameters.sizes(variant)) if size == parameters.MAP_BYTES]
    for argument in (kernel.args[n] for n in places):
        by_value = f"{argument.type} byval align 64 {argument.get_reference()}"
        text = text.replace(f"{argument.type} {argument.get_reference()}", by_value, 1)
    numbers = ", ".join(f"i32 {n + 1}" for n in places)
    return text.replace('!"kernel", i32 1', f'!"kernel", i32 1, !"grid_constant", !{{{numbers}}}')


def _link(code: bytes, variant: Variant, capability: int, option: str) -> tuple[bytes, str]:
    """The cubin, or with the option "-ptx" the PTX, and the log."""
    options = [f"-arch=sm_{capability}", "-verbose", "-no-cache", option]
    kind, result = nvjitlink.InputType.PTX, "linked_ptx" if option == "-ptx" else "linked_cubin"
    if variant.is_hopper:
        kind, options = nvjitlink.InputType.LTOIR, [f"{options[0]}a", "-lto", *options[1:]]
    linker = nvjitlink.create(len(options), options)

    def fetched(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, kind, code, len(code), ENTRY)
        nvjitlink.complete(linker)
        return fetched(result), fetched("info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(f"{error}: {fetched('error_log').decode().strip(chr(0))}") from None
    finally:
        nvjitlink.destroy(linker)


class _DeviceFunction(CUDADispatcher):  # type: ignore[misc]
    """`cuda.jit` would ask the driver which chip to compile for."""

    def __init__(self, function: Any, capability: tuple[int, int, str]) -> None:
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
    numbers["map"] = types.CPointer(types.UniTuple(types.uint8, parameters.MAP_BYTES))
    numbers |= {"int": types.int64, "real": intrinsics.STORED[np.dtype(variant.real).name]}

    def record(kind: Any, fields: list[Any]) -> Any:
        return types.BaseTuple.from_types(fields, None if kind is parameters.axes else kind)

    return tuple(parameters.assemble(variant, numbers.__getitem__, record))
