"""Checks of plain arguments, with messages that name the argument and its value."""

import operator
import os
import re
import reprlib
from numbers import Real
from pathlib import Path
from typing import Any

from startile.runtime.base.errors import ArgumentError, ArgumentTypeError

_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + infix + "b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120
_BRIEF.maxlevel = 3


def shown(value: Any) -> str:
    """The text of a value for an error message, shortened if it is long."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "an enormous number"


def integer(name: str, value: Any, at_least: int | None = None, at_most: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentTypeError(f"{name} must be an integer, not {shown(value)}")
    if at_least is not None and number < at_least:
        raise ArgumentError(f"{name} must be at least {at_least}, not {shown(number)}")
    if at_most is not None and number > at_most:
        raise ArgumentError(f"{name} must be at most {at_most}, not {shown(number)}")
    return number


def integers(name: str, value: Any, at_least: int | None = None) -> tuple[int, ...]:
    """Return a shape-like argument as a tuple. It may be a sequence of integers, or one integer."""
    items = value if isinstance(value, tuple | list) else (value,)
    if {*map(type, items)} == {int} and (at_least is None or min(items) >= at_least):
        return tuple(items)
    return tuple([integer(f"each entry of {name}", item, at_least) for item in items])


def amount(name: str, value: Any, positive: bool = False) -> float:
    """Return `value` if it is a finite number that is not negative, and raise otherwise."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, not {shown(value)}")
    number: Any = value
    if not 0 <= number < 1e100 or (positive and number < 1e-100):
        bound = "above 1e-100" if positive else "at least 0"
        raise ArgumentError(f"{name} must be finite and {bound}, not {shown(value)}")
    return float(number)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be text, not {shown(value)}")
    return value


def path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a file name, not {shown(value)}")
    return Path(value)


def byte_count(name: str, value: Any) -> int:
    """Return a positive number of bytes, given as a number or as text such as "2GiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d{1,19}(?:\.\d*)?)\s*([a-z]*)\s*", value.lower())
        if match is None or match[2] not in _BYTE_UNITS:
            raise ArgumentError(f"{name}={shown(value)} is not a size like '2GiB' or '500MB'")
        value = int(float(match[1]) * _BYTE_UNITS[match[2]])
    return integer(name, value, at_least=1, at_most=1 << 62)
