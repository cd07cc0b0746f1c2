"""Reading q, k and v from a file, and writing the result to one.

Three formats: .npz, .safetensors, and a folder with a .npy file for each array. Nothing is ever
unpickled. Folders and safetensors are memory-mapped.
"""

import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from startile._arrays import bfloat16
from startile.runtime import FileError
from startile.runtime.atomic import replacing

_NAMES = {"q": "query", "k": "key", "v": "value"}
_SAFETENSORS_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}
_FORMATS = "a .npz file, a .safetensors file, or a folder of .npy files"
_DAMAGE = (
    ValueError, EOFError, SyntaxError, TokenError, OverflowError, RuntimeError,
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, safetensors.SafetensorError,
)  # fmt: skip


def read_qkv(path: Path) -> list[np.ndarray]:
    """The format is told from the contents, so a file's name does not matter."""
    with _reading(path):
        if path.is_dir():
            files = {f.name: f for f in sorted(path.iterdir()) if f.suffix.lower() == ".npy"}
            return _pick(path, files, lambda name: _read_npy(files[name]))
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is a pipe or a device: give {_FORMATS}")
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _read_npz(path)
        if start[8:] == b"{":
            return _read_safetensors(path)
    if start.startswith(b"\x93NUMPY"):
        raise FileError(f"{path} holds one array: give the folder with q.npy, k.npy and v.npy")
    _refuse_pickle(path, start)
    raise FileError(f"{path} is {'not' if start else 'empty, and not'} {_FORMATS}")


@contextmanager
def writing_out(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[np.ndarray]:
    """An array to fill, which appears at `path`, whole, if the block ends well.

    A .npy file is memory-mapped. The other formats are written from memory.
    """
    target = out_file(path)
    with ExitStack() as undo:
        if target != path and not os.path.isdir(path):
            try:
                path.mkdir()
            except OSError as error:
                raise FileError(f"cannot make the folder {path}: {error.strerror}") from error
            undo.callback(path.rmdir)
        with replacing(target) as draft:
            yield from _WRITERS[target.suffix.lower()](draft, shape, dtype)
        undo.pop_all()


def out_file(path: Path) -> Path:
    """The file that writing to `path` creates or replaces."""
    if path.suffix.lower() in _WRITERS and not os.path.isdir(path):
        return path
    if os.path.isdir(path) or not (path.suffix or path.name == "-"):
        return path / "out.npy"
    raise FileError(f"cannot tell a format from the name {path}: the output is {_FORMATS}")


def _write_npy(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[np.ndarray]:
    out = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):  # A full disk is then an error here, not a crash later.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    yield out
    out.flush()


def _write_npz(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[np.ndarray]:
    yield (out := np.empty(shape, dtype))
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to ".NPZ".
        np.savez(file, out=out)


def _write_safetensors(
    path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[np.ndarray]:
    yield (out := np.empty(shape, dtype))
    path.touch()
    usual_mode = path.stat().st_mode  # The library makes its files private.
    try:
        safetensors.numpy.save_file({"out": out}, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(usual_mode)


_WRITERS = {".npy": _write_npy, ".npz": _write_npz, ".safetensors": _write_safetensors}


def _read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        with path.open("rb") as file:
            _refuse_pickle(path, file.read(1))
        return _typed(np.lib.format.open_memmap(path, mode="r"))


def _read_npz(path: Path) -> list[np.ndarray]:
    def member(name: str) -> np.ndarray:
        with archive.open(name) as file:
            return _typed(np.lib.format.read_array(file, allow_pickle=False))

    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise FileError(
                f"{path} is a PyTorch pickle, which could run code: save it as {_FORMATS}"
            )
        return _pick(path, [n for n in archive.namelist() if n.lower().endswith(".npy")], member)


def _read_safetensors(path: Path) -> list[np.ndarray]:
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

    return _pick(path, names, tensor)


def _pick(path: Path, names: Iterable[str], read: Callable[[str], np.ndarray]) -> list[np.ndarray]:
    stems = {name: name.rpartition("/")[2].lower().removesuffix(".npy") for name in names}
    chosen = []
    for short, long in _NAMES.items():
        matches = [name for name, stem in stems.items() if stem in (short, long)]
        if len(matches) > 1:
            raise FileError(f"{path} has more than one {long} array, {matches}: keep one")
        if not matches:
            found = f"{list(stems)[:8]}{' and more' * (len(stems) > 8)}" if stems else "no array"
            raise FileError(f"{path} has no array named {short} or {long}: it has {found}")
        chosen += matches
    return [read(name) for name in chosen]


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
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        if "object" in str(error).lower().split() or "objects" in str(error).split():
            raise FileError(
                f"{path} holds pickled objects, which could run code: save plain arrays"
            ) from error
        raise FileError(f"{path} is truncated or damaged: {error}") from error
