"""`hopper_primitives` as PTX for sm_90a."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core import errors

from startile.kernels.cuda.compiling.emitter import I32, I64, SHORT, Emitter, declare

_INT, _BOOL = types.int64, types.boolean


class _HopperEmitter(Emitter):
    # Threads

    def is_elected(self) -> Any:
        b, text = (
            self.builder,
            "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $0, 1, 0, p; }",
        )
        in_first_warp = b.icmp_unsigned("==", b.and_(self.nvvm_thread(), I32(96)), I32(0))
        return b.and_(in_first_warp, b.icmp_unsigned("!=", self.asm(text, [I32]), I32(0)))

    def give_registers(self, count: Any) -> None:
        self.asm(f"setmaxnreg.dec.sync.aligned.u32 {self._literal(0)};", [])

    def take_registers(self, count: Any) -> None:
        self.asm(f"setmaxnreg.inc.sync.aligned.u32 {self._literal(0)};", [])

    # mbarriers

    def init_mbarrier(self, address: Any, arrivals: Any) -> None:
        """The fence makes it visible to TMA."""
        text = "mbarrier.init.shared::cta.b64 [$0], $1; fence.proxy.async.shared::cta;"
        self.asm(text, [], self.shared(address), self.low(arrivals))

    def arrive(self, address: Any, when: Any) -> None:
        self.guarded("@p mbarrier.arrive.shared::cta.b64 _, [$1];", [], when, self.shared(address))

    def expect_bytes(self, address: Any, nbytes: Any) -> None:
        text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        self.asm(text, [], self.shared(address), self.low(nbytes))

    def wait_for_phase(
        self, address: Any, parity: Any, patience: Any, alarms: Any, alarm: Any
    ) -> None:
        """The clock is read only after a try has failed, which itself waits for a while."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @p bra OVER;"
        text = f"""{{ .reg .pred p; .reg .b32 since, now;
            {attempt}
            mov.u32 since, %globaltimer_lo;
            AGAIN: {attempt}
            mov.u32 now, %globaltimer_lo; sub.u32 now, now, since;
            setp.le.u32 p, now, $2; @p bra AGAIN;
            st.global.b64 [$3], 1;
            OVER: }}"""
        given = self.shared(address), self.low(parity), self.low(patience)
        self.asm(text, [], *given, self.address(alarms, alarm))

    # TMA

    def load_box(self, address: Any, tensor: Any, corner: Any, mbarrier: Any) -> None:
        b = self.builder
        text = (
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[$0], [$1, {$3, $4, $5, $6}], [$2];"
        )
        tensor_map = b.ptrtoint(b.extract_value(tensor, 0), I64)
        indices = (self.low(b.extract_value(corner, n)) for n in range(4))
        self.asm(text, [], self.shared(address), tensor_map, self.shared(mbarrier), *indices)

    # wgmma

    def shared_address(self, address: Any) -> Any:
        return self.builder.zext(self.shared(address), I64)

    def fence_products(self) -> None:
        self.asm("wgmma.fence.sync.aligned;", [])

    def pin(self, registers: Any, count: Any) -> None:
        self._update("", [self._cell(0, registers, I64(n)) for n in range(self._literal(1))])

    def multiply_from_shared(self, sums: Any, columns: Any, a: Any, b: Any, adds: Any) -> None:
        """The last operands are the signs of A and B, and whether each is transposed."""
        n = self._literal(1) // 2
        self._multiply(sums, f"${n}, ${n + 1}, p, 1, 1, 0, 0", [a, b], self._literal(4))

    def multiply_from_registers(
        self, sums: Any, columns: Any, words: Any, first: Any, b: Any
    ) -> None:
        n, builder = self._literal(1) // 2, self.builder
        a = [builder.load(self._cell(2, words, builder.add(first, I64(i)))) for i in range(4)]
        self._multiply(sums, f"{_vector(n, 4)}, ${n + 4}, p, 1, 1, 1", [*a, b], True)

    def commit_products(self) -> None:
        self.asm("wgmma.commit_group.sync.aligned;", [])

    def wait_for_products(self, unfinished: Any) -> None:
        self.asm(f"wgmma.wait_group.sync.aligned {self._literal(0)};", [])

    def _multiply(self, sums: Any, rest: str, operands: list[Any], adds: bool) -> None:
        """The instruction's sum i is a thread's row i // 2 % 2 and column i // 4 * 2 + i % 2."""
        columns, kind = self._literal(1), SHORT[self.products]
        order = (i // 2 % 2 * columns // 4 + i // 4 * 2 + i % 2 for i in range(columns // 2))
        text = (
            f"{{ .reg .pred p; setp.ne.b32 p, {int(adds)}, 0; "
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
            f"{_vector(0, columns // 2)}, {rest}; }}"
        )
        self._update(text, [self._cell(0, sums, I64(n)) for n in order], *operands, reads=adds)

    def _update(self, text: str, cells: list[Any], *operands: Any, reads: bool = True) -> None:
        """Assembly that changes registers in place. They are $0 on, and operands follow them."""
        old = [self.builder.load(cell) for cell in cells if reads]
        new = self.asm(text, [cell.type.pointee for cell in cells], *operands, tied=old)
        for cell, value in zip(cells, new, strict=True):
            self.builder.store(value, cell)

    def _cell(self, place: int, array: Any, index: ir.Value) -> Any:
        kind = self.signature.args[place]
        data = self.context.make_array(kind)(self.context, self.builder, array).data
        return self.builder.gep(data, [index])

    def _literal(self, place: int) -> Any:
        return self.signature.args[place].literal_value


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


def _constant(kind: Any) -> Any:
    """For a number that shapes the instruction."""
    if not isinstance(kind, types.Literal):
        raise errors.RequireLiteralValue(f"{kind} must be a constant")
    return kind


_TYPINGS: dict[str, Callable[..., Any]] = {
    "is_elected": lambda: _BOOL(),
    "give_registers": lambda count: types.void(_constant(count)),
    "take_registers": lambda count: types.void(_constant(count)),
    "init_mbarrier": lambda address, arrivals: types.void(_INT, _INT),
    "arrive": lambda address, when: types.void(_INT, _BOOL),
    "expect_bytes": lambda address, nbytes: types.void(_INT, _INT),
    "wait_for_phase": lambda a, parity, ns, alarms, n: types.void(_INT, _INT, _INT, alarms, _INT),
    "load_box": lambda a, tensor, corner, b: types.void(
        _INT, tensor, types.UniTuple(_INT, 4), _INT
    ),
    "shared_address": lambda address: _INT(_INT),
    "fence_products": lambda: types.void(),
    "pin": lambda registers, count: types.void(registers, _constant(count)),
    "multiply_from_shared": lambda sums, n, a, b, adds: types.void(
        sums, _constant(n), _INT, _INT, _constant(adds)
    ),
    "multiply_from_registers": lambda sums, n, a, first, b: types.void(
        sums, _constant(n), a, _INT, _INT
    ),
    "commit_products": lambda: types.void(),
    "wait_for_products": lambda unfinished: types.void(_constant(unfinished)),
}


@functools.cache
def for_products(products: str) -> dict[str, Any]:
    """What stands for each primitive, by name."""
    emitter = functools.partial(_HopperEmitter, products)
    return {name: declare(name, typing, emitter) for name, typing in _TYPINGS.items()}
