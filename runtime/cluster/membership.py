"""Who is in the cluster. The roster polls the scheduler, greets newcomers, and gives up on workers
far sooner than Dask would. Giving up only means not using a worker, which is otherwise left alone.
It may be greeted again, as a new member."""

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

import cloudpickle

from startile.runtime.base.errors import ClusterError, StartileWarning
from startile.runtime.cluster import agent
from startile.runtime.cluster import handshake as greeting
from startile.runtime.cluster.handover import Handover
from startile.runtime.cluster.locator import Locator
from startile.runtime.cluster.transport import Wire, end, in_time
from startile.runtime.cluster.worker_state import Member
from startile.runtime.devices import Link
from startile.runtime.tasks.failure import describe
from startile.runtime.trace import RecoveryRecord

T = TypeVar("T")

_POLL_SECONDS = 0.5
_WORKERS_PER_SECOND = 200
"""A large cluster is polled less often."""
_SYNC_SECONDS = 30.0
"""Clocks are compared this often, which also renews the agents' leases."""
_GREETING_SECONDS = 5.0
"""The least that one is allowed. The worker may have to import Startile."""
_MEASURED_PEERS = 8
"""A new worker's links are measured to the client and to so many others. `members` guesses the
rest, and large transfers correct the bandwidths."""
_UNMEASURABLE_BYTES_PER_SECOND = 1e6
_LEAVING = ("closing", "closing_gracefully")


@dataclass(slots=True)
class _Seen:
    """A process that the scheduler lists."""

    name: Any
    incarnation: Any
    last_seen: float = 0.0
    heard_at: float = 0.0
    silent_seconds: float = 0.0
    paused_seconds: float = 0.0
    """Those two grow only while polls are answered on time."""
    member: Member | None = None
    greeting: "asyncio.Task[None] | None" = None
    refusal: str | None = None
    """Why it will never be used."""
    cut_off_from: Member | None = None
    is_stuck: bool = False
    """Whether it has been silent or paused for too long."""
    is_unreachable: bool = False
    """Whether it has been silent for too long, or is cut off from a member."""


class Roster:
    def __init__(
        self,
        wire: Wire,
        patience_seconds: float,
        handover: Handover,
        devices: Any,
        caches: bool,
        on_change: Callable[[list[Member]], None],
        on_move: Callable[[], None],
        record: Callable[[RecoveryRecord], None],
    ) -> None:
        self.members: list[Member] = []
        self.patience_seconds = patience_seconds
        self.changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Is done, and replaced, whenever a member or a key has come or gone."""
        self.polls = 0
        self._wire, self._on_change, self._record = wire, on_change, record
        self._locator, self._on_move = Locator(wire, patience_seconds), on_move
        self._locate_until = 0
        """Up to this count of polls, keys are located even if no worker has changed."""
        self._greeting = handover, cloudpickle.dumps(devices), caches
        self._seen: dict[str, _Seen] = {}
        self._names: Counter[str] = Counter()
        self._sessions: set[tuple[str, str]] = set()
        self._errands: set[asyncio.Task[Any]] = set()
        self._scheduler_id: str | None = None
        self._is_starting = True

    async def start(self, least: int, seconds: float, supervise: Callable[[], None]) -> None:
        """Greet the workers that are there, once there are `least` of them or `seconds` are up."""
        await self._check_scheduler()
        deadline = perf_counter() + seconds
        while True:
            await self._poll(0.0)
            greetings = [seen.greeting for seen in self._seen.values() if seen.greeting]
            is_refused = any(seen.refusal for seen in self._seen.values())
            is_complete = len(self.members) >= least and not greetings
            is_late = perf_counter() > deadline + (_GREETING_SECONDS if greetings else 0.0)
            if is_complete or is_refused or is_late:
                break
            await (asyncio.wait(greetings, timeout=0.25) if greetings else asyncio.sleep(0.03))
            supervise()
        for address, seen in self._seen.items():
            if seen.refusal is not None:
                raise ClusterError(f"the worker at {address} cannot be used: {seen.refusal}")
        if not self.members:
            raise ClusterError(
                f"the cluster at {self._wire.scheduler.address} has had no worker that answers for "
                f"{seconds:g} s: start one, or wait with client.wait_for_workers"
            )
        await asyncio.gather(*map(self._measure_links, self.members))
        self._is_starting = False
        self._announce()

    async def watch(self, supervise: Callable[[], None]) -> None:
        """Raises once the scheduler is lost."""
        synced = perf_counter()
        while True:
            period = min(_POLL_SECONDS, self.patience_seconds / 10)
            period = max(period, len(self._seen) / _WORKERS_PER_SECOND)
            before = perf_counter()
            await asyncio.sleep(period)
            supervise()
            await self._poll(period, before)
            if perf_counter() - synced > _SYNC_SECONDS:
                synced = perf_counter()
                for member in self.members:
                    self.spawn(self._sync_again(member))

    async def settle(self) -> None:
        """Wait until a loss or a move that has just happened would be known."""
        polls = self.polls
        self._locate_until = polls + 2
        while self.polls < polls + 2:
            await asyncio.sleep(0.05)

    async def until(self, find: Callable[[], T], seconds: float) -> T:
        """What `find` gives once that is true, or else when the time is up."""
        deadline = perf_counter() + seconds
        while not (found := find()) and perf_counter() < deadline:
            await asyncio.wait([self.changed], timeout=0.25)
        return found

    async def check_link(self, source: Member, target: Member) -> None:
        """Of two workers that are both alive and cannot reach each other, give one up."""
        call = self._wire.call(target.address, greeting.reach_peer, source.address)
        try:
            await in_time(self.patience_seconds * 0.75, call)
        except Exception:
            await self.settle()
            ends = [self._seen.get(member.address) for member in (source, target)]
            is_heard = all(s and s.silent_seconds < self.patience_seconds / 2 for s in ends)
            if is_heard and not source.loss and not target.loss and ends[1] is not None:
                ends[1].cut_off_from = source
                self.give_up(target, f"it could not reach {source.name}")

    def give_up(self, member: Member, cause: str, is_paused: bool = False) -> None:
        if member.loss is not None:
            return
        member.loss, seen, now = cause, self._seen[member.address], perf_counter()
        seen.member, self.members = None, [other for other in self.members if other is not member]
        self._record(RecoveryRecord("lost", member.name, cause, (), seen.heard_at, now))
        ours = [key for key in self._wire.keys_of(member) if key.is_ours]
        for key in ours:
            if key.is_checkpoint:  # A paused worker still serves its data.
                key.member, key.obstacle = None, None if is_paused else cause
        self._wire.abandon([key for key in ours if key.member is not None])
        self._announce()

    def stuck(self) -> list[tuple[Any, str]]:
        """The names and addresses of the workers that were given up, and are still no use."""
        return [
            (s.name, address) for address, s in self._seen.items() if s.is_stuck and not s.member
        ]

    def forget(self, address: str) -> None:
        """That worker has been ended, so it is not to be reported as stuck again."""
        self._seen[address].is_stuck = False

    def stir(self) -> None:
        changed, self.changed = self.changed, asyncio.get_running_loop().create_future()
        changed.set_result(None)

    def spawn(self, errand: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """For a request whose failure the polls will notice, if it matters."""
        task = asyncio.ensure_future(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def close(self) -> None:
        await end(self._errands)

    async def say_farewell(self) -> None:
        await self.close()
        heard = {a for a, s in self._seen.items() if s.silent_seconds <= self.patience_seconds}
        sessions = [session for session in self._sessions if session[0] in heard]
        farewells = [self._wire.call(address, agent.farewell, name) for address, name in sessions]
        await asyncio.gather(*farewells, return_exceptions=True)

    # Polling

    async def _poll(self, period: float, since: float = 0.0) -> None:
        identity = await self._ask(self._wire.scheduler.identity, n_workers=-1)
        if identity["id"] != (self._scheduler_id or identity["id"]):
            raise self._wire.lost("it was restarted")
        self._scheduler_id, listed = identity["id"], identity["workers"]
        passed = min(perf_counter() - since, 2 * period)
        gone = {
            address: seen
            for address, seen in self._seen.items()
            if address not in listed or listed[address]["local_directory"] != seen.incarnation
        }
        leaving = gone.keys() | {a for a, info in listed.items() if info["status"] in _LEAVING}
        leavers = [member for member in self.members if member.address in leaving]
        for member in leavers:
            is_listed = member.address not in gone
            member.is_retired = is_listed or await self._was_retired(member.address)
        await self._locate(leaving)  # First, so that what Dask has moved is not given up.
        for member in leavers:
            self.give_up(
                member, "it was retired" if member.is_retired else "it died, or left the cluster"
            )
        for address, seen in gone.items():
            if seen.member is not None:  # Its greeting has ended meanwhile.
                self.give_up(seen.member, "it died, or left the cluster")
            if seen.greeting is not None:
                seen.greeting.cancel()
            del self._seen[address]
        for address, info in listed.items():
            self._update(address, info, passed)
        self.polls += 1

    async def _was_retired(self, address: str) -> bool:
        """A retirement can begin and end between two polls, but the scheduler logs it."""
        log = await self._ask(self._wire.scheduler.events, topic=address)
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
            staying = [member for member in self.members if member.address not in leaving]
            if await self._ask(self._locator.update, staying, stuck, silent):
                self._on_move()
                self.stir()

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

        member, patience = seen.member, self.patience_seconds
        is_silent, is_paused = seen.silent_seconds > patience, seen.paused_seconds > patience / 2
        is_cut_off = seen.cut_off_from is not None and not seen.cut_off_from.loss
        seen.is_stuck, seen.is_unreachable = is_silent or is_paused, is_silent or is_cut_off
        if member is not None and is_silent:
            self.give_up(member, f"it was silent for {patience:g} s")
        elif member is not None and is_paused:
            self.give_up(member, f"it was {info['status']} for {patience / 2:g} s", is_paused)
        is_welcome = info["status"] == "running" and not (seen.silent_seconds or is_cut_off)
        if is_welcome and not (member or seen.greeting or seen.refusal):
            seen.greeting = self.spawn(self._admit(address, seen))

    async def _ask(self, request: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self._wire.check()
        try:
            return await in_time(self.patience_seconds, request(*args, **keywords))
        except (OSError, RuntimeError) as error:
            raise self._wire.lost(str(error)) from None

    # Greeting

    async def _check_scheduler(self) -> None:
        try:
            theirs = await self._ask(self._wire.client.run_on_scheduler, greeting.versions)
            problem = greeting.mismatch(theirs)
        except ClusterError:
            raise
        except Exception as error:
            problem = _cannot_import(error)
        if problem is not None:
            address = self._wire.scheduler.address
            raise ClusterError(f"the scheduler at {address} cannot be used: {problem}")

    async def _admit(self, address: str, seen: _Seen) -> None:
        try:
            seconds = max(self.patience_seconds, _GREETING_SECONDS)
            member = await in_time(seconds, self._greet(address, seen.name))
            if not self._is_starting:
                await self._measure_links(member)
        except ClusterError as error:
            seen.refusal = str(error)
            with suppress(Warning):
                if not self._is_starting:
                    message = f"the worker at {address} will not be used: {error}"
                    warnings.warn(message, StartileWarning, stacklevel=1)
        except (OSError, KeyError):  # It is stopped, or has just gone. The polls will tell.
            await asyncio.sleep(0.0 if self._is_starting else 1.0)
        else:
            seen.member, self.members = member, [*self.members, member]
            if not self._is_starting:
                self._announce()
        finally:
            seen.greeting = None

    async def _greet(self, address: str, given_name: Any) -> Member:
        session = uuid.uuid4().hex
        try:
            if problem := greeting.mismatch(await self._wire.call(address, greeting.versions)):
                raise ClusterError(problem)
        except (ImportError, AttributeError, pickle.PickleError) as error:
            raise ClusterError(_cannot_import(error)) from error
        self._sessions.add((address, session))
        try:
            hello = await self._wire.call(address, agent.greet, session, *self._greeting)
        except (OSError, KeyError):
            raise
        except Exception as error:
            raise ClusterError(f"its devices did not start: {describe(error)}") from error
        link = await greeting.measure(partial(self._wire.echo, address))
        name = str(given_name).rpartition("://")[2]
        name = f"worker{name}" if name.isdigit() else name
        self._names[name] += 1
        name += f"#{self._names[name]}" if self._names[name] > 1 else ""
        member = Member(name, address, session, hello.room_bytes, 0.0, {None: link})
        member.adopt(hello.devices)
        await self._sync(member)
        return member

    async def _sync(self, member: Member) -> None:
        """The error is at most half of the quickest round trip."""
        readings = []
        for _ in range(3):
            before = perf_counter()
            theirs = await self._wire.call(member.address, agent.clock, member.session)
            after = perf_counter()
            readings.append((after - before, theirs - (before + after) / 2))
        member.clock_offset = min(readings)[1]

    async def _sync_again(self, member: Member) -> None:
        try:
            await self._sync(member)
        except KeyError:
            self.give_up(member, "its lease ran out")

    async def _measure_links(self, member: Member) -> None:
        """Each pair is measured once, by the later of the two. In a large cluster, a sample is."""
        peers = self.members[: self.members.index(member)] if self._is_starting else self.members
        for peer in random.Random(0).sample(peers, min(len(peers), _MEASURED_PEERS)):
            call = self._wire.call(member.address, greeting.measure_peer, peer.address)
            link = Link(self.patience_seconds / 4, _UNMEASURABLE_BYTES_PER_SECOND)
            with suppress(Exception):
                link = await in_time(link.latency_seconds, call)
            member.links[peer] = peer.links[member] = link

    def _announce(self) -> None:
        if not self._is_starting:
            self._on_change(sorted(self.members, key=lambda member: member.name))
        self.stir()


def _cannot_import(error: BaseException) -> str:
    return f"it cannot import this version of Startile ({describe(error)})"
