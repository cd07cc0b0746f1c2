"""Where a run's arrays come from: INPUT, other files, and numbers on the command line.

It remembers what it has read, so that no output replaces an input and no array in INPUT is passed
over in silence.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from startile import ArgumentError, FileError
from startile._io.arrays import as_input
from startile._io.files import Bundle, is_npy, name_of
from startile.cli import values
from startile.cli.results import RESULTS

_SUFFIXES = (".npy", ".npz", ".safetensors")
_MOST_LISTED = 8


class Inputs:
    """Each method takes an option's text, or None if it was not given, and returns its value."""

    def __init__(self, source: Path) -> None:
        self._source = Bundle(source)
        self._read: list[tuple[Bundle, str]] = []

    def qkv(self, query: str | None, key: str | None, value: str | None) -> list[np.ndarray]:
        arrays = []
        for word, text in {"query": query, "key": key, "value": value}.items():
            array = self._usual(word) if text is None else self.array(f"--{word[0]}", text)
            arrays.append(as_input(word[0], array))
        return arrays

    def array(self, option: str, text: str | None) -> np.ndarray | None:
        if text is None:
            return None
        try:
            return self._take(*self._locate(text))
        except FileError as error:
            raise FileError(f"{option}: {error}") from error

    def numbers(
        self, option: str, text: str | None, kind: type[values.Number]
    ) -> list[values.Number] | np.ndarray | None:
        if text is None or (text[:1].isidentifier() and "," not in text):
            return self.array(option, text)
        try:
            return values.numbers(option, text, kind)
        except ArgumentError:
            if not (self._source.find(text) or _as_file(text)):
                raise
        return self.array(option, text)

    def q_offset(self, text: str | None) -> Any:
        if text in ("top_left", "bottom_right"):
            return text
        try:
            offsets = self.numbers("--q-offset", text, int)
        except FileError as error:
            raise FileError(f"{error}. It also takes top_left, bottom_right or integers") from error
        return offsets[0] if isinstance(offsets, list) and len(offsets) == 1 else offsets

    def cu_seqlens(self, queries: str | None, keys: str | None, paged: bool) -> Any:
        cu_q = self.numbers("--cu-seqlens", queries, int)
        cu_k = self.numbers("--cu-seqlens-k", keys, int)
        if cu_q is None and cu_k is not None:
            raise ArgumentError("--cu-seqlens-k needs --cu-seqlens, for the queries")
        if cu_q is None:
            return None
        return cu_q, (cu_q if cu_k is None and not paged else cu_k)

    @property
    def files(self) -> list[Path]:
        """What no output may replace: every file that was read, and all of INPUT but the results
        of earlier runs."""
        source = self._source
        kept = [(source, entry) for entry in source.entries if name_of(entry) not in RESULTS]
        return [source.path, *(_file_of(*array) for array in (*kept, *self._read))]

    @property
    def unread(self) -> list[str]:
        """The names of the arrays in INPUT that were not read, by name or by path."""
        source, read = self._source, {_identity(*array) for array in self._read}
        return [name_of(entry) for entry in source.entries if _identity(source, entry) not in read]

    def _usual(self, word: str) -> np.ndarray:
        """The array in INPUT that is named `word`, or its first letter."""
        source, letter = self._source, word[0]
        entries = source.find(letter, word)
        if len(entries) == 1:
            return self._take(source, entries[0])
        if entries:
            problem = f"{source.path} has more than one {word} array, {_listed(entries)}"
        elif len(source.entries) == 1:
            problem = f"{source.path} holds one array, and none named {letter} or {word}"
        else:
            problem = _absent(source, f"{letter} or {word}")
        raise FileError(f"{problem}. Say which array is {letter} with --{letter} ARRAY")

    def _locate(self, text: str) -> tuple[Bundle, str]:
        """A name in INPUT goes before a file of that name, unless it ends in .npy."""
        source = self._source
        if source.find(text) and not is_npy(text):
            return source, _entry(source, text)
        if (file := _as_file(text)) is None:
            raise FileError(f"{_absent(source, text)}. No file has that name either")
        path, name = file
        bundle = Bundle(path)
        if name is not None:
            return bundle, _entry(bundle, name)
        if len(bundle.entries) != 1:
            advice = f": choose one with {text}:NAME" if bundle.entries else ""
            raise FileError(f"{path} holds {_listed(bundle.entries)}{advice}")
        return bundle, bundle.entries[0]

    def _take(self, bundle: Bundle, entry: str) -> np.ndarray:
        self._read.append((bundle, entry))
        return bundle.read(entry)


def _as_file(text: str) -> tuple[Path, str | None] | None:
    """`text` as FILE, or FILE:NAME. None unless that file exists, or has the suffix of a format."""
    colons = [i for i, character in enumerate(text) if character == ":"]
    readings = [(text, None), *((text[:i], text[i + 1 :]) for i in colons)]
    existing = [(path, name) for path, name in readings if os.path.exists(path)]
    missing = [(path, name) for path, name in readings if path.lower().endswith(_SUFFIXES)]
    return next(((Path(path), name) for path, name in existing + missing), None)


def _entry(bundle: Bundle, name: str) -> str:
    """The entry with exactly this name, or else the only one that `Bundle.find` matches."""
    entries = bundle.find(name)
    entries = [entry for entry in entries if name_of(entry) == name] or entries
    if len(entries) > 1:
        raise FileError(
            f"{bundle.path} has more than one {name} array, {_listed(entries)}: give one in full"
        )
    if not entries:
        raise FileError(_absent(bundle, name))
    return entries[0]


def _absent(bundle: Bundle, name: str) -> str:
    return f"{bundle.path} has no array named {name}: it has {_listed(bundle.entries)}"


def _file_of(bundle: Bundle, entry: str) -> Path:
    return bundle.path / entry if bundle.path.is_dir() else bundle.path


def _identity(bundle: Bundle, entry: str) -> tuple[str, str | None]:
    """Equal for two ways to name one array."""
    is_alone = bundle.path.is_dir() or len(bundle.entries) == 1
    return os.path.realpath(_file_of(bundle, entry)), None if is_alone else entry


def _listed(entries: list[str]) -> str:
    names = [name_of(entry) for entry in entries[:_MOST_LISTED]]
    return f"{names}{' and more' * (len(entries) > _MOST_LISTED)}" if names else "no array"
