"""Emitting inline PTX from a Numba intrinsic. The instructions themselves are in `intrinsics` and
`hopper_intrinsics`."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda.extending import intrinsic

I16, I32, I64 = map(ir.IntType, (16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
SHORT = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}
_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
_SHARED_ALIGNMENT_BYTES = 1024
"""That of the 128-byte swizzle's pattern."""


class Emitter:
    """For one call of an intrinsic. A subclass has a method of that name, on LLVM values."""

    def __init__(self, products: str, context: Any, builder: Any, signature: Any) -> None:
        self.products, self.context = products, context
        self.builder, self.signature = builder, signature

    def asm(
        self,
        text: str,
        results: Sequence[Any],
        *operands: Any,
        pure: bool = False,
        tied: Sequence[Any] = (),
    ) -> Any:
        """Results are $0 on, and operands follow them. What is not pure keeps its place. The
        results' registers start with the `tied` values."""
        constraints = ["=" + _CONSTRAINTS[kind] for kind in results]
        constraints += [_CONSTRAINTS[x.type] for x in operands]
        constraints += map(str, range(len(tied)))
        whole = ir.LiteralStructType(results) if len(results) > 1 else [*results, ir.VoidType()][0]
        kind = ir.FunctionType(whole, [x.type for x in (*operands, *tied)])
        assembly = ir.InlineAsm(kind, " ".join(text.split()), ",".join(constraints), not pure)
        attributes = ("readnone", "nounwind") if pure else ()
        call = self.builder.call(assembly, [*operands, *tied], attrs=attributes)
        if len(results) > 1:
            return [self.builder.extract_value(call, i) for i in range(len(results))]
        return call

    def guarded(self, text: str, results: Sequence[Any], when: Any, *operands: Any) -> Any:
        """`when` is the first operand, and the predicate p."""
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${len(results)}, 0; {text} }}"
        return self.asm(text, results, self.builder.zext(when, I32), *operands)

    def nvvm(self, name: str, result: Any, *operands: Any) -> Any:
        module, name = self.builder.module, f"llvm.nvvm.{name}"
        kind = ir.FunctionType(result, [x.type for x in operands])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(function, operands)

    def nvvm_thread(self) -> Any:
        return self.nvvm("read.ptx.sreg.tid.x", I32)

    def low(self, x: Any) -> Any:
        return self.builder.trunc(x, I32)

    def address(self, tensor: Any, offset: Any) -> Any:
        b, data = self.builder, self.builder.extract_value(tensor, 0)
        in_global = b.addrspacecast(data, ir.PointerType(data.type.pointee, 1))
        return b.ptrtoint(b.gep(in_global, [offset]), I64)

    def shared(self, address: Any) -> Any:
        b, name = self.builder, "startile_shared"
        if name not in b.module.globals:  # An external array of no length is the dynamic memory.
            memory = ir.GlobalVariable(b.module, ir.ArrayType(ir.IntType(8), 0), name, addrspace=3)
            memory.linkage, memory.align = "external", _SHARED_ALIGNMENT_BYTES
        return b.add(self.low(b.ptrtoint(b.module.globals[name], I64)), self.low(address))


def declare(
    name: str,
    typing: Callable[..., Any],
    emitter: Callable[[Any, Any, Any], Emitter],
) -> Any:
    """A Numba intrinsic. `typing` gives its signature from the types of its arguments. If it asks
    for the value of one that is a constant, Numba calls it again with literal types."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = getattr(emitter(context, builder, signature), name)(*values)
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
        lambda context, a, b, c, d, e: (typing(a, b, c, d, e), generate),
    ]
    definition = definitions[typing.__code__.co_argcount]
    definition.__name__ = name
    return intrinsic(definition)
