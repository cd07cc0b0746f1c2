"""The CUDA implementations of a codelet: one for each type that its products can be taken in.

The dispatch table gives a task exactly one of them on each GPU. So the trace names the type, says
why not the others, and each has cost models of its own. The fused passes also have cuDNN, and
`flash` has a kernel for Hopper. The models choose among those.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from startile.codelets.contract import TAKES_NO_PROGRAM, Args, Contract, Dtypes, Shapes
from startile.kernels.abi import operand_words
from startile.kernels.cache import source_version
from startile.kernels.cuda import dispatch
from startile.kernels.expressions.program import Program
from startile.kernels.storage import SCALED, is_scaled
from startile.kernels.tile import DTYPES, dtype_name
from startile.runtime import Codelet, Device, Work
from startile.runtime.base.errors import warn_caller

SPEEDUPS = {"float16": 8.0, "bfloat16": 8.0, "tf32": 4.0, "float32": 1.0, "float64": 0.5}
"""The nominal rate of products in each type, over the device's float32 rate."""

_CUDNN_SPEEDUP = 12.0
"""cuDNN's nominal speed-up. It is above our own kernels', but near enough for them to be probed."""
_HOPPER_SPEEDUP = 13.0
"""Its aim, and no measurement: FlashAttention-3's published rate is a little above cuDNN's."""
_CUDNN_CODELETS = ("flash", "backward")
"""Not `decode`: a graph is slow to build and serves one length, which changes with every token."""
_OPERATIONS = {"decode": "flash", "absorb": "merge"}
_FULL_RATE_FLOAT64 = (60, 70, 80, 90, 100)
_warned: weakref.WeakKeyDictionary[Device, set[str]] = weakref.WeakKeyDictionary()


def attach(codelet: Codelet, contract: Contract) -> None:
    """Add the CUDA implementations to a codelet."""
    operation = _OPERATIONS.get(codelet.name, codelet.name)
    for products in dispatch.product_types(operation):
        one = _Implementation(contract, operation, products)
        is_narrow = products not in dispatch.REALS
        name = f"tensor-{products}" if is_narrow else products
        add = codelet.implementation(
            "cuda", name=name, can_run=one.can_run, cost=one.cost,
            version=source_version("cuda"), compiles=True, reports=is_narrow,
        )  # fmt: skip
        add(partial(_start, codelet.name, name, operation, products, contract.program))
    for products in dispatch.product_types("hopper_flash") if codelet.name == "flash" else ():
        hopper, name = _HopperImplementation(contract, products), f"hopper-{products}"
        add = codelet.implementation(
            "cuda", name=name, can_run=hopper.can_run, cost=hopper.cost,
            version=source_version("cuda"), compiles=True, reports=True,
        )  # fmt: skip
        add(partial(_start, codelet.name, name, "hopper_flash", products, None))
    if codelet.name in _CUDNN_CODELETS:
        other = _CudnnImplementation(contract)
        add = codelet.implementation(
            "cuda", name="cudnn", can_run=other.can_run, cost=other.cost,
            version=source_version("cuda"), compiles=True, reports=True,
        )  # fmt: skip
        add(partial(_start_cudnn, codelet.name))


def attach_view_copies(codelet: Codelet, source: int, adds: bool = False) -> None:
    """Add a CUDA implementation to a codelet that copies, or adds, its operand number `source` to
    its other one."""
    add = codelet.implementation(
        "cuda", name="views", can_run=_can_copy, version=source_version("cuda"), compiles=True
    )
    add(partial(_start_view_copies, codelet.name, source, adds))


def capability_of(device: Device) -> int:
    """A GPU's compute capability, such as 80. One that is described without it is taken to be the
    oldest that has all our kernels."""
    chips = (word[3:] for word in device.features if word.startswith("sm_"))
    return next((int(chip) for chip in chips if chip.isdecimal()), dispatch.TENSOR_CORES)


def warn_if_slow(devices: Sequence[Device], precision: str) -> None:
    """Warn if a GPU is slow at this precision, once for each device and precision."""
    for device in devices:
        chip = capability_of(device) if device.kind == "cuda" else None
        if precision == "float16" and chip == 61:
            problem = "float16 at 1/64 of its float32 rate, so the products are taken in float32"
        elif precision == "float64" and chip not in (None, *_FULL_RATE_FLOAT64):
            problem = "float64 at a small fraction of its float32 rate"
        else:
            continue
        if precision not in (said := _warned.setdefault(device, set())):
            said.add(precision)
            warn_caller(f"{device.name} ({device.model}) multiplies {problem}")


@dataclass(frozen=True, slots=True)
class _Implementation:
    contract: Contract
    operation: str
    products: str

    def can_run(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> Any:
        lengths, capability = self.contract.lengths(shapes, args), capability_of(device)
        if "u" in lengths:
            return "it takes no table of sequences"
        if problem := _unfit_program(self.contract, dtypes):
            return problem
        size = max(lengths.get("d", 0), lengths.get("e", 0))
        dtype, precision = self.contract.factor_dtype(dtypes), args.get("precision", "auto")
        if precision != "auto" and any(is_scaled(x) for x in dtypes if not isinstance(x, tuple)):
            precision = "auto"  # Tensor cores are given no scaled rows.
        chosen = dispatch.products(self.operation, capability, dtype, precision, size)
        if chosen == self.products:
            return _too_long(lengths) or True
        if chosen is None:
            return f"head sizes on a GPU go up to {dispatch.MAX_HEAD_SIZE}"
        if self.products != dispatch.wanted(dtype, precision) or (
            self.operation == "backward" and self.products != dtype
        ):
            return f"with precision={precision!r}, {dtype} is multiplied in {chosen} here"
        if capability < dispatch.TENSOR_CORES:
            return f"it needs sm_{dispatch.TENSOR_CORES}, and this is sm_{capability}"
        return f"it has no kernel for a head size of {size}"

    def cost(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Work:
        work = self.contract.cost(shapes, dtypes, args)
        return Work(work.flops / SPEEDUPS[self.products], work.bytes)


@dataclass(frozen=True, slots=True)
class _HopperImplementation:
    contract: Contract
    products: str

    def can_run(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> Any:
        return next(self._refusals(shapes, dtypes, args, capability_of(device)), True)

    def cost(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Work:
        work = self.contract.cost(shapes, dtypes, args)
        return Work(work.flops / _HOPPER_SPEEDUP, work.bytes)

    def _refusals(self, shapes: Shapes, dtypes: Dtypes, args: Args, chip: int) -> Iterator[str]:
        if chip != dispatch.HOPPER:
            yield f"it needs sm_{dispatch.HOPPER}, and this is sm_{chip}"
        dtype, precision = self.contract.factor_dtype(dtypes), args.get("precision", "auto")
        if not dtype == dispatch.wanted(dtype, precision) == self.products:
            yield f"it needs q, k and v in {self.products}, and a precision that allows that"
        if self.contract.program is not None:
            yield TAKES_NO_PROGRAM
        for operand, given in zip(self.contract.operands, dtypes, strict=True):
            if operand.optional and given:
                yield f"it takes no {operand.name}"
        yield from (f"it takes no {x}" for x in ("segment", "key_phase") if args.get(x))
        if not args.get("scale", 1.0) > dispatch.LEAST_SCALE:
            yield "it needs a positive scale"
        lengths = self.contract.lengths(shapes, args)
        if any(
            n % 8 or not 32 < n <= dispatch.MAX_HEAD_SIZE for n in map(lengths.__getitem__, "de")
        ):
            yield f"its head sizes are multiples of 8 from 40 to {dispatch.MAX_HEAD_SIZE}"
        if lengths["q"] <= 64 or not lengths["k"]:
            yield "it needs over 64 queries, and a key"
        yield from filter(None, [_too_long(lengths)])


@dataclass(frozen=True, slots=True)
class _CudnnImplementation:
    contract: Contract

    def can_run(self, shapes: Shapes, dtypes: Dtypes, args: Args, device: Device) -> Any:
        if "cudnn" not in device.features:
            return "it needs a real GPU and startile[cudnn]"
        from startile.codelets.cuda.cudnn import refusals

        return next(refusals(self.contract, shapes, dtypes, args, capability_of(device)), True)

    def cost(self, shapes: Shapes, dtypes: Dtypes, args: Args) -> Work:
        work = self.contract.cost(shapes, dtypes, args)
        return Work(work.flops / _CUDNN_SPEEDUP, work.bytes)


def _can_copy(shapes: Shapes, dtypes: Dtypes, args: Args) -> Any:
    """The first operand is a list of views."""
    if not {dtype_name(dtype) for dtype in dtypes[0]} <= {*DTYPES, *SCALED, "bool", "int64"}:
        return "it copies only floats, bool, int8 and int64"
    is_small = all(len(x) <= 4 and math.prod(x) <= dispatch.MAX_INDEX for x in shapes[0])
    return is_small or f"a view has up to 4 axes and {dispatch.MAX_INDEX:,} elements"


def _unfit_program(contract: Contract, dtypes: Dtypes) -> str | None:
    if (program := contract.program) is None:
        return None
    from startile.kernels.cuda import parameters, programs

    for operand, dtype in zip(contract.operands, dtypes, strict=True):
        if operand.kind == "captured" and dtype_name(dtype) not in programs.DTYPES:
            return f"it reads no captured array of {dtype}"
    words = len(program.numbers) + sum(
        map(operand_words, program.ranks + [1] * len(program.learned))
    )
    is_large = words > parameters.MOST_OF_PROGRAM
    return "its program has more numbers and arrays than a kernel takes" if is_large else None


def _too_long(lengths: Mapping[str, int]) -> str | None:
    rows, slots = (math.prod(lengths.get(axis, 1) for axis in axes) for axes in ("bhq", "tn"))
    if max(rows, slots, lengths.get("k", 0)) > dispatch.MAX_INDEX:
        return f"a task on a GPU has up to {dispatch.MAX_INDEX:,} rows and keys"
    return None


def _start(
    codelet: str,
    name: str,
    operation: str,
    products: str,
    program: Program | None,
    dtypes: Dtypes,
    cache: Path | None,
) -> Callable[..., Any]:
    from startile.codelets.cuda.running import OwnKernels  # Most processes never need it.

    return OwnKernels(codelet, name, cache, operation, products, program)


def _start_view_copies(
    codelet: str, source: int, adds: bool, dtypes: Dtypes, cache: Path | None
) -> Callable[..., Any]:
    from startile.codelets.cuda.running import ViewCopies

    return ViewCopies(codelet, source, adds, cache)


def _start_cudnn(codelet: str, dtypes: Dtypes, cache: Path | None) -> Callable[..., Any]:
    from startile.codelets.cuda.cudnn import Cudnn

    return Cudnn(codelet, cache)
