"""What each CUDA kernel asks of a chip, as the assembler reports it. No GPU or driver is needed.

For every row of the dispatch table and each of its product types, it compiles the plain variant at
head sizes 64, 128 and 256, and at 128 those with all the options. That takes up to five minutes a
chip. It says nothing of speed.
"""

import argparse
import itertools
import time
from typing import NamedTuple

from startile.codelets.contract import CONTRACTS, Operand
from startile.codelets.options.mods import Mods
from startile.kernels.cuda import dispatch
from startile.kernels.cuda.compiling import compiler
from startile.kernels.cuda.launches import operand_names
from startile.kernels.cuda.variant import Variant
from startile.kernels.expressions.derivatives import differentiated

CHIPS = (75, 80, 86, 90)
SIZES = (64, 128, 256)
SIZE_WITH_OPTIONS = 128
_CODELETS = {"hopper_flash": "flash", "survey": "backward", "copy_views": "total"}
"""Those whose operands describe the other operations' too."""
_SCRATCH = (
    Operand("terms", "r", "bhqs", "state"),
    Operand("marks", "r", "bg", "int64"),
    Operand("source", "r", "bhqc", "float"),
    Operand("addresses", "r", "rc", "int64"),
)


class Case(NamedTuple):
    operation: str
    products: str
    size: int
    capability: int
    is_wide: bool = False
    has_options: bool = False
    is_aligned: bool = True
    dtype: str | None = None
    """Of the inputs, if not the products' own."""
    storage: str | None = None
    """The dtype of K and V, if not the other inputs'."""

    def __str__(self) -> str:
        words = [f"sm_{self.capability}", self.operation, self.products, str(self.size)]
        words += ["wide"] * self.is_wide + ["all-options"] * self.has_options
        words += ["unaligned"] * (not self.is_aligned) + [f"from-{self.dtype}"] * bool(self.dtype)
        return " ".join(words + [f"on-{self.storage}"] * bool(self.storage))

    @property
    def variant(self) -> Variant:
        return dispatch.variant(self.task, self.capability)

    @property
    def task(self) -> dispatch.Task:
        real = "float64" if self.products == "float64" else "float32"
        given = self.dtype or (real if self.products == "tf32" else self.products)
        dtypes = {"input": given, "float": given, "state": real, "bool": "bool", "int64": "int64"}
        dtypes |= {"stored": self.storage or given, "index": "int64"}
        contract, names = (
            CONTRACTS[_CODELETS.get(self.operation, self.operation)],
            operand_names(self.operation),
        )
        known = {x.name: x for x in (*_SCRATCH, *contract.operands)}
        in_order = zip(names, contract.operands, strict=False)
        operands = {x: known[x] for x in names} if known.keys() >= {*names} else dict(in_order)
        options = {name for name, operand in operands.items() if operand.optional}
        options |= {"segments"} if contract.records and self.operation != "survey" else set()
        program = None
        if self.operation == "hopper_flash":
            options = set()
        elif self.has_options and "mask" in names:
            program = Mods.of(None, softcap=1.0, has_alibi=True).program
            program = differentiated(program, ()) if "dout" in names else program
        if "v" in names and "dout" not in names and self.products not in dispatch.REALS:
            options.add("split_weights")
        return dispatch.Task(
            self.operation,
            self.products,
            {name: (dtypes[x.kind], len(x.axes)) for name, x in operands.items()},
            size=self.size * ("q" in names),
            value_size=self.size * ("v" in names or self.operation in dispatch.ROW_WISE),
            features=frozenset(options if self.has_options else ()),
            rows=4096 if self.is_wide else 1,
            is_aligned=self.is_aligned,
            program=program,
            of_program=[(real, 2), ("uint8", 4)] if program else (),
        )


def cases(capability: int) -> list[Case]:
    """One for each variant."""
    found: dict[Variant, Case] = {}
    for entry in dispatch.TABLE:
        is_wide = entry.warp_tiles == 2
        for products, size in itertools.product(entry.products, SIZES):
            if entry not in dispatch.entries(entry.operation, capability, products, size):
                continue
            group = [plain := Case(entry.operation, products, size, capability, is_wide)]
            if entry.operation == "hopper_flash":
                group.append(plain._replace(has_options=True))
            elif size == SIZE_WITH_OPTIONS and not is_wide:
                narrower = "bfloat16" if products == "float32" else None
                group.append(plain._replace(has_options=True))
                group.append(plain._replace(has_options=True, is_aligned=False, dtype=narrower))
            for case in group:
                found.setdefault(case.variant, case)
    return [*found.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", type=int, default=CHIPS, help="such as 80, for sm_80")
    print("| Variant | Registers | Spilled bytes | Local bytes | Shared bytes | Seconds |")
    print("|---|--:|--:|--:|--:|--:|")
    for capability in parser.parse_args().chips:
        for case in cases(capability):
            start = time.process_time()
            cubin = compiler.to_cubin(case.variant, capability)
            print(
                f"| {case} | {cubin.registers} | {cubin.spilled_bytes} | {cubin.local_bytes} "
                f"| {case.variant.shared_bytes} | {time.process_time() - start:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
