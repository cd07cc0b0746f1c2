"""Reading files of named arrays.

The formats are .npz, .safetensors, a folder with a .npy file for each array, and a lone .npy file.
Nothing is ever unpickled. All but .npz are memory-mapped.
"""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import safetensors

from startile._io.arrays import bfloat16
from startile.runtime import FileError

_Readers = dict[str, Callable[[], np.ndarray]]

_SAFETENSORS_DTYPES = {
    "BOOL": "?", "F64": "<f8", "F32": "<f4", "F16": "<f2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
FORMATS = "a .npz file, a .safetensors file, or a folder of .npy files"


class ArrayFile:
    """The arrays of one file or folder. Only those asked for are read, or even checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path):
            self._readers = _index(path)
        self.entries = [*self._readers]
        """What the file calls its arrays. In a folder or a .npz file, each ends in .npy."""

    def find(self, *names: str) -> list[str]:
        """The entries with any of these names, in any letter case and under any prefix/."""
        endings = tuple(f"/{name.lower()}" for name in names)
        return [entry for entry in self.entries if f"/{name_of(entry).lower()}".endswith(endings)]

    def read(self, entry: str) -> np.ndarray:
        with _reading(self.path):
            return self._readers[entry]()


def name_of(entry: str) -> str:
    return entry[: -len(".npy")] if is_npy(entry) else entry


def is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")


def _read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        _refuse_pickle(path, _start_of(path))
        return _typed(np.lib.format.open_memmap(path, mode="r"))


def _index(path: Path) -> _Readers:
    """Find the arrays in a file or folder. The format is told from the contents, not the name."""
    if path.is_dir():
        return {f.name: partial(_read_npy, f) for f in sorted(path.iterdir()) if is_npy(f.name)}
    start = _start_of(path)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _index_npz(path)
    if start[8:] == b"{":
        return _index_safetensors(path)
    if start.startswith(b"\x93NUMPY"):
        return {path.name: partial(_read_npy, path)}
    _refuse_pickle(path, start)
    raise FileError(f"{path} is {'not' if start else 'empty, and not'} a .npy file, {FORMATS}")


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
        raise FileError(f"{path} is a PyTorch pickle, which could run code: save it as {FORMATS}")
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


def _start_of(path: Path) -> bytes:
    """Enough of a file to tell its format."""
    if path.exists() and not path.is_file():
        raise FileError(f"{path} is a folder, a pipe or a device: give a regular file")
    with path.open("rb") as file:
        return file.read(9)


def _refuse_pickle(path: Path, start: bytes) -> None:
    if start.startswith(b"\x80"):
        raise FileError(f"{path} is a pickle, which could run code: save the arrays as {FORMATS}")


def _typed(array: np.ndarray) -> np.ndarray:
    """Give a loaded array its bfloat16 dtype back. NumPy saves that as two bytes of no type."""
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
