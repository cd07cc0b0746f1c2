"""The thread on which users' callbacks run, in turn, so that none holds up a worker or the core."""

import threading
from collections.abc import Callable
from queue import Queue


class Callbacks:
    def __init__(self) -> None:
        self._waiting: Queue[Callable[[], object] | None] = Queue()
        self._thread: threading.Thread | None = None
        """It starts with the first callback."""
        self.count = 0
        """How many it has been given."""

    def put(self, callback: Callable[[], object]) -> None:
        """No two threads may call this at once."""
        self.count += 1
        self._waiting.put(callback)
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, name="startile callbacks", daemon=True
            )
            self._thread.start()

    def wait(self) -> None:
        """Wait until none is left, unless the caller is one."""
        if self._thread is not threading.current_thread():
            self._waiting.join()

    def close(self) -> None:
        if (thread := self._thread) is not None:
            self._waiting.put(None)
            if thread is not threading.current_thread():
                thread.join()

    def _run(self) -> None:
        while (callback := self._waiting.get()) is not None:
            call_and_log(callback)
            del callback  # It would keep its task's result alive.
            self._waiting.task_done()


def call_and_log(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException as error:
        if (
            isinstance(error, KeyboardInterrupt)
            and threading.current_thread() is threading.main_thread()
        ):
            raise
        import logging  # Slow to import.

        logging.getLogger("startile").exception("a task's callback raised")
