"""Ring attention on 2 to 256 modelled one-core workers, and what planning it costs the client.

The client's side is the real one, and its processor time is measured. Dask and the workers are
replaced by a model: a batch starts once its worker is free and its inputs have come over the link,
and takes its tasks' nominal times. The model's client is infinitely fast. So the real run could be
no quicker than the larger of the two times.

The problem is causal attention with 16 heads of 131,072 tokens, sharded evenly by tokens.
"""

import argparse
import itertools
import time
from collections import defaultdict
from functools import partial
from heapq import heappop, heappush
from typing import Any
from unittest import mock

import numpy as np

import startile
from startile.runtime.cluster.batch import PendingBatch
from startile.runtime.cluster.placement import ClusterPlacement, Outcome
from startile.runtime.cluster.program import Execution
from startile.runtime.cluster.replica_map import State
from startile.runtime.cluster.run_spec import RunSpecs
from startile.runtime.cluster.worker_state import WorkerState, signatures_for
from startile.runtime.engines.assembly import new_recorder
from startile.runtime.engines.engine import Engine
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.tasks.job import HostJob, TaskJob
from startile.runtime.trace.recorder import Recorder
from startile.runtime.tracing import Trace

SHAPE = (1, 16, 131072, 64)
CORE = startile.Device("cpu", "cpu", "modelled core", 1, 70e9, 20e9)
LINK = startile.Link(latency_seconds=100e-6, bytes_per_second=1.25e9)
DASK_SECONDS = 0.01
"""From one batch's end until a batch that waits for it starts, or the client hears of it."""


class ModelledCluster(Engine):
    def __init__(self, workers: int, models: Any, recorder: Recorder) -> None:
        self.placement = ClusterPlacement(startile.policies.Dmdas(), models)
        super().__init__(Core(self.placement, Budget(0, 0), 0, recorder.add), None, None)
        self.recorder = recorder
        self.workers = [
            WorkerState(f"w{i}", "", "", 1 << 30, 0.0, {None: LINK}) for i in range(workers)
        ]
        for ws in self.workers:
            ws.adopt([CORE])
        devices = tuple(ws.devices[0] for ws in self.workers)
        self.signatures = signatures_for(devices, models)
        self.placement.set_workers(devices)
        self.core.window = self.placement.window
        self.clock, self.batches, self.moved_bytes = 0.0, 0, 0
        self.now, self._run_specs = lambda: self.clock, RunSpecs()
        self._free_at: dict[WorkerState, float] = defaultdict(float)
        self._ended: dict[int, float] = {}
        self._reports: list[tuple[float, int, Outcome]] = []

    def submit(self, job: TaskJob) -> None:
        self._run_specs.pack(job)
        super().submit(job)

    def carry_out(self, actions: list[Any]) -> None:
        for action in actions:
            action.signal.put(action)
        instructions, self.placement.instructions = self.placement.instructions, []
        for pending in instructions:
            if isinstance(pending, PendingBatch):
                self._model(pending)

    def _model(self, pending: PendingBatch) -> None:
        ws = pending.batch.device.ws
        origins = [load.holding.version.origin for load in pending.loads]
        ready = max([self.clock, *(self._ended[batch.number] for batch in origins if batch)])
        start = max(self._free_at[ws], ready + DASK_SECONDS + pending.transfer_seconds)
        for holding, _, replica in pending.loads:
            if replica is not None and replica.location is None:
                replica.location = True  # type: ignore[assignment]
                self.moved_bytes += holding.version.nbytes(replica.box)
        seconds = [job.option._prior[0] for job in pending.jobs]  # type: ignore[union-attr]
        edges = [*itertools.accumulate(seconds, initial=start)]
        runs = [Execution(0, *ends) for ends in itertools.pairwise(edges)]
        self._free_at[ws] = self._ended[pending.batch.number] = edges[-1]
        report = Outcome(pending, pending.batch.device, {}, runs, {})  # type: ignore[arg-type]
        heappush(self._reports, (edges[-1] + DASK_SECONDS, pending.batch.number, report))
        self.batches += 1

    def pass_time(self, job: HostJob) -> bool:
        self.step(self.placement.plan)
        if job.signal.empty():
            self.clock += 0.025
            while self._reports and self._reports[0][0] <= self.clock:
                when, _, report = heappop(self._reports)
                self.step(partial(self._finish, report, when))
        return not job.signal.empty()

    def _finish(self, outcome: Outcome, now: float) -> None:
        for job, error in self.placement.report(outcome, now):
            self.core.finish(job, error)


def sharded(rt: startile.Runtime, engine: ModelledCluster) -> startile.Handle:
    handle, shard = rt.zeros(SHAPE, np.float32), SHAPE[2] // len(engine.workers)
    handle._view.root.chunks = (1,), SHAPE[1:2], (shard,) * len(engine.workers), SHAPE[3:]
    replica_map = engine.placement.replica_maps.get(handle._view)
    for i, ws in enumerate(engine.workers):
        box = (0, 1), (0, SHAPE[1]), (i * shard, (i + 1) * shard), (0, SHAPE[3])
        replica_map.set(box, State(replica_map.version(box).hold(ws)))
    return handle


def run(workers: int) -> None:
    def start_engine(settings: Any, models: Any, trace_file: None) -> tuple[Engine, Trace]:
        recorder = new_recorder(settings)
        recorder.epoch = 0.0
        return ModelledCluster(workers, models, recorder), Trace(recorder)

    with mock.patch("startile.runtime.runtime.start_engine", start_engine):
        rt = startile.Runtime(cluster=workers, home=False, trace_limit=0, watchdog=None)
    engine: Any = rt._engine
    q, k, v = (sharded(rt, engine) for _ in range(3))
    start = time.process_time()
    out = startile.attention(q, k, v, causal=True)
    out.wait()
    planning, summary = time.process_time() - start, rt.trace.summary(by="codelet")
    busy, tasks = summary["flash"].busy, rt.trace.tasks_run
    print(
        f"| {workers} | {engine.clock:.1f} | {busy / workers / engine.clock:.0%} "
        f"| {engine.moved_bytes / 2**30:.1f} | {tasks:,} | {engine.batches:,} "
        f"| {planning:.1f} | {1e6 * planning / tasks:,.0f} |",
        flush=True,
    )
    rt.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int, nargs="*", default=[2, 8, 16, 32, 64, 128, 256])
    counts = parser.parse_args().workers
    print(
        "| workers | seconds, modelled | efficiency, modelled | GiB moved | tasks | batches "
        "| client's seconds, measured | µs a task |\n|---|---|---|---|---|---|---|---|"
    )
    for workers in counts:
        run(workers)


if __name__ == "__main__":
    main()
