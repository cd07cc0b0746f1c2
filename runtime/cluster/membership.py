"""Which of the cluster's workers are in use.

`Membership` polls the scheduler, does the handshake with new workers, and gives up on silent ones
far sooner than Dask would. To give a worker up is only to stop using it. If it answers again, it is
admitted again with a new `WorkerState`.
"""

import asyncio
import pickle
import random
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from startile.runtime.base.errors import ClusterError, StartileWarning
from startile.runtime.cluster import agent, handshake
from startile.runtime.cluster.demand import Demand
from startile.runtime.cluster.handover import Handover
from startile.runtime.cluster.locator import Locator
from startile.runtime.cluster.transport import Transport, end, in_time
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.devices import Link
from startile.runtime.tasks.failure import describe
from startile.runtime.trace import RecoveryRecord

T = TypeVar("T")

_POLL_SECONDS = 0.5
_WORKERS_PER_SECOND = 200
"""A large cluster is polled less often."""
_SYNC_SECONDS = 30.0
"""Clocks are compared this often, which also renews the agents' leases."""
_HANDSHAKE_SECONDS = 5.0
"""The least time allowed for a handshake, in which the worker may have to import Startile."""
_MEASURED_PEERS = 8
"""A new worker's links are measured to the client and to this many other workers. The rest are
estimated from those, and large transfers correct the bandwidths."""
_UNMEASURABLE_BYTES_PER_SECOND = 1e6
_LEAVING = ("closing", "closing_gracefully")


@dataclass(slots=True)
class _Seen:
    """A worker that the scheduler lists, whether or not it is in use."""

    name: Any
    incarnation: Any
    """Its scratch folder, which tells it apart from an earlier process at the same address."""
    last_seen: float = 0.0
    heard_at: float = 0.0
    silent_seconds: float = 0.0
    """How long it has sent no heartbeat. Time in which the polls themselves were late does not
    count."""
    paused_seconds: float = 0.0
    """How long it has been paused with nothing running, counted in the same way."""
    ws: WorkerState | None = None
    """Its state, while it is in use."""
    handshake: "asyncio.Task[None] | None" = None
    refusal: str | None = None
    """Why it will never be used."""
    cut_off_from: WorkerState | None = None
    is_stuck: bool = False
    """Whether it has been silent or paused for too long."""
    is_unreachable: bool = False
    """Whether it has been silent for too long, or cannot reach a worker that is in use."""


class Membership:
    def __init__(
        self,
        transport: Transport,
        timeout_seconds: float,
        handover: Handover,
        options: agent.AgentOptions,
        on_change: Callable[[list[WorkerState]], None],
        on_move: Callable[[], None],
        record: Callable[[RecoveryRecord], None],
    ) -> None:
        self.workers: list[WorkerState] = []
        """The workers that are in use."""
        self.timeout_seconds = timeout_seconds
        self.changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """This future is completed, and replaced, whenever a worker or a key has come or gone."""
        self.polls, self.demand = 0, Demand(transport)
        self._transport, self._on_change, self._record = transport, on_change, record
        self._locator, self._on_move = Locator(transport, timeout_seconds), on_move
        self._locate_until = 0
        """Up to this count of polls, keys are located even if no worker has changed."""
        self._agent_arguments = handover, options
        self._seen: dict[str, _Seen] = {}
        self._names: Counter[str] = Counter()
        self._sessions: set[tuple[str, str]] = set()
        self._requests: set[asyncio.Task[Any]] = set()
        self._scheduler_id: str | None = None
        self._is_starting = True

    @property
    def is_expecting(self) -> bool:
        """Whether there is no worker, but one has been asked for. No timeout runs meanwhile."""
        return not self._seen and self.demand.is_being_met

    async def start(self, least: int, seconds: float, supervise: Callable[[], None]) -> None:
        """Admit the cluster's workers. Wait up to `seconds` for there to be `least` of them."""
        await self._check_scheduler()
        deadline = perf_counter() + seconds
        while True:
            await self._poll(0.0)
            handshakes = [seen.handshake for seen in self._seen.values() if seen.handshake]
            is_refused = any(seen.refusal for seen in self._seen.values())
            is_complete = len(self.workers) >= least and not handshakes
            self.demand.update(None if self._seen else 0.0, 0)
            deadline = perf_counter() + seconds if self.is_expecting else deadline
            is_late = perf_counter() > deadline + (_HANDSHAKE_SECONDS if handshakes else 0.0)
            if is_complete or is_refused or is_late:
                break
            await (asyncio.wait(handshakes, timeout=0.25) if handshakes else asyncio.sleep(0.03))
            supervise()
        for address, seen in self._seen.items():
            if seen.refusal is not None:
                raise ClusterError(f"the worker at {address} cannot be used: {seen.refusal}")
        if not self.workers:
            raise ClusterError(
                f"the cluster at {self._transport.scheduler.address} has had no worker that "
                f"answers for {seconds:g} s: start one, or wait with client.wait_for_workers"
            )
        await asyncio.gather(*map(self._measure_links, self.workers))
        self._is_starting = False
        self._announce()

    async def watch(self, supervise: Callable[[], None]) -> None:
        """Poll the scheduler for ever. Raise `ClusterError` once it is lost."""
        synced = perf_counter()
        while True:
            period = min(_POLL_SECONDS, self.timeout_seconds / 10)
            period = max(period, len(self._seen) / _WORKERS_PER_SECOND)
            before = perf_counter()
            await asyncio.sleep(period)
            supervise()
            await self._poll(period, before)
            if perf_counter() - synced > _SYNC_SECONDS:
                synced = perf_counter()
                for ws in self.workers:
                    self.spawn(self._sync_again(ws))

    async def await_polls(self) -> None:
        """Wait until a loss or a move that has just happened would be known."""
        polls = self.polls
        self._locate_until = polls + 2
        while self.polls < polls + 2:
            await asyncio.sleep(0.05)

    async def until(self, find: Callable[[], T], seconds: float) -> T:
        """Wait up to `seconds` for `find` to return something true, and return its last answer."""
        deadline = perf_counter() + seconds
        while not (found := find()) and perf_counter() < deadline:
            await asyncio.wait([self.changed], timeout=0.25)
            deadline = perf_counter() + seconds if self.is_expecting else deadline
        return found

    async def check_link(self, source: WorkerState, target: WorkerState) -> None:
        """Of two workers that are both alive and cannot reach each other, give one up."""
        call = self._transport.call(target.address, handshake.reach_peer, source.address)
        try:
            await in_time(self.timeout_seconds * 0.75, call)
        except Exception:
            await self.await_polls()
            ends = [self._seen.get(ws.address) for ws in (source, target)]
            is_heard = all(s and s.silent_seconds < self.timeout_seconds / 2 for s in ends)
            if is_heard and not source.loss and not target.loss and ends[1] is not None:
                ends[1].cut_off_from = source
                self.give_up(target, f"it could not reach {source.name}")

    def give_up(self, ws: WorkerState, cause: str, is_paused: bool = False) -> None:
        """Stop using a worker, and abandon our keys on it other than checkpoints."""
        if ws.loss is not None:
            return
        ws.loss, seen, now = cause, self._seen[ws.address], perf_counter()
        seen.ws, self.workers = None, [other for other in self.workers if other is not ws]
        self._record(RecoveryRecord("lost", ws.name, cause, (), seen.heard_at, now))
        ours = [key for key in self._transport.keys_of(ws) if key.is_ours]
        for key in ours:
            if key.is_checkpoint:  # A paused worker still serves its data.
                key.ws, key.obstacle = None, None if is_paused else cause
        self._transport.abandon([key for key in ours if key.ws is not None])
        self._announce()

    def stuck(self) -> list[tuple[Any, str]]:
        """The names and addresses of the workers that were given up, and are still silent or
        paused."""
        return [(s.name, address) for address, s in self._seen.items() if s.is_stuck and not s.ws]

    def forget(self, address: str) -> None:
        """That worker has been ended, so it is not to be reported as stuck again."""
        self._seen[address].is_stuck = False

    def notify(self) -> None:
        """Wake everything that waits on `changed`."""
        changed, self.changed = self.changed, asyncio.get_running_loop().create_future()
        changed.set_result(None)

    def spawn(self, request: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a request in the background and ignore its errors. The polls notice any that
        matter."""
        task = asyncio.ensure_future(request)
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def close(self) -> None:
        await end(self._requests)

    async def close_agents(self) -> None:
        await self.close()
        heard = {a for a, s in self._seen.items() if s.silent_seconds <= self.timeout_seconds}
        sessions = [session for session in self._sessions if session[0] in heard]
        closings = [
            self._transport.call(address, agent.close_agent, name) for address, name in sessions
        ]
        await asyncio.gather(*closings, return_exceptions=True)

    # Polling

    async def _poll(self, period: float, since: float = 0.0) -> None:
        identity = await self._ask(self._transport.scheduler.identity, n_workers=-1)
        if identity["id"] != (self._scheduler_id or identity["id"]):
            raise self._transport.lost("it was restarted")
        self._scheduler_id, listed = identity["id"], identity["workers"]
        passed = min(perf_counter() - since, 2 * period)
        gone = {
            address: seen
            for address, seen in self._seen.items()
            if address not in listed or listed[address]["local_directory"] != seen.incarnation
        }
        leaving = gone.keys() | {a for a, info in listed.items() if info["status"] in _LEAVING}
        leavers = [ws for ws in self.workers if ws.address in leaving]
        for ws in leavers:
            is_listed = ws.address not in gone
            ws.is_retired = is_listed or await self._was_retired(ws.address)
        await self._locate(leaving)  # First, so that what Dask has moved is not given up.
        for ws in leavers:
            self.give_up(ws, "it was retired" if ws.is_retired else "it died, or left the cluster")
        for address, seen in gone.items():
            if seen.ws is not None:  # Its handshake has ended meanwhile.
                self.give_up(seen.ws, "it died, or left the cluster")
            if seen.handshake is not None:
                seen.handshake.cancel()
            del self._seen[address]
        for address, info in listed.items():
            self._update(address, info, passed)
        self.polls += 1

    async def _was_retired(self, address: str) -> bool:
        """Whether a worker that has gone was asked to leave. A retirement can begin and end between
        two polls, so this reads the scheduler's log."""
        log = await self._ask(self._transport.scheduler.events, topic=address)
        was_asked = was_retired = False
        for event in (event for _, event in log if isinstance(event, dict)):
            if event.get("action") == "closing-worker":
                was_asked = True
            elif event.get("action") == "remove-worker":  # The address may have had several.
                was_asked, was_retired = False, was_asked or event["expected"]
        return was_retired

    async def _locate(self, leaving: set[str]) -> None:
        silent = {a for a, seen in self._seen.items() if seen.is_unreachable}
        stuck = {a for a, seen in self._seen.items() if seen.is_stuck} | silent
        if leaving or stuck or self.polls < self._locate_until or self._locator.is_in_doubt():
            staying = [ws for ws in self.workers if ws.address not in leaving]
            if await self._ask(self._locator.update, staying, stuck, silent):
                self._on_move()
                self.notify()

    def _update(self, address: str, info: dict[str, Any], passed: float) -> None:
        seen = self._seen.setdefault(address, _Seen(info["name"], info["local_directory"]))
        if info["last_seen"] == seen.last_seen:
            seen.silent_seconds += passed
        else:
            seen.last_seen, seen.heard_at = info["last_seen"], perf_counter()
            seen.silent_seconds = 0.0
        counts = info["metrics"].get("task_counts", {})
        is_working = counts.get("executing") or counts.get("long-running")
        is_held_up = info["status"] != "running" and not is_working
        seen.paused_seconds = seen.paused_seconds + passed if is_held_up else 0.0

        ws, timeout = seen.ws, self.timeout_seconds
        is_silent, is_paused = seen.silent_seconds > timeout, seen.paused_seconds > timeout / 2
        is_cut_off = seen.cut_off_from is not None and not seen.cut_off_from.loss
        seen.is_stuck, seen.is_unreachable = is_silent or is_paused, is_silent or is_cut_off
        if ws is not None and is_silent:
            self.give_up(ws, f"it was silent for {timeout:g} s")
        elif ws is not None and is_paused:
            self.give_up(ws, f"it was {info['status']} for {timeout / 2:g} s", is_paused)
        is_admissible = info["status"] == "running" and not (seen.silent_seconds or is_cut_off)
        if is_admissible and not (ws or seen.handshake or seen.refusal):
            seen.handshake = self.spawn(self._admit(address, seen))

    async def _ask(self, request: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self._transport.check()
        try:
            return await in_time(self.timeout_seconds, request(*args, **keywords))
        except (OSError, RuntimeError) as error:
            raise self._transport.lost(str(error)) from None

    # Handshakes

    async def _check_scheduler(self) -> None:
        try:
            theirs = await self._ask(self._transport.client.run_on_scheduler, handshake.versions)
            problem = handshake.mismatch(theirs)
        except ClusterError:
            raise
        except Exception as error:
            problem = _cannot_import(error)
        if problem is not None:
            address = self._transport.scheduler.address
            raise ClusterError(f"the scheduler at {address} cannot be used: {problem}")

    async def _admit(self, address: str, seen: _Seen) -> None:
        try:
            seconds = max(self.timeout_seconds, _HANDSHAKE_SECONDS)
            ws = await in_time(seconds, self._handshake(address, seen.name))
            if not self._is_starting:
                await self._measure_links(ws)
        except ClusterError as error:
            seen.refusal = str(error)
            with suppress(Warning):
                if not self._is_starting:
                    message = f"the worker at {address} will not be used: {error}"
                    warnings.warn(message, StartileWarning, stacklevel=1)
        except (OSError, KeyError):  # It is stopped, or has just gone. The polls will tell.
            await asyncio.sleep(0.0 if self._is_starting else 1.0)
        else:
            seen.ws, self.workers = ws, [*self.workers, ws]
            if not self._is_starting:
                self._announce()
        finally:
            seen.handshake = None

    async def _handshake(self, address: str, given_name: Any) -> WorkerState:
        session = uuid.uuid4().hex
        try:
            if problem := handshake.mismatch(
                await self._transport.call(address, handshake.versions)
            ):
                raise ClusterError(problem)
        except (ImportError, AttributeError, pickle.PickleError) as error:
            raise ClusterError(_cannot_import(error)) from error
        self._sessions.add((address, session))
        try:
            info = await self._transport.call(
                address, agent.start_agent, session, *self._agent_arguments
            )
        except (OSError, KeyError):
            raise
        except Exception as error:
            raise ClusterError(f"its devices did not start: {describe(error)}") from error
        link = await handshake.measure(partial(self._transport.echo, address))
        name = str(given_name).rpartition("://")[2]
        name = f"worker{name}" if name.isdigit() else name
        self._names[name] += 1
        name += f"#{self._names[name]}" if self._names[name] > 1 else ""
        ws = WorkerState(name, address, session, info.capacity_bytes, 0.0, {None: link})
        ws.adopt(info.devices)
        await self._sync(ws)
        return ws

    async def _sync(self, ws: WorkerState) -> None:
        """Measure the worker's clock offset. The error is at most half of the quickest round
        trip."""
        readings = []
        for _ in range(3):
            before = perf_counter()
            theirs = await self._transport.call(ws.address, agent.clock, ws.session)
            after = perf_counter()
            readings.append((after - before, theirs - (before + after) / 2))
        ws.clock_offset = min(readings)[1]

    async def _sync_again(self, ws: WorkerState) -> None:
        try:
            await self._sync(ws)
        except KeyError:
            self.give_up(ws, "its lease ran out")

    async def _measure_links(self, ws: WorkerState) -> None:
        """Measure the worker's links to those admitted before it, or to a sample of them."""
        peers = self.workers[: self.workers.index(ws)] if self._is_starting else self.workers
        for peer in random.Random(0).sample(peers, min(len(peers), _MEASURED_PEERS)):
            call = self._transport.call(ws.address, handshake.measure_peer, peer.address)
            link = Link(self.timeout_seconds / 4, _UNMEASURABLE_BYTES_PER_SECOND)
            with suppress(Exception):
                link = await in_time(link.latency_seconds, call)
            ws.links[peer] = peer.links[ws] = link

    def _announce(self) -> None:
        if not self._is_starting:
            self._on_change(sorted(self.workers, key=lambda ws: ws.name))
        self.notify()


def _cannot_import(error: BaseException) -> str:
    return f"it cannot import this version of Startile ({describe(error)})"
