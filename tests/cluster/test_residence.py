"""Data stays where it is, and only what has changed moves."""

import contextlib
import threading

import numpy as np
import psutil
import pytest

import startile
from caches import Mirror
from clusters import moved
from harness import copy, increment, look
from startile._cache import store

CLUSTER = {"workers": 2}


def hosts(rt, codelet=None):
    return [x.worker.split("/")[0] for x in rt.trace.tasks if codelet in (None, x.codelet)]


@pytest.mark.parametrize("policy", ["dmdas", "eager", "random"])
def test_groups_keep_to_their_workers_and_only_halos_move(cluster, policy):
    @startile.codelet(("r", "w"), cost=lambda *_: 0.005)
    def blend(around, inside):
        inside[...] = around[:-2] + around[2:]

    with cluster.runtime(policy=policy) as rt:
        u, v = rt.zeros((42, 4096)), rt.zeros((42, 4096))
        for step in range(12):
            for row in range(0, 40, 10):
                rt.submit(blend, u[row : row + 12], v[row + 1 : row + 11], group=row // 20)
            u, v = v, u
            if step % 4 == 0:
                u.wait()
    assert len({(task.group, task.worker) for task in rt.trace.tasks}) == 2
    assert moved(rt.trace) <= 12 * 2 * 4096 * 8


def test_a_task_follows_its_pin_and_not_its_data(rt):
    x, wanted = rt.zeros(1), ["worker0", "worker1", "worker1", "worker0"]
    for name in wanted:
        rt.submit(increment, x, on=name)
    assert (x.read(), hosts(rt)) == (4, wanted)


def test_a_pin_waits_for_a_worker_of_its_name(cluster, rt):
    rt.run(increment, x := rt.zeros(1 << 12), on="worker1")
    cluster.signal(1)
    rt.submit(increment, x, on="worker1")
    assert (x.read() == 2).all()
    assert hosts(rt) == ["worker1", "worker1#2"]
    cluster.restore()


def test_appended_rows_are_sent_once_or_so(rt):
    rows, total = rt.register(np.zeros((200, 128))), rt.empty((200, 128))
    for n in range(100, 170):
        rows[n].write(n)
        rt.submit(copy, rows[: n + 1], total[: n + 1], on="worker0")
        if n % 2:
            total.wait()
    np.testing.assert_array_equal(total[100:170, 0].read(), np.arange(100, 170))
    assert moved(rt.trace, "host") <= (100 + 3 * 70) * 128 * 8
    replica_map = rt._engine.placement.replica_maps.of[rows._view.root]
    assert len(replica_map.states.items(replica_map.whole)) < 36


def test_what_was_written_back_is_sent_again_only_if_it_has_changed(rt):
    x = rt.register(array := np.zeros(1 << 14))
    for _ in range(3):
        rt.submit(increment, x, on="worker0")
        rt.wait()
    assert moved(rt.trace, "host") == array.nbytes
    array[5] = 10
    rt.submit(increment, x, on="worker0")
    assert x[4:6].read().tolist() == [4, 11]


def test_a_device_keeps_its_data_from_batch_to_batch(cluster):
    link = startile.Link(1e-5, 1e10)
    card = startile.Device(
        "card", "card", "toy", 1, 1e12, 1e11, memory_bytes="1GiB", link=link, stand_in="cpu"
    )

    @startile.codelet(("r", "rw"))
    def add(x, total):
        total += x

    with cluster.runtime(devices=[card]) as rt:
        weights, total = rt.register(np.ones(1 << 14)), rt.zeros(1 << 14)
        for _ in range(4):
            rt.run(add, weights, total, on="worker0/card")
        assert moved(rt.trace, destination="worker0/card") == 2 * 8 << 14
        weights[:8].write(3)
        rt.submit(increment, total[:16], on="worker1")
        rt.run(add, weights, total, on="worker0/card")
        assert moved(rt.trace, destination="worker0/card") == (2 * 8 << 14) + 8 * (8 + 16)
        assert total[:24:8].read().tolist() == [8, 6, 5]


def test_a_mapped_file_is_read_on_the_worker_if_it_is_the_same_there(rt, tmp_path):
    values, path = np.arange(300_000.0).reshape(600, 500), tmp_path / "values.npy"
    np.save(path, values)
    handle, result = rt.register(np.load(path, mmap_mode="r")[::-1].T), rt.empty((500, 600))
    rt.submit(copy, handle[:250], result[:250], on="worker0").wait()
    assert moved(rt.trace, "host") == 0
    np.save(tmp_path / "other.npy", -values)
    (tmp_path / "other.npy").replace(path)  # The client still has the old one.
    rt.submit(copy, handle[250:], result[250:], on="worker0")
    np.testing.assert_array_equal(result.read(), values[::-1].T)
    assert moved(rt.trace, "host") == values.nbytes // 2


def test_memory_limit_caps_a_worker(tmp_path):
    limit, peak, is_over = 96 << 20, 0, threading.Event()
    with startile.Runtime(
        cluster=1, cpu=2, memory_limit=limit, spill_dir=tmp_path, home=False
    ) as rt:
        rt.run(increment, rt.zeros(1 << 20))
        worker = psutil.Process(rt._engine.connection.processes.workers[0].pid)
        before = worker.memory_info().rss

        def watch():
            nonlocal peak
            while not is_over.wait(0.002):
                peak = max(peak, worker.memory_info().rss - before)

        (watcher := threading.Thread(target=watch)).start()
        try:
            rows = rt.zeros((48, 1 << 20))
            for _ in range(2):
                for row in rows:
                    rt.submit(increment, row)
                rt.wait()
            rt.submit(copy, rows[:, 5], column := rt.empty(48))
            assert rows[:, 7].read().tolist() == column.read().tolist() == [2] * 48
            assert (rows.read() == 2).all()
        finally:
            is_over.set()
            watcher.join()
        with pytest.raises(startile.TaskError, match="memory_limit leaves a task 33,554,432"):
            rt.run(look, rt.zeros(5 << 20))
    assert 0 < peak < limit


def test_a_cache_spans_the_workers_and_a_step_moves_no_old_key(rt, monkeypatch):
    monkeypatch.setattr(store, "_STRIPE_TOKENS", 128)
    mirror = Mirror(2, 64, page_size=32)
    sequences = [mirror.new(), mirror.new()]
    mirror.append(sequences, [500, 70], "thd")
    mirror.check(sequences, [40, 3], "thd", causal=True)
    mirror.check(sequences, [1, 1])  # By now each full page has its second copy.
    assert len({*hosts(rt, "append")}) == 2
    rt.trace.clear()
    for _ in range(3):
        mirror.append(sequences, [1, 1])
        mirror.check(sequences, [1, 1])
    assert moved(rt.trace) < mirror.cache.nbytes / 10
    assert len({*hosts(rt, "decode")}) == 2
    replica_map = rt._engine.placement.replica_maps.of[mirror.cache._store.keys.memory._root]
    full = [x.holding.version for _, x in replica_map.states.items(replica_map.whole) if x.holding]
    assert all(x.origin is x.value is None for x in full if x.is_final)  # None is on the client.


def test_a_cache_forks_truncates_slides_and_outlives_a_worker(cluster, rt, monkeypatch):
    monkeypatch.setattr(store, "_STRIPE_TOKENS", 8)
    mirror = Mirror(2, 8, "float16", page_size=4, window=14, rollback=4)
    mirror.append([a := mirror.new()], [10])
    mirror.append(sequences := [a, mirror.fork(a)], [1, 1])
    mirror.check(sequences, [1, 1])
    for step in range(3):
        mirror.append(sequences, [5, 5])
        mirror.check(sequences, [5, 5], causal=True)
        if step == 1:
            cluster.signal(0)
    mirror.truncate(a, 24)
    mirror.cache.free(sequences[1])
    mirror.append([a], [3])
    mirror.check([a], [1], alibi=np.float32([1, 2, 3, 4]))
    np.testing.assert_array_equal(mirror.cache.read(a, 20)[0], mirror.rows[a][0][:, 20:])
    cluster.restore()


def test_a_cache_may_be_empty_and_outlives_a_cancellation(rt):
    @startile.codelet(("rw",))
    def slow(x):
        threading.Event().wait(0.2)

    cache, ones = startile.KVCache(2, 8, page_size=16, runtime=rt), np.ones((1, 2, 5, 8), "f4")
    text = [cache.new()]
    assert not cache.attention(ones[:, :, :1], text).any()
    cache.append(text, ones, ones)
    rt.wait()
    for worker in ("worker0", "worker1"):
        rt.submit(slow, rt.zeros(1), on=worker)
    branch = [cache.fork(text[0])]
    for sequence in (branch, text):
        cache.append(sequence, ones, 3 * ones)
    rt.cancel()
    for sequence in (text, branch):
        np.testing.assert_allclose(cache.attention(ones[:, :, :1], sequence), 2, rtol=1e-5)
    with contextlib.suppress(startile.TaskError):
        rt.wait()
