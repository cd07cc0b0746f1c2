"""Quantities as people write them, such as "5 GHz", to SI units and back without loss.

A parameter's unit is known beforehand, so this needs a table of spellings and no algebra. Scaling
is decimal, so "0.56 pJ" is the float 0.56e-12 itself.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Context, Decimal

from startile.runtime.base.errors import ArgumentError

_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?)\s*([^\d\s.,].*)")
_LOOKALIKES = str.maketrans(
    {"\N{GREEK SMALL LETTER MU}": "u", "\N{GREEK CAPITAL LETTER OMEGA}": "ohm", "°": "deg", " ": ""}
)
_EXACT = Context(prec=40)
"""A decimal context for exact scaling. The thread's own may have been given less precision."""

_SMALL = {prefix: Decimal(f"1e-{3 * power}") for power, prefix in enumerate("munpfa", 1)}
_LARGE = {prefix: Decimal(1000**power) for power, prefix in enumerate("kMGTP", 1)}
_BINARY = {prefix + "i": Decimal(1024**power) for power, prefix in enumerate("KMGT", 1)}


def _prefixed(unit: str, prefixes: dict[str, Decimal]) -> dict[str, Decimal]:
    return {unit: Decimal(1)} | {prefix + unit: scale for prefix, scale in prefixes.items()}


# Only the prefixes that make sense, so that "5 mHz" and "2 MW" are caught as slips of the case.
_SCALES = {
    **{unit: _prefixed(unit, _SMALL) for unit in ("J", "J/B", "W", "m", "s", "A/W")},
    **{unit: _prefixed(unit, _LARGE) for unit in ("Hz", "op/s", "ohm")},
    **{unit: _prefixed(unit, _LARGE | _BINARY) for unit in ("B", "B/s")},
    **{unit: _prefixed(unit, {}) for unit in ("K", "dB", "dB/Hz")},
    "%": {"%": Decimal("0.01")},
    "rad": {"rad": Decimal(1), "mrad": _SMALL["m"]},
}
_CONVERSIONS: dict[str, dict[str, Callable[[float], float]]] = {
    "rad": {"deg": math.radians},
    "W": {"dBm": lambda dbm: 1e-3 * 10 ** (dbm / 10) if dbm < 3000 else math.inf},
    "J/B": {"pJ/bit": lambda picojoules: picojoules * 8e-12},
    "s": {"min": lambda n: n * 60, "h": lambda n: n * 3600, "d": lambda n: n * 86400},
}


def parse(name: str, text: str, unit: str) -> float:
    """The value in `unit` of the parameter `name`, from text in any spelling of that unit."""
    if match := _QUANTITY.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-")):
        spelling = unicodedata.normalize("NFKC", match[2]).translate(_LOOKALIKES)
        if spelling in _SCALES[unit]:
            return float(_EXACT.multiply(Decimal(match[1]), _SCALES[unit][spelling]))
        if spelling in _CONVERSIONS.get(unit, {}):
            return _CONVERSIONS[unit][spelling](float(match[1]))
        raise ArgumentError(f"{name} cannot be in {match[2]!r}: use {spellings(unit)}")
    raise ArgumentError(f"{name} must be a number and its unit ({spellings(unit)}), not {text!r}")


def spellings(unit: str) -> str:
    *others, last = *_SCALES[unit], *_CONVERSIONS.get(unit, {})
    return f"{', '.join(others)} or {last}" if others else last


def write(value: float, unit: str) -> str:
    """Short text that `parse` reads as exactly `value`."""
    if not unit:
        return str(value)
    if unit == "rad" and math.radians(degrees := round(math.degrees(value), 4)) == value:
        return f"{degrees:g} deg"
    numbers = {
        spelling: _EXACT.divide(Decimal(repr(value)), scale).normalize(_EXACT)
        for spelling, scale in _SCALES[unit].items()
    }
    usual = [f"{n:f} {spelling}" for spelling, n in numbers.items() if 1 <= n < 1024]
    return min(usual, key=len, default=f"{numbers[unit]:f} {unit}")
