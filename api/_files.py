"""Reading and writing files of named arrays.

Three formats: .npz, .safetensors, and a folder with a .npy file for each array. Nothing is ever
unpickled. Folders and safetensors are memory-mapped.
"""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors
import safetensors.numpy

from startile._arrays import bfloat16
from startile.runtime import FileError
from startile.runtime.atomic import replacing

_Readers = dict[str, Callable[[], np.ndarray]]
_Blanks = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]
"""The shape and dtype of each array that is to be written, by name."""

_SAFETENSORS_DTYPES = {
    "BOOL": "?", "F64": "<f8", "F32": "<f4", "F16": "<f2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
_FORMATS = "a .npz file, a .safetensors file, or a folder of .npy files"


class Bundle:
    """The arrays of one file or folder. Only those asked for are read, or even checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path):
            self._readers = _index(path)
        self._read: set[str] = set()

    @property
    def unread(self) -> list[str]:
        return [_name(entry) for entry in self._readers if entry not in self._read]

    def read(self, *names: str) -> np.ndarray:
        """The one array with any of these names, in any letter case and under any prefix/."""
        endings = tuple(f"/{name.lower()}" for name in names)
        matches = [entry for entry in self._readers if f"/{_name(entry).lower()}".endswith(endings)]
        if len(matches) > 1:
            raise FileError(f"{self.path} has more than one {names[-1]} array, {matches}: keep one")
        if not matches:
            held = [_name(entry) for entry in self._readers]
            found = f"{held[:8]}{' and more' * (len(held) > 8)}" if held else "no array"
            raise FileError(f"{self.path} has no array named {' or '.join(names)}: it has {found}")
        self._read.add(matches[0])
        with _reading(self.path):
            return self._readers[matches[0]]()


def is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")


def read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        _refuse_pickle(path, _start_of(path))
        return _typed(np.lib.format.open_memmap(path, mode="r"))


@contextmanager
def writing(path: Path, blanks: _Blanks) -> Iterator[dict[str, np.ndarray]]:
    """Arrays to fill, which appear at `path` if the block ends well. Each file appears whole.

    A .npy file is memory-mapped. The other formats are written from memory.
    """
    files = destinations(path, list(blanks))
    arrays: dict[str, np.ndarray] = {}
    with ExitStack() as placing, ExitStack() as filling:  # All are filled before any is placed.
        if path not in files and not os.path.isdir(path):
            placing.enter_context(_new_folder(path))
        for file, names in files.items():
            draft = placing.enter_context(replacing(file))
            write = _WRITERS[file.suffix.lower()]
            arrays |= filling.enter_context(write(draft, {name: blanks[name] for name in names}))
        yield arrays


def destinations(path: Path, names: list[str]) -> dict[Path, list[str]]:
    """The files that writing these arrays to `path` creates or replaces, and what each gets."""
    if os.path.isdir(path) or not (path.suffix or path.name == "-"):
        return {path / f"{name}.npy": [name] for name in names}
    if path.suffix.lower() not in _WRITERS:
        raise FileError(f"cannot tell a format from the name {path}: the output is {_FORMATS}")
    if is_npy(path.name) and len(names) > 1:
        raise FileError(f"{path} can hold one array, not {' and '.join(names)}: give {_FORMATS}")
    return {path: names}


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
def _write_npy(path: Path, blanks: _Blanks) -> Iterator[dict[str, np.ndarray]]:
    ((name, (shape, dtype)),) = blanks.items()
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):  # A full disk is then an error here, not a crash later.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    yield {name: array}
    array.flush()


@contextmanager
def _write_npz(path: Path, blanks: _Blanks) -> Iterator[dict[str, np.ndarray]]:
    yield (arrays := {name: np.empty(*blank) for name, blank in blanks.items()})
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to ".NPZ".
        np.savez(file, **cast(dict[str, Any], arrays))


@contextmanager
def _write_safetensors(path: Path, blanks: _Blanks) -> Iterator[dict[str, np.ndarray]]:
    yield (arrays := {name: np.empty(*blank) for name, blank in blanks.items()})
    path.touch()
    usual_mode = path.stat().st_mode  # The library makes its files private.
    try:
        safetensors.numpy.save_file(arrays, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(usual_mode)


_WRITERS = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors}


def _index(path: Path) -> _Readers:
    """The format is told from the contents, so a file's name does not matter."""
    if path.is_dir():
        return {f.name: partial(read_npy, f) for f in sorted(path.iterdir()) if is_npy(f.name)}
    start = _start_of(path)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _index_npz(path)
    if start[8:] == b"{":
        return _index_safetensors(path)
    if start.startswith(b"\x93NUMPY"):
        raise FileError(f"{path} holds one array: give the folder with q.npy, k.npy and v.npy")
    _refuse_pickle(path, start)
    raise FileError(f"{path} is {'not' if start else 'empty, and not'} {_FORMATS}")


def _index_npz(path: Path) -> _Readers:
    def member(name: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            try:
                return _typed(np.lib.format.read_array(file, allow_pickle=False))
            except MemoryError as error:  # NumPy allocates what the header claims, and then reads.
                if math.prod(getattr(error, "shape", ())) > archive.getinfo(name).file_size:
                    raise ValueError(f"{name} is shorter than its header says") from None
                raise

    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        raise FileError(f"{path} is a PyTorch pickle, which could run code: save it as {_FORMATS}")
    return {name: partial(member, name) for name in names if is_npy(name)}


def _index_safetensors(path: Path) -> _Readers:
    with safetensors.safe_open(path, "numpy") as checked:  # This validates the whole layout.
        names = checked.keys()
    # The library would copy each tensor, and cannot give NumPy bfloat16. So map them ourselves.
    raw = np.memmap(path, np.uint8, mode="r")
    data_start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header = json.loads(raw[8:data_start].tobytes())

    def tensor(name: str) -> np.ndarray:
        kind, (start, end) = header[name]["dtype"], header[name]["data_offsets"]
        if kind != "BF16" and kind not in _SAFETENSORS_DTYPES:
            raise FileError(f"{name} in {path} has dtype {kind}: cast it to F64, F32, F16 or BF16")
        dtype = bfloat16() if kind == "BF16" else _SAFETENSORS_DTYPES[kind]
        return raw[data_start + start : data_start + end].view(dtype).reshape(header[name]["shape"])

    return {name: partial(tensor, name) for name in names}


def _name(entry: str) -> str:
    return entry[: -len(".npy")] if is_npy(entry) else entry


def _start_of(path: Path) -> bytes:
    """Enough of a file to tell its format."""
    if path.exists() and not path.is_file():
        raise FileError(f"{path} is a folder, a pipe or a device: give a regular file")
    with path.open("rb") as file:
        return file.read(9)


def _refuse_pickle(path: Path, start: bytes) -> None:
    if start.startswith(b"\x80"):
        raise FileError(f"{path} is a pickle, which could run code: save the arrays as {_FORMATS}")


def _typed(array: np.ndarray) -> np.ndarray:
    """The .npy format has no name for bfloat16: NumPy saves it as two bytes of no type."""
    return array.view(bfloat16()) if array.dtype == np.dtype("V2") else array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileError, MemoryError):
        raise
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy evaluates a header as Python, and lets any error through.
        if "object" in str(error).lower().split() or "objects" in str(error).split():
            raise FileError(
                f"{path} holds pickled objects, which could run code: save plain arrays"
            ) from error
        raise FileError(f"{path} is truncated or damaged: {error}") from error
