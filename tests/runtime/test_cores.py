"""Machines of many cores and several NUMA nodes, described to a machine that has few."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import startile
from harness import increment, python
from startile.runtime.devices import cores
from startile.runtime.devices.cores import Core
from startile.runtime.engines import assembly, blas
from startile.runtime.graphs import parking

CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs to choose between two CPUs")


@startile.codelet(("rw",))
@numba.njit(nogil=True)
def bump(x):
    x += 1


def describe(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("files", "count"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "6400000 100000"}, 8),
        ({}, 8),
    ],
)
def test_usable_cores_heeds_affinity_and_quota(files, count, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    describe(tmp_path, files)
    assert cores.usable_cores(tmp_path) == count


def test_a_core_counts_once_and_cores_come_in_order_of_node(tmp_path, monkeypatch):
    siblings = {
        f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    nodes = {"node/node0/cpulist": "0,2,4,6", "node/node2/cpulist": "1,3,5,7"}
    describe(tmp_path / "sys/devices/system", siblings | nodes | {"node/node1/cpulist": ""})
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 4, 5, 6}, raising=False)
    assert cores.physical_cores(tmp_path) == [Core(0, {0, 4}), Core(0, {6}), Core(2, {1, 5})]
    assert cores.usable_cores(tmp_path) == 3


def test_a_system_with_no_affinity_mask_counts_physical_cores(tmp_path, monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 12 if logical else 6)
    assert cores.usable_cores(tmp_path) == 6


@pytest.fixture
def two_nodes(monkeypatch):
    """Of two cores each, of which only the second exists."""
    cpus = CPUS[-1] + 1, CPUS[0], CPUS[-1] + 2, CPUS[1]
    described = [Core(n // 2, frozenset({cpu})) for n, cpu in enumerate(cpus)]
    monkeypatch.setattr(assembly, "physical_cores", lambda: described)


@needs_two_cpus
@pytest.mark.parametrize("workers", [4, 3])
def test_only_a_runtime_that_fills_the_machine_binds_its_workers(two_nodes, workers):
    barrier, masks = threading.Barrier(workers, timeout=60), {}

    @startile.codelet(())
    def spy():
        masks[threading.current_thread().name] = os.sched_getaffinity(0)
        barrier.wait()

    with startile.Runtime(cpu=workers, devices=[], home=False) as rt:
        for _ in range(workers):
            rt.submit(spy)
    bound = [{CPUS[0]}, {CPUS[0]}, {CPUS[1]}, {CPUS[1]}]
    assert [masks[name] for name in sorted(masks)] == (bound if workers == 4 else [{*CPUS}] * 3)
    assert os.sched_getaffinity(0) == {*CPUS}


@needs_two_cpus
def test_a_member_of_a_team_works_for_its_own_core_then_its_node_and_then_the_rest(
    two_nodes, monkeypatch
):
    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(None, member, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    def parallel(work, state, size, flags):
        with ThreadPoolExecutor(
            1, initializer=os.sched_setaffinity, initargs=(0, CPUS[1:2])
        ) as one:
            one.submit(work, state).result()
        work(state)

    team = SimpleNamespace(entry=lambda: (ctypes.cast(parallel, ctypes.c_void_p).value, 4))
    monkeypatch.setattr("startile._ops.call.team_for", lambda q: team)
    with startile.Runtime(cpu=4, devices=[], home=False) as rt:
        startile.attention(*np.ones((3, 4, 128, 64), np.float32))
    tasks = sorted(rt.trace.tasks, key=lambda task: task.start)
    assert [(task.id, task.worker) for task in tasks] == [(n, "cpu:3") for n in (3, 2, 0, 1)]


def meeting(rt, workers):
    """A graph whose tasks end only if they all run at once."""

    @startile.codelet(("rw",))
    @numba.njit(nogil=True)
    def meet(own, *, address, count):
        own[0] += 1
        for other in range(count):
            while load(address + 8 * other) < own[0]:
                pass

    rounds = np.zeros(workers, np.int64)
    with rt.capture() as graph:
        for own in rt.register(rounds).partition((1,)):
            rt.submit(meet, own, args={"address": rounds.ctypes.data, "count": workers})
    assert graph.compiled, graph.why_not_compiled
    return graph


@numba.extending.intrinsic
def load(typing, address):
    def generate(context, builder, signature, arguments):
        pointer = builder.inttoptr(arguments[0], arguments[0].type.as_pointer())
        builder.fence("seq_cst")
        return builder.load_atomic(pointer, "seq_cst", 8)

    return numba.int64(address), generate


def test_every_worker_joins_a_run_and_none_runs_python_to_do_so(monkeypatch):
    monkeypatch.setattr(parking, "sys", SimpleNamespace(modules={}))  # An import would wake them.
    calls = []
    threading.setprofile(lambda *_: calls.append(threading.current_thread().name))
    try:
        rt = startile.Runtime(cpu=9, devices=[], home=False)
    finally:
        threading.setprofile(None)
    with rt:
        graph = meeting(rt, 9)
        graph.run()
        calls.clear()
        for _ in range(3):
            graph.run()
        assert not [name for name in calls if name.startswith("startile cpu")]
        assert len({task.worker for task in rt.trace.tasks[-9:]}) == 9


def test_a_parked_worker_lowers_its_own_blas_threads(monkeypatch):
    counts = {}
    mkl = SimpleNamespace(
        internal_api="mkl",
        get_num_threads=lambda: 9999,
        set_num_threads=lambda threads: counts.update({threading.current_thread().name: threads}),
    )
    monkeypatch.setattr(blas, "_libraries", lambda: [blas._library(mkl)])
    monkeypatch.setattr(assembly, "usable_cores", lambda: 6)
    with startile.Runtime(cpu=3, devices=[], home=False) as rt:
        meeting(rt, 3).run()
    assert counts == {"startile cpu:1": 2, "startile cpu:2": 2}


def test_parked_workers_serve_several_threads_runs_and_tasks():
    def use(rt):
        data = np.zeros(32)
        tiles = [*rt.register(data).partition((1,))]
        with rt.capture() as graph:
            for tile in tiles:
                rt.submit(bump, tile)
        for n in range(150):
            graph.run()
            if n % 5 == 0:
                rt.submit(increment, tiles[0]).wait()
        return data.tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with startile.Runtime(cpu=16, devices=[], home=False) as rt, ThreadPoolExecutor(3) as pool:
            assert [*pool.map(use, [rt] * 3)] == [[180] + [150] * 31] * 3
    finally:
        sys.setswitchinterval(interval)


def test_a_burst_of_groups_is_spread_over_many_workers():
    step = startile.codelet(("rw",), cost=lambda *_: startile.Work(flops=1e9))(lambda x: None)
    with startile.Runtime(cpu=64, devices=[], home=False, clock="virtual") as rt:
        for n, tile in [*enumerate(rt.register(np.zeros(64)).partition((1,)))] * 2:
            rt.submit(step, tile, group=f"chain {n}")
    assert len({(task.group, task.worker) for task in rt.trace.tasks}) == 64
    assert len({task.worker for task in rt.trace.tasks}) == 64


def test_tracemalloc_may_stop_while_workers_go_to_sleep():
    """CPython crashes if a thread without the GIL allocates just then."""
    program = """
        import tracemalloc, numpy as np, startile
        q = np.ones((64, 8), np.float32)
        with startile.Runtime(cpu=8, devices=[]):
            for _ in range(3000):
                tracemalloc.start()
                out = startile.attention(q, q, q, tile=(4, 64))
                tracemalloc.stop()
        print(out.mean())
    """
    assert python(program).stdout.strip() == "1.0"
