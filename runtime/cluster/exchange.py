"""Messages between the parts of a collective, over Dask's connections from worker to worker.

A part runs on a thread of its own, and the connections belong to its worker's event loop. Sending
never waits. Messages from one rank on one channel arrive in order.
"""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from distributed.comm import connect
from distributed.protocol import to_serialize

from startile.runtime.cluster.program import Team

OPERATION = "startile_exchange"
"""The name of the handler that a worker has for these connections."""
_COPIED_BYTES = 1 << 16
"""A larger array is sent from where it lies."""


class Aborted(Exception):
    """The client has given up this attempt."""


class PeerLost(Exception):
    """The worker with the rank `args[0]` cannot be reached."""


class Exchange:
    """One rank's messages. Others may send to it before its part has started."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._loop = worker, worker.loop.asyncio_loop
        self._team: Team | None = None
        self._mailboxes: dict[tuple[int, str], SimpleQueue[Any]] = defaultdict(SimpleQueue)
        self._outboxes: dict[int, asyncio.Queue[Any]] = {}
        self._writers: list[asyncio.Task[None]] = []
        self._servers: dict[str, Callable[[int, Any], None]] = {}
        self._failure: Exception | None = None
        self.on_failure: Callable[[], None] = lambda: None
        """Called on the event loop when the part must stop."""

    # For the part's thread

    def join(self, team: Team) -> None:
        self._team, self._peers = team, team.peers.split()
        self.rank, self.ranks = team.rank, len(self._peers) // 2

    def send(self, rank: int, message: Any, channel: str = "") -> None:
        """The arrays in the message must not change afterwards."""
        large: list[Any] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (data := buffer.raw()).nbytes > _COPIED_BYTES:
                large.append(to_serialize(data))
            return data.nbytes <= _COPIED_BYTES

        data = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        self._loop.call_soon_threadsafe(self._post, rank, (channel, data, *large))

    def receive(self, rank: int, channel: str = "") -> Any:
        """Wait for a rank's next message. If it is long in coming, the link is checked."""
        assert self._team is not None
        mailbox = self._mailboxes[rank, channel]
        while True:
            self.check()
            try:
                frames = mailbox.get(timeout=self._team.timeout_seconds / 2)
            except Empty:
                asyncio.run_coroutine_threadsafe(self._ping(rank), self._loop)
            else:
                if frames is not None:
                    return _unpacked(frames)

    def has_message(self, rank: int, channel: str = "") -> bool:
        return not self._mailboxes[rank, channel].empty()

    def serve(self, channel: str, answer: Callable[[int, Any], None]) -> None:
        """Have the event loop call `answer(rank, message)` for each message on the channel."""

        def start() -> None:
            self._servers[channel] = answer
            for (rank, name), mailbox in [*self._mailboxes.items()]:
                while name == channel and self._failure is None and not mailbox.empty():
                    answer(rank, _unpacked(mailbox.get()))

        self._loop.call_soon_threadsafe(start)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Wait until all that was sent has left."""
        asyncio.run_coroutine_threadsafe(self._flush(), self._loop).result()
        self.check()

    # On the event loop

    async def read_from(self, comm: Any, rank: int) -> None:
        """Take the messages of one connection. Its last is None, so a break is never missed."""
        try:
            while (message := await comm.read()) is not None:
                channel, *frames = message
                if (answer := self._servers.get(channel)) is not None:
                    answer(rank, _unpacked(frames))
                elif self._failure is None:
                    self._mailboxes[rank, channel].put(frames)
        except OSError:
            self.fail(PeerLost(rank))
        except Exception as error:
            self.fail(error)

    def fail(self, failure: Exception) -> None:
        if self._failure is None:
            self._failure = failure
            self._servers.clear()
            for mailbox in [*self._mailboxes.values()]:
                mailbox.put(None)
            for writer in self._writers:
                writer.cancel()
            self.on_failure()

    def _post(self, rank: int, message: Any) -> None:
        if self._failure is None:
            if rank not in self._outboxes:
                self._outboxes[rank] = asyncio.Queue()
                self._writers.append(asyncio.ensure_future(self._write_to(rank)))
            self._outboxes[rank].put_nowait(message)

    async def _write_to(self, rank: int) -> None:
        assert self._team is not None
        (address, session), outbox = self._peers[2 * rank : 2 * rank + 2], self._outboxes[rank]
        hello = {"session": session, "team": self._team.name, "source": self.rank, "rank": rank}
        comm = None
        try:
            comm = await connect(address, **self._worker.connection_args)
            await comm.write({"op": OPERATION, "reply": False, "close": True, **hello})
            while (message := await outbox.get()) is not None:
                await comm.write(message)
            await comm.write(None)
            await comm.close()
        except OSError:
            self.fail(PeerLost(rank))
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

    async def _flush(self) -> None:
        self._servers.clear()
        for outbox in self._outboxes.values():
            outbox.put_nowait(None)
        await asyncio.gather(*self._writers, return_exceptions=True)


def _unpacked(frames: Any) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])
