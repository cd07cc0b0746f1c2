"""What a `Runtime` shares with its handles and captured graphs. Users never see it."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from startile.runtime import reads
from startile.runtime.base.errors import ArgumentError, StateError
from startile.runtime.base.modes import READ, READ_WRITE, Mode
from startile.runtime.data.overlap import Registrations
from startile.runtime.data.root import Root, View
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.settings import Settings
from startile.runtime.memory.needs import Needs
from startile.runtime.recording import Recording

if TYPE_CHECKING:
    from startile.runtime.cluster.engine import ClusterEngine

labels: ContextVar[Mapping["RuntimeState", str]] = ContextVar("labels", default={})  # noqa: B039
"""For each runtime, the text of this thread's innermost `label` block."""


class RuntimeState:
    """The engine's threads end when nothing refers to this any more."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine = settings, engine
        self.topology, self.moves_data = engine.core.topology, settings.moves_data
        self.cluster = cast("ClusterEngine", engine) if settings.cluster else None
        self.recordings: dict[int, Recording] = {}
        """By thread, for those that are inside `capture`."""
        self.registrations = Registrations()
        self.on_gpus: weakref.WeakSet[Root] = weakref.WeakSet()
        """The registered arrays that are in a GPU's memory."""
        self.is_watched = False
        """Whether any data has had a `Watch`. Until then, there is no need to note writes."""

    def label(self) -> str | None:
        return labels.get().get(self)

    def recording(self) -> Recording | None:
        """What this thread's `capture` block has recorded so far, if it is in one."""
        return self.recordings.get(get_ident()) if self.recordings else None

    def check_may_wait(self) -> None:
        self.engine.check_usable()
        if self.recordings and self.recording() is not None:
            raise StateError("nothing runs inside capture(), so there is nothing to wait for")

    def new_root(self, shape: tuple[int, ...], dtype: Any, initial: Any = None) -> Root:
        return Root(next(self.engine.root_ids), shape, dtype, initial=initial)

    @contextmanager
    def borrow(self, view: View, mode: Mode) -> Iterator[np.ndarray]:
        self.check_may_wait()
        if mode.reads and not self.settings.compute:
            raise StateError("this runtime has compute=False, so there are no values to read")
        # What the block leaves unwritten, as when it raises, must keep its value.
        needs = Needs.of([view], [READ_WRITE if mode.writes else READ], self.topology)
        if needs and self.topology and (reason := needs.misfit(self.topology.host)):
            raise ArgumentError(f"this acquire {reason}: acquire it in parts, or read() it")
        if mode.writes:
            view.note_write()
        with (
            reads.acquiring(view, mode) as is_first_write,
            self.engine.borrow([view], [mode], self.label(), needs) as job,
        ):
            job.must_finish = is_first_write
            if job.data_request:
                yield job.data_request.arrays()[0]
                job.data_request.drop_mapped_pages()
            else:
                yield view.ndarray(mode) if job.array is None else job.array

    def wait_for(self, view: View) -> None:
        self.check_may_wait()
        needs = Needs.of([view], [READ], self.topology)
        self.engine.wait_for_data(view, self.label(), None if view.root.owned else needs)

    def release(self, root: Root) -> None:
        if self.engine.refusal is None:
            self.engine.release(root)
