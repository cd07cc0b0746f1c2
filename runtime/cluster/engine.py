"""The cluster engine: a thread that plans, between the program's threads and the Dask client's
event loop. Errands go to that loop, and what comes of them returns as events for the core."""

import asyncio
import atexit
import concurrent.futures
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty
from time import perf_counter
from typing import Any, TypeVar

from startile.runtime.base.errors import ClusterError, UnsupportedError
from startile.runtime.base.failure import Failure
from startile.runtime.cluster import results
from startile.runtime.cluster.batch import Order
from startile.runtime.cluster.connection import Connection
from startile.runtime.cluster.handover import Handover
from startile.runtime.cluster.membership import Roster
from startile.runtime.cluster.placement import ClusterPlacement, Errand, Outcome
from startile.runtime.cluster.replica_maps import Fetch
from startile.runtime.cluster.results import Results
from startile.runtime.cluster.retries import Retries
from startile.runtime.cluster.run_spec import Packer
from startile.runtime.cluster.submit import Courier
from startile.runtime.cluster.transport import Wire, in_time
from startile.runtime.cluster.worker_state import Member, RemoteDevice, signatures_for
from startile.runtime.devices.photonic.device import Photonic
from startile.runtime.engines import lifetime
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.settings import Settings
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.scheduler.placement import Action
from startile.runtime.tasks.job import HostJob, Job, TaskJob
from startile.runtime.trace.recorder import Recorder

T = TypeVar("T")

_LINGER_SECONDS = 0.025
"""While no thread waits, tasks gather for this long before they are planned."""
_GOODBYE_SECONDS = 3.0

# Handlers run latest first, and a runtime has to finish before Dask closes its clients.
atexit.register(lifetime.close_all)


class ClusterEngine(Engine):
    def __init__(self, settings: Settings, models: Models, recorder: Recorder) -> None:
        self.placement = ClusterPlacement(settings.policy, models)
        super().__init__(Core(self.placement, Budget(0, 0), 0, recorder.add), None, None)
        assert settings.cluster is not None
        if chips := [device for device in settings.cluster.devices if isinstance(device, Photonic)]:
            raise UnsupportedError(
                f"devices has the simulated chip {chips[0].name}, and a cluster runs on the wall "
                "clock: to model one with chips, pass clock='virtual' and a machine= file that "
                "has nodes and a chip"
            )
        self.now, self.recorder, self._models = perf_counter, recorder, models
        self.signatures = signatures_for((), models)
        self._devices: tuple[RemoteDevice, ...] = ()
        """Those that tasks are accepted for."""
        self._patience_seconds = settings.cluster.timeout_seconds
        self._packer = Packer()
        self._events: deque[Callable[[], None]] = deque()
        self._hurry = threading.Event()
        self._stranded_since: float | None = None
        self.wakeup.acquire()
        self._planner = threading.Thread(target=self._plan, name="startile planner", daemon=True)
        self.connection = Connection(settings.cluster, settings.home)
        try:
            self.wire = Wire(self.connection.client, direct=self.connection.processes is not None)
            self.await_on_loop(self._connect(settings))
            self.step(self._advance)
        except BaseException:
            self._disconnect()
            raise
        self._planner.start()

    def submit(self, job: TaskJob) -> None:
        self._packer.pack(job)
        super().submit(job)

    def wait(self, jobs: Sequence[Job], takes_all_back: bool = False) -> None:
        self._packer.refresh()
        super().wait(jobs, takes_all_back)

    def stop(self) -> None:
        super().stop()
        self._wake_planner()

    def join(self) -> None:
        self._planner.join()
        self._events.clear()
        self.placement.atlases.clear()
        self._disconnect()

    def await_on_loop(self, request: Coroutine[Any, Any, T]) -> T:
        """For the program's threads. Raises if the runtime breaks meanwhile."""
        self._check_client()
        if self.refusal is not None:
            request.close()
            self.check_usable()
        future = asyncio.run_coroutine_threadsafe(request, self.connection.loop)
        try:
            while not future.done():
                concurrent.futures.wait([future], timeout=0.1)
                self._check_client()
                self.check_usable()
            return future.result()
        finally:
            future.cancel()

    def take_events(self) -> None:
        """While no other thread is in the core."""
        while self._events:
            self._events.popleft()()

    def carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            assert isinstance(action, HostJob)
            action.signal.put(action)
        errands, self.placement.errands = self.placement.errands, []
        if errands:
            self._check_client()
        if errands and not self.stopped:
            self.connection.loop.call_soon_threadsafe(self._run_errands, errands)
        if self.placement.unplaced and self.wakeup.locked():
            self.wake_dispatcher()

    def pass_time(self, job: HostJob) -> bool:
        if job.signal.empty():
            self._wake_planner()
        try:
            job.signal.get(timeout=0.1)
        except Empty:
            self._check_client()
            return False
        return True

    def block(self, job: HostJob, event: Callable[[], None]) -> None:
        self._packer.refresh()
        super().block(job, event)

    def _check_client(self) -> None:
        try:
            self.wire.check()
        except ClusterError as error:
            self._fail(error)

    # The planner's thread

    def _plan(self) -> None:
        while self.wakeup.acquire() and not self.stopped:
            self._hurry.wait(_LINGER_SECONDS)
            self._hurry.clear()
            self.step(self._advance)

    def _wake_planner(self) -> None:
        self._hurry.set()
        self.wake_dispatcher()

    def _advance(self) -> None:
        core, placement = self.core, self.placement
        self.take_events()
        self.carry_out(core.dispatch(self.now()))  # Threads are woken before the planning.
        placement.plan()
        self.carry_out(core.dispatch(self.now()))
        if not placement.stranded and (placement.view.workers or not placement.unplaced):
            self._stranded_since = None
        elif self._stranded_since is None:
            self._stranded_since = self.now()
        elif self.now() - self._stranded_since > self._patience_seconds:
            problem = "no worker is left"
            if placement.stranded:
                problem = "no worker is left that can run {} ({})".format(*placement.stranded[0])
            self._fail(
                ClusterError(f"{problem}, and none has joined in {self._patience_seconds:g} s")
            )

    def _regroup(self, members: list[Member]) -> None:
        present = tuple([device for member in members for device in member.devices])
        known = self._devices
        self.recorder.add_devices([device for device in present if device not in known])
        kinds = {device.kind for device in present}
        # Tasks are still accepted for a kind that is gone, since another such worker may come.
        gone = {device.kind: device for device in known if device.kind not in kinds}
        self._devices = (*present, *gone.values()) if gone else present
        self.signatures = signatures_for(self._devices, self._models)
        self.placement.regroup(present)
        self.core.window = self.placement.window

    def _finish(self, outcome: Outcome, now: float) -> None:
        for job, error in self.placement.report(outcome, now):
            self.core.finish(job, error)

    def _fail(self, error: BaseException) -> None:
        is_expected = isinstance(error, ClusterError)
        message = str(error) if is_expected else f"the cluster engine broke: {error!r}"
        self.abort(Failure(message, error.__cause__ if is_expected else error, None, ClusterError))
        self._wake_planner()

    # The client's event loop

    def _post(self, event: Callable[..., None], *args: Any) -> None:
        self._events.append(partial(event, *args))
        if self.core.sleepers:
            self._hurry.set()
        self.wake_dispatcher()

    def _report(self, outcome: Outcome) -> None:
        self._post(self._finish, outcome, self.now())

    def _run_errands(self, errands: list[Errand]) -> None:
        for errand in errands if not self.stopped else ():
            if isinstance(errand, Order):
                self.courier.send(errand)
            elif isinstance(errand, Fetch):
                self.retries.spawn(
                    self.courier.fetch(errand, partial(self._post, self.placement.fetched))
                )
            else:
                self.courier.cancel(errand.orders)

    async def _connect(self, settings: Settings) -> None:
        assert settings.cluster is not None
        connection, record = self.connection, partial(self._post, self.recorder.add_record)

        def mend() -> None:
            self.retries.spawn(self.courier.checkpoints.mend())

        def regroup(members: list[Member]) -> None:
            self._post(self._regroup, members)
            mend()

        def supervise() -> None:
            """Our own workers have no nanny. One with the last copy of a checkpoint is spared."""
            if (processes := connection.processes) is not None:
                for name, address in self.roster.stuck():
                    if not self.courier.checkpoints.depend_on(address):
                        processes.kill(name)
                        self.roster.forget(address)
                processes.replace_the_dead()

        devices, caches = settings.cluster.devices, settings.home is not None
        group = results.new_name()
        handover = Handover(connection.client.id, group)
        self.roster = Roster(
            self.wire, self._patience_seconds, handover, devices, caches, regroup, mend, record
        )
        self.retries = Retries(self.roster, self._fail)
        self.courier = Courier(self.wire, self.roster, self.retries, self._report, record)
        self.results = Results(self.courier.checkpoints, self.wire, self.retries, group)
        await self.roster.start(*connection.expected_workers, supervise)
        self.retries.spawn(self.roster.watch(supervise))

    def _disconnect(self) -> None:
        async def leave() -> None:
            await self.retries.close()
            is_reachable = self.connection.client.status == "running"
            if is_reachable and self.connection.processes is None:
                await asyncio.gather(self.wire.release_all(), self.roster.say_farewell())

        async def leave_in_time() -> None:
            try:
                await in_time(_GOODBYE_SECONDS, leave())
            finally:
                await self.roster.close()

        try:
            if hasattr(self, "results") and self.connection.owns_client:
                self.results.invalidate()
            if hasattr(self, "results") and self.connection.loop.is_running():
                future = asyncio.run_coroutine_threadsafe(leave_in_time(), self.connection.loop)
                with suppress(Exception):  # What cannot be reached cannot be tidied.
                    future.result(_GOODBYE_SECONDS + 1)
        finally:
            self.connection.close()
