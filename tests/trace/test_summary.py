"""Planted problems, each of which the summary must name, and the sums that must always hold."""

import numpy as np
import pytest

import startile
from traces import device, taking, virtual

OVERHEAD = 15e-6


def independent(rt, codelet, count, elements=1):
    for _ in range(count):
        rt.submit(codelet, rt.register(np.zeros(elements)))


def summary_of(rt, cause):
    summary = rt.trace.summary()
    assert summary.losses[0].cause == cause, str(summary)
    assert summary.losses[0].text in summary.cause
    lost = sum(loss.seconds for loss in summary.losses)
    assert summary.work_bound + lost == pytest.approx(summary.makespan, rel=1e-4)
    for w in summary.workers:
        assert w.compute + w.transfer + w.waiting + w.overhead == pytest.approx(summary.makespan)
    return summary


def test_a_good_run_is_not_blamed():
    with virtual(cpu=4) as rt:
        independent(rt, taking(cpu=1), 40)
    assert rt.trace.summary().cause.startswith("Little time was lost")


def test_a_serial_chain():
    with virtual(cpu=4) as rt:
        x = rt.zeros(1)
        independent(rt, taking("aside", cpu=1), 3)
        chain = [rt.submit(taking("link", cpu=1), x).id for _ in range(10)]
    summary = summary_of(rt, "chain")
    assert "a serial chain: 10 tasks, mostly link" in summary.cause
    assert list(summary.critical_path) == chain
    assert (summary.chain_bound, summary.work_bound) == pytest.approx((10, 13 / 4))
    assert summary.critical_seconds == pytest.approx({"link": 10})


def test_one_task_too_large():
    with virtual(cpu=4) as rt:
        independent(rt, taking("whale", cpu=9), 1)
        independent(rt, taking(cpu=1), 3)
    assert "a single task, 0 (whale)" in summary_of(rt, "chain").cause


def test_a_slow_link():
    with virtual(cpu=0, devices=[device("card", 1, 8000)]) as rt:
        independent(rt, taking(card=0.1), 10, elements=1000)
    summary = summary_of(rt, "transfer")
    assert "a slow link: 10 transfers from host to card took 10 s" in summary.cause
    assert summary.workers[0].transfer == pytest.approx(1 + 9 * 0.9, rel=1e-3)
    assert (summary.bytes_moved, summary.peak_bytes["card"] >= 8000) == (2 * 80_000, True)


def test_a_link_so_slow_that_the_policy_shuns_it():
    with virtual(cpu=1, devices=[device("card", 1, 80)]) as rt:
        independent(rt, taking(cpu=1, card=0.1), 10, elements=1000)
    assert not rt.trace.transfers
    assert "a slow link: moving data from host to card" in summary_of(rt, "transfer").cause


@pytest.mark.parametrize(
    ("seconds", "blame"),
    [
        ({"cpu": 1, "card": (0.01, 20)}, "work on card ran far slower than its prior said"),
        ({"cpu": 1, "card": (12, 0.01)}, "work on card ran far faster than its prior said"),
    ],
)
def test_a_wrong_cost_model(seconds, blame):
    with virtual(cpu=1, devices=[device("card")]) as rt:
        work, x = taking(**seconds), rt.register(np.zeros(1))
        rt.submit(work, x, on="card").wait()
        independent(rt, work, 10)
    summary = summary_of(rt, "cost model")
    assert blame in summary.cause
    (card,) = (one for one in summary.predictions if one.kind == "card")
    assert (card.predicted, card.actual) == pytest.approx(seconds["card"])


def test_a_wrong_model_that_cost_nothing_is_still_told():
    with virtual(cpu=1) as rt:
        independent(rt, taking(cpu=(1, 30)), 4)
    text = " ".join(str(rt.trace.summary()).split())
    assert "Little time was lost" in text
    assert "cost model of work on cpu was wrong: it predicted 1 s, and the tasks took 30 s" in text


@pytest.mark.parametrize(("tile", "is_blamed"), [(16, True), (512, False)])
def test_tiles_too_small(tile, is_blamed):
    with virtual(cpu=2, compute=False) as rt:
        q = rt.register(np.zeros((1, 2, 8 * tile, 64), np.float32))
        startile.attention(q, q, q, fuse=False, tile=(tile, tile))
    assert ("tasks are too small" in rt.trace.summary().cause) == is_blamed
    if is_blamed:
        busiest = max(summary_of(rt, "overhead").workers, key=lambda worker: worker.tasks)
        assert busiest.overhead == pytest.approx(busiest.tasks * OVERHEAD, rel=0.02)


def test_a_program_that_waits_for_each_task():
    with virtual(cpu=4) as rt:
        for _ in range(8):
            rt.submit(taking(cpu=1), rt.zeros(1)).wait()
    summary_of(rt, "program")


def test_phases_that_no_policy_could_overlap():
    with virtual(cpu=4) as rt:
        for _ in range(5):
            x = rt.zeros(1)
            for _ in range(6):
                rt.submit(taking(cpu=1), x)
            rt.wait()
    assert "a serial chain: 25 tasks" in summary_of(rt, "chain").cause


def test_tasks_that_commute():
    with virtual(cpu=4) as rt:
        for x in [rt.zeros(1)] * 12:
            rt.submit(taking(modes=("commute",), cpu=1), x)
    summary_of(rt, "commute")
    assert rt.trace.explain(5).waits[0].reason == "turn"


def test_room_for_one_task_at_a_time(tmp_path):
    with virtual(cpu=4, memory_limit="3MiB", spill_dir=tmp_path, compute=False) as rt:
        for _ in range(12):
            rt.submit(taking(modes=("w",), cpu=1), rt.empty(1 << 18))
    summary = summary_of(rt, "memory")
    assert "memory" in [wait.reason for wait in rt.trace.explain(5).waits]
    assert rt.trace.simulate().summary().makespan == pytest.approx(summary.makespan, rel=0.01)


def test_one_upload_and_one_download():
    with virtual(cpu=0, devices=[device("card", 1, 8)]) as rt:
        independent(rt, taking(card=0.01), 1, elements=100)
    assert summary_of(rt, "transfer").makespan == pytest.approx(200, rel=1e-3)


def test_a_poor_policy():
    with virtual(cpu=1, devices=[device("card")], policy="eager") as rt:
        independent(rt, taking(cpu=50, card=1), 10)
    summary_of(rt, "placement")
    assert rt.trace.compare(rt.trace.simulate("dmdas")).speed_up == pytest.approx(5, rel=1e-3)


def test_spilling(tmp_path):
    with virtual(cpu=1, memory_limit="3MiB", spill_dir=tmp_path, compute=False) as rt:
        for x in [rt.zeros(1 << 17) for _ in range(8)] * 3:
            rt.submit(taking(cpu=1e-4), x)
    assert "raise memory_limit" in summary_of(rt, "transfer").cause


def test_a_budget_that_holds_tasks_back():
    with virtual(cpu=2, compute=False) as rt:
        for seconds in (10, 10, 1, 1):
            x = rt.empty(1 << 30, np.uint8)
            rt.submit(taking(modes=("w",), cpu=seconds), x)
            x.discard()
    held = [task.waited_for_memory for task in rt.trace.tasks]
    assert held == [False, False, True, True]
    assert rt.trace.summary().peak_bytes == {"host": 2 << 30}


def test_energy_over_time_ends_at_the_total():
    card = device(
        "card", 2, watts=10, idle_watts=1, memory_bytes=999, link=startile.Link(0, 8, 0.5)
    )
    with virtual(cpu=0, devices=[card]) as rt:
        x = rt.register(np.zeros(1))
        for _ in range(3):
            rt.submit(taking(modes=("r",), card=2), x)
    summary, counters = rt.trace.summary(), {one.name: one for one in rt.trace.counters}
    assert (summary.energy, summary.link_energy, summary.idle_energy) == pytest.approx(
        (60, 4, 4), rel=1e-3
    )
    assert counters["energy"].values[-1] == pytest.approx(summary.total_energy)
    assert counters["card"].values.max() == summary.peak_bytes["card"]
    assert "Energy: 68 J (modelled)" in str(summary)


def test_an_empty_trace_has_every_answer():
    with virtual(cpu=1) as rt:
        trace = rt.trace
    assert "no record of a task" in str(trace.compare(trace.simulate()))
    assert (len(trace.to_pandas()), trace.counters, trace.summary().makespan) == (0, [], 0)
    with pytest.raises(startile.ArgumentError, match="it has none"):
        trace.explain(0)
