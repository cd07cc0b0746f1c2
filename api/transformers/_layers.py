"""Tells from a layer's code how it gets its attention: from Transformers' interface, or by itself.

Bytecode is read rather than source, which a class from a notebook does not have.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from transformers import AttentionInterface, PreTrainedModel

_NAMED_ATTENTION = re.compile("Attention|Attn")
_MAKES_WEIGHTS = re.compile("softmax|scaled_dot_product_attention|multi_head_attention", re.I)
_MOST_CLASSES = 1024
"""How many answers are cached. Parametrizations and FSDP make a new class for each layer."""


@functools.lru_cache(_MOST_CLASSES)
def calls_interface(layer: type) -> bool:
    """Whether layers of this class look their attention function up in an `AttentionInterface`."""
    for code, namespace in _code_of(layer):
        interfaces = {
            name
            for name in code.co_names
            if name == "ALL_ATTENTION_FUNCTIONS"
            or name == "AttentionInterface"
            or isinstance(namespace.get(name), AttentionInterface)
        }
        # `getattr(interface, name, eager)` finds no implementation, and so always gives eager.
        if interfaces and any(
            this.argval in interfaces and before.argval != "getattr"
            for before, this in itertools.pairwise(dis.get_instructions(code))
            if this.opcode in dis.hasname
        ):
            return True
    return False


@functools.lru_cache(_MOST_CLASSES)
def computes_attention(layer: type) -> bool:
    """Whether this class is called an attention layer, and has a softmax or PyTorch's attention."""
    return bool(_NAMED_ATTENTION.search(layer.__name__)) and any(
        _MAKES_WEIGHTS.search(name) for code, _ in _code_of(layer) for name in code.co_names
    )


def _code_of(layer: type) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """The code of a class's methods and of the global functions that they use, with its globals."""
    bases = [base for base in layer.__mro__ if base not in PreTrainedModel.__mro__]
    pending = [member for base in bases for member in vars(base).values()]
    seen = set()
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            for code in _with_inner_functions(function.__code__):
                pending += map(function.__globals__.get, code.co_names)
                yield code, function.__globals__


def _with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_functions(constant)
