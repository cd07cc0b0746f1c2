"""Writing a file so that a reader, or a crash, sees either the old one or the whole new one.

The new file is first written as a *draft*, in a hidden folder beside its destination. Its writer
locks a file named after that folder, and the operating system drops the lock when the process ends.
So a draft whose lock is free was left by a killed process, and the next write there removes it.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from startile.runtime.base.errors import FileError

_RENAMING = ".startile-renaming"
"""The name of the lock that lets one process at a time replace a group of files in a folder."""
_HIDDEN = re.compile(r"(\.startile-(?:[0-9a-f]{32}|renaming))(?:\.lock)?")
# Windows cannot unlink an open file. With O_TEMPORARY it removes the file when it is closed.
_LOCK_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", getattr(os, "O_TEMPORARY", 0))


def check_writable(path: Path) -> None:
    """Raise `FileError` now, before any work is done, if `path` cannot be written."""
    with _reporting(path), _draft(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` if the block ends well."""
    with replacing_together([path], outdated=[]) as (draft,):
        yield draft


@contextmanager
def replacing_together(paths: Sequence[Path], outdated: Sequence[Path]) -> Iterator[list[Path]]:
    """Like `replacing`, for a group of files in one folder. It also removes the `outdated` ones.

    No system renames several files at once. So all the old files but the first are removed before
    any new one appears: a crash may leave the group incomplete, but never part old and part new.
    """
    with _reporting(paths[0]), ExitStack() as stack:
        drafts = [stack.enter_context(_draft(path)) for path in paths]
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            _finish(draft, path)
        if others := [*outdated, *map(_target, paths[1:])]:
            stack.enter_context(_locked(paths[0].with_name(_RENAMING)))
        for old in others:
            old.unlink(missing_ok=True)
        for draft, path in zip(drafts, paths, strict=True):
            os.replace(draft, _target(path))


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _target(path: Path) -> Path:
    """The file that `path` names, so that a write goes through a symbolic link and keeps the
    link."""
    return Path(os.path.realpath(path))


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    target = _target(path)
    if os.path.lexists(target) and not target.is_file():
        raise FileError(f"cannot write {path}: it exists and is not a regular file")
    _remove_dead_drafts(target.parent)
    hidden = target.with_name(f".startile-{secrets.token_hex(16)}")
    with _locked(hidden):
        try:
            hidden.mkdir(mode=0o700)
            yield hidden / path.name
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _finish(draft: Path, path: Path) -> None:
    """Flush the draft to disk, and give it the permissions of the file that it will replace."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(path, draft)


def _remove_dead_drafts(folder: Path) -> None:
    with suppress(PermissionError):  # A folder may allow writing and not listing.
        for name in {match[1] for match in map(_HIDDEN.fullmatch, os.listdir(folder)) if match}:
            with suppress(OSError), _locked(folder / name, wait=False):
                shutil.rmtree(folder / name)


@contextmanager
def _locked(name: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock file for `name`, and remove it afterwards. Without `wait`, raise
    `BlockingIOError` unless the lock is known to be free."""
    path = name.with_name(f"{name.name}.lock")
    while True:
        with open(os.open(path, _LOCK_FLAGS, 0o666), "rb", buffering=0) as file:
            if not _take_lock(file.fileno(), wait):
                raise BlockingIOError(f"{path} is in use")
            if not _is_at(file.fileno(), path):  # Its last holder removed it after we opened it.
                continue
            try:
                yield
                return
            finally:
                with suppress(OSError):
                    path.unlink()


def _take_lock(descriptor: int, wait: bool) -> bool:
    # Not `FileLock`, which adds an audit hook that slows the whole process.
    from filelock import lock_descriptor  # Slow to import, and most programs write no file.

    try:
        return lock_descriptor(descriptor, blocking=wait)
    except OSError:  # This file system has no locks. Writers go ahead, and remove no other draft.
        return wait


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
