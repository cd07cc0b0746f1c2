"""Scheduling, on the core alone: tasks take made-up times, and nothing sleeps."""

import re
from collections import Counter

import pytest

import startile
from harness import ROOT, Rig, device, increment, look
from startile.policies import Dm, Dmda, Dmdas, Eager, Heteroprio, Lws, Random
from startile.runtime.devices import Device, Link

every_policy = pytest.mark.parametrize("policy", [Eager, Dm, Dmda, Dmdas, Lws, Heteroprio, Random])
model_policies = pytest.mark.parametrize("policy", [Dmda, Dmdas])


def codelet(*implementations, modes=("rw",), **declared):
    """Each implementation is "kind" or "kind/name"."""
    made = startile.Codelet("work", modes, **declared)
    for name in implementations:
        made.implementation(name.partition("/")[0], name=name)(lambda *_: None)
    return made


def calibrate(rig, work, nbytes=1):
    for _ in range(3 * len(work.implementations)):
        rig.submit(work, rig.data(nbytes))
        rig.run()


@pytest.mark.parametrize("policy", [Eager, Dm, Dmda, Dmdas, Lws, Heteroprio])
def test_no_worker_idles_while_there_is_work(policy):
    rig = Rig(policy(), [device(workers=3)])
    for i in range(12):
        rig.submit(increment, rig.data(), group=i % 2 or None)
    assert set(Counter(task.worker for task in rig.run()).values()) == {4}
    assert rig.now == 4


@every_policy
def test_tasks_run_only_where_they_can_and_after_their_dependencies(policy):
    rig, either = Rig(policy(), [device("cpu"), device("gpu")]), codelet("cpu", "gpu")
    x = rig.data()
    for _ in range(5):
        rig.submit(codelet("gpu"), x)
        rig.submit(either, x, on="cpu")
    tasks = rig.run()
    assert [task.kind for task in tasks] == ["gpu", "cpu"] * 5
    assert [task.start for task in tasks] == list(range(10))
    assert all(sum(c.chosen for c in task.candidates) == 1 for task in tasks)


@pytest.mark.parametrize(
    ("policy", "order"), [(Eager, [0, 1, 2]), (Dmda, [0, 1, 2]), (Dmdas, [2, 0, 1])]
)
def test_only_dmdas_heeds_priority(policy, order):
    rig = Rig(policy(), [device(workers=1)])
    ids = [rig.submit(increment, rig.data(), priority=p).id for p in (0, 0, 5)]
    assert [ids.index(task.id) for task in rig.run()] == order


@model_policies
def test_the_faster_implementation_wins_after_a_few_probes(policy):
    rig, work = Rig(policy(), seconds={"cpu/slow": 9}), codelet("cpu/slow", "cpu/fast")
    for _ in range(100):  # All ready before anything is known.
        rig.submit(work, rig.data())
    tasks = rig.run()
    assert Counter(task.implementation for task in tasks) == {"cpu/slow": 3, "cpu/fast": 97}
    assert tasks[-1].reason == "lowest fitness"
    assert [(c.duration, c.source) for c in tasks[-1].candidates] == [
        (9, "history"),
        (1, "history"),
    ]


@model_policies
def test_an_unmeasured_device_gets_only_its_probes(policy):
    rig = Rig(policy(), [device("cpu"), device("gpu")], seconds={"gpu": 1000})
    work = codelet("cpu", "gpu")
    for _ in range(3):
        rig.submit(work, rig.data(), on="cpu")
    rig.run()
    for _ in range(50):
        rig.submit(work, rig.data())
    assert [task.reason for task in rig.run() if task.kind == "gpu"] == ["probe"] * 3


@model_policies
def test_unequal_devices_share_the_work_by_speed(policy):
    rig = Rig(policy(), [device("cpu", 2), device("gpu", 1)], seconds={"cpu": 4})
    calibrate(rig, work := codelet("cpu", "gpu"))
    for _ in range(60):
        rig.submit(work, rig.data())
    assert Counter(task.kind for task in rig.run())["gpu"] in (40, 41)
    assert rig.trace.summary().makespan <= 42


@pytest.mark.parametrize(
    ("nbytes", "weight", "winner"),
    [(10, 1, "gpu"), (200, 1, "cpu"), (200, 0, "gpu"), (400, 0, "cpu")],
)
def test_transfer_counts_against_a_device(nbytes, weight, winner):
    gpu = device("gpu", node="gpu0", memory_bytes=1000, link=Link(0.0, 100.0))
    rig = Rig(Dmda(transfer=weight), [device("cpu"), gpu], seconds={"cpu": 4})
    calibrate(rig, work := codelet("cpu", "gpu"), nbytes)
    rig.submit(work, rig.data(nbytes))
    (task,) = rig.run()
    assert task.kind == winner
    assert [(c.node, c.transfer) for c in task.candidates] == [("host", 0), ("gpu0", nbytes / 100)]
    assert [c.fitness for c in task.candidates] == pytest.approx(
        [4, 1 + (1 + weight) * nbytes / 100]
    )


def test_dmdas_takes_first_what_lacks_the_fewest_bytes():
    rig, work = (
        Rig(Dmdas(), [device("gpu", 1, node="gpu0", memory_bytes=1000, link=Link(0.0, 1e9))]),
        codelet("gpu"),
    )
    for nbytes in (30, 10, 20):
        rig.submit(work, rig.data(nbytes))
    assert [task.regions[0].bytes for task in rig.run()] == [10, 20, 30]


@model_policies
def test_a_group_keeps_to_one_worker(policy):
    rig = Rig(policy())
    x = rig.data()
    for group in "ab":
        for _ in range(5):
            rig.submit(look, x, group=group)
    assert len({(task.group, task.worker) for task in rig.run()}) == 2


@model_policies
def test_a_group_is_priced_as_a_whole(policy):
    seconds = {"cpu/first": 2, "gpu/first": 1, "cpu/second": 1, "gpu/second": 9}
    rig = Rig(policy(), [device("cpu"), device("gpu")], seconds)
    first, second = codelet("cpu/first", "gpu/first"), codelet("cpu/second", "gpu/second")
    calibrate(rig, first)
    calibrate(rig, second)
    for group, kinds in ((None, ["gpu", "cpu", "gpu"]), ("g", ["cpu"] * 3)):
        x = rig.data()
        for work in (first, second, first):
            rig.submit(work, x, group=group)
        tasks = rig.run()
        assert [task.kind for task in tasks] == kinds
    assert [c.group for c in tasks[0].candidates] == [3, 10]
    assert tasks[2].reason == "with its group"


def test_weights_are_checked():
    with pytest.raises(ValueError, match="energy"):
        Dmdas(energy=-1)


def test_dm_is_blind_to_transfers():
    gpu = device("gpu", memory_bytes=1000, link=Link(0.0, 1.0))
    for policy, winner in ((Dm, "gpu"), (Dmda, "cpu")):
        rig, work = Rig(policy(), [device("cpu"), gpu], seconds={"cpu": 4}), codelet("cpu", "gpu")
        calibrate(rig, work, 100)
        rig.submit(work, rig.data(100))
        assert rig.run()[0].kind == winner


def winner_of(policy, devices, seconds, work):
    calibrate(rig := Rig(policy, devices, seconds), work)
    rig.submit(work, rig.data())
    return rig.run()[0]


@pytest.mark.parametrize(("weight", "winner"), [(0, "gpu"), (0.001, "gpu"), (0.1, "cpu")])
def test_energy_is_weighed_against_time(weight, winner):
    devices = [device("cpu", watts=10), device("gpu", watts=300)]
    task = winner_of(Dmdas(energy=weight), devices, {"cpu": 2}, codelet("cpu", "gpu"))
    assert (task.kind, [c.energy for c in task.candidates]) == (winner, [20, 300])


def test_idle_power_counts_against_a_longer_run():
    devices = [device("cpu", watts=10), device("gpu", watts=300, idle_watts=200)]
    assert winner_of(Dmdas(energy=0.1), devices, {"cpu": 2}, codelet("cpu", "gpu")).kind == "gpu"


def test_unknown_energy_is_not_taken_for_none():
    devices = [device("cpu"), device("gpu", watts=300)]
    task = winner_of(Dmdas(energy=1), devices, {"cpu": 2}, codelet("cpu", "gpu"))
    assert (task.kind, [(c.energy, c.fitness) for c in task.candidates]) == (
        "gpu",
        [(None, 2), (300, 1)],
    )


def test_an_implementations_own_cost_and_energy():
    work = codelet("cpu", cost=lambda *_: 5.0, energy=lambda *_: 1.0)
    work.implementation("gpu", cost=lambda *_: 2.0, energy=lambda *_: 7.0)(lambda x: None)
    rig = Rig(Dmdas(), [device("cpu"), device("gpu")])
    rig.submit(work, rig.data())
    assert [(c.duration, c.energy) for c in rig.run()[0].candidates] == [(5, 1), (2, 7)]


@pytest.mark.parametrize("policy", [Dmdas, Heteroprio])
def test_a_starved_device_is_probed_again_and_wins_back_its_work(policy):
    rig = Rig(policy(), [device("cpu", 1), device("gpu", 1)], seconds={"gpu": 3})
    calibrate(rig, work := codelet("cpu", "gpu"))
    rig.takes["gpu"], x = 0.1, rig.data()
    for _ in range(400):
        rig.submit(work, x)
    kinds = [task.kind for task in rig.run()]
    assert 250 < kinds.index("gpu") == kinds.count("cpu") < 310


@model_policies
def test_an_idle_worker_takes_a_queued_task_only_if_that_ends_it_sooner(policy):
    def run(gpu_seconds_now):
        rig = Rig(policy(), [device("cpu", 1), device("gpu", 1)], seconds={"cpu": 10})
        calibrate(rig, work := codelet("cpu", "gpu"))
        for _ in range(44):
            rig.submit(work, rig.data())
        rig.takes["gpu"] = gpu_seconds_now
        return Counter(t.kind for t in rig.run() if t.reason.startswith("stolen")), rig

    assert not run(1)[0]
    stolen, rig = run(10)
    assert stolen["cpu"] >= 15
    assert rig.trace.summary().makespan <= 240
    task = next(task for task in rig.trace.tasks if task.reason == "stolen from gpu")
    assert task.candidates[0].chosen
    assert task.candidates[0].fitness < task.candidates[1].fitness


def test_lws_keeps_a_chain_on_its_worker_and_steals_when_idle():
    rig = Rig(Lws(), [device(workers=3)])
    chains, fanned = [rig.data(), rig.data()], rig.data()
    for x in chains * 5:
        rig.submit(increment, x)
    assert len({(task.regions[0].root, task.worker) for task in rig.run()}) == 2
    for work in [increment] + [look] * 6:
        rig.submit(work, fanned)
    assert Counter(task.reason.split()[0] for task in rig.run()[1:]) == {"made": 2, "stolen": 4}


def test_random_draws_by_speed_and_repeats_with_its_seed():
    def kinds(seed):
        rig = Rig(Random(seed), [device("cpu", 1), Device("gpu", "gpu", "gpu", 1, 9e9, 1e9)])
        work = codelet("cpu", "gpu")
        for _ in range(400):
            rig.submit(work, rig.data())
        return [task.kind for task in rig.run()]

    assert kinds(1) == kinds(1) != kinds(2)
    assert 25 < kinds(1).count("cpu") < 55


def test_heteroprio_gives_each_device_what_it_is_best_at_and_helps_only_with_a_backlog():
    seconds = {"cpu/dense": 20, "cpu/sparse": 1.5}
    rig = Rig(Heteroprio(), [device("cpu", 1), device("gpu", 1)], seconds)
    dense, sparse = codelet("cpu/dense", "gpu/dense"), codelet("cpu/sparse", "gpu/sparse")
    calibrate(rig, dense)
    calibrate(rig, sparse)

    def on_the_cpu(works):
        for work in works:
            rig.submit(work, rig.data())
        return Counter(task.implementation for task in rig.run() if task.kind == "cpu")

    assert on_the_cpu([sparse, dense] * 8) == {"cpu/sparse": 6}
    assert on_the_cpu([dense] * 15) == {}
    assert on_the_cpu([dense] * 30) == {"cpu/dense": 1}


class Stack:
    """A user's policy: the newest task first."""

    def __init__(self):
        self.tasks = []

    def push(self, task, view):
        self.tasks.append(task)

    def pop(self, worker, view):
        return self.tasks.pop()


def test_a_users_policy_places_tasks_and_is_traced():
    rig = Rig(Stack(), [device(workers=1)])
    ids = [rig.submit(increment, rig.data()).id for _ in range(3)]
    tasks = rig.run()
    assert ([task.id for task in tasks], rig.trace.policy) == (ids[::-1], "stack")
    assert all(task.candidates[0].chosen for task in tasks)


@pytest.mark.parametrize(
    ("pop", "message"),
    [
        (lambda self, *_: None, "holds 1 tasks"),
        (lambda self, *_: "a task", "did not hold"),
        (lambda self, *_: 1 / 0, "ZeroDivisionError"),
        (
            lambda self, worker, _: self.tasks.pop() if worker.name == "gpu:0" else None,
            "cannot run",
        ),
    ],
)
def test_a_broken_policy_is_an_error_and_no_hang(pop, message):
    policy = type("Broken", (Stack,), {"pop": pop})()
    with startile.Runtime(cpu=1, devices=[device("gpu")], policy=policy, home=False) as rt:
        task = rt.submit(increment, rt.zeros(1))
        with pytest.raises(startile.StateError, match=message):
            task.wait()


def test_built_in_policies_use_only_what_users_get():
    """mypy holds them to the protocols in policy.py, as long as they import nothing else."""
    for path in (ROOT / "runtime/scheduler/policies").glob("*.py"):
        outside = re.findall(
            r"from startile\.runtime\.(?!scheduler\.policies|base )", path.read_text()
        )
        assert not outside or path.name == "policy.py"


@pytest.mark.parametrize("policy", [Dmdas, Heteroprio])
def test_probes_are_capped_however_many_footprints_are_new(policy):
    rig = Rig(policy(), [device("cpu", 1), device("gpu", 1)], seconds={"gpu": 5000})
    work = codelet("cpu", cost=lambda *_: 1.0)
    work.implementation("gpu", name="gpu", cost=lambda *_: 20.0)(lambda x: None)
    for nbytes in [*range(1, 41)] * 6:
        rig.submit(work, rig.data(nbytes))
    assert [task.reason for task in rig.run() if task.kind == "gpu"].count("probe") == 3


def test_a_policy_that_uses_its_runtime_is_an_error_and_no_hang():
    policy = type("Curious", (Stack,), {"push": lambda *_: rt.status()})()
    with startile.Runtime(cpu=1, policy=policy, home=False) as rt:
        task = rt.submit(increment, rt.zeros(1))
        with pytest.raises(startile.StateError, match="a policy cannot use the runtime"):
            task.wait()
