import numpy as np
import pytest

import startile
from harness import copy, explode
from startile.runtime.scheduler.policies import BY_NAME
from traces import device, taking, virtual


def words(answer):
    return " ".join(str(answer).split())


@pytest.fixture(scope="module")
def trace():
    """Task 2 waits for task 0, then for task 1 to leave the card, then for its data."""
    work = taking("last", ("r", "w"), cpu=60, card=1, tpu=1)
    work.implementation("card", name="picky", can_run=lambda *_: "it needs an even length")(print)
    with virtual(cpu=1, devices=[device("card", 1, 6)]) as rt, rt.label("layer 3"):
        x, y = rt.register(np.zeros(3)), rt.empty(3, "f4")
        rt.submit(taking("first", cpu=2), x)
        rt.submit(taking("other", ("w",), card=3), rt.empty(1))
        rt.submit(work, x, y, priority=5)
        rt.submit(taking("next", card=1), y)
    return rt.trace


def test_what_a_task_waited_for(trace):
    explanation = trace.explain(2)
    assert [(wait.reason, wait.task, round(wait.seconds)) for wait in explanation.waits] == [
        ("dependency", 0, 2), ("worker", 1, 1), ("transfer", None, 3), ("overhead", None, 0),
    ]  # fmt: skip
    assert (explanation.dependencies, explanation.dependants) == ((0,), (3,))
    assert [(one.link, one.bytes) for one in explanation.transfers] == [("host to card", 24)]
    assert explanation.is_critical


def test_in_words(trace):
    text = words(trace.explain(trace.tasks[2]))
    for phrase in (
        "Task 2: last, in layer 3",
        "It took 1 s (modelled), where 1 s was predicted",
        "It reads 24 B and writes 12 B, in 2 views",
        "float64 float32 ((3), (3))",
        "2 s its last dependency, task 0 (first)",
        "It had the lowest fitness. The best rival, for cpu on cpu,",
        "there running it would take 60 s, against 1 s",
        "chosen for card on card 1 s prior 1 s 4 s",
        "picky on card it needs an even length",
        "for tpu on tpu no tpu worker",
        "priority = 5",
    ):
        assert phrase in text


@pytest.mark.parametrize("policy", BY_NAME)
def test_every_policy_has_its_reasons_in_words_and_waits_add_up(policy):
    with virtual(cpu=2, devices=[device("card", 1, 1e9, stand_in="cpu")], policy=policy) as rt:
        q = np.ones((2, 64, 8), np.float32)
        startile.attention(q, q, q, causal=True, fuse=False, tile=(16, 16))
    for task in rt.trace.tasks:
        explanation = rt.trace.explain(task.id)
        assert "reason" not in explanation.why
        waited = sum(wait.seconds for wait in explanation.waits)
        assert waited == pytest.approx(task.start - task.submitted)


def test_a_task_that_failed_and_one_that_never_ran(rt):
    x = rt.zeros(1)
    failed, skipped = rt.submit(explode, x), rt.submit(copy, x, rt.empty(1))
    with pytest.raises(startile.TaskError):
        rt.wait()
    assert "It failed: task 0 (explode) raised ZeroDivisionError" in words(rt.trace.explain(failed))
    assert "It never ran: task 0 (explode) raised" in words(rt.trace.explain(skipped))
    assert "2 tasks failed or never ran" in words(rt.trace.summary())


def test_dependencies_are_followed_through_the_program(rt):
    x = rt.zeros(1)
    rt.submit(taking(cpu=1), x)
    with x.acquire("rw"):
        rt.submit(taking(cpu=1), x)
    rt.wait()
    assert (rt.trace.explain(0).dependants, rt.trace.explain(1).dependencies) == ((1,), (0,))
    assert rt.trace.explain(1).waits[0].reason == "program"


def test_a_bad_id(trace):
    with pytest.raises(startile.ArgumentError, match="no task 9: its ids run from 0 to 3"):
        trace.explain(9)
    with pytest.raises(startile.ArgumentTypeError, match="must be an integer"):
        trace.explain("2")


def test_a_large_commute_round_is_not_listed_for_each_follower():
    with virtual(cpu=2, compute=False) as rt:
        x = rt.zeros(1)
        for work in [taking(modes=("commute",), cpu=1)] * 200 + [taking(modes=("r",), cpu=1)]:
            rt.submit(work, x)
    assert len(rt.trace.explain(200).dependencies) == 1
    assert "It depends on many tasks" in words(rt.trace.explain(200))
