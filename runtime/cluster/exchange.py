"""Messages between the parts of a collective, over Dask's connections from worker to worker.

Sending never waits, and messages from one rank on one channel arrive in order. A part's thread
reads its own messages, which is quickest. Once it serves a channel, the event loop reads them all,
so that they arrive while the part computes.
"""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from distributed.comm import connect

from startile.runtime.cluster.program import PartFailed, Team
from startile.runtime.cluster.sockets import Receiver, Sender, accept_socket, offer_socket

OPERATION = "startile_exchange"
"""The name of the handler that a worker has for these connections."""
_POLL_SECONDS = 0.05
"""A part that waits on a socket learns of a failure within this time."""


class Aborted(Exception):
    """The client has given up this attempt."""


class PeerLost(Exception):
    """The worker with the rank `args[0]` cannot be reached."""


class Exchange:
    """One rank's messages. Others may send to it before its part has started."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._loop = worker, worker.loop.asyncio_loop
        self._team: Team | None = None
        self._mailboxes: dict[tuple[int, str], deque[Any]] = defaultdict(deque)
        self._senders: dict[int, Sender] = {}
        self._receivers: dict[int, Receiver] = {}
        self._connecting: list[asyncio.Task[None]] = []
        self._servers: dict[str, Callable[[int, Any], None]] = {}
        self._loop_reads = False
        self._news = threading.Event()
        """Set when the event loop has done something that the part may be waiting for."""
        self._failure: Exception | None = None
        self.on_failure: Callable[[], None] = lambda: None
        """Called on the event loop when the part must stop."""

    # For the part's thread

    def join(self, team: Team) -> None:
        self._team, self._peers = team, team.peers.split()
        self.rank, self.ranks = team.rank, len(self._peers) // 2

    def send(self, rank: int, message: Any, channel: str = "") -> None:
        """The arrays in the message must not change afterwards. A server may call this too."""
        if (sender := self._senders.get(rank)) is None:
            new = Sender(self._loop, partial(self.fail, PeerLost(rank)))
            if (sender := self._senders.setdefault(rank, new)) is new:
                self._loop.call_soon_threadsafe(self._open, rank)
        sender.send((channel, message))

    def receive(self, rank: int, channel: str = "") -> Any:
        """Wait for a rank's next message. If it is long in coming, the link is checked."""
        assert self._team is not None
        mailbox, asked = self._mailboxes[rank, channel], perf_counter()
        while not mailbox:
            self.check()
            if self._loop_reads or (receiver := self._receivers.get(rank)) is None:
                self._news.wait(self._team.timeout_seconds / 2)
                self._news.clear()
            else:
                receiver.wait(_POLL_SECONDS)
                self._read(rank, receiver)
            if perf_counter() - asked > self._team.timeout_seconds / 2:
                asyncio.run_coroutine_threadsafe(self._ping(rank), self._loop)
                asked = perf_counter()
        return mailbox.popleft()

    def has_message(self, rank: int, channel: str) -> bool:
        """For a part that serves."""
        return bool(self._mailboxes[rank, channel])

    def serve(self, channel: str, answer: Callable[[int, Any], None]) -> None:
        """Have the event loop call `answer(rank, message)` for each message on the channel. Call
        it before `receive`."""

        def start() -> None:
            for rank in [*self._receivers]:
                self._watch(rank)

        self._servers[channel], self._loop_reads = answer, True
        self._loop.call_soon_threadsafe(start)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Wait until all that was sent has left."""
        asyncio.run_coroutine_threadsafe(self._end(), self._loop).result()
        self.check()

    def _read(self, rank: int, receiver: Receiver) -> None:
        try:
            receiver.read()
        except OSError:
            raise PeerLost(rank) from None

    def _deliver(self, rank: int, labelled: tuple[str, Any]) -> None:
        channel, message = labelled
        if (answer := self._servers.get(channel)) is not None:
            answer(rank, message)
        else:
            self._mailboxes[rank, channel].append(message)

    # On the event loop

    async def accept(self, comm: Any, rank: int) -> None:
        receiver = Receiver(await accept_socket(comm), partial(self._deliver, rank))
        if self._failure is not None:
            receiver.close()
            return
        self._receivers[rank] = receiver
        self._news.set()
        if self._loop_reads:
            self._watch(rank)

    def fail(self, failure: Exception) -> None:
        if self._failure is None:
            self._failure = failure
            self._servers.clear()
            self._news.set()
            for task in self._connecting:
                task.cancel()
            for sender in [*self._senders.values()]:
                sender.close()
            for rank in [*self._receivers]:
                self._drop(rank)
            self.on_failure()

    def _watch(self, rank: int) -> None:
        def read() -> None:
            try:
                self._read(rank, receiver)
            except Exception as error:
                self.fail(error)
            if receiver.has_ended:
                self._drop(rank)
            self._news.set()

        receiver = self._receivers[rank]
        self._loop.add_reader(receiver.socket, read)
        read()

    def _drop(self, rank: int) -> None:
        if (receiver := self._receivers.pop(rank, None)) is not None:
            self._loop.remove_reader(receiver.socket)
            receiver.close()

    def _open(self, rank: int) -> None:
        if self._failure is None:
            self._connecting.append(asyncio.ensure_future(self._connect(rank)))

    async def _connect(self, rank: int) -> None:
        assert self._team is not None
        address, session = self._peers[2 * rank : 2 * rank + 2]
        hello = {"op": OPERATION, "reply": False, "close": True, "session": session}
        where = {"team": self._team.name, "source": self.rank, "rank": rank}
        comm = None
        try:
            comm = await connect(address, **self._worker.connection_args)
            self._senders[rank].start(await offer_socket(comm, hello | where))
        except OSError:
            self.fail(PeerLost(rank))
        except PartFailed as failure:
            self.fail(failure)
        finally:
            if comm is not None:
                comm.abort()

    async def _ping(self, rank: int) -> None:
        assert self._team is not None
        with suppress(OSError):
            async with asyncio.timeout(self._team.timeout_seconds):
                await self._worker.rpc(self._peers[2 * rank]).echo(data=b"")
                return
        self.fail(PeerLost(rank))

    async def _end(self) -> None:
        """The loop goes on reading, so that each peer can end its stream in its own time."""
        self._servers.clear()
        self._loop_reads = True
        for rank in [*self._receivers]:
            self._watch(rank)
        for sender in self._senders.values() if self._failure is None else ():
            sender.end()
        for sender in self._senders.values() if self._failure is None else ():
            await sender.closed.wait()
