import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import startile
from harness import Rig, copy, fill, increment
from startile.policies import Dmdas, Eager


def submit_temporaries(rig, count, nbytes):
    """Producers that could all run at once, each read by one link of a serial chain."""
    total = rig.data()
    for _ in range(count):
        temporary = rig.data(nbytes, owned=True)
        rig.submit(increment, temporary)
        rig.submit(copy, temporary, total)
        rig.core.release(temporary.root)


@pytest.mark.parametrize("policy", [Eager, Dmdas])
def test_producers_do_not_run_ahead_of_the_budget(policy):
    rig = Rig(policy(), seconds={"copy": 5}, budget_bytes=400)
    submit_temporaries(rig, 50, nbytes=100)
    rig.run()
    assert (rig.peak_bytes, rig.budget.reserved_bytes) == (400, 0)
    assert rig.now <= 2 + 50 * 5


def test_temporaries_over_the_budget_still_keep_each_worker_busy():
    rig = Rig(Dmdas(), budget_bytes=10)
    submit_temporaries(rig, 20, nbytes=100)
    rig.run()
    assert (rig.peak_bytes, rig.now) == (200, 21)


def test_data_that_handles_keep_does_not_count():
    rig = Rig(Dmdas(), budget_bytes=10)
    for _ in range(20):
        rig.submit(increment, rig.data(100, owned=True))
    rig.run()
    assert rig.now == 10


def test_temporaries_that_the_program_needs_do_not_serialise_the_rest():
    rig = Rig(Dmdas(), budget_bytes=400)
    lasting = [rig.data(1000, owned=True) for _ in range(2)]
    for view in lasting:
        rig.submit(increment, view)
    submit_temporaries(rig, 20, nbytes=100)
    end = rig.data(1, owned=True)
    for view in lasting:
        rig.submit(copy, view, end)
        rig.core.release(view.root)
    rig.run()
    assert rig.peak_bytes <= 2401
    assert rig.now <= 25


def test_memory_is_taken_at_first_use_and_given_back(rt):
    def megabytes():
        rt.wait()
        return round(tracemalloc.get_traced_memory()[0] / 1e7) * 10

    tracemalloc.start()
    try:
        dropped, discarded = rt.zeros(50_000_000, "u1"), rt.zeros(50_000_000, "u1")
        assert megabytes() == 0
        tasks = [rt.submit(increment, dropped[:1]), rt.submit(increment, discarded[:1])]
        view, dropped = dropped[1:], None
        assert megabytes() == 100
        del view
        discarded.discard()
        assert megabytes() == 0
        assert all(task.done for task in tasks)
    finally:
        tracemalloc.stop()


def test_a_program_that_fits_the_limit_sequentially_runs():
    with startile.Runtime(cpu=2, memory_limit="2KiB", home=False) as rt:
        x = rt.zeros(128)
        for _ in range(200):
            y = rt.empty(128)
            rt.submit(copy, x, y)
            rt.submit(increment, y)
            x = y
        assert (x.read() == 200).all()


def test_another_threads_acquire_does_not_lift_the_budget(rt):
    x, core = rt.zeros(1 << 20), rt._engine.core

    def produce():
        for _ in range(40):
            temporary = rt.empty(1 << 20)
            rt.submit(fill, temporary, args={"value": 1})
            rt.submit(copy, temporary, x)
        rt.wait()

    with ThreadPoolExecutor(1) as pool, x.acquire("r"):
        pool.submit(produce)
        while not core.sleepers or core.running:
            rt._engine.step()
        assert core.budget.reserved_bytes <= 96 << 20
