"""Cost models on disk: one SQLite file, which any number of processes may share.

A write adds this process's new samples to whatever is stored, in one transaction. So neither a
crash nor another writer loses a model. A file that cannot be understood is never overwritten.
"""

import json
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

from startile.runtime.base import forks
from startile.runtime.base.errors import FileError
from startile.runtime.devices import Link
from startile.runtime.models.model import WINDOW, ModelKey

T = TypeVar("T")

FORMAT_VERSION = 2
MAX_MODELS = 50_000
"""Past this many, the models that were updated longest ago are dropped."""

_APPLICATION_ID = int.from_bytes(b"STIL")
_BUSY_SECONDS = 5.0
_LEAST, _MOST = 1e-100, 1e100
"""The limits on a size or a sample, so that no product, ratio or logarithm of them overflows."""
_connected = forks.lock()
_KEY = "codelet, implementation, version, device, dtypes, unit"
_MARKS = ", ".join("?" * len(ModelKey._fields))
_SCHEMA = (
    f"""CREATE TABLE models (
        codelet TEXT, implementation TEXT, version TEXT, device TEXT, dtypes TEXT, unit TEXT,
        footprint TEXT, description TEXT, size REAL, samples TEXT, count INTEGER, updated REAL,
        PRIMARY KEY ({_KEY}, footprint))""",
    "CREATE INDEX by_age ON models (updated)",
    "CREATE TABLE links (device TEXT PRIMARY KEY, latency_seconds REAL, bytes_per_second REAL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_SELECT = f"SELECT {_KEY}, footprint, description, size, samples, count FROM models"


class StoredModel(NamedTuple):
    key: ModelKey
    footprint: str
    description: str
    size: float
    samples: list[float]
    runs: int

    @property
    def value(self) -> float:
        """The model's prediction, in the unit that its key names."""
        return median(self.samples) * self.size


class Store:
    """The file of cost models. Every method raises `FileError` when the file cannot be used."""

    def __init__(self, home: Path) -> None:
        self.path = home / "models.sqlite"

    def read(self, key: ModelKey | None = None) -> list[StoredModel]:
        """The models under `key`, or all of them, least recently updated first."""
        return self._patiently("read", lambda: self._read(key))

    def add(self, news: Sequence[StoredModel]) -> None:
        """Append each model's samples, and add its runs, to what is stored."""
        self._patiently("write", lambda: self._add(news))

    def snapshot(self) -> "Store":
        """A copy of the store as it is now, which one thread at a time may read. Copying the file
        is much quicker than parsing all its models."""
        copy = sqlite3.connect(":memory:", check_same_thread=False)
        snapshot = _Snapshot(self.path.parent, copy)
        self._patiently("read", lambda: self._look(lambda database: database.backup(copy)))
        return snapshot

    def read_links(self) -> dict[str, Link]:
        """The measured links, by device model."""
        query = "SELECT device, latency_seconds, bytes_per_second FROM links"
        return self._patiently(
            "read", lambda: {device: Link(*link) for device, *link in self._rows(query, ())}
        )

    def set_links(self, links: Mapping[str, Link]) -> None:
        rows = [(name, one.latency_seconds, one.bytes_per_second) for name, one in links.items()]
        self._change([("INSERT OR REPLACE INTO links VALUES (?, ?, ?)", row) for row in rows])

    def remove(self, codelet: str | None) -> int:
        """Forget one codelet's models, or all the models and links. Returns how many there were."""
        if codelet is not None:
            return self._change([("DELETE FROM models WHERE codelet = ?", (codelet,))])
        return self._change([("DELETE FROM models", ()), ("DELETE FROM links", ())])

    def _read(self, key: ModelKey | None) -> list[StoredModel]:
        where = f"WHERE ({_KEY}) = ({_MARKS})" if key else ""
        return [*map(_parse, self._rows(f"{_SELECT} {where} ORDER BY updated", key or ()))]

    def _rows(self, query: str, values: Sequence[Any]) -> list[Any]:
        return self._look(lambda database: database.execute(query, values).fetchall()) or []

    def _look(self, inside: Callable[[sqlite3.Connection], T]) -> T | None:
        """Call `inside` in one read transaction. Return None if nothing has ever been stored."""
        if not self.path.exists():
            return None
        with self._connect() as database:
            database.execute("BEGIN")
            return inside(database) if _has_tables(database) else None

    def _change(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> int:
        def attempt() -> int:
            with self._writing() as database:
                return sum(database.execute(*statement).rowcount for statement in statements)

        return self._patiently("write", attempt)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """One write transaction, which first creates the tables if the file is new."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connect() as database:
            database.execute("BEGIN IMMEDIATE")
            if not _has_tables(database):
                for statement in _SCHEMA:
                    database.execute(statement)
            yield database
            database.execute("COMMIT")

    def _add(self, news: Sequence[StoredModel]) -> None:
        with self._writing() as database:
            for new in news:
                if _is_in_range(new.size, new.samples):
                    _merge(database, new)
            database.execute(
                "DELETE FROM models WHERE rowid IN "
                "(SELECT rowid FROM models ORDER BY updated DESC LIMIT -1 OFFSET ?)",
                (MAX_MODELS,),
            )

    def _connect(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self.path, timeout=0.25, isolation_level=None))

    def _patiently(self, action: str, attempt: Callable[[], T]) -> T:
        """Wait for another process's lock in short turns, since Ctrl-C cannot reach into one."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                with _connected:
                    return attempt()
            except (sqlite3.Error, OSError, ValueError, TypeError, RecursionError) as error:
                busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    message = f"cannot {action} the cost models in {self.path}: {error}"
                    raise FileError(f"{message}. Move that file, or set STARTILE_HOME") from error


class _Snapshot(Store):
    def __init__(self, home: Path, copy: sqlite3.Connection) -> None:
        super().__init__(home)
        self._copy = copy
        weakref.finalize(self, copy.close).atexit = False

    def _look(self, inside: Callable[[sqlite3.Connection], T]) -> T | None:
        return inside(self._copy) if _has_tables(self._copy) else None


def _has_tables(database: sqlite3.Connection) -> bool:
    """Whether the file has its tables yet. Raises `ValueError` if they are of another format."""
    if database.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,):
        return False
    if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
        raise ValueError("it is another program's database")
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}; this Startile reads {FORMAT_VERSION}")
    return True


def _merge(database: sqlite3.Connection, new: StoredModel) -> None:
    key = (*new.key, new.footprint)
    query = f"{_SELECT} WHERE ({_KEY}, footprint) = ({_MARKS}, ?)"
    samples, count = new.samples, new.runs
    for old in map(_parse, database.execute(query, key).fetchall()):
        samples, count = old.samples + samples, old.runs + count
    database.execute(
        f"INSERT OR REPLACE INTO models VALUES ({_MARKS}, ?, ?, ?, ?, ?, ?)",
        (*key, new.description, new.size, json.dumps(samples[-WINDOW:]), count, time.time()),
    )


def _is_in_range(size: float, samples: list[float]) -> bool:
    return bool(samples) and all(_LEAST < number < _MOST for number in (size, *samples))


def _parse(row: tuple[Any, ...]) -> StoredModel:
    """Make a model of a row, checking each type, since SQLite lets a column hold any value."""
    *key, footprint, description, size, text, count = row
    samples = json.loads(text)
    if (
        {*map(type, (*key, footprint, description))} != {str}
        or type(samples) is not list
        or type(count) is not int
        or not 0 <= count < 1 << 62
        or not _is_in_range(size, samples)
    ):
        raise ValueError(f"the model of footprint {footprint!r:.40} is damaged")
    return StoredModel(ModelKey(*key), footprint, description, size, samples, count)
