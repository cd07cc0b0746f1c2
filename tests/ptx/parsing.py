"""From the text of a module with one kernel to its instructions, with every name resolved."""

import re
from collections import ChainMap
from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
    for kind, code in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
} | {"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool)}

SHARED_START = 1024
"""Not zero, so that an address which leaves it out is a fault."""


class PtxError(Exception):
    """The interpreter does not know something, or the ISA leaves its outcome undefined."""


class Register(NamedTuple):
    name: str
    dtype: np.dtype


class Not(NamedTuple):
    predicate: Register


class Address(NamedTuple):
    base: Register | int
    offset: int


class Box(NamedTuple):
    tensor_map: Register
    corner: list


SINK = Register("_", TYPES["pred"])


class Instruction(NamedTuple):
    text: str
    guard: Register | Not | None
    opcode: str
    operands: list
    """Constants are integers, which for a float hold its bits. Vectors are lists."""


class Kernel(NamedTuple):
    parameters: list[range]
    """The bytes of each, in the parameter space."""
    local_bytes: int
    instructions: list[Instruction]


_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|[^,\s][^,]*")
_SPECIAL = {"_": SINK} | {
    name: Register(name, TYPES["u32"])
    for name in ("%tid.x", "%ctaid.x", "%laneid", "%globaltimer_lo")
}


def parse(text):
    text = re.sub(r"//.*|\.loc\s.*", "", text).partition(".section")[0]
    if re.search(r"\.func\b", text):
        raise PtxError("a function was not inlined, and calls are unknown")
    declared, body = re.search(r"\.entry \w+\((.*?)\)[^{]*(\{.*\})", text, re.S).groups()
    names = ChainMap(dict(_SPECIAL))
    names |= dict.fromkeys(re.findall(r"\.extern \.shared .* (\w+)\[\];", text), SHARED_START)

    parameters = []
    for declaration in declared.split(","):
        if array := re.search(r"\.align (\d+) \.b8 (\w+)\[(\d+)\]", declaration):
            alignment, name, size = int(array[1]), array[2], int(array[3])
        else:
            _, kind, *_, name = declaration.split()
            alignment = size = TYPES[kind[1:]].itemsize
        end = parameters[-1].stop if parameters else 0
        names[name] = start = end + -end % alignment
        parameters.append(range(start, start + size))

    local_bytes, unresolved = 0, []
    for number, statement in enumerate(_STATEMENT.findall(body)):
        if statement == "{":
            names = names.new_child()
        elif statement == "}":
            names = names.parents
        elif statement.endswith(":"):
            names[statement[:-1]] = len(unresolved)
        elif found := re.fullmatch(r"\.reg\s+\.(\w+)\s+([^<]+)(?:<(\d+)>)?;", statement):
            kind, stems, count = found.groups()
            suffixes = range(int(count)) if count else [""]
            for name in (f"{stem.strip()}{i}" for stem in stems.split(",") for i in suffixes):
                names[name] = Register(f"{name} of {number}", TYPES[kind])  # Scopes reuse names.
        elif found := re.fullmatch(r"\.local \.align (\d+) \.b8\s+(\w+)\[(\d+)\];", statement):
            names[found[2]] = local_bytes = local_bytes + -local_bytes % int(found[1])
            local_bytes += int(found[3])
        elif not statement.startswith(".pragma"):
            unresolved.append((" ".join(statement.split()), names))
    return Kernel(parameters, local_bytes, [_instruction(*x) for x in unresolved])


def _instruction(text, names):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+?)( .*)? ?;", text).groups("")
    operands = [_operand(x, names) for x in _OPERAND.findall(rest)]
    return Instruction(text, _operand(guard, names) if guard else None, opcode, operands)


def _operand(text, names):
    text = text.strip()
    if text in names:
        return names[text]
    if text[0] == "{":
        return [_operand(x, names) for x in text[1:-1].split(",")]
    if "|" in text:
        return [_operand(x, names) for x in text.split("|")]
    if text[0] == "[" and "{" in text:
        return Box(*(_operand(x, names) for x in text[1:-1].split(",", 1)))
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, names), int(offset.strip() or 0))
    if text[0] == "!":
        return Not(_operand(text[1:], names))
    if re.fullmatch(r"0[xfd][0-9a-f]+", text, re.I):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0|[1-9]\d*)U?", text):
        return int(text.rstrip("U"))
    raise PtxError(f"unknown operand {text}")
