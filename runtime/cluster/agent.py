"""What runs in a worker process: the Dask tasks, and one *agent* for each runtime that uses it.

An agent is a thread engine on the worker's devices, which runs each task where the client planned
it. The Dask tasks are pure: a batch copies what it will write, and returns new values.
"""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed import get_worker, secede
from distributed.metrics import time as dask_time
from distributed.system import MEMORY_LIMIT
from distributed.utils import sync

from startile.runtime.base.errors import StateError
from startile.runtime.base.home import default_home
from startile.runtime.cluster.admission import Admission
from startile.runtime.cluster.exchange import OPERATION, Aborted, Exchange, PeerLost
from startile.runtime.cluster.handover import Handover
from startile.runtime.cluster.part_run import PartRun
from startile.runtime.cluster.program import (
    Arrival,
    BatchResult,
    Bundle,
    Call,
    Chunk,
    PartFailed,
    Program,
    Slot,
    compact,
    view_in,
)
from startile.runtime.cluster.resident import Residents
from startile.runtime.cluster.unpacked import (
    Functions,
    Unpacked,
    inputs_in,
    pickle_error,
    pickle_results,
    skip_unstarted,
    slots_of,
    unpickled,
)
from startile.runtime.data import boxes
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
from startile.runtime.tasks.signature import Signatures

TOPIC = "startile"
"""The topic in the scheduler's event log under which an isolated batch names each step."""
_LEASE_SECONDS = 600.0
"""An agent ends once its client has been silent for so long."""
_REMEMBERED_TEAMS = 256
_TASK_SHARE = 3
"""A task's data may take a third of a worker's `memory_limit`. It may be there twice, as Dask's
keys and as the task's own copy."""

_agents: dict[str, "Agent"] = {}


class AgentInfo(NamedTuple):
    """What a worker says of itself when its agent starts."""

    devices: list[Device]
    capacity_bytes: int


class AgentOptions(NamedTuple):
    """What a runtime asks of each of its agents."""

    devices: bytes
    """Pickled. The worker has these beside its own."""
    caches: bool
    """Whether compiled kernels are kept on disk."""
    limit_bytes: int | None
    """Its share of `memory_limit`."""


class Agent:
    """One runtime's thread engine in a worker process."""

    def __init__(self, worker: Any, devices: Sequence[Device], options: AgentOptions) -> None:
        self.devices, self.heard, self._worker = devices, perf_counter(), worker
        topology = Topology(devices, None, {}) if any(d.link for d in devices) else None
        models = Models(None, frozen=True)
        placement = ImmediatePlacement(devices, Dmdas(), models, topology)
        core = Core(placement, Budget(0, 0), 1 << 62, self._observe)
        cache = default_home() / "kernels" if options.caches else None
        self.engine = ThreadEngine(core, cache, None, BlasLimit(threads=1))
        self.engine.signatures = Signatures(devices, models)
        spills_at = dask.config.get("distributed.worker.memory.target") or 0.6
        self.capacity_bytes = int(
            (worker.memory_manager.memory_limit or MEMORY_LIMIT) * spills_at / 3
        )
        self._limit_bytes = options.limit_bytes
        self.residents = Residents(self.capacity_bytes)
        self._admission = Admission(self.capacity_bytes, self._make_room)
        self._functions = Functions()
        self.running: dict[int, Unpacked] = {}
        self._batch_of: dict[Root, Unpacked] = {}
        self.cancelled: set[int] = set()
        """Batches that were cancelled before they began."""
        self._exchanges: dict[tuple[str, int], Exchange] = {}
        """By team and rank, until the part has ended."""
        self._aborted: deque[str] = deque(maxlen=_REMEMBERED_TEAMS)
        self._logging, self._joining = threading.Lock(), threading.Lock()
        self._last_arrival: Any = None

    def run(self, call: Call, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Run a batch to its end, and return what `run_batch` does."""
        program = Program(*unpickled(call.program, arguments))
        functions = [self._functions.load(code, arguments) for code in call.codes]
        nbytes = sum([buffer.nbytes for buffer in program.buffers])
        nbytes += sum(
            [boxes.volume(box) * program.buffers[n].dtype.itemsize for n, box, _ in program.loads]
        )
        is_part, admission = call.team is not None, self._admission
        with admission.counting(nbytes) if is_part else admission.turn(nbytes, call.is_isolated):
            secede()  # The agent has the threads. Dask's stay free to make extracts for others.
            run = self._run_part if is_part else self._run_steps
            bundles, result = run(call, program, arguments, functions)
        pickled = pickle.dumps(result._replace(arrivals=self._arrivals()))
        return (*bundles[0], pickled) if call.is_inline else (*bundles, (pickled,))

    def exchange(self, team: str, rank: int) -> Exchange:
        with self._joining:
            if team in self._aborted:
                raise Aborted
            if (team, rank) not in self._exchanges:
                self._exchanges[team, rank] = Exchange(self._worker)
            return self._exchanges[team, rank]

    def abort(self, team: str | None) -> None:
        """Stop the parts of a team, or of all teams. Call it on the event loop."""
        with self._joining:
            self._aborted += filter(None, [team])
            for key in [key for key in self._exchanges if team in (None, key[0])]:
                self._exchanges.pop(key).fail(Aborted())

    def _run_steps(
        self, call: Call, program: Program, arguments: Sequence[Any], functions: list[Any]
    ) -> tuple[list[Bundle], BatchResult]:
        engine, limit_bytes = self.engine, self._limit_bytes and self._limit_bytes // _TASK_SHARE
        given = self.devices[call.device], engine, self.residents, limit_bytes
        batch, bundles = Unpacked(call, program, arguments, functions, *given), None
        try:
            self.running[call.batch] = batch
            self._batch_of |= dict.fromkeys(batch.roots, batch)
            if call.batch in self.cancelled:
                self.cancelled.remove(call.batch)
                skip_unstarted(batch.jobs)
            if call.is_isolated:
                self._run_isolated(call, batch.jobs)
            else:
                engine.atomically(partial(batch.submit, engine.core))
                engine.wait(batch.jobs)
            batch.write_back()
            held_bytes, bundles = self._held_bytes(), batch.bundles()
        finally:
            self.running.pop(call.batch, None)
            for root in batch.roots:
                self._batch_of.pop(root, None)
            batch.release(has_ended=bundles is not None)
        pickle_results(batch.jobs)
        errors = {i: pickle_error(error) for i, error in batch.errors().items()}
        engine.core.failures.unraised.clear()
        return bundles, BatchResult(batch.executions(held_bytes), errors, [], batch.transfers())

    def _run_part(
        self, call: Call, program: Program, arguments: Sequence[Any], functions: list[Any]
    ) -> tuple[list[Bundle], BatchResult]:
        assert call.team is not None
        exchange = self.exchange(*call.team[:2])
        exchange.join(call.team)
        failure = None
        try:
            inputs = [inputs_in(slots, arguments) for slots in slots_of(program, call)]
            given = exchange, self.engine, self.devices, self.residents
            outputs, answer = functions[0][1](PartRun(program, inputs, functions[1:], *given))
            exchange.close()
        except (Aborted, PeerLost):
            raise
        except PartFailed as error:
            failure = error.args
        except Exception as error:
            failure = (f"a worker raised {describe(error)}",)
        if failure is not None:  # With no context, which might not survive pickling.
            raise PartFailed(*failure)
        # After a failure the client aborts the team. Until then no peer sees a connection end.
        with self._joining:
            self._exchanges.pop(call.team[:2], None)
        bundles: list[Bundle] = [tuple([(x, None) for x in bundle]) for bundle in outputs]
        return bundles, BatchResult([], {}, [], [], pickle.dumps(answer))

    def _make_room(self) -> None:
        """Under `memory_limit`, have Dask spill keys to make up for what the agent holds."""
        if self._limit_bytes is not None:
            data = self._worker.data
            data.offset = min(self._admission.nbytes + self.residents.nbytes, data.n)
            data.evict_until_below_target()

    def _observe(self, ended: object) -> None:
        if type(ended) is Transfer and (
            batch := self._batch_of.get(ended.destination.directory.root)
        ):
            batch.note(ended)

    def _held_bytes(self) -> int:
        """Bytes in use here: the keys that Dask has in memory, and the agent's buffers."""
        worker = get_worker()
        spilled = getattr(worker.data, "spilled_total", None)
        in_keys: int = worker.state.nbytes - (spilled.memory if spilled else 0)
        in_keys = max(0, in_keys) + self.residents.nbytes
        return in_keys + sum([batch.own_bytes for batch in [*self.running.values()]])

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
    return agent.run(call, arguments)


def extract(parts: list[tuple[Slot, Box]], *arguments: Any) -> Bundle:
    """Make an extract: a compact copy of just those boxes that another process needs."""
    bundle = []
    for slot, box in parts:
        elements, spoiled = slot.take(arguments, box)
        # A view of a part would keep the whole in memory.
        bundle.append((compact(elements) if box == slot.box else elements.copy("K"), spoiled))
    return tuple(bundle)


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


def start_agent(worker: Any, session: str, handover: Handover, options: AgentOptions) -> AgentInfo:
    """Start an agent on this worker for a runtime."""
    own = os.environ.get("STARTILE_DEVICES", "").replace(",", " ").split()
    devices = parse_devices(worker.state.nthreads, [*own, *pickle.loads(options.devices)])
    agent = _agents[session] = Agent(worker, devices, options)
    worker.plugins[f"startile-{session}"], worker.handlers[OPERATION] = handover, _accept
    worker.loop.call_later(_LEASE_SECONDS, _check_lease, worker, session)
    return AgentInfo([*map(description, devices)], agent.capacity_bytes)


def clock(worker: Any, session: str) -> float:
    """Return this worker's `perf_counter`, and renew its agent's lease."""
    _agents[session].heard = perf_counter()
    _agents[session].residents.trim()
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
            agent.engine.atomically(partial(skip_unstarted, batch.jobs))


def abort_team(worker: Any, session: str, team: str) -> None:
    """Stop this worker's parts of an attempt at a collective."""
    _agents[session].abort(team)


async def _accept(comm: Any, session: str, team: str, source: int, rank: int) -> None:
    """Handle a connection from one part of a collective to another."""
    with suppress(KeyError, Aborted):
        await _agents[session].exchange(team, rank).accept(comm, source)


def forget_part(worker: Any, session: str, name: str) -> None:
    _agents[session].residents.drop(lambda key: type(key) is tuple and key[0] == name)


def close_agent(worker: Any, session: str) -> None:
    """End a runtime's agent on this worker."""
    if (agent := _agents.pop(session, None)) is not None:
        if (handover := worker.plugins.get(name := f"startile-{session}")) is not None:
            worker.loop.add_callback(handover.uninstall_after_results, worker, name)
        agent.abort(None)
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


def _is_extract(key: Any) -> bool:
    return isinstance(key, tuple) and key[0] == "startile-extract"
