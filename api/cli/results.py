"""Where `startile run` writes its arrays: a .npz, .safetensors or .npy file, or a folder.

A folder never holds the results of two runs. A run replaces the files that it writes, and removes
another only if Startile wrote it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.numpy

from startile import FileError
from startile._io.files import FORMATS, is_npy
from startile.runtime.base.atomic import replacing_together

RESULTS = ("out", "lse")

_Specs = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]
"""The shape and dtype of each array that is to be written, by name."""

_HEADER_BYTES, _PADDING = 448, b" " * 255 + b"\n"
"""Startile pads a .npy header further than NumPy does, and knows its own files by that. Unlike a
list of files, the mark survives copying. Unlike a comment, it is part of the format."""


class Results:
    """The destination of one run's arrays."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path = path
        self._is_folder = os.path.isdir(path) or not (path.suffix or path.name == "-")
        self.files: dict[Path, list[str]]
        """The files to write, and the arrays that each gets."""
        self.outdated: list[Path]
        """Where an earlier run may have left a result that this one does not replace."""
        if self._is_folder:
            self.files = {path / f"{name}.npy": [name] for name in names}
            self.outdated = [path / f"{name}.npy" for name in RESULTS if name not in names]
            return
        if path.suffix.lower() not in _WRITERS:
            raise FileError(f"cannot tell a format from the name {path}: the output is {FORMATS}")
        if is_npy(path.name) and len(names) > 1:
            raise FileError(f"{path} can hold one array, not {' and '.join(names)}: give {FORMATS}")
        self.files = {path: names}
        self.outdated = [path.with_name("lse.npy")] if path.name == "out.npy" else []

    @contextmanager
    def writing(self, specs: _Specs) -> Iterator[dict[str, np.ndarray]]:
        """Yield arrays to fill, which are saved if the block ends well.

        A .npy file is memory-mapped. The other formats are written from memory.
        """
        self._refuse_other_files()
        arrays: dict[str, np.ndarray] = {}
        with ExitStack() as stack:
            if self._is_folder and not os.path.isdir(self.path):
                stack.enter_context(_new_folder(self.path))
            drafts = stack.enter_context(replacing_together([*self.files], self.outdated))
            for draft, names in zip(drafts, self.files.values(), strict=True):
                write = _WRITERS[draft.suffix.lower()]
                arrays |= stack.enter_context(write(draft, {name: specs[name] for name in names}))
            yield arrays
            self._refuse_other_files()  # One may have appeared during a long run.

    def _refuse_other_files(self) -> None:
        """A file that the run does not write is removed only if it is Startile's own."""
        for file in self.outdated:
            if os.path.exists(file) and not _is_ours(file):
                raise FileError(
                    f"{file} is not marked as Startile's output, and a run into {file.parent} "
                    "would remove it: move or delete it, or choose another --output"
                )


def _is_ours(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(_HEADER_BYTES)
            is_padded = header[_HEADER_BYTES - len(_PADDING) :] == _PADDING
            return is_padded and header.startswith(np.lib.format.MAGIC_PREFIX)
    return False


@contextmanager
def _new_folder(path: Path) -> Iterator[None]:
    """A folder that stays only if the block puts something in it."""
    try:
        path.mkdir()
    except OSError as error:
        raise FileError(f"cannot make the folder {path}: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):
            path.rmdir()


@contextmanager
def _write_npy(path: Path, specs: _Specs) -> Iterator[dict[str, np.ndarray]]:
    ((name, (shape, dtype)),) = specs.items()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    magic = np.lib.format.magic(1, 0)
    header = magic + (_HEADER_BYTES - len(magic) - 2).to_bytes(2, "little") + repr(fields).encode()
    path.write_bytes(header.ljust(_HEADER_BYTES - len(_PADDING)) + _PADDING)
    array = np.memmap(path, dtype, "r+", _HEADER_BYTES, shape)
    if hasattr(os, "posix_fallocate"):  # A full disk is then an error here, not a crash later.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    yield {name: array}
    array.flush()


@contextmanager
def _write_npz(path: Path, specs: _Specs) -> Iterator[dict[str, np.ndarray]]:
    yield (arrays := {name: np.empty(*blank) for name, blank in specs.items()})
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to ".NPZ".
        np.savez(file, **cast(dict[str, Any], arrays))


@contextmanager
def _write_safetensors(path: Path, specs: _Specs) -> Iterator[dict[str, np.ndarray]]:
    yield (arrays := {name: np.empty(*blank) for name, blank in specs.items()})
    path.touch()
    usual_mode = path.stat().st_mode  # The library makes its files private.
    try:
        safetensors.numpy.save_file(arrays, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(usual_mode)


_WRITERS = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors}
