"""Which runtime and label a call from JAX uses.

XLA runs a call on any thread, perhaps after the jitted function has returned, and keeps it for
later. So a traced call holds no runtime: it looks for one each time it runs.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from startile._ops.sites import Site
from startile.runtime import Runtime, StartileError, block_of, get_runtime, label_of, settle


@dataclass(frozen=True, slots=True)
class Origin:
    """The thread that traced a call, and the label that was then in force."""

    thread: int
    label: str | None

    @classmethod
    def here(cls) -> Self:
        return cls(threading.get_ident(), label_of(get_runtime()))

    def run(self, work: Callable[[Site], Any], forward_sites: ArrayLike = ()) -> Any:
        """Call `work` with its site, under the site's label. A backward pass gives the numbers
        that its forward pass saved, and runs at that site if it is still open."""
        while True:
            site = self._site(forward_sites)
            try:
                with site.labelling():
                    return work(site)
            except BaseException as error:
                _wait_for_tasks(site.runtime)
                # A program may leave its block while a call that it never waited for is running.
                was_closed = isinstance(error, StartileError) and site.runtime.closed
                if not was_closed or site == self._site(forward_sites):
                    raise

    def _site(self, forward_sites: ArrayLike) -> Site:
        numbers = np.asarray(forward_sites)
        if numbers.size and (site := Site.find(numbers.item(0))):
            return site
        here = threading.get_ident()
        block = None if here == self.thread else block_of(here) or block_of(self.thread)
        return Site(block or get_runtime(), self.label)


def _wait_for_tasks(runtime: Runtime) -> None:
    """A call that fails may leave tasks running, on buffers that XLA is about to free."""
    with suppress(StartileError):
        settle(runtime)
    if runtime.closed:
        runtime.close()  # Another thread may have begun closing, and not yet joined the workers.
