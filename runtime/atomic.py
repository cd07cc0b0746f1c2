"""Writing a file so that a reader, or a crash, sees either the old one or the whole new one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from startile.runtime.errors import FileError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before the work, if `replacing(path)` is bound to."""
    with _draft(path):
        pass


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block ends well."""
    with _draft(path) as (draft, target):
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)


@contextmanager
def _draft(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))  # Write through a link, not over it.
    try:
        if os.path.lexists(target) and not target.is_file():
            raise FileError(f"cannot write {path}: it exists and is not a regular file")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".startile-") as folder:
            yield Path(folder, Path(path).name), target
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
