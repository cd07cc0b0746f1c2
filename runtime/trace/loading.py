"""Reading a stored trace. A file that passes the checks here is safe for every method of
`Trace`."""

import functools
import gzip
import io
import itertools
import json
import mmap
import operator
import re
import zlib
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from startile.runtime.base.errors import FileError
from startile.runtime.trace.chrome import (
    CATEGORIES,
    DECORATIONS,
    FORMAT_VERSION,
    TAIL,
    Header,
    Running,
)
from startile.runtime.trace.contents import Contents, Run
from startile.runtime.trace.records import (
    AcquireRecord,
    RegionRecord,
    TaskRecord,
    TransferRecord,
    link_name,
)
from startile.runtime.trace.totals import Traffic, count_transfer, totals_of

MOST_BYTES = 4 << 30

Text = bytes | bytearray | mmap.mmap

_NOT_SUMMARISED = ("regions", "tag", "group", "notes", "error")
_MOST_WORKERS = 1 << 20
_BLOCK_CHARACTERS = 1 << 20
_STILL_STREAMING = re.compile(
    rb'\{"otherData":\{"startile":\{"format_version":\d+,"streaming":true'
)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class _Brief(TaskRecord, frozen=True, rename={name: f"-{name}" for name in _NOT_SUMMARISED}):
    """A task's record without the fields that a summary does not use. They are renamed to keys that
    no file has, so they are not read."""

    regions: tuple[RegionRecord, ...] = ()
    tag: str | None = None
    group: int | str | None = None
    notes: Any = None
    error: str | None = None


@functools.cache
def _document_type(task_type: type) -> type:
    def event(category: str, *fields: tuple[str, type]) -> type:
        return msgspec.defstruct(category, fields, tag_field="cat", tag=category, gc=False)

    types = {category: type_ for type_, category in CATEGORIES.items()}
    types |= {"task": task_type, "run": Run, "running": Running}
    events = [event(category, ("args", type_)) for category, type_ in types.items()]
    any_event: Any = functools.reduce(operator.or_, [*events, *map(event, DECORATIONS)])
    other = msgspec.defstruct("OtherData", [("startile", Header)])
    return msgspec.defstruct("Trace", [("otherData", other), ("traceEvents", list[any_event])])


class _Front(Struct):
    """The fields that every version of the format has."""

    otherData: dict[str, Any]


def read(path: Path, for_summary: bool = False) -> Contents:
    """Read a stored trace. With `for_summary`, skip the fields that a summary does not use."""
    text = _text(path)
    if _STILL_STREAMING.match(text):
        text = _mended(text)
    try:
        document = _decode(text, _document_type(_Brief if for_summary else TaskRecord))
    except msgspec.ValidationError as error:
        _check_version(path, _version(path, text))
        raise FileError(f"{path} is a damaged trace: {error}") from None
    except (ValueError, RecursionError) as error:
        raise _not_json(path, error) from None
    del text
    header: Header = document.otherData.startile
    _check_version(path, header.format_version)
    run, records, running = header.run, [], Running(())
    for event in document.traceEvents:
        if type(value := getattr(event, "args", None)) is Run:
            run = value
        elif type(value) is Running:
            running = value
        elif value is not None:
            records.append(value)
    links = {link_name(t.source, t.destination): t for t in header.links or ()}
    contents = Contents(
        run, records, dict(header.totals or ()), links, not header.streaming, running.tasks
    )
    if problem := _flaw(contents) or _flaw(Contents(run, running.tasks, {}, {})):
        raise FileError(f"{path} is a damaged trace: {problem}")
    if header.totals is None:
        _add_up(contents, links)
    return contents


def _add_up(contents: Contents, links: dict[str, Traffic]) -> None:
    contents.totals.update(totals_of(contents.of_type(TaskRecord)))
    for transfer in contents.of_type(TransferRecord):
        count_transfer(links, transfer)


def _text(path: Path) -> Text:
    """The file's JSON as UTF-8, which is all that msgspec reads."""
    try:
        with path.open("rb") as file:
            nbytes, is_packed = path.stat().st_size, file.peek(2)[:2] == b"\x1f\x8b"
            _check_size(path, nbytes)
            content = gzip.GzipFile(fileobj=file) if is_packed else file
            encoding = json.detect_encoding(start := content.peek(4))
            if start.decode(encoding, "replace").lstrip()[:1] not in ("{", ""):
                raise FileError(f"{path} is not a Startile trace")
            if nbytes and not is_packed and encoding == "utf-8":
                # A copy would cost as much as parsing it.
                return mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)
            # A crash may have cut a stream in the middle of a character.
            with io.TextIOWrapper(content, encoding, "surrogateescape", newline="") as decoded:
                return _read_all(path, decoded)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise FileError(f"{path} is truncated or damaged: {error}") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


def _read_all(path: Path, file: io.TextIOBase) -> bytearray:
    text = bytearray()
    while block := file.read(_BLOCK_CHARACTERS):
        text += block.encode(errors="surrogateescape")
        _check_size(path, len(text))
    return text


def _check_size(path: Path, nbytes: int) -> None:
    if nbytes > MOST_BYTES:
        raise FileError(f"{path} is too large: a trace may have up to {MOST_BYTES >> 30} GiB")


def _mended(text: Text) -> bytes:
    """The text of an open stream as whole JSON, without a last line that is only partly written."""
    if (start := text.rfind(b"\n,")) < 0:
        return bytes(text)
    last_line = text[start:].rstrip()
    try:
        json.loads(b'{"":[0' + last_line)
    except (ValueError, RecursionError):
        last_line = TAIL
    return b"".join([memoryview(text)[:start], last_line])


def _decode(text: Text, type_: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=type_)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        if not _SURROGATE.search(text):
            raise
    # Only the standard library's slower parser takes a lone surrogate.
    return msgspec.convert(json.loads(bytes(text), parse_constant=_refuse), type_)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no number")


def _version(path: Path, text: Text) -> Any:
    try:
        return _decode(text, _Front).otherData["startile"]["format_version"]
    except (msgspec.ValidationError, KeyError, TypeError):
        raise FileError(f"{path} is not a Startile trace") from None
    except (ValueError, RecursionError) as error:
        raise _not_json(path, error) from None


def _not_json(path: Path, error: Exception) -> FileError:
    return FileError(f"{path} is truncated, or is not JSON: {error}")


def _check_version(path: Path, version: Any) -> None:
    if type(version) is int and version != FORMAT_VERSION:
        raise FileError(
            f"{path} has trace format version {version}, and this Startile reads "
            f"{FORMAT_VERSION}: upgrade Startile"
        )


def _flaw(contents: Contents) -> str | None:
    """What is wrong with the contents, if anything, beyond what their types have checked."""
    if sum(device.workers for device in contents.run.devices) > _MOST_WORKERS:
        return f"it has over {_MOST_WORKERS:,} workers"
    if any(
        itertools.starmap(operator.gt, map(operator.attrgetter("start", "end"), contents.records))
    ):
        return "a record ends before its start"
    tasks, acquires = contents.of_type(TaskRecord), contents.of_type(AcquireRecord)
    ids = {task.id for task in tasks}
    if len(ids) < len(tasks) or min(ids, default=0) < 0 or any(one.id >= 0 for one in acquires):
        return "its ids repeat, or have the wrong sign"
    if unknown := {task.worker for task in tasks} - {None, *contents.workers}:
        return f"none of its devices has the worker {unknown.pop()!r}"
    return None
