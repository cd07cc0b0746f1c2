"""`primitives` as PTX: every instruction that the kernels name is here or in `hopper_intrinsics`.

numba-cuda has no tensor-core operations, so they are inline assembly. Memory is reached that way
too, which makes a guarded access one predicated instruction. 16-bit floats are carried as
integers: float16 as unsigned ones, and bfloat16 as signed. Both 8-bit formats are plain bytes.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import libdevice, types

from startile.kernels.cuda.compiling.emitter import F32, F64, I16, I32, I64, SHORT, Emitter, declare
from startile.kernels.tile import power_of_two

STORED = {
    "float64": types.float64, "float32": types.float32, "float16": types.uint16,
    "bfloat16": types.int16, "bool": types.uint8, "int64": types.int64,
    "int8": types.int8, "float8_e4m3fn": types.int8, "uint8": types.uint8, "int32": types.int32,
}  # fmt: skip
"""What a tensor of each dtype points to."""

_INT, _BOOL, _WORD = types.int64, types.boolean, types.uint32
_WORDS = types.UniTuple(_WORD, 4)
_IN_MEMORY = {
    types.float64: (F64, "f64"), types.float32: (F32, "f32"), types.uint16: (I16, "b16"),
    types.int16: (I16, "b16"), types.uint8: (I16, "u8"), types.int64: (I64, "b64"),
    types.int8: (I16, "u8"), types.int32: (I32, "b32"),
}  # fmt: skip
_INTEGERS = (types.uint8, types.int8, types.int32, types.int64)
_OF_PRODUCTS = ("store", "pack", "rounded", "mma")
_OF_THREADS = ("thread", "warp_group")
"""The other primitives depend only on the real type."""


class _Emitter(Emitter):
    """A method is a primitive. It takes LLVM values, of the types that `_typings` gives."""

    def __init__(self, threads: int, products: str, *call: Any) -> None:
        super().__init__(products, *call)
        self._threads, self._b = threads, self.builder
        self._real, self._suffix = (F64, "f64") if products == "float64" else (F32, "f32")

    # Threads

    def thread(self) -> Any:
        """The mask tells LLVM how small it is."""
        mask = I32(power_of_two(self._threads) - 1)
        return self._b.zext(self._b.and_(self.nvvm_thread(), mask), I64)

    def warp_group(self) -> Any:
        """Taken from one lane, so that the assembler knows it to be the same for the warp."""
        b, text = self._b, "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
        if self._threads == 128:
            return I64(0)
        group = self.asm(text, [I32], b.lshr(self.nvvm_thread(), I32(7)), pure=True)
        return b.zext(b.and_(group, I32(7)), I64)

    def block_index(self) -> Any:
        return self._b.zext(self.nvvm("read.ptx.sreg.ctaid.x", I32), I64)

    def barrier(self) -> None:
        self.nvvm("barrier0", ir.VoidType())

    def barrier_any(self, condition: Any) -> Any:
        found = self.nvvm("barrier0.or", I32, self._b.zext(condition, I32))
        return self._b.icmp_unsigned("!=", found, I32(0))

    def warp_any(self, condition: Any) -> Any:
        text = "vote.sync.any.pred p, p, 0xffffffff; selp.b32 $0, 1, 0, p;"
        return self._b.icmp_unsigned("!=", self.guarded(text, [I32], condition), I32(0))

    def shuffle_xor(self, x: Any, lanes: Any) -> Any:
        def shuffled(word: Any) -> Any:
            text = "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;"
            return self.asm(text, [word.type], word, self.low(lanes))

        if x.type == F32:
            return shuffled(x)
        halves = self.asm("mov.b64 {$0, $1}, $2;", [I32] * 2, x, pure=True)
        return self.asm("mov.b64 $0, {$1, $2};", [F64], *map(shuffled, halves), pure=True)

    def unroll(self) -> None:
        """Ends the body of a loop. Numba has no pragma, so this marks the next jump it emits."""
        builder, module = self._b, self._b.module

        def branch(target: Any) -> Any:
            del builder.branch
            loop = ir.MDValue(module, [], name=str(len(module.metadata)))
            loop.operands = loop, module.add_metadata(["llvm.loop.unroll.full"])
            jump = builder.branch(target)
            jump.set_metadata("llvm.loop", loop)
            return jump

        builder.branch = branch

    # Arithmetic

    def real(self, x: Any) -> Any:
        return x

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self._b.select(condition, a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self._b.select(self._b.icmp_signed("<", a, b), a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        if a.type == I64:
            return self._b.select(self._b.icmp_signed(">", a, b), a, b)
        return self._arithmetic("max", a, b)

    def narrow(self, x: Any) -> Any:
        """LLVM would fold a bare truncation away, and go on comparing in 64 bits."""
        return self._b.sext(self.asm("mov.b32 $0, $1;", [I32], self.low(x), pure=True), I64)

    def opaque(self, x: Any) -> Any:
        return self.asm("mov.b64 $0, $1;", [I64], x)

    def divide(self, a: Any, b: Any) -> list[Any]:
        a, b = self.low(a), self.low(b)
        quotient = self.asm("div.u32 $0, $1, $2;", [I32], a, b, pure=True)
        return [self._b.zext(x, I64) for x in (quotient, self._b.sub(a, self._b.mul(quotient, b)))]

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self._arithmetic("fma.rn", a, b, c)

    exact_fma = fma

    def rounded_product(self, a: Any, b: Any) -> Any:
        return self._arithmetic("mul.rn", a, b)

    def quotient(self, a: Any, b: Any) -> Any:
        """A reciprocal and Newton's method. PTX's own division calls a subroutine for its rare
        cases, and in linked code a call spills the registers that are in use."""
        estimate = self._arithmetic("rcp.approx.ftz" if self._real == F64 else "rcp.approx", b)
        minus_b, inverse = self._arithmetic("neg", b), estimate
        for _ in range(2 if self._real == F64 else 0):
            inverse = self.fma(self.fma(minus_b, inverse, self._real(1)), inverse, inverse)
        near = self.rounded_product(a, inverse)
        nearer = self.fma(self.fma(minus_b, near, a), inverse, near)
        is_spoilt = self._b.fcmp_unordered("uno", nearer, nearer)  # By an infinity, or by b = 0.
        return self._b.select(is_spoilt, self.rounded_product(a, estimate), nearer)

    def exp2(self, x: Any) -> Any:
        return self._arithmetic("ex2.approx.ftz", x)

    def is_minus_zero(self, x: Any) -> Any:
        bits = I32 if x.type == F32 else I64
        return self._b.icmp_signed("==", self._b.bitcast(x, bits), bits(-(1 << bits.width - 1)))

    # Global memory

    def load(self, tensor: Any, offset: Any, when: Any) -> Any:
        register, suffix = _IN_MEMORY[stored := self._stored()]
        bits = 8 * self.context.get_abi_sizeof(register)
        text = f"mov.b{bits} $0, 0; @p ld.global.{suffix} $0, [$2];"
        value = self.guarded(text, [register], when, self.address(tensor, offset))
        if stored in _INTEGERS:
            return (self._b.zext if register == I16 else self._b.sext)(value, I64)
        return self._resized(self._widened(value, stored) if register == I16 else value, self._real)

    def load_float32(self, tensor: Any, offset: Any, when: Any) -> Any:
        text = "mov.b32 $0, 0; @p ld.global.f32 $0, [$2];"
        value = self.guarded(text, [F32], when, self.address(tensor, offset))
        return self._resized(value, self._real)

    def store(self, tensor: Any, offset: Any, value: Any, when: Any) -> None:
        register, suffix = _IN_MEMORY[stored := self._stored()]
        if stored == types.uint16:
            value = self.asm(f"cvt.rn.f16.{self._suffix} $0, $1;", [I16], value, pure=True)
        elif stored == types.int16:
            value = self._bfloat16(self._resized(value, F32))
        elif stored in (types.uint8, types.int8):
            value = self._b.trunc(value, I16)
        elif stored != types.int64:
            value = self._resized(value, register)
        text = f"@p st.global.{suffix} [$1], $2;"
        self.guarded(text, [], when, self.address(tensor, offset), value)

    def atomic_add(self, tensor: Any, offset: Any, value: Any, when: Any) -> None:
        text = f"@p red.global.add.{self._suffix} [$1], $2;"
        self.guarded(text, [], when, self.address(tensor, offset), value)

    def rebased(self, tensor: Any, address: Any) -> Any:
        return self._b.insert_value(tensor, self._b.inttoptr(address, tensor.type.elements[0]), 0)

    # Shared memory

    def shared_load(self, address: Any) -> Any:
        return self.asm(f"ld.shared.{self._suffix} $0, [$1];", [self._real], self.shared(address))

    def shared_load4(self, address: Any) -> Any:
        text = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
        if self._real == F64:
            text = "ld.shared.v2.f64 {$0, $1}, [$4]; ld.shared.v2.f64 {$2, $3}, [$4+16];"
        return self.asm(text, [self._real] * 4, self.shared(address))

    def shared_store(self, address: Any, value: Any) -> None:
        self.asm(f"st.shared.{self._suffix} [$0], $1;", [], self.shared(address), value)

    def shared_load_index(self, address: Any) -> Any:
        return self.asm("ld.shared.b64 $0, [$1];", [I64], self.shared(address))

    def shared_store_index(self, address: Any, index: Any) -> None:
        self.asm("st.shared.b64 [$0], $1;", [], self.shared(address), index)

    def shared_store_word(self, address: Any, word: Any) -> None:
        self.asm("st.shared.b32 [$0], $1;", [], self.shared(address), word)

    def copy_async(self, address: Any, tensor: Any, offset: Any, when: Any) -> None:
        """Its predicate says to write zeros."""
        text = "cp.async.cg.shared.global.L2::128B [$1], [$2], 16, p;"
        self.guarded(
            text, [], self._b.not_(when), self.shared(address), self.address(tensor, offset)
        )

    def wait_for_copies(self) -> None:
        self.asm("cp.async.wait_all;", [])

    # Tensor cores

    def pack(self, first: Any, second: Any) -> Any:
        """The instruction takes the high half first."""
        text = f"cvt.rn.{SHORT[self.products]}x2.f32 $0, $1, $2;"
        return self.asm(text, [I32], second, first, pure=True)

    def to_tf32(self, x: Any) -> Any:
        return self.asm("cvt.rna.tf32.f32 $0, $1;", [I32], self._b.bitcast(x, F32), pure=True)

    def rounded(self, x: Any) -> Any:
        if self.products == "tf32":
            return self._b.bitcast(self.to_tf32(x), F32)
        half = self.asm(f"cvt.rn.{SHORT[self.products]}.f32 $0, $1;", [I16], x, pure=True)
        return self._widened(half, STORED[self.products])

    def load_matrices(self, address: Any, how: str = "") -> Any:
        text = f"ldmatrix.sync.aligned.m8n8.x4{how}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return self.asm(text, [I32] * 4, self.shared(address))

    def load_transposed(self, address: Any) -> Any:
        return self.load_matrices(address, ".trans")

    def mma(self, a: Any, b: Any, c: Any) -> Any:
        kind, depth = SHORT[self.products], 8 if self.products == "tf32" else 16
        operands = [self._b.extract_value(x, i) for x in (a, b, c) for i in range(len(x.type))]
        text = (
            f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        return self.asm(text, [F32] * 4, *operands)

    # Emitting

    def _arithmetic(self, operation: str, *operands: Any) -> Any:
        places = ", ".join(f"${i}" for i in range(len(operands) + 1))
        return self.asm(f"{operation}.{self._suffix} {places};", [self._real], *operands, pure=True)

    def _resized(self, x: Any, kind: Any) -> Any:
        return x if x.type == kind else (self._b.fpext if kind == F64 else self._b.fptrunc)(x, kind)

    def _widened(self, half: Any, stored: Any) -> Any:
        if stored == types.uint16:
            return self.asm("cvt.f32.f16 $0, $1;", [F32], half, pure=True)
        return self._b.bitcast(self._b.shl(self._b.zext(half, I32), I32(16)), F32)

    def _bfloat16(self, x: Any) -> Any:
        """Chips before sm_80 have no instruction for it. So unless the kernel uses tensor cores, it
        is rounded to nearest even by hand."""
        if self.products in SHORT:
            return self.asm("cvt.rn.bf16.f32 $0, $1;", [I16], x, pure=True)
        b = self._b
        bits = b.bitcast(x, I32)
        rounded = b.add(b.add(bits, I32(0x7FFF)), b.and_(b.lshr(bits, I32(16)), I32(1)))
        high = b.trunc(b.lshr(rounded, I32(16)), I16)
        return b.select(b.fcmp_unordered("uno", x, x), I16(0x7FFF), high)

    def _stored(self) -> Any:
        return self.signature.args[0][0].dtype


@functools.cache
def for_real(real: str) -> dict[str, Any]:
    """What stands for each primitive that depends on no more, by name, and the two more
    that `specialise` adds."""
    names = _typings(real).keys() - _OF_PRODUCTS - {*_OF_THREADS}
    found = {name: _intrinsic(real, name) for name in names}
    if real == "float64":
        return found | {"exp2": libdevice.exp2, "log": libdevice.log, "tanh": libdevice.tanh}
    return found | {"log": libdevice.logf, "tanh": libdevice.tanhf}


@functools.cache
def for_products(products: str) -> dict[str, Any]:
    return {name: _intrinsic(products, name) for name in _OF_PRODUCTS}


@functools.cache
def for_threads(threads: int) -> dict[str, Any]:
    return {name: _intrinsic("float32", name, threads) for name in _OF_THREADS}


def _typings(products: str) -> dict[str, Callable[..., Any]]:
    real = types.float64 if products == "float64" else types.float32
    reals, void = types.UniTuple(real, 4), types.void

    def number(*given: Any) -> Any:
        return real if any(isinstance(x, types.Float) for x in given) else _INT

    def element(tensor: Any) -> Any:
        return _INT if tensor[0].dtype in _INTEGERS else real

    return {
        "thread": lambda: _INT(),
        "warp_group": lambda: _INT(),
        "block_index": lambda: _INT(),
        "barrier": lambda: void(),
        "barrier_any": lambda condition: _BOOL(_BOOL),
        "warp_any": lambda condition: _BOOL(_BOOL),
        "shuffle_xor": lambda x, lanes: real(real, _INT),
        "unroll": lambda: void(),
        "real": lambda x: real(real),
        "where": lambda condition, a, b: number(a, b)(_BOOL, number(a, b), number(a, b)),
        "minimum": lambda a, b: _INT(_INT, _INT),
        "maximum": lambda a, b: number(a, b)(number(a, b), number(a, b)),
        "narrow": lambda x: _INT(_INT),
        "opaque": lambda x: _INT(_INT),
        "divide": lambda a, b: types.UniTuple(_INT, 2)(_INT, _INT),
        "fma": lambda a, b, c: real(real, real, real),
        "rounded_product": lambda a, b: real(real, real),
        "exact_fma": lambda a, b, c: real(real, real, real),
        "quotient": lambda a, b: real(real, real),
        "exp2": lambda x: real(real),
        "is_minus_zero": lambda x: _BOOL(real),
        "load": lambda tensor, offset, when: element(tensor)(tensor, _INT, _BOOL),
        "load_float32": lambda tensor, offset, when: real(tensor, _INT, _BOOL),
        "store": lambda tensor, offset, value, when: void(tensor, _INT, element(tensor), _BOOL),
        "atomic_add": lambda tensor, offset, value, when: void(tensor, _INT, real, _BOOL),
        "rebased": lambda tensor, address: tensor(tensor, _INT),
        "shared_load": lambda address: real(_INT),
        "shared_load4": lambda address: reals(_INT),
        "shared_store": lambda address, value: void(_INT, real),
        "shared_load_index": lambda address: _INT(_INT),
        "shared_store_index": lambda address, index: void(_INT, _INT),
        "shared_store_word": lambda address, word: void(_INT, _WORD),
        "copy_async": lambda address, tensor, offset, when: void(_INT, tensor, _INT, _BOOL),
        "wait_for_copies": lambda: void(),
        "pack": lambda first, second: _WORD(real, real),
        "to_tf32": lambda x: _WORD(x),
        "rounded": lambda x: real(real),
        "load_matrices": lambda address: _WORDS(_INT),
        "load_transposed": lambda address: _WORDS(_INT),
        "mma": lambda a, b, c: reals(_WORDS, types.UniTuple(_WORD, 2), reals),
    }


def _intrinsic(products: str, name: str, threads: int = 0) -> Any:
    return declare(name, _typings(products)[name], functools.partial(_Emitter, threads, products))
