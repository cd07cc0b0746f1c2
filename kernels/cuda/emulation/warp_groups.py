"""The warp groups of an emulated block. Each runs until it must wait, and then the next one does.

With more than one, each has a thread of its own, but only one of those runs at a time. So a run is
the same every time, and a block in which all must wait is found at once.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np


class KernelFault(RuntimeError):
    """An emulated kernel did something whose outcome a GPU does not define."""


class _Running(threading.local):
    block: int
    group: int
    threads: np.ndarray
    """The number in the block of each of the group's threads."""
    groups: "WarpGroups"
    shared: Any
    """The block's `hazards.SharedMemory`."""
    asynchrony: Any
    """The block's `asynchrony.Asynchrony`."""
    resolved: Callable[..., Any]
    """Gives a tensor that has an address the memory at that address."""


running = _Running()
"""The warp group that this thread is emulating."""


class _Abandoned(BaseException):
    """Ends a group, since another has raised."""


class WarpGroups:
    def __init__(self, count: int) -> None:
        self.count = count
        self._turns = [threading.Semaphore(0) for _ in range(count)] if count > 1 else []
        self._waiting: dict[int, tuple[Callable[[], bool], bool]] = dict.fromkeys(
            range(1, count), (lambda: True, False)
        )
        """By group, longest first: what it waits for, and whether it would give up."""
        self._error: BaseException | None = None
        self._votes: list[bool] = []

    def run(self, function: Callable[[int], None]) -> None:
        """Call the function for each group, with its number."""
        if self.count == 1:
            function(0)
            return
        others = [
            threading.Thread(target=self._run, args=(function, n), name="startile emulator")
            for n in range(1, self.count)
        ]
        for thread in others:
            thread.start()
        self._turns[0].release()
        self._run(function, 0)
        for thread in others:
            thread.join()
        if self._error is not None:
            raise self._error

    def wait(self, is_over: Callable[[], bool], what: str, may_give_up: bool = False) -> bool:
        """Let the other groups run until `is_over`. Returns False if this one gave up, since none
        could run."""
        if not is_over() and self.count > 1:
            self._waiting[running.group] = is_over, may_give_up
            self._pass_on()
            self._take_turn(running.group)
        if not (is_over() or may_give_up):
            raise KernelFault(f"a deadlock: warp group {running.group} waits for ever at {what}")
        return is_over()

    def barrier(self, vote: bool, when_all_are_there: Callable[[], None]) -> bool:
        """Wait for all the groups. Returns whether any voted for it."""
        (votes := self._votes).append(vote)
        if len(votes) == self.count:
            self._votes = []
            when_all_are_there()
        self.wait(lambda: len(votes) == self.count, "a barrier")
        return any(votes)

    def _run(self, function: Callable[[int], None], group: int) -> None:
        try:
            self._take_turn(group)
            function(group)
        except BaseException as error:
            self._error = self._error or error
        self._pass_on()

    def _take_turn(self, group: int) -> None:
        self._turns[group].acquire()
        if self._error is not None:
            raise _Abandoned

    def _pass_on(self) -> None:
        """To a group that can go on, else to one that gives up, else to one that then raises."""
        if waiting := self._waiting:
            group = max(waiting, key=lambda n: (waiting[n][0](), waiting[n][1]))
            del waiting[group]
            self._turns[group].release()
