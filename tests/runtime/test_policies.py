"""Scheduling, on the core alone: tasks take made-up times, and nothing sleeps."""

from collections import Counter

import pytest

import startile
from harness import Rig, device, increment, look
from startile.policies import Dmda, Dmdas, Eager
from startile.runtime.devices import Link

every_policy = pytest.mark.parametrize("policy", [Eager, Dmda, Dmdas])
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


@every_policy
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
