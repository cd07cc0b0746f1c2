"""The life of a runtime's threads: saving models and the trace, watching for stalls, and ending.

A runtime ends when it is closed, when it is garbage collected, or when the process exits. In each
case its submitted tasks finish first, unless Ctrl-C is the reason. It does not survive a fork.
"""

import atexit
import os
import sys
import threading
import warnings
from contextlib import suppress
from queue import Empty, SimpleQueue

from startile.runtime.base.errors import StartileWarning, StateError, TaskError
from startile.runtime.base.failure import Failure
from startile.runtime.base.heap import Trimmer
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.watchdog import Watchdog
from startile.runtime.models import Models

_SAVE_SECONDS = 1.0
_LAST = -(1 << 30)
"""The priority that makes a finalizer of `multiprocessing` run after the others."""
_open: set["Lifetime"] = set()
_has_finalizer = False


class Lifetime:
    def __init__(self, engine: Engine, models: Models, watchdog_seconds: float | None) -> None:
        self._engine, self._models, self._failures = engine, models, engine.core.failures.unraised
        self._watchdog = None if watchdog_seconds is None else Watchdog(engine, watchdog_seconds)
        self._requests: SimpleQueue[str] = SimpleQueue()
        self._background = threading.Thread(
            target=self._run_background, name="startile keeper", daemon=True
        )
        self._background.start()
        _open.add(self)
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            self._close_when_child_exits()
            util.register_after_fork(self, Lifetime._close_when_child_exits)

    def close(self) -> list[Failure]:
        """End the threads, and return the failures that nobody has seen."""
        engine = self._engine
        engine.check_outside_codelet()
        if self not in _open:
            return []
        try:
            while engine.refusal is None:
                with suppress(TaskError):  # Another thread cancelled: the results must still come.
                    callbacks = engine.callbacks.count
                    engine.callbacks.wait()
                    engine.wait_for_all()
                    engine.atomically(lambda: None)  # The step that woke this thread has ended.
                    if callbacks == engine.callbacks.count:  # Otherwise they may submit more.
                        break
        except StateError as error:
            if engine.refusal is not None:  # The engine broke, and `close` is to say so.
                engine.refusal.seen = False
            elif error.__cause__ is None:  # The thread holds data that tasks wait for.
                raise
            else:  # A device cannot give its data back. Close all the same.
                self._failures.append(Failure(str(error), error.__cause__, error_type=StateError))
        engine.stop()
        engine.join()
        if threading.current_thread() is self._background:
            self._models.save()
        else:
            self._requests.put("stop")
            self._background.join()
        _open.discard(self)
        engine.recorder.close()
        return [failure for failure in self._failures if not failure.seen]

    def abandon(self) -> None:
        """Close the runtime, which has become garbage. Any thread may find that out, so the work is
        left to the background thread."""
        self._requests.put("close")

    def close_unattended(self) -> None:
        for failure in self.close()[:10]:
            failure.seen = True
            warnings.warn(
                f"nothing waited for this: {failure.message}", StartileWarning, stacklevel=1
            )

    def _close_when_child_exits(self) -> None:
        """A forked child of `multiprocessing` skips `atexit`, and runs only its own finalizers.
        Starting the child clears those, after it has imported the main module."""
        from multiprocessing import parent_process, util

        global _has_finalizer
        if parent_process() is not None and self in _open and not _has_finalizer:
            _has_finalizer = True
            util.Finalize(None, _close_all_after_threads, exitpriority=_LAST)

    def _run_background(self) -> None:
        request, watchdog, trimmer = None, self._watchdog, Trimmer()
        period = _SAVE_SECONDS if watchdog is None else min(_SAVE_SECONDS, watchdog.seconds / 4)
        while request is None:
            with suppress(Empty):
                request = self._requests.get(timeout=max(period, 0.01))
            trimmer.look(self._engine.core.progress)
            with suppress(Warning):  # Under `-W error` a warning must not end this thread.
                self._engine.recorder.flush()
                self._models.save()
                if watchdog is not None:
                    watchdog.look()
        trimmer.close()
        if request == "close":
            self.close_unattended()


@atexit.register
def close_all() -> None:
    reason = sys.exception() or getattr(sys, "last_value", None)
    for lifetime in list(_open):
        if isinstance(reason, KeyboardInterrupt):
            lifetime._engine.cancel()
        with suppress(StateError):  # The program ended inside an acquire block.
            lifetime.close_unattended()


def _close_all_after_threads() -> None:
    """The program's other threads may still submit. So they end first, as at an ordinary exit."""
    threading._shutdown()  # type: ignore[attr-defined]
    close_all()


def _disown_all() -> None:
    global _has_finalizer
    _has_finalizer = False
    while _open:
        _open.pop()._engine.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
