"""Memory nodes: coherence, prefetch and eviction."""

import os
import random
import threading

import numpy as np
import pytest

import startile
from harness import Gate, fill, increment
from own_device import Card
from startile.runtime.data.boxmap import BoxMap


def on_both(modes, function=lambda *arrays: None, seconds=1.0):
    codelet = startile.codelet(modes, name="work", cost=lambda *_: seconds)(function)
    codelet.implementation("card", name="card")(lambda *xs: function(*(x.cells for x in xs)))
    codelet.implementation("gpu", name="gpu")(function)
    return codelet


read, write = on_both(("r",)), on_both(("w",), lambda x: x.fill(5))
bump = on_both(("rw",), increment.implementations[0].function)


def gpu(memory_bytes=10_000, name="gpu", workers=1):
    """Its link takes a second for each 800 bytes."""
    link = startile.Link(0.0, 800.0)
    return startile.Device(
        name, "gpu", "gpu", workers, 1e9, 1e9, memory_bytes=memory_bytes, link=link
    )


def virtual(*devices, **settings):
    return startile.Runtime(cpu=1, devices=devices, clock="virtual", home=False, **settings)


def moves(rt):
    found = [(t.source, t.destination, t.bytes) for t in rt.trace.transfers]
    rt.trace.clear()
    return found


def test_a_copy_is_shared_until_someone_writes():
    with virtual(gpu()) as rt:
        x = rt.register(np.zeros(100))
        for codelet, kind, expected in [
            (read, "gpu", [("host", "gpu", 800)]),
            (read, "gpu", []),
            (read, "cpu", []),
            (bump, "gpu", []),
            (read, "cpu", [("gpu", "host", 800)]),
            (read, "gpu", []),
            (bump, "cpu", []),
            (read, "gpu", [("host", "gpu", 800)]),
            (write, "gpu", []),
            (write, "cpu", []),
        ]:
            rt.run(codelet, x, on=kind)
            assert moves(rt) == expected


def test_only_the_missing_region_moves_and_broadcast_axes_stay_small():
    with virtual(gpu()) as rt:
        x = rt.register(np.zeros((10, 10)))
        rt.run(read, x[:4], on="gpu")
        rt.run(bump, x[:2, :5], on="cpu")
        rt.run(read, x[:6], on="gpu")
        assert [nbytes for *_, nbytes in moves(rt)] == [320, 80, 160]
        rt.run(on_both(("r",), lambda x: np.testing.assert_equal(x[999], [0, 1, 2])),
               rt.register(np.broadcast_to(np.arange(3), (1000, 3))), on="gpu")  # fmt: skip
        assert moves(rt) == [("host", "gpu", 24)]


def test_devices_that_cannot_reach_each_other_go_through_the_host():
    with virtual(Card("a"), other := Card("b")) as rt:
        object.__setattr__(other, "kind", "other")
        look = startile.Codelet("look", ("r",), cost=lambda *_: 1.0)
        look.implementation("other")(lambda x: np.testing.assert_equal(x.cells, 5))
        x = rt.empty(10)
        rt.submit(write, x, on="card")
        rt.run(look, x)
        assert moves(rt) == [("a", "host", 80), ("host", "b", 80)]


def test_a_registered_array_is_written_back_only_when_asked():
    with virtual(Card()) as rt:
        x = rt.register(array := np.zeros(4))
        rt.run(bump, x, on="card")
        assert not array.any()
        x[:1].wait()
        assert array.tolist() == [1, 0, 0, 0]
        rt.wait()
        assert array.tolist() == [1] * 4
        array[...] = 10  # It is the user's again, so no stale copy may be left.
        rt.run(bump, x, on="card")
    assert array.tolist() == [11] * 4


def test_a_dropped_handle_and_a_second_registration_lose_no_write():
    with startile.Runtime(cpu=1, devices=[Card()], home=False) as rt:
        array = np.zeros(4)
        for _ in range(50):
            rt.submit(bump, rt.register(array), on="card")
        assert rt.register(array[1:]).read().tolist() == [50] * 3


@pytest.mark.parametrize(("policy", "makespan"), [("dmdas", 11), ("lws", 11), ("eager", 20)])
def test_prefetch_overlaps_compute(policy, makespan):
    with virtual(gpu(), policy=policy) as rt:
        for _ in range(10):
            rt.submit(read, rt.register(np.zeros(100)), on="gpu")
    assert rt.trace.tasks[-1].end == pytest.approx(makespan, abs=0.01)


def test_a_copy_really_runs_while_a_task_does():
    computing, copied = threading.Event(), threading.Event()

    class Watched(Card):
        def copy_in(self, destination, source):
            if source[0]:
                assert computing.wait(30)
                copied.set()
            super().copy_in(destination, source)

    def hold(x):
        computing.set()
        assert copied.wait(30)

    with startile.Runtime(cpu=0, devices=[Watched()], home=False) as rt:
        rt.submit(on_both(("r",), hold), rt.register(np.zeros(1)), priority=1)
        rt.submit(read, rt.register(np.ones(1)))
    assert rt.trace.transfers[1].reason == "prefetch"


def test_the_least_recently_used_copy_is_evicted_and_saved_if_modified():
    with virtual(gpu(memory_bytes=2400)) as rt:
        a, b, c, d, e = (rt.register(np.zeros(100)) for _ in range(5))
        for codelet, x in ((read, a), (read, b), (bump, c), (read, a), (read, d), (read, a)):
            rt.run(codelet, x, on="gpu")
        assert moves(rt) == [("host", "gpu", 800)] * 4  # That evicted b, which was clean.
        rt.run(read, e, on="gpu")
        assert [(t.root, t.reason) for t in rt.trace.transfers] == [(2, "evict"), (4, "fetch")]
        assert rt.trace.peak_bytes == {"gpu": 2400}


@pytest.mark.parametrize("clock", ["wall", "virtual"])
def test_tasks_that_each_fill_a_node_do_not_evict_each_others_inputs(clock):
    three = on_both(("r", "r", "rw"), lambda a, b, c: np.copyto(c, a + b + c))
    rng, arrays = random.Random(0), np.ones((8, 100))
    expected = arrays.copy()
    with startile.Runtime(cpu=0, devices=[gpu(2400, workers=4)], clock=clock, home=False) as rt:
        rows = rt.register(arrays)
        for _ in range(200):
            i, j, k = rng.sample(range(8), 3)
            rt.submit(three, rows[i], rows[j], rows[k])
            expected[k] = expected[i] + expected[j] + expected[k]
    assert np.array_equal(arrays, expected)


def test_a_task_too_large_for_a_node_goes_elsewhere_or_is_refused_at_once():
    with virtual(gpu(memory_bytes=700), memory_limit=1000) as rt:
        x = rt.register(array := np.ones(100))
        rt.run(bump, x)
        (refused,) = (c for c in rt.trace.tasks[0].candidates if c.kind == "gpu")
        assert (
            refused.ruled_out
            == "it needs 800 bytes for the boxes around its views, and gpu holds 700"
        )
        with pytest.raises(startile.ArgumentError, match=r"1,600 bytes .* memory_limit is 1,000"):
            rt.submit(on_both(("r", "w")), rt.zeros(200), x)
        with pytest.raises(ValueError, match="acquire it in parts"), rt.zeros(200).acquire():
            pass
        assert (x.read() == 2).all()
    assert (array == 2).all()


def test_a_copy_that_fails_fails_its_task_and_loses_nothing():
    class Flaky(Card):
        broken = False

        def copy_out(self, destination, source):
            if self.broken:
                raise OSError("bus error")
            super().copy_out(destination, source)

    with startile.Runtime(cpu=1, devices=[card := Flaky()], home=False) as rt:
        x = rt.register(array := np.zeros(4))
        rt.run(bump, x, on="card")
        card.broken = True
        with pytest.raises(startile.TaskError, match="could not get its data: OSError: bus error"):
            rt.run(read, x, on="cpu")
        with pytest.raises(startile.StateError, match="bus error"):
            rt.wait()
        card.broken = False
    assert array.tolist() == [1] * 4


def test_close_tells_of_data_that_cannot_come_home_and_still_closes():
    class Broken(Card):
        def copy_out(self, destination, source):
            raise OSError("bus error")

    rt = startile.Runtime(cpu=1, devices=[Broken()], home=False)
    rt.submit(bump, rt.register(np.zeros(4)), on="card")
    with pytest.raises(startile.StateError, match="bus error"):
        rt.close()
    assert rt.closed


@pytest.mark.parametrize("seed", range(5))
def test_a_box_map_equals_an_array(seed):
    rng, plain = random.Random(seed), np.zeros((5, 6, 4), int)
    boxes = BoxMap(plain.shape, 0)

    def some_box():
        return tuple(tuple(sorted(rng.sample(range(n + 1), 2))) for n in plain.shape)

    def of(box):
        return plain[tuple(slice(*ends) for ends in box)]

    for _ in range(200):
        boxes.update(box := some_box(), lambda value: (value + 1) % 3)
        of(box)[...] = (of(box) + 1) % 3
        parts = boxes.items(box := some_box())
        assert all((of(part) == value).all() for part, value in parts)
        assert sum(of(part).size for part, _ in parts) == of(box).size
    boxes.update(whole := tuple((0, n) for n in plain.shape), lambda _: 7)
    assert boxes.items(whole) == [(whole, 7)]


def test_a_copy_still_on_its_way_at_a_wait_is_not_trusted_afterwards():
    seen = []
    spy = on_both(("r",), lambda x: seen.append(x[0]))
    with virtual(gpu(10**6)) as rt:
        x = rt.register(array := np.zeros(8000))
        first = rt.submit(read, rt.register(np.zeros(1)), on="gpu")
        rt.submit(read, rt.register(np.zeros(1)), on="gpu")
        rt.submit(spy, x, on="gpu")
        first.wait()
        rt.cancel()  # That leaves the prefetch of x under way.
        rt._engine._compute = False  # A virtual transfer would otherwise read at its end.
        while rt._engine.core.staging.coherence.in_flight:
            rt._engine.pass_time(rt._engine.host_job())
        rt._engine._compute, array[...] = True, 7
        rt.run(spy, x, on="gpu")
        with x.acquire("r"):
            rt.wait()
        array[...] = 8
        rt.run(spy, x, on="gpu")
    assert seen == [7, 8]


def test_results_come_home_at_close_though_another_thread_cancels():
    gate = Gate()
    rt = startile.Runtime(cpu=1, devices=[Card()], home=False)
    x = rt.register(array := np.zeros(1))
    rt.run(bump, x, on="card")
    rt.submit(gate.codelet, rt.zeros(1))
    assert gate.entered.wait(30)
    (closer := threading.Thread(target=rt.close)).start()
    while not rt._engine.core.sleepers:
        os.sched_yield()
    rt._engine.cancel()
    gate.opened.set()
    closer.join()
    assert array[0] == 1


def test_a_task_popped_as_its_prefetch_arrives_starts_once():
    class Patient:
        task = None

        def push(self, task, view):
            self.task = task
            view.prefetch(task, task.options[0].device)

        def pop(self, worker, view):
            return self.task if view.now and worker.device.link else None

    with virtual(gpu(), policy=Patient()) as rt:
        rt.submit(bump, rt.register(array := np.zeros(1)), on="gpu")
    assert (array[0], len(rt.trace.tasks)) == (1, 1)


def test_python_objects_stay_on_the_host():
    with virtual(gpu()) as rt:
        x = rt.register(array := np.array([1, 2], object))
        rt.run(bump, x)
        with pytest.raises(ValueError, match="cannot leave the host"):
            rt.submit(bump, x, on="gpu")
    assert array.tolist() == [2, 3]


@pytest.mark.parametrize("settings", [{"memory_limit": 1000}, {"devices": [gpu()]}])
def test_an_acquire_that_gives_up_keeps_the_old_values(settings):
    with startile.Runtime(cpu=1, home=False, **settings) as rt:
        x = rt.empty(100)
        rt.submit(write, x, on=rt.devices[-1].kind)
        rt.run(fill, rt.empty(100), args={"value": 9})
        with pytest.raises(KeyError), x.acquire("w"):
            raise KeyError
        assert (x.read() == 5).all()
