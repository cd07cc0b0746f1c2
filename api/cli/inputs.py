"""Where a run's arrays come from: INPUT, .npy files, and numbers on the command line.

It remembers what it has read, so that no output replaces an input and no array that was meant
for an option is passed over in silence.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from startile import ArgumentError, FileError
from startile._files import Bundle, is_npy, read_npy
from startile.cli import values

_ARRAY_OPTIONS = {
    "--mask": "masks?",
    "--bias": "bias",
    "--kv-lens": "kv_lens?|cache_seqlens",
    "--cu-seqlens-k": "cu(_seqlens)?_kv?",
    "--cu-seqlens": "cu_seqlens|cu_q",
    "--page-table": "(page|block)_tables?",
    "--alibi": "alibi",
    "--sinks": "sinks?|s_aux",
    "--q-offset": "q_offsets?",
}
"""For each option that can name an array, the words that give away an array meant for it."""

_OTHER_OPTIONS = ("causal", "scale", "window", "dilation", "softcap", "dropout", "seed", "layout")
_RESULTS = ("out", "lse")


class Inputs:
    """Each method takes an option's text, or None if it was not given, and returns its value."""

    def __init__(self, source: Path) -> None:
        self._bundle = Bundle(source)
        self._named_files: list[Path] = []

    def qkv(self) -> list[np.ndarray]:
        return [self._bundle.read(name[0], name) for name in ("query", "key", "value")]

    def array(self, option: str, text: str | None) -> np.ndarray | None:
        if text is None:
            return None
        try:
            if not is_npy(text):
                return self._bundle.read(text)
            self._named_files.append(Path(text))
            return read_npy(Path(text))
        except FileError as error:
            raise FileError(f"{option}: {error}") from error

    def numbers(
        self, option: str, text: str | None, kind: type[values.Number]
    ) -> list[values.Number] | np.ndarray | None:
        if text is None or is_npy(text) or (text[:1].isidentifier() and "," not in text):
            return self.array(option, text)
        return values.numbers(option, text, kind)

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
        """What no output may replace. In a folder, that is all but the results of earlier runs."""
        source = self._bundle.path
        stale = [f"{name}.npy" for name in _RESULTS if name in self._bundle.unread]
        arrays = [f for f in source.glob("*") if is_npy(f.name) and f.name not in stale]
        return [source, *arrays, *self._named_files]

    def overlooked(self) -> Iterator[str]:
        """A remark on each array in INPUT that is named like an option and was not read."""
        source = self._bundle.path
        named = {file.resolve() for file in self._named_files}
        for name in self._bundle.unread:
            if (advice := _advice(name)) and (source / f"{name}.npy").resolve() not in named:
                yield f"the array {name} in {source} is ignored: {advice}"


def _advice(name: str) -> str | None:
    def has(words: str) -> bool:
        return re.search(f"(?<![a-z])({words})(?![a-z])", name.lower()) is not None

    for option, words in _ARRAY_OPTIONS.items():
        if has(words):
            return f"to use it, give {option} {name}"
    return next((f"only --{word} sets that option" for word in _OTHER_OPTIONS if has(word)), None)
