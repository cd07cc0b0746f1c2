"""The virtual clock, described machines, the lower bound, and simulating a trace."""

from functools import partial

import numba
import numpy as np
import pytest

import startile
from harness import ROOT, increment
from startile.policies import Dmdas, Random
from startile.runtime.models import Store
from startile.runtime.scheduler.policies import BY_NAME

OVERHEAD = 15e-6
CLUSTER = (ROOT / "examples/cluster.toml").read_text()
CPU = '[[device]]\nkind = "cpu"\nflops_per_second = 1e9\nbytes_per_second = 1e9\n'


@startile.codelet(("rw",), cost=lambda *_: startile.Work(flops=1e9))
def gigaflop(x):
    x += 1


def virtual(**settings):
    return startile.Runtime(**{"clock": "virtual", "home": False} | settings)


def device(kind, workers, speed=1.0, **fields):
    return startile.Device(kind, kind, kind, workers, speed * 1e9, 1e9, **fields)


def taking(**seconds):
    codelet = startile.Codelet("work", ("rw",))
    for kind, duration in seconds.items():
        codelet.implementation(kind, cost=lambda *_, duration=duration: duration)(lambda x: None)
    return codelet


@pytest.fixture
def machine(tmp_path):
    def write(text):
        (path := tmp_path / "machine.toml").write_bytes(
            text.encode() if type(text) is str else text
        )
        return path

    return write


def test_values_are_real_and_time_is_modelled(machine):
    with virtual(machine=machine(CPU + "workers = 2")) as rt:
        x = rt.zeros(3)
        for tile in [*x.partition((1,))] * 2:
            rt.submit(gigaflop, tile)
        assert x.read().tolist() == [2, 2, 2]
        rt.submit(gigaflop, x)
    summary = rt.trace.summary()
    assert (summary.clock, summary.lower_bound) == ("virtual", pytest.approx(3.5))
    assert rt.trace.tasks[-1].end == pytest.approx(4 * (1 + OVERHEAD))


def test_without_compute_nothing_runs_or_is_allocated():
    with virtual(compute=False) as rt:
        x = rt.zeros(1 << 50)
        rt.run(startile.codelet(("rw",), cost=lambda *_: 1.0)(lambda x: 1 / 0), x)
        with pytest.raises(startile.StateError, match="compute=False"):
            x[:1].read()


def test_models_are_frozen_at_the_start_and_nothing_is_stored(tmp_path):
    def measure():
        with startile.Runtime(cpu=1, home=tmp_path) as wall:
            for _ in range(5):
                wall.submit(increment, wall.zeros(1))
        return Store(tmp_path).read()[0]

    first = measure()
    with virtual(home=tmp_path) as rt:
        second = measure()
        for _ in range(20):
            rt.submit(increment, rt.zeros(1))
    assert [t.end - t.start for t in rt.trace.tasks] == pytest.approx([first.value] * 20)
    assert Store(tmp_path).read() == [second]


def test_a_task_that_nothing_prices_is_a_guess_and_says_so():
    with virtual() as rt, pytest.warns(startile.StartileWarning, match="no cost") as warned:
        [rt.submit(increment, rt.zeros(size)) for size in (1, 2)]
    assert (len(warned), rt.trace.tasks[0].candidates[0].source) == (1, "guess")


def on_a_small_cluster(machine, policy):
    text = CLUSTER.replace("nodes = 64", "nodes = 3").replace("count = 8", "count = 2")
    with virtual(machine=machine(text), policy=policy, compute=False) as rt:
        q, k, v = (rt.register(np.empty((6, 2048, 64), "f4")) for _ in range(3))
        startile.attention(q, k, v, causal=True, tile=(512, 2048))
    return rt.trace


@pytest.mark.parametrize("policy", BY_NAME)
def test_a_run_repeats_exactly_and_so_does_its_simulation(machine, policy, tmp_path):
    first, second = (on_a_small_cluster(machine, policy) for _ in range(2))
    assert (first.tasks, first.transfers) == (second.tasks, second.transfers)
    first.save(tmp_path / "run.json")
    loaded = startile.Trace.load(tmp_path / "run.json")
    assert (loaded.transfers, loaded.peak_bytes) == (first.transfers, first.peak_bytes)
    assert loaded.simulate().summary().makespan == pytest.approx(first.summary().makespan, rel=0.02)


def test_data_crosses_the_network_once_for_each_node(machine):
    text = CLUSTER.replace("nodes = 64", "nodes = 2").replace("count = 8", "count = 4")
    reading = startile.codelet(("r",), cost=lambda *_: 1.0)(lambda x: None)
    with virtual(machine=machine(text)) as rt:
        x = rt.register(np.zeros(1 << 20))
        for _ in range(8):
            rt.submit(reading, x, on="cuda")
    crossing = [
        t for t in rt.trace.transfers if "node1" in t.destination and "node1" not in t.source
    ]
    assert (len(rt.trace.transfers), len(crossing)) == (8, 1)
    assert crossing[0].predicted == pytest.approx(20e-6 + (8 << 20) / 25e9)


def test_the_bound_divides_the_work_among_unequal_workers():
    with virtual(cpu=0, devices=[device("a", 2), device("b", 1)], policy="random") as rt:
        for codelet in (taking(a=10, b=1), taking(a=2, b=1)) * 30:
            rt.submit(codelet, rt.zeros(1))
    assert rt.trace.summary().lower_bound == pytest.approx(30)  # b takes all of the first kind.


def test_the_bound_follows_a_chain_where_it_is_fastest():
    with virtual(cpu=0, devices=[device("a", 9), device("b", 9)], policy="eager") as rt:
        x = rt.zeros(1)
        for _ in range(5):
            rt.submit(taking(a=3, b=2), x)
    assert rt.trace.summary().lower_bound == pytest.approx(10)


def test_a_measured_trace_is_simulated_under_another_policy_and_machine(rt, machine):
    for tile in [*rt.zeros(8).partition((1,))] * 3:
        rt.submit(gigaflop, tile)
    rt.wait()
    measured, other = rt.trace.summary(), rt.trace.simulate(policy="lws")
    assert (other.clock, other.policy) == ("virtual", "lws")
    assert other.summary().busy == pytest.approx(measured.busy)
    assert [t.dependencies for t in other.tasks] == [t.dependencies for t in rt.trace.tasks]
    slower = rt.trace.simulate(machine=machine(CPU + "workers = 8"))
    scale = rt.devices[0].flops_per_second / 1e9
    assert slower.summary().busy == pytest.approx(scale * measured.busy)
    assert len({task.worker for task in slower.tasks}) == 8
    with pytest.raises(ValueError, match="nothing on that machine can run task 0"):
        rt.trace.simulate(machine=machine(CPU.replace("cpu", "tpu")))


def test_an_incomplete_trace_is_not_simulated():
    with startile.Runtime(home=False, trace_limit=1) as rt:
        rt.submit(increment, rt.zeros(1))
        rt.submit(increment, rt.zeros(1))
    with pytest.raises(ValueError, match=r"dropped \d records"):
        rt.trace.simulate()


@pytest.mark.parametrize(
    "text", [CLUSTER, "\ufeff" + CLUSTER.replace("\n", "\r\n")], ids=["lf", "bom"]
)
def test_the_example_machine(machine, text):
    with virtual(machine=machine(text)) as rt:
        assert repr(rt) == "<Runtime 512 cpu, 512 cuda, dmdas>"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "device is missing"),
        ("nodes = ", "is not TOML"),
        (CPU.encode("utf-16"), "not UTF-8"),
        ("format_version = 2\nfuture = 1", "format version 2"),
        (CPU + "worker = 2", "device 1: there is no key 'worker': did you mean 'workers'"),
        (CPU + "workers = 0", "workers must be at least 1"),
        (CPU + "watts = nan", "watts must be finite"),
        (CPU + "stand_in = 3", "stand_in must be text"),
        (CPU + 'memory_bytes = "1GiB"', "both memory_bytes and link"),
        (
            CPU + "memory_bytes = 1\nlink = {latency_seconds = 0}",
            "link: bytes_per_second is missing",
        ),
        (CPU.replace("1e9", '"fast"'), "flops_per_second must be a number"),
        (CPU.replace("[[device]]", "[device]"), r"starts with \[\[device\]\]"),
        (CPU + CPU, "same name"),
        ("nodes = 2\n" + CPU, r"need a \[network\]"),
        (CLUSTER.replace("nodes = 64", "nodes = 4000"), "up to 4,096 devices"),
        ("#" * (1 << 21), "too large"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_machine_file(machine, text, message):
    with pytest.raises(startile.FileError, match=message):
        virtual(machine=machine(text))


def test_a_machine_stands_alone(machine):
    with pytest.raises(ValueError, match="leave out cpu"):
        virtual(machine=machine(CPU), cpu=2)
    with pytest.raises(startile.FileError, match="cannot read"):
        virtual(machine="no such file")


def test_values_come_from_a_cpu_implementation_that_can_run(machine):
    work = startile.Codelet("work", ("w",), cost=lambda *_: 1.0)
    work.implementation("cpu", name="short", can_run=lambda *_: "too long")(lambda x: x.fill(1))
    work.implementation("cpu", name="any")(lambda x: x.fill(2))
    work.implementation("tpu")(lambda x: x.fill(3))
    with virtual(machine=machine(CPU.replace("cpu", "tpu"))) as rt:
        rt.submit(work, x := rt.zeros(1))
        assert x.read() == 2


@pytest.mark.parametrize("policy", [partial(Dmdas, energy=10), partial(Random, seed=5)])
def test_a_simulation_keeps_the_policys_settings_and_the_critical_path(policy, tmp_path):
    devices = [device("a", 1, watts=1), device("b", 2, watts=1000)]
    with virtual(cpu=0, devices=devices, policy=policy()) as rt:
        handles = [rt.zeros(1) for _ in range(6)] + [rt.zeros(1)] * 6
        with rt.capture() as graph:
            for x in handles:
                rt.submit(taking(a=2, b=1), x)
        graph.run()
    rt.trace.save(tmp_path / "run.json")
    again = startile.Trace.load(tmp_path / "run.json").simulate()
    assert [(t.worker, round(t.start)) for t in again.tasks] == [
        (t.worker, round(t.start)) for t in rt.trace.tasks
    ]


def test_compiling_counts_in_a_simulation_but_not_in_the_bound(rt):
    x, compiled = rt.zeros(1), startile.codelet(("rw",))(numba.njit(lambda x: None))
    for _ in range(3):
        rt.run(compiled, x)
    cold, *warm = (task.end - task.start for task in rt.trace.tasks)
    assert rt.trace.summary().lower_bound == pytest.approx(sum(warm) + min(cold, *warm))
    assert rt.trace.simulate().summary().busy == pytest.approx(sum(warm) + cold)
    assert rt.trace.summary().losses[0].cause == "compiling"
