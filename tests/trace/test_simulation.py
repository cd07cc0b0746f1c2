"""What a simulation keeps of the program. Machines and policies are in runtime/test_virtual.py."""

import numpy as np
import pytest

import startile
from startile.runtime.scheduler.policies import BY_NAME
from traces import device, taking, virtual

TWO_FAST = """
task_overhead_seconds = 0
[[device]]
kind = "slow"
workers = 2
flops_per_second = 2e9
bytes_per_second = 2e9
"""


@pytest.mark.parametrize("policy", BY_NAME)
def test_a_virtual_run_repeats_under_its_own_policy(policy):
    cards = [device(kind, 1, 1e8, stand_in="cpu") for kind in ("card", "other")]
    with virtual(cpu=2, devices=cards, policy=policy) as rt:
        q = np.ones((2, 512, 32), np.float32)
        for _ in range(2):
            q = startile.attention(q, q, q, causal=True, fuse=False, tile=(128, 128))
    run, again = rt.trace.summary(), rt.trace.simulate().summary()
    assert (again.tasks, again.makespan) == (run.tasks, pytest.approx(run.makespan, rel=0.1))


@pytest.mark.parametrize(
    "wait",
    [lambda task, x, rt: task.wait(), lambda task, x, rt: x.read(), lambda task, x, rt: rt.wait()],
)
def test_the_programs_waits_hold_on_another_machine(wait, tmp_path):
    with virtual(cpu=0, devices=[device("slow")]) as rt:
        for _ in range(3):
            x = rt.zeros(1)
            wait(rt.submit(taking(slow=2), x), x, rt)
    (tmp_path / "m.toml").write_text(TWO_FAST)
    tasks = rt.trace.simulate(machine=tmp_path / "m.toml").tasks
    assert [task.end for task in tasks] == pytest.approx([1, 2, 3])


def test_a_full_window_is_not_taken_for_a_slow_program(tmp_path):
    with virtual(cpu=0, devices=[device("slow")], compute=False) as rt:
        work, x = taking(modes=("r",), slow=2), rt.zeros(1)
        for _ in range(4200):
            rt.submit(work, x)
    assert "window" in [wait.reason for wait in rt.trace.waits]
    (tmp_path / "m.toml").write_text(TWO_FAST)
    assert rt.trace.simulate(machine=tmp_path / "m.toml").summary().makespan == pytest.approx(2100)


def test_the_policy_is_misled_again_and_the_clock_is_not():
    with virtual(cpu=1, devices=[device("card")]) as rt:
        for _ in range(4):
            rt.submit(taking(cpu=1, card=(0.01, 20)), rt.zeros(1))
    assert rt.trace.simulate().summary().makespan == pytest.approx(80, rel=1e-3)
    assert rt.trace.simulate("eager").summary().makespan == pytest.approx(20, rel=1e-3)


def test_the_time_that_the_program_takes_is_kept(rt):
    """Whatever the wall clock said, nothing comes sooner after the first submission."""
    x = rt.zeros(1)
    with x.acquire("w"):
        rt.submit(taking(cpu=1), x)
        np.sort(np.random.default_rng(0).random(100_000))
    rt.wait()
    (task,), (held,) = rt.trace.simulate().tasks, rt.trace.acquires
    assert task.start >= held.end - 1e-9


@pytest.mark.parametrize("is_kept", [True, False])
def test_data_is_freed_when_the_program_freed_it(is_kept, tmp_path):
    with virtual(cpu=1, memory_limit="4MiB", spill_dir=tmp_path, compute=False) as rt:
        kept = []
        for _ in range(12):
            kept = [*kept * is_kept, rt.empty(1 << 17)]
            rt.submit(taking(modes=("r",), cpu=1e-6), kept[-1][:0])
            rt.submit(taking(modes=("w",), cpu=1e-4), kept[-1]).wait()
    run, again = rt.trace.summary(), rt.trace.simulate().summary()
    assert (run.bytes_moved > 0, again.bytes_moved) == (is_kept, run.bytes_moved)
    assert again.makespan == pytest.approx(run.makespan)


def test_a_trace_cleared_in_mid_run():
    with virtual(cpu=0, devices=[device("card", 1, 1e12)]) as rt:
        rt.submit(taking(card=1), rt.zeros(1 << 20)).wait()
        x = rt.zeros(1)
        tasks = [rt.submit(taking(card=1), x) for _ in range(10)]
        tasks[5].wait()
        rt.trace.clear()
    assert rt.trace.simulate().summary().makespan == pytest.approx(4, rel=1e-3)
    assert [wait.reason for wait in rt.trace.explain(tasks[6]).waits] == ["unknown", "overhead"]
    assert rt.trace.peak_bytes["card"] < 1 << 20
