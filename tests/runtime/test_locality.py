"""How the default policy prices moving data, and what that gains. All is on the virtual clock."""

import runpy

import pytest

import startile
from harness import ROOT, Rig, device
from startile.policies import Dmda, Dmdas
from startile.runtime.devices import NETWORK, Link

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "policies.py"))


def work(*modes):
    made = startile.Codelet("work", modes, cost=lambda *_: 1.0)
    made.implementation("cpu")(lambda *_: None)
    return made


def card(name, **fields):
    fields = {"memory_bytes": 1000, "link": Link(0.0, 100.0), "stand_in": "cpu"} | fields
    return device(name, 1, **fields)


def chosen(task):
    return next(one for one in task.candidates if one.chosen)


def test_a_transfer_is_predicted_to_wait_for_a_busy_link():
    rig = Rig(Dmdas(), [card("a")])
    rig.submit(work("r"), rig.data(300))
    rig.drive(rig.core, deadline=0.0)
    rig.submit(work("r"), rig.data(100))
    assert [chosen(task).transfer for task in rig.run()] == pytest.approx([3, 4])
    rig.submit(work("r"), rig.data(100))
    assert chosen(rig.run()[0]).transfer == 1


@pytest.mark.parametrize(
    ("mode", "destination", "toll"), [("r", "b", 2), ("rw", "b", 4), ("r", "c", 1 + 2 + 1 + 1)]
)
def test_the_toll_counts_shared_lanes_and_updates(mode, destination, toll):
    far = [card("far", upstream=NETWORK), card("c", upstream="far")]
    rig = Rig(Dmdas(), [card("a"), card("b"), *far])
    rig.submit(work("w"), x := rig.data(100), on="a")
    rig.submit(work(mode), x, on=destination)
    score = chosen(rig.run()[1])
    assert (score.transfer, score.fitness) == pytest.approx((1, 1 + score.duration + toll))


@pytest.mark.parametrize(("policy", "wait"), [(Dmdas, 0), (Dmda, 4)])
def test_a_task_is_not_expected_to_wait_for_lower_priorities(policy, wait):
    rig, look = Rig(policy(), [device("cpu", 1), device("b", 1, stand_in="cpu")]), work("r")
    for _ in range(4):
        rig.submit(look, rig.data(), on="cpu")
    urgent = rig.submit(look, rig.data(), priority=1)
    (task,) = [task for task in rig.run() if task.id == urgent.id]
    assert task.candidates[0].wait == wait


def test_dmdas_factorises_as_fast_as_greedy_locality(tmp_path):
    (path := tmp_path / "machine.toml").write_text(BENCHMARK["cluster"]())
    ours, greedy = (BENCHMARK["factorise"](path, p, 10, 2048) for p in ("dmdas", "greedy"))
    assert ours <= greedy


def test_dmdas_keeps_slow_cores_busy_in_staged_attention(tmp_path):
    (path := tmp_path / "machine.toml").write_text(
        BENCHMARK["MACHINES"]["8 cores, 1 GPU as fast as 20"]
    )
    staged = BENCHMARK["CALLS"]["staged"]
    ours, theirs = (BENCHMARK["ratio"](path, p, staged, 8192) for p in ("dmdas", "dmda"))
    assert ours <= min(theirs, 1.15)
