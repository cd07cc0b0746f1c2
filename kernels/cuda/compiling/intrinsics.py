"""`primitives` as PTX: every instruction that the kernels name is here, and nowhere else.

numba-cuda has no tensor-core operations, so they are inline assembly. Memory is reached that way
too, which makes a guarded access one predicated instruction. 16-bit floats are carried as
integers: float16 as unsigned ones, and bfloat16 as signed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import libdevice, types
from numba.cuda.extending import intrinsic

STORED = {
    "float64": types.float64, "float32": types.float32, "float16": types.uint16,
    "bfloat16": types.int16, "bool": types.uint8, "int64": types.int64,
}  # fmt: skip
"""What a tensor of each dtype points to."""

_I1, _I16, _I32, _I64 = map(ir.IntType, (1, 16, 32, 64))
_F32, _F64 = ir.FloatType(), ir.DoubleType()
_CONSTRAINTS = {_I16: "h", _I32: "r", _I64: "l", _F32: "f", _F64: "d"}
_INT, _BOOL, _WORD = types.int64, types.boolean, types.uint32
_WORDS = types.UniTuple(_WORD, 4)
_IN_MEMORY = {
    types.float64: (_F64, "f64"), types.float32: (_F32, "f32"), types.uint16: (_I16, "b16"),
    types.int16: (_I16, "b16"), types.uint8: (_I16, "u8"), types.int64: (_I64, "b64"),
}  # fmt: skip
_SHORT = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}
_OF_PRODUCTS = ("pack", "rounded", "mma")
"""The other primitives depend only on the real type."""


class _Emitter:
    """A method is a primitive. It takes LLVM values, of the types that `_typings` gives."""

    def __init__(self, products: str, context: Any, builder: Any, signature: Any) -> None:
        self._products, self._context, self._b = products, context, builder
        self._signature = signature
        self._real, self._suffix = (_F64, "f64") if products == "float64" else (_F32, "f32")

    # Threads

    def thread(self) -> Any:
        return self._b.zext(self._b.and_(self._nvvm("read.ptx.sreg.tid.x", _I32), _I32(127)), _I64)

    def block_index(self) -> Any:
        return self._b.zext(self._nvvm("read.ptx.sreg.ctaid.x", _I32), _I64)

    def barrier(self) -> None:
        self._nvvm("barrier0", ir.VoidType())

    def barrier_any(self, condition: Any) -> Any:
        found = self._nvvm("barrier0.or", _I32, self._b.zext(condition, _I32))
        return self._b.icmp_unsigned("!=", found, _I32(0))

    def warp_any(self, condition: Any) -> Any:
        text = "vote.sync.any.pred p, p, 0xffffffff; selp.b32 $0, 1, 0, p;"
        return self._b.icmp_unsigned("!=", self._guarded(text, [_I32], condition), _I32(0))

    def shuffle_xor(self, x: Any, lanes: Any) -> Any:
        def shuffled(word: Any) -> Any:
            text = "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;"
            return self._asm(text, [word.type], word, self._low(lanes))

        if x.type == _F32:
            return shuffled(x)
        halves = self._asm("mov.b64 {$0, $1}, $2;", [_I32] * 2, x, pure=True)
        return self._asm("mov.b64 $0, {$1, $2};", [_F64], *map(shuffled, halves), pure=True)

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
        if a.type == _I64:
            return self._b.select(self._b.icmp_signed(">", a, b), a, b)
        return self._arithmetic("max", a, b)

    def narrow(self, x: Any) -> Any:
        """LLVM would fold a bare truncation away, and go on comparing in 64 bits."""
        return self._b.sext(self._asm("mov.b32 $0, $1;", [_I32], self._low(x), pure=True), _I64)

    def opaque(self, x: Any) -> Any:
        return self._asm("mov.b64 $0, $1;", [_I64], x)

    def divide(self, a: Any, b: Any) -> list[Any]:
        a, b = self._low(a), self._low(b)
        quotient = self._asm("div.u32 $0, $1, $2;", [_I32], a, b, pure=True)
        return [self._b.zext(x, _I64) for x in (quotient, self._b.sub(a, self._b.mul(quotient, b)))]

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self._arithmetic("fma.rn", a, b, c)

    exact_fma = fma

    def rounded_product(self, a: Any, b: Any) -> Any:
        return self._arithmetic("mul.rn", a, b)

    def quotient(self, a: Any, b: Any) -> Any:
        """A reciprocal and Newton's method. PTX's own division calls a subroutine for its rare
        cases, and in linked code a call spills the registers that are in use."""
        estimate = self._arithmetic("rcp.approx.ftz" if self._real == _F64 else "rcp.approx", b)
        minus_b, inverse = self._arithmetic("neg", b), estimate
        for _ in range(2 if self._real == _F64 else 0):
            inverse = self.fma(self.fma(minus_b, inverse, self._real(1)), inverse, inverse)
        near = self.rounded_product(a, inverse)
        nearer = self.fma(self.fma(minus_b, near, a), inverse, near)
        is_spoilt = self._b.fcmp_unordered("uno", nearer, nearer)  # By an infinity, or by b = 0.
        return self._b.select(is_spoilt, self.rounded_product(a, estimate), nearer)

    def exp2(self, x: Any) -> Any:
        return self._arithmetic("ex2.approx.ftz", x)

    def is_minus_zero(self, x: Any) -> Any:
        bits = _I32 if x.type == _F32 else _I64
        return self._b.icmp_signed("==", self._b.bitcast(x, bits), bits(-(1 << bits.width - 1)))

    # Global memory

    def load(self, tensor: Any, offset: Any, when: Any) -> Any:
        register, suffix = _IN_MEMORY[stored := self._stored()]
        bits = 8 * self._context.get_abi_sizeof(register)
        text = f"mov.b{bits} $0, 0; @p ld.global.{suffix} $0, [$2];"
        value = self._guarded(text, [register], when, self._address(tensor, offset))
        if stored in (types.uint8, types.int64):
            return value if register == _I64 else self._b.zext(value, _I64)
        return self._resized(
            self._widened(value, stored) if register == _I16 else value, self._real
        )

    def store(self, tensor: Any, offset: Any, value: Any, when: Any) -> None:
        register, suffix = _IN_MEMORY[stored := self._stored()]
        if stored == types.uint16:
            value = self._asm(f"cvt.rn.f16.{self._suffix} $0, $1;", [_I16], value, pure=True)
        elif stored == types.int16:
            value = self._bfloat16(self._resized(value, _F32))
        elif stored != types.int64:
            value = self._resized(value, register)
        text = f"@p st.global.{suffix} [$1], $2;"
        self._guarded(text, [], when, self._address(tensor, offset), value)

    def atomic_add(self, tensor: Any, offset: Any, value: Any, when: Any) -> None:
        text = f"@p red.global.add.{self._suffix} [$1], $2;"
        self._guarded(text, [], when, self._address(tensor, offset), value)

    # Shared memory

    def shared_load(self, address: Any) -> Any:
        return self._asm(f"ld.shared.{self._suffix} $0, [$1];", [self._real], self._shared(address))

    def shared_load4(self, address: Any) -> Any:
        text = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
        if self._real == _F64:
            text = "ld.shared.v2.f64 {$0, $1}, [$4]; ld.shared.v2.f64 {$2, $3}, [$4+16];"
        return self._asm(text, [self._real] * 4, self._shared(address))

    def shared_store(self, address: Any, value: Any) -> None:
        self._asm(f"st.shared.{self._suffix} [$0], $1;", [], self._shared(address), value)

    def shared_load_index(self, address: Any) -> Any:
        return self._asm("ld.shared.b64 $0, [$1];", [_I64], self._shared(address))

    def shared_store_index(self, address: Any, index: Any) -> None:
        self._asm("st.shared.b64 [$0], $1;", [], self._shared(address), index)

    def shared_store_word(self, address: Any, word: Any) -> None:
        self._asm("st.shared.b32 [$0], $1;", [], self._shared(address), word)

    def copy_async(self, address: Any, tensor: Any, offset: Any, when: Any) -> None:
        """Its predicate says to write zeros."""
        text = "cp.async.cg.shared.global.L2::128B [$1], [$2], 16, p;"
        self._guarded(
            text, [], self._b.not_(when), self._shared(address), self._address(tensor, offset)
        )

    def wait_for_copies(self) -> None:
        self._asm("cp.async.wait_all;", [])

    # Tensor cores

    def pack(self, first: Any, second: Any) -> Any:
        """The instruction takes the high half first."""
        text = f"cvt.rn.{_SHORT[self._products]}x2.f32 $0, $1, $2;"
        return self._asm(text, [_I32], second, first, pure=True)

    def to_tf32(self, x: Any) -> Any:
        return self._asm("cvt.rna.tf32.f32 $0, $1;", [_I32], self._b.bitcast(x, _F32), pure=True)

    def rounded(self, x: Any) -> Any:
        if self._products == "tf32":
            return self._b.bitcast(self.to_tf32(x), _F32)
        half = self._asm(f"cvt.rn.{_SHORT[self._products]}.f32 $0, $1;", [_I16], x, pure=True)
        return self._widened(half, STORED[self._products])

    def load_matrices(self, address: Any, how: str = "") -> Any:
        text = f"ldmatrix.sync.aligned.m8n8.x4{how}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return self._asm(text, [_I32] * 4, self._shared(address))

    def load_transposed(self, address: Any) -> Any:
        return self.load_matrices(address, ".trans")

    def mma(self, a: Any, b: Any, c: Any) -> Any:
        kind, depth = _SHORT[self._products], 8 if self._products == "tf32" else 16
        operands = [self._b.extract_value(x, i) for x in (a, b, c) for i in range(len(x.type))]
        text = (
            f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        return self._asm(text, [_F32] * 4, *operands)

    # Emitting

    def _asm(self, text: str, results: Sequence[Any], *operands: Any, pure: bool = False) -> Any:
        """Results are $0 on, and operands follow them. What is not pure keeps its place."""
        constraints = ["=" + _CONSTRAINTS[kind] for kind in results]
        constraints += [_CONSTRAINTS[x.type] for x in operands]
        whole = ir.LiteralStructType(results) if len(results) > 1 else [*results, ir.VoidType()][0]
        kind = ir.FunctionType(whole, [x.type for x in operands])
        assembly = ir.InlineAsm(kind, text, ",".join(constraints), side_effect=not pure)
        call = self._b.call(assembly, operands, attrs=("readnone", "nounwind") if pure else ())
        if len(results) > 1:
            return [self._b.extract_value(call, i) for i in range(len(results))]
        return call

    def _guarded(self, text: str, results: Sequence[Any], when: Any, *operands: Any) -> Any:
        """`when` is the first operand, and the predicate p."""
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${len(results)}, 0; {text} }}"
        return self._asm(text, results, self._b.zext(when, _I32), *operands)

    def _arithmetic(self, operation: str, *operands: Any) -> Any:
        places = ", ".join(f"${i}" for i in range(len(operands) + 1))
        return self._asm(
            f"{operation}.{self._suffix} {places};", [self._real], *operands, pure=True
        )

    def _nvvm(self, name: str, result: Any, *operands: Any) -> Any:
        module, name = self._b.module, f"llvm.nvvm.{name}"
        kind = ir.FunctionType(result, [x.type for x in operands])
        return self._b.call(module.globals.get(name) or ir.Function(module, kind, name), operands)

    def _low(self, x: Any) -> Any:
        return self._b.trunc(x, _I32)

    def _resized(self, x: Any, kind: Any) -> Any:
        return (
            x if x.type == kind else (self._b.fpext if kind == _F64 else self._b.fptrunc)(x, kind)
        )

    def _widened(self, half: Any, stored: Any) -> Any:
        if stored == types.uint16:
            return self._asm("cvt.f32.f16 $0, $1;", [_F32], half, pure=True)
        return self._b.bitcast(self._b.shl(self._b.zext(half, _I32), _I32(16)), _F32)

    def _bfloat16(self, x: Any) -> Any:
        """Rounded to nearest even by hand, since chips before sm_80 have no instruction for it."""
        b = self._b
        bits = b.bitcast(x, _I32)
        rounded = b.add(b.add(bits, _I32(0x7FFF)), b.and_(b.lshr(bits, _I32(16)), _I32(1)))
        high = b.trunc(b.lshr(rounded, _I32(16)), _I16)
        return b.select(b.fcmp_unordered("uno", x, x), _I16(0x7FFF), high)

    def _stored(self) -> Any:
        return self._signature.args[0][0].dtype

    def _address(self, tensor: Any, offset: Any) -> Any:
        data = self._b.extract_value(tensor, 0)
        in_global = self._b.addrspacecast(data, ir.PointerType(data.type.pointee, 1))
        return self._b.ptrtoint(self._b.gep(in_global, [offset]), _I64)

    def _shared(self, address: Any) -> Any:
        module, name = self._b.module, "startile_shared"
        if name not in module.globals:  # An external array of no length is the dynamic memory.
            memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), name, addrspace=3)
            memory.linkage, memory.align = "external", 128
        start = self._low(self._b.ptrtoint(module.globals[name], _I64))
        return self._b.add(start, self._low(address))


@functools.cache
def for_real(real: str) -> dict[str, Any]:
    """What stands for each primitive that needs no type of products, by name, and the two more
    that `specialise` adds."""
    names = _typings(real).keys() - _OF_PRODUCTS
    found = {name: _intrinsic(real, name) for name in names}
    if real == "float64":
        return found | {"exp2": libdevice.exp2, "log": libdevice.log, "tanh": libdevice.tanh}
    return found | {"log": libdevice.logf, "tanh": libdevice.tanhf}


@functools.cache
def for_products(products: str) -> dict[str, Any]:
    """What stands for the others."""
    return {name: _intrinsic(products, name) for name in _OF_PRODUCTS}


def _typings(products: str) -> dict[str, Callable[..., Any]]:
    real = types.float64 if products == "float64" else types.float32
    reals, void = types.UniTuple(real, 4), types.void

    def number(*given: Any) -> Any:
        return real if any(isinstance(x, types.Float) for x in given) else _INT

    def element(tensor: Any) -> Any:
        return _INT if tensor[0].dtype in (types.uint8, types.int64) else real

    return {
        "thread": lambda: _INT(),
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
        "store": lambda tensor, offset, value, when: void(tensor, _INT, element(tensor), _BOOL),
        "atomic_add": lambda tensor, offset, value, when: void(tensor, _INT, real, _BOOL),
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


def _intrinsic(products: str, name: str) -> Any:
    typing = _typings(products)[name]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = getattr(_Emitter(products, context, builder, signature), name)(*values)
        if isinstance(result, list):
            return context.make_tuple(builder, signature.return_type, result)
        return context.get_dummy_value() if result is None else result

    # Numba reads how many arguments an intrinsic takes from its definition.
    definitions: list[Callable[..., Any]] = [
        lambda context: (typing(), generate),
        lambda context, a: (typing(a), generate),
        lambda context, a, b: (typing(a, b), generate),
        lambda context, a, b, c: (typing(a, b, c), generate),
        lambda context, a, b, c, d: (typing(a, b, c, d), generate),
    ]
    definition = definitions[typing.__code__.co_argcount]
    definition.__name__ = name
    return intrinsic(definition)
