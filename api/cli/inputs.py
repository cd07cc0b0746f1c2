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
from startile._io.files import ArrayFile, is_npy, name_of
from startile.cli import values
from startile.cli.results import RESULTS

_SUFFIXES = (".npy", ".npz", ".safetensors")
_MOST_LISTED = 8


class Inputs:
    """Reads the arrays that a run's options name. Each method takes an option's text, or None if
    the option was not given, and returns the option's value."""

    def __init__(self, source: Path) -> None:
        self._source = ArrayFile(source)
        self._read: list[tuple[ArrayFile, str]] = []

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
        """The files that no output may replace: those that were read, and those in INPUT apart from
        the results of earlier runs."""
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

    def _locate(self, text: str) -> tuple[ArrayFile, str]:
        """Find the array that `text` names. An array in INPUT is preferred to a file of the same
        name, unless that name ends in .npy."""
        source = self._source
        if source.find(text) and not is_npy(text):
            return source, _entry(source, text)
        if (file := _as_file(text)) is None:
            raise FileError(f"{_absent(source, text)}. No file has that name either")
        path, name = file
        array_file = ArrayFile(path)
        if name is not None:
            return array_file, _entry(array_file, name)
        if len(array_file.entries) != 1:
            advice = f": choose one with {text}:NAME" if array_file.entries else ""
            raise FileError(f"{path} holds {_listed(array_file.entries)}{advice}")
        return array_file, array_file.entries[0]

    def _take(self, array_file: ArrayFile, entry: str) -> np.ndarray:
        self._read.append((array_file, entry))
        return array_file.read(entry)


def _as_file(text: str) -> tuple[Path, str | None] | None:
    """Parse `text` as FILE or FILE:NAME. Return None if FILE neither exists nor has the suffix of
    an array format."""
    colons = [i for i, character in enumerate(text) if character == ":"]
    readings = [(text, None), *((text[:i], text[i + 1 :]) for i in colons)]
    existing = [(path, name) for path, name in readings if os.path.exists(path)]
    missing = [(path, name) for path, name in readings if path.lower().endswith(_SUFFIXES)]
    return next(((Path(path), name) for path, name in existing + missing), None)


def _entry(array_file: ArrayFile, name: str) -> str:
    """The entry with exactly this name, or else the only one that `ArrayFile.find` matches."""
    entries = array_file.find(name)
    entries = [entry for entry in entries if name_of(entry) == name] or entries
    if len(entries) > 1:
        listed = _listed(entries)
        raise FileError(
            f"{array_file.path} has more than one {name} array, {listed}: give one in full"
        )
    if not entries:
        raise FileError(_absent(array_file, name))
    return entries[0]


def _absent(array_file: ArrayFile, name: str) -> str:
    return f"{array_file.path} has no array named {name}: it has {_listed(array_file.entries)}"


def _file_of(array_file: ArrayFile, entry: str) -> Path:
    return array_file.path / entry if array_file.path.is_dir() else array_file.path


def _identity(array_file: ArrayFile, entry: str) -> tuple[str, str | None]:
    """A key for an array, which is the same whichever way the user named it."""
    is_alone = array_file.path.is_dir() or len(array_file.entries) == 1
    return os.path.realpath(_file_of(array_file, entry)), None if is_alone else entry


def _listed(entries: list[str]) -> str:
    names = [name_of(entry) for entry in entries[:_MOST_LISTED]]
    return f"{names}{' and more' * (len(entries) > _MOST_LISTED)}" if names else "no array"
