"""What runs in a worker process: the Dask tasks, and one *agent* for each runtime that uses it.

An agent is a thread engine on the worker's devices, which runs each task where the client planned
it. The Dask tasks are pure: a batch copies what it will write, and returns new values.
"""

import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import cloudpickle
import dask
import numpy as np
from distributed import get_worker, secede
from distributed.metrics import time as dask_time
from distributed.system import MEMORY_LIMIT
from distributed.utils import sync

from startile.runtime.base.errors import StateError
from startile.runtime.base.failure import Failure
from startile.runtime.base.home import default_home
from startile.runtime.cluster.handover import Handover
from startile.runtime.cluster.program import (
    Arrival,
    BatchResult,
    Bundle,
    Call,
    Chunk,
    Slot,
    compact,
    view_in,
)
from startile.runtime.cluster.unpacked import Unpacked
from startile.runtime.data.boxes import Box
from startile.runtime.data.root import Root
from startile.runtime.devices import Device
from startile.runtime.devices.device import description
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.settings import parse_devices
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.memory.nodes import Topology
from startile.runtime.memory.transfer import Transfer
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.scheduler.placement import ImmediatePlacement
from startile.runtime.scheduler.policies import Dmdas
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.states import RUNNING

TOPIC = "startile"
"""The topic in the scheduler's event log under which an isolated batch names each step."""
_LEASE_SECONDS = 600.0
"""An agent ends once its client has been silent for so long."""
_CANCELLED = Failure("cancelled")

_agents: dict[str, "Agent"] = {}


class AgentInfo(NamedTuple):
    """What a worker says of itself when its agent starts."""

    devices: list[Device]
    capacity_bytes: int


class Agent:
    """One runtime's thread engine in a worker process."""

    def __init__(self, devices: Sequence[Device], caches: bool) -> None:
        self.devices, self.heard = devices, perf_counter()
        topology = Topology(devices, None, {}) if any(d.link for d in devices) else None
        placement = ImmediatePlacement(devices, Dmdas(), Models(None, frozen=True), topology)
        core = Core(placement, Budget(0, 0), 1 << 62, self._observe)
        cache = default_home() / "kernels" if caches else None
        self.engine = ThreadEngine(core, cache, None, BlasLimit(threads=1))
        self.functions: dict[bytes, Any] = {}
        self.running: dict[int, Unpacked] = {}
        self._batch_of: dict[Root, Unpacked] = {}
        self.cancelled: set[int] = set()
        """Batches that were cancelled before they began."""
        self._turns, self._sharing, self._is_taken = threading.Condition(), 0, False
        self._logging = threading.Lock()
        self._last_arrival: Any = None

    def run(self, call: Call, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Run a batch to its end, and return what `run_batch` does."""
        engine = self.engine
        batch = Unpacked(call, arguments, self.devices[call.device], engine, self.functions)
        try:
            self.running[call.batch] = batch
            self._batch_of |= dict.fromkeys(batch.roots, batch)
            if call.batch in self.cancelled:
                self.cancelled.remove(call.batch)
                _cancel(batch.jobs)
            with self._turn(alone=call.is_isolated):
                if call.is_isolated:
                    self._run_isolated(call, batch.jobs)
                else:
                    engine.atomically(partial(batch.submit, engine.core))
                    engine.wait(batch.jobs)
            batch.write_back()
            held_bytes = self._held_bytes()
        finally:
            self.running.pop(call.batch, None)
            for root in batch.roots:
                self._batch_of.pop(root, None)
            batch.release()
        errors = {i: _pickle_error(error) for i, error in batch.errors().items()}
        engine.core.failures.unraised.clear()
        result = pickle.dumps(
            BatchResult(batch.executions(held_bytes), errors, self._arrivals(), batch.transfers())
        )
        bundles = batch.bundles()
        return (*bundles[0], result) if call.is_inline else (*bundles, (result,))

    def _observe(self, ended: object) -> None:
        if type(ended) is Transfer and (
            batch := self._batch_of.get(ended.destination.directory.root)
        ):
            batch.note(ended)

    def _held_bytes(self) -> int:
        """Bytes in use here: the keys that Dask has in memory, and running batches' buffers."""
        worker = get_worker()
        spilled = getattr(worker.data, "spilled_total", None)
        in_keys: int = worker.state.nbytes - (spilled.memory if spilled else 0)
        return max(0, in_keys) + sum([batch.own_bytes for batch in [*self.running.values()]])

    @contextmanager
    def _turn(self, alone: bool) -> Iterator[None]:
        """Wait until a batch may run. An isolated batch runs `alone` in the process, so that it
        cannot be blamed for another batch's task."""
        with self._turns:
            self._turns.wait_for(lambda: not self._is_taken)
            self._is_taken = alone
            self._turns.wait_for(lambda: not (alone and self._sharing))
            self._sharing += 1
        try:
            yield
        finally:
            with self._turns:
                self._sharing, self._is_taken = self._sharing - 1, self._is_taken and not alone
                self._turns.notify_all()

    def _run_isolated(self, call: Call, jobs: list[TaskJob]) -> None:
        """Run one task at a time, and log each on the scheduler first. If the process dies, the log
        shows which task killed it."""
        worker = get_worker()

        def announce(step: int | None) -> None:
            message = {"session": call.session, "batch": call.batch, "step": step}
            sync(worker.loop, worker.scheduler.log_event, topic=TOPIC, msg=message)

        for step, job in enumerate(jobs):
            announce(step)
            self.engine.submit(job)
            self.engine.wait([job])
        announce(None)

    def _arrivals(self) -> list[Arrival]:
        """The transfers that Dask has logged since the last call, timed by `perf_counter`."""
        worker, found = get_worker(), []
        shift = perf_counter() - dask_time() - worker.scheduler_delay
        with self._logging:
            log = list(worker.transfer_incoming_log)
            for entry in reversed(log):
                if entry is self._last_arrival:
                    break
                times = entry["start"] + shift, entry["stop"] + shift
                ours = filter(_is_extract, entry["keys"])
                found += [Arrival(name, *times, entry["total"]) for name in ours]
            self._last_arrival = log[-1] if log else None
        return found


# Dask tasks


def run_batch(call: Call, *arguments: Any) -> tuple[Any, ...]:
    """Return the bundles of outputs, and then a bundle that holds a pickled `BatchResult`.

    An inline batch returns one bundle: its outputs, followed by that result.
    """
    if (agent := _agents.get(call.session)) is None:
        raise StateError("this worker has ended its part in the runtime")
    secede()  # The agent has the threads. Dask's stay free to make extracts for other workers.
    return agent.run(call, arguments)


def extract(parts: list[tuple[Slot, Box]], *arguments: Any) -> Bundle:
    """Make an extract: a compact copy of just those boxes that another process needs."""
    values = (slot.take(arguments, box) for slot, box in parts)
    return tuple([(compact(elements), spoiled) for elements, spoiled in values])


def gather_chunk(chunk: Chunk, parts: list[tuple[Slot, Box]], *arguments: Any) -> np.ndarray:
    """Assemble one chunk of a `dask.array` from parts of versions."""
    buffer, layout = chunk
    elements = buffer.assemble([(box, slot.take(arguments, box)) for slot, box in parts])
    view = view_in(elements, buffer.box, buffer.frame, layout)[1].view(buffer.dtype)
    is_ours = len(parts) > 1 and view.size == elements.size
    return view if is_ours and view.flags.c_contiguous else view.copy()


def without_lineage(function: Callable[..., Any], given: bytes, names: bytes) -> Any:
    """Call a function on keys that this worker has, without depending on them.

    So the task has no ancestors for the scheduler to keep or to run again. The names are pickled,
    or Dask would take them for dependencies.
    """
    values = [get_worker().data.get(name) for name in pickle.loads(names)]
    if any(value is None for value in values):
        raise StateError(
            "this result of a Startile runtime was lost with the worker that held it: "
            "compute it again"
        )
    return function(*pickle.loads(given), (), *values)


def only(literal: Any, value: Any) -> Any:
    return value


# Calls on the worker's event loop


def start_agent(
    worker: Any, session: str, handover: Handover, devices: bytes, caches: bool
) -> AgentInfo:
    """Start an agent on this worker for a runtime."""
    own = os.environ.get("STARTILE_DEVICES", "").replace(",", " ").split()
    agent = _agents[session] = Agent(
        parse_devices(worker.state.nthreads, [*own, *pickle.loads(devices)]), caches
    )
    worker.plugins[f"startile-{session}"] = handover
    worker.loop.call_later(_LEASE_SECONDS, _check_lease, worker, session)
    spills_at = dask.config.get("distributed.worker.memory.target") or 0.6
    limit = worker.memory_manager.memory_limit or MEMORY_LIMIT
    return AgentInfo([*map(description, agent.devices)], int(limit * spills_at / 3))


def clock(worker: Any, session: str) -> float:
    """Return this worker's `perf_counter`, and renew its agent's lease."""
    _agents[session].heard = perf_counter()
    return perf_counter()


def misfit(worker: Any, chunks: list[tuple[Any, Slot]]) -> str | None:
    """Say how a chunk differs from the shape and dtype that its `dask.array` declares, if one does.
    Chunks that are spilled to disk are not checked."""
    in_memory = getattr(worker.data, "fast", worker.data)
    for name, slot in chunks:
        try:
            if name in in_memory:
                slot.take([in_memory[name]], tuple([(low, low) for low, _ in slot.box]))
        except (ValueError, TypeError) as error:
            return str(error)
    return None


def cancel(worker: Any, session: str, batches: list[int]) -> None:
    """Skip the tasks of these batches that have not started."""
    agent = _agents[session]
    agent.cancelled.update(batches)
    for number in batches:
        if (batch := agent.running.get(number)) is not None:
            agent.cancelled.discard(number)
            agent.engine.atomically(partial(_cancel, batch.jobs))


def close_agent(worker: Any, session: str) -> None:
    """End a runtime's agent on this worker."""
    if (agent := _agents.pop(session, None)) is not None:
        if (handover := worker.plugins.get(name := f"startile-{session}")) is not None:
            worker.loop.add_callback(handover.uninstall_after_results, worker, name)
        agent.engine.stop()
        if agent.running:  # The event loop must not wait for a task.
            threading.Thread(target=agent.engine.join, daemon=True).start()
        else:
            agent.engine.join()


def _check_lease(worker: Any, session: str) -> None:
    if (agent := _agents.get(session)) and perf_counter() - agent.heard < _LEASE_SECONDS:
        worker.loop.call_later(_LEASE_SECONDS, _check_lease, worker, session)
    else:
        close_agent(worker, session)


def _cancel(jobs: list[TaskJob]) -> None:
    for job in jobs:
        if job.state is not RUNNING and not job.end:
            job.failure = job.failure or _CANCELLED


def _is_extract(key: Any) -> bool:
    return isinstance(key, tuple) and key[0] == "startile-extract"


def _pickle_error(error: BaseException) -> bytes:
    """The error if it can travel, its description in case it cannot, and its traceback as text."""
    data = None
    with suppress(Exception):
        data = cloudpickle.dumps(error)
    return pickle.dumps((data, describe(error), "".join(traceback.format_tb(error.__traceback__))))
