"""Reading the TOML files in which people describe machines and chips, and naming their mistakes."""

import difflib
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from startile.runtime.base import checks
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, FileError, StartileError

_MAX_FILE_CHARACTERS = 1 << 20
_MAX_TEXT, _MAX_DEPTH = 1000, 8


def read(path: Path, kind: str, version: int, keys: Collection[str]) -> dict[str, Any]:
    """Read a `kind` of file whose format is no newer than `version`. `keys` are the keys that may
    appear at its top level, and nowhere else."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8, which TOML must be: save it so ({error})") from None
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read the {kind} file {path}: {error}") from error
    if len(text) > _MAX_FILE_CHARACTERS:
        raise FileError(f"{path} is over 1 MiB, which is too large for a {kind} file")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not TOML: {error}{_quote(text, error)}") from error
    with within(path, FileError):
        _check_sizes(document, depth=0)
        found = checks.integer("format_version", document.get("format_version", 1), 1)
        if found > version:
            raise ArgumentError(
                f"it has {kind} format version {found}, and this Startile reads {version}"
            )
        check_keys(document, keys)
        check_placement(document, keys, "at the top level", "the first [table] header")
    return document


def _quote(text: str, error: Exception) -> str:
    """Quote the line with the error, escaped so that a no-break space or a curly quote shows."""
    place = re.search(r"at line (\d+)", str(error))
    return ": " + ascii(text.split("\n")[int(place[1]) - 1][:120]) if place else ""


def _check_sizes(value: Any, depth: int) -> None:
    """Refuse values that are too large or too deeply nested to print, hash or convert to floats."""
    if depth > _MAX_DEPTH:
        raise ArgumentError("its tables or lists are nested too deeply")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_sizes(item, depth + 1)
    elif isinstance(value, str) and len(value) > _MAX_TEXT:
        raise ArgumentError(f"{checks.shown(value)} has over {_MAX_TEXT:,} characters")
    elif isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ArgumentError(f"{checks.shown(value)} does not fit in TOML's 64-bit integers")


def check_keys(table: Any, known: Collection[str], required: Collection[str] = ()) -> None:
    if not isinstance(table, dict):
        raise ArgumentError(
            f"expected a table with {', '.join(required)}, not {checks.shown(table)}"
        )
    for key in table:
        if key not in known:
            raise ArgumentError(f"there is no key {key!r}: {suggestion(key, known)}")
    for key in required:
        if key not in table:
            raise ArgumentError(f"{key} is missing")


def check_placement(table: dict[str, Any], keys: Collection[str], home: str, header: str) -> None:
    """Refuse any of `table`'s own `keys` that is in a table below it. That slip is easy to make,
    because TOML gives each key to the last header above it."""
    for name, value in table.items():
        for inner in value if isinstance(value, list) else [value]:
            if not isinstance(inner, dict):
                continue
            if key := next((key for key in inner if key in keys), None):
                raise ArgumentError(
                    f"{key} is misplaced: it belongs {home}, and is inside the table {name}. "
                    f"Move it above {header}"
                )
            check_placement(inner, keys, home, header)


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


@contextmanager
def within(place: str | Path, raises: type[StartileError] = ArgumentError) -> Iterator[None]:
    """Name `place` in the message of any argument error that the block raises."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise raises(f"{place}: {error}") from None
