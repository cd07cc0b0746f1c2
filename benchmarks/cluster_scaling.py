"""Causal ring attention on 2 to 256 modelled one-core workers, and on 16 real ones that sleep.

The problem has 16 heads of 131,072 tokens, sharded evenly by tokens. A modelled run takes the
client's time for planning, which is measured, and then the slowest worker's time. A worker cuts its
share with the real code, and that is measured too. A task takes its nominal time. A shard comes
over the link while the one before is in use, and a worker sends one shard at a time.

A second figure adds the *overheads* that the real cluster shows in a call with next to no work: for
each worker, the processor time of the client and of Dask's scheduler, and for each task that of the
workers. They are too high if the machine has fewer cores than processes.

The real workers have the modelled core's times, since each task sleeps in place of computing. Their
link is loopback, and all share this machine's cores.
"""

import argparse
import gc
import time
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from unittest import mock

import dask.array as da
import distributed
import numpy as np
import psutil
from method import print_header, print_row

import startile
from startile.runtime.cluster.placement import ClusterPlacement
from startile.runtime.cluster.replica_map import State
from startile.runtime.cluster.worker_state import WorkerState, signatures_for
from startile.runtime.engines.assembly import new_recorder
from startile.runtime.engines.engine import Engine
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.trace.recorder import Recorder
from startile.runtime.tracing import Trace
from startile.runtime.unrolling import client, site

HEADS, TOKENS, SIZE, REAL_WORKERS = 16, 131072, 64, 16
CORE = startile.Device("cpu", "cpu", "modelled core", 1, 70e9, 20e9)
LINK = startile.Link(latency_seconds=100e-6, bytes_per_second=1.25e9)


def nominal_seconds(codelet: startile.Codelet, handles: Sequence[Any], args: Any) -> float:
    def each(name: str) -> list[Any]:
        get = attrgetter(name)
        return [[*map(get, x)] if type(x) is list else get(x) for x in handles]

    return CORE.prior_seconds(codelet.cost(each("shape"), each("dtype"), args or {}))


# The model


class ModelledCluster(Engine):
    """The client's side of a cluster, whose collectives end at once."""

    def __init__(self, workers: int, models: Any, recorder: Recorder) -> None:
        self.placement = ClusterPlacement(startile.policies.Dmdas(), models)
        super().__init__(Core(self.placement, Budget(0, 0), 0, recorder.add), None, None)
        self.recorder, self.now = recorder, time.perf_counter
        self.workers = [
            WorkerState(f"w{i}", "", "", 4 << 30, 0.0, {None: LINK}) for i in range(workers)
        ]
        for ws in self.workers:
            ws.adopt([CORE])
        self.present = tuple(ws.devices[0] for ws in self.workers)
        self.signatures = signatures_for(self.present, models)
        self.placement.set_workers(self.present)
        self.submitter = SimpleNamespace(teams=SimpleNamespace(run=lambda batches: []))

    def carry_out(self, actions: list[Any]) -> None:
        for action in actions:
            action.signal.put(action)

    def await_on_loop(self, answers: Any, is_cancellable: bool) -> Any:
        return answers

    def take_events(self) -> None:
        pass


class ModelledSite:
    """Notes a worker's visits: whose shard, its bytes, and the tasks' number and seconds."""

    def __init__(self, rank: int) -> None:
        self.rank, self.visits, self.planning_seconds = rank, list[list[Any]](), 0.0
        self._start = time.process_time()

    def visit(self, visits: Sequence[Any], owners: Any, visitors: Any) -> Iterator[Any]:
        self.planning_seconds = time.process_time() - self._start
        for visit, item in visits:
            nbytes = sum(np.prod(x.shape) * x.dtype.itemsize for x in visit.reads)
            self.visits.append([visit.rank, nbytes * (visit.rank != self.rank), 0, 0.0])
            yield item

    def submit(self, codelet: startile.Codelet, *handles: Any, args: Any = None, **_: Any) -> None:
        self.visits[-1][2] += 1
        self.visits[-1][3] += nominal_seconds(codelet, handles, args)


def sharded(rt: startile.Runtime, engine: ModelledCluster, tokens: int) -> startile.Handle:
    handle, shard = rt.zeros((1, HEADS, tokens, SIZE), np.float32), tokens // len(engine.workers)
    handle._view.root.chunks = (1,), (HEADS,), (shard,) * len(engine.workers), (SIZE,)
    replica_map = engine.placement.replica_maps.get(handle._view)
    for i, ws in enumerate(engine.workers):
        box = (0, 1), (0, HEADS), (i * shard, (i + 1) * shard), (0, SIZE)
        replica_map.set(box, State(replica_map.version(box).hold(ws)))
    return handle


def planned(workers: int, tokens: int) -> tuple[float, list[ModelledSite]]:
    """The client's processor seconds for planning a call, and what each worker would do."""

    def start_engine(settings: Any, models: Any, trace_file: None) -> tuple[Engine, Trace]:
        recorder = new_recorder(settings)
        return ModelledCluster(workers, models, recorder), Trace(recorder)

    with mock.patch("startile.runtime.runtime.start_engine", start_engine):
        rt = startile.Runtime(cluster=workers, home=False, trace_limit=0, watchdog=None)
    inputs, seconds, sites = [sharded(rt, rt._engine, tokens) for _ in range(3)], [], []
    with rt, mock.patch.object(client, "unroll", wraps=client.unroll) as unroll:
        for _ in range(3):
            start = time.process_time()
            startile.attention(*inputs, causal=True)
            seconds.append(time.process_time() - start)
        _, submit_share, shares = unroll.call_args.args
        gc.freeze()  # A worker has only its own objects to collect.
        for rank, share in enumerate(shares):
            sites.append(ModelledSite(rank))
            submit_share(sites[-1], share.args)
            gc.freeze()
    return float(np.median(seconds)), sites


def slowest_worker(sites: list[ModelledSite], task_seconds: float) -> float:
    """A worker asks for a shard once it has finished with the one before the last."""
    ends = [[x.planning_seconds] * 2 for x in sites]
    sent, received = [0.0] * len(sites), [0.0] * len(sites)
    heapify(requests := [(x.planning_seconds, x.rank, 0) for x in sites if x.visits])
    while requests:
        arrival, rank, n = heappop(requests)
        owner, nbytes, tasks, seconds = sites[rank].visits[n]
        if nbytes:
            start = max(arrival + LINK.latency_seconds, sent[owner], received[rank])
            arrival = sent[owner] = received[rank] = start + LINK.seconds(nbytes)
        ends[rank].append(max(arrival, ends[rank][-1]) + seconds + tasks * task_seconds)
        if n + 1 < len(sites[rank].visits):
            heappush(requests, (ends[rank][-2], rank, n + 1))
    return max(its[-1] for its in ends)


def modelled(workers: int, tokens: int, dask_seconds: float, task_seconds: float) -> float:
    """Print a row, and return the seconds with overheads."""
    planning, sites = planned(workers, tokens)
    _, nbytes, tasks, busy = np.sum([visit for x in sites for visit in x.visits], axis=0)
    ideal = 4 * HEADS * SIZE * tokens * (tokens + 1) / 2 / CORE.flops_per_second / workers
    assert busy >= 0.999 * ideal * workers
    slowest = slowest_worker(sites, 0.0)
    in_all = planning + workers * dask_seconds + slowest_worker(sites, task_seconds)
    print_row(
        workers, f"{tokens:,}", f"{planning:.2f}", f"{slowest:.2f}",
        f"{ideal / (planning + slowest):.0%}", f"{ideal / in_all:.0%}", f"{nbytes / 2**30:.0f}",
        f"{tasks:,.0f}",
    )  # fmt: skip
    return in_all


# The real workers


def sleep_in_place_of_computing(speed: float) -> None:
    """On a worker. Tasks take their nominal time over `speed`."""
    submit, stand_ins = vars(site).setdefault("real_submit", site.Site.submit), {}

    def submit_stand_in(self: Any, codelet: Any, *handles: Any, args: Any = None, **how: Any):
        if codelet not in stand_ins:
            modes = [mode.name for mode in codelet.modes]
            stand_ins[codelet] = startile.Codelet(codelet.name, modes)
            stand_ins[codelet].implementation("cpu")(lambda *_, seconds: time.sleep(seconds))
        seconds = nominal_seconds(codelet, handles, args) / speed
        return submit(self, stand_ins[codelet], *handles, args={"seconds": seconds}, **how)

    site.Site.submit = submit_stand_in


def real(rt: startile.Runtime, tokens: int, size: int, rounds: int) -> np.ndarray:
    """Medians for a call: seconds, the processor seconds of the client with its scheduler, those
    of the workers, and its tasks."""
    addresses, shape = sorted(rt.client.nthreads()), (1, HEADS, tokens // REAL_WORKERS, size)
    chunks = [
        [rt.client.submit(np.ones, shape, np.float32, workers=[x], pure=False) for x in addresses]
        for _ in range(3)
    ]
    distributed.wait(chunks)
    inputs = [
        rt.register(da.concatenate([da.from_delayed(x, shape, np.float32) for x in row], 2))
        for row in chunks
    ]
    local = rt._engine.connection.processes
    processes = [psutil.Process(x and x.pid) for x in (None, local.scheduler, *local.workers)]

    def clocks() -> np.ndarray:
        used = [sum(process.cpu_times()[:2]) for process in processes]
        return np.array([time.perf_counter(), sum(used[:2]), sum(used[2:]), rt.trace.tasks_run])

    taken = []
    for _ in range(1 + rounds):
        before = clocks()
        startile.attention(*inputs, causal=True).wait()
        taken.append(clocks() - before)
    assert not rt.trace.recoveries
    return np.median(taken[1:], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int, nargs="*", default=[16, 64, 128, 256])
    counts = parser.parse_args().workers
    with startile.Runtime(cluster=REAL_WORKERS, cpu=1, cluster_timeout=120, home=False) as rt:
        print(f"Measured on {rt.devices[0].model}.")
        # With no sleep and next to no data, all that is left is overhead.
        rt.client.run(sleep_in_place_of_computing, 1e9)
        _, own, theirs, tasks = real(rt, TOKENS, 1, rounds=9)
        rt.client.run(sleep_in_place_of_computing, 1.0)
        seconds, *_ = real(rt, TOKENS, SIZE, rounds=2)
    dask_seconds = (own - planned(REAL_WORKERS, TOKENS)[0]) / REAL_WORKERS
    print(f"Overheads: {1e3 * dask_seconds:.1f} ms a worker, {1e3 * theirs / tasks:.2f} ms a task.")
    print_header(
        "workers", "tokens", "client's seconds, measured", "slowest worker's seconds", "efficiency",
        "with overheads", "GiB moved", "tasks",
    )  # fmt: skip
    totals = {
        count: modelled(count, TOKENS, dask_seconds, theirs / tasks)
        for count in sorted({*counts, REAL_WORKERS})
    }
    modelled(max(counts), 4 * TOKENS, dask_seconds, theirs / tasks)
    print(f"\n{REAL_WORKERS} real workers: {seconds:.1f} s. Model: {totals[REAL_WORKERS]:.1f} s.")


if __name__ == "__main__":
    main()
