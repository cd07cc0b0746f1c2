"""The cost models of one runtime: read from the store when first needed, and saved as they learn.

Trouble with the store costs a warning and never a task.
"""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from startile.runtime.base.errors import FileError, StartileWarning
from startile.runtime.devices import Link
from startile.runtime.models.model import Model, ModelKey, Regression
from startile.runtime.models.store import Store, StoredModel

T = TypeVar("T")

_IN_MEMORY = 1 << 14
"""The most models that are kept in memory. Those that were used longest ago are forgotten first."""
_LOADED_FOR_A_KEY = 4096


class Models:
    def __init__(self, store: Store | None, frozen: bool = False) -> None:
        """If `frozen`, the models stay as they are stored now, and learn nothing."""
        self._store, self.frozen = store, frozen
        self._models: OrderedDict[tuple[ModelKey, str], Model] = OrderedDict()
        self._regressions: WeakValueDictionary[ModelKey, Regression] = WeakValueDictionary()
        """A regression lives as long as one of its models does. After that it is loaded again."""
        self.unsaved: set[Model] = set()
        """The models that have samples not yet stored. Code that gives a model a sample adds it
        here."""
        self._lookup = threading.Lock()
        self._warned = False
        if frozen:
            self._store = self._read(Store.snapshot)

    def links(self) -> dict[str, Link]:
        """The measured links, by device model."""
        return self._read(Store.read_links) or {}

    def get(self, key: ModelKey, footprint: str, description: str) -> Model:
        with self._lookup:
            regression, models = self._regressions.get(key) or self._load(key), self._models
            name = key, footprint
            model = models.pop(name, None) or Model(key, footprint, description, regression)
            model.frozen, models[name] = self.frozen, model
            while len(models) > _IN_MEMORY:
                models.popitem(last=False)
            return model

    def save(self) -> None:
        """Store the samples that are new since the last call. One thread calls this at a time."""
        news = []
        for _ in range(len(self.unsaved)):
            model = self.unsaved.pop()
            count = model.count
            if new := count - model.stored_count:
                model.stored_count = count
                samples = list(model.samples)[-new:]
                identity = model.key, model.footprint, model.description
                news.append(StoredModel(*identity, model.size, samples, new))
        if news and self._store is not None and not self.frozen:
            try:
                self._store.add(news)
            except FileError as error:
                self._warn(error)

    def _load(self, key: ModelKey) -> Regression:
        regression = Regression()
        stored = self._read(lambda store: store.read(key)) or []
        for row in stored[-_LOADED_FOR_A_KEY:]:
            model = Model(key, row.footprint, row.description, regression)
            model.restore(row.size, row.samples, row.runs)
            self._models[key, row.footprint] = model
        self._regressions[key] = regression
        return regression

    def _read(self, query: Callable[[Store], T]) -> T | None:
        try:
            return query(self._store) if self._store else None
        except FileError as error:
            self._store = None
            self._warn(error)
            return None

    def _warn(self, error: FileError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{error}. Meanwhile, timings stay in memory.", StartileWarning, stacklevel=1
            )
