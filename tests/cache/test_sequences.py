"""`KVCache` against a list of plain arrays for each sequence."""

import copy
import errno
import gc
import os
import threading

import ml_dtypes
import numpy as np
import psutil
import pytest

import startile
from caches import Mirror, random_rows
from gpus import shared_gpu, to_gpu
from oracle import assert_accurate, dense
from startile._cache import prefixes
from startile.runtime.memory.disk import SpillFile

RUNTIMES = {
    "cpu": lambda: {"cpu": 2},
    "gpu": lambda: {"cpu": 0, "devices": [shared_gpu()]},
    "limit": lambda: {"cpu": 2, "memory_limit": "48KiB"},
    "virtual": lambda: {"cpu": 3, "clock": "virtual"},
}


@pytest.fixture
def anywhere(request):
    with startile.Runtime(**RUNTIMES[request.param]()) as runtime:
        yield runtime


def on(*names):
    return pytest.mark.parametrize("anywhere", names, indirect=True)


@on(*RUNTIMES)
@pytest.mark.parametrize(("window", "handles"), [(None, False), (11, False), (None, True)])
def test_a_random_program_matches_plain_arrays(anywhere, window, handles, monkeypatch):
    monkeypatch.setattr(prefixes, "WORTH_SHARING_BYTES", 1)
    rng = np.random.default_rng(window or int(handles))
    mirror = Mirror(2, 8, value_size=5, page_size=4, window=window, handles=handles)
    live = [mirror.new()]
    for _ in range(25 if anywhere.devices[0].kind == "cuda" else 120):
        some = [live[n] for n in rng.permutation(len(live))[: rng.integers(1, 4)]]
        action, one = rng.integers(8), some[0]
        if action == 0 and len(live) < 6:
            live.append(mirror.fork(one) if rng.random() < 0.8 else mirror.new())
        elif action == 1 and len(live) > 2:
            live.remove(one)
            mirror.cache.free(one)
        elif action == 2:
            mirror.truncate(one, max(mirror.last_append(one), mirror.cache.length(one) - 6))
        elif action == 3:
            counts = rng.integers(0, 14, len(some)).tolist()
            mirror.append(some, counts, "thd")
            mirror.check(some, counts, "thd", causal=True)
        else:
            counts, layout = (
                [int(rng.choice([1, 1, 3, 20]))] * len(some),
                rng.choice(["bhld", "blhd"]),
            )
            mirror.append(some, counts, str(layout))
            mirror.check(some, counts, str(layout), causal=bool(rng.integers(2)))
        most = sum(-(-mirror.cache.length(x) // 4) for x in live)
        assert mirror.cache.nbytes <= most * 4 * 2 * (8 + 5) * 4
    for one in live:
        mirror.cache.free(one)
    assert mirror.cache.nbytes == 0


OPTIONS = {
    "window": {"window": (9, 0)},
    "capped": {"softcap": 2.0, "scale": 0.7, "causal": True},
    "alibi": {"alibi": [0.5, 0.25, 0.1, 0.0], "causal": True},
    "sinks": {"sinks": np.arange(4, dtype=np.float32)},
    "staged": {"fuse": False, "tile": (2, 7), "causal": True},
    "mask": {"mask": np.random.default_rng(0).random((3, 1, 1, 43)) < 0.7},
    "bias": {"bias": np.random.default_rng(0).random((4, 2, 43), np.float32)},
    "dilation": {"dilation": [(8, 1), (32, 2)]},
    "offset": {"q_offset": [3, 20, 9], "causal": True},
}


@pytest.mark.parametrize("shares", [False, True], ids=["apart", "shared"])
@pytest.mark.parametrize("name", OPTIONS)
def test_it_takes_the_options_of_attention(rt, name, shares, monkeypatch):
    monkeypatch.setattr(prefixes, "WORTH_SHARING_BYTES", 1 if shares else 1 << 60)
    mirror = Mirror(2, 8, page_size=2)
    mirror.append([a := mirror.new()], [38])
    sequences = [a, mirror.new(), mirror.fork(a)]
    mirror.append(sequences, [5, 12, 3], "thd")
    mirror.check(sequences, [2] * 3, **OPTIONS[name])


def test_dropout_and_out(rt):
    mirror = Mirror(2, 8)
    mirror.append([a := mirror.new()], [70])
    q, out = random_rows((1, 2, 3, 8)), np.empty((1, 2, 3, 8), np.float32)
    assert mirror.cache.attention(q, [a], dropout=0.5, seed=3, out=out) is out
    expected = startile.attention(q, *(x[None] for x in mirror.rows[a]), dropout=0.5, seed=3)
    np.testing.assert_allclose(out, expected, atol=1e-6)


def test_long_sequences_of_unequal_lengths_are_shared_evenly_and_recorded_once():
    with startile.Runtime(cpu=4) as rt:
        mirror = Mirror(1, 128)
        mirror.append(sequences := [mirror.new() for _ in range(3)], [9000, 1, 700], "thd")
        for _ in range(3):
            mirror.append(sequences, [1] * 3)
            mirror.check(sequences, [1] * 3)
    assert [task.codelet for task in rt.trace.tasks] == ["bounds", *["decode"] * 4, "merge"] * 3
    assert len({task.footprint for task in rt.trace.tasks}) == 3


def test_arrays_on_a_gpu(cupy):
    with startile.Runtime(cpu=1, devices=[shared_gpu()]) as rt:
        cache, (q, k, v) = startile.KVCache(2, 8, page_size=4), random_rows((3, 1, 2, 9, 8))
        cache.append([a := cache.new()], to_gpu(k), to_gpu(v))
        out = cache.attention(to_gpu(q), [a], causal=True, on="cuda")
    assert_accurate(out.get(), None, q, k, v, causal=True)
    assert {task.kind for task in rt.trace.tasks} == {"cuda"}


@on("gpu")
def test_pages_stay_on_the_gpu(anywhere):
    mirror = Mirror(1, 8, page_size=16)
    mirror.append(sequences := [mirror.new(), mirror.new()], [100, 100])
    for step in range(4):
        before = sum(x.bytes for x in anywhere.trace.transfers if x.source == "host")
        mirror.append(sequences, [1, 1])
        mirror.check(sequences, [1, 1])
        sent = sum(x.bytes for x in anywhere.trace.transfers if x.source == "host") - before
        assert sent < 1000 or not step


# Shared prefixes


@pytest.mark.parametrize("window", [None, 3000])
@pytest.mark.parametrize("handles", [False, True])
def test_a_shared_prefix_is_read_once(rt, window, handles):
    mirror = Mirror(2, 64, window=window, handles=handles)
    mirror.append([trunk := mirror.new()], [4096])
    branch, other = mirror.fork(trunk), mirror.new()
    mirror.append([branch, other], [1024, 64], "thd")
    sequences = [other, *(mirror.fork(x) for _ in range(12) for x in (trunk, branch))]
    mirror.append(sequences, [1] * 25)
    mirror.check(sequences, [1] * 25)
    read = sum(t.cost["bytes"] for t in rt.trace.tasks if t.codelet in ("flash", "decode"))
    each_its_own = 24 * (window or 4096) * 2 * 128 * 4
    assert read < each_its_own / (3 if window else 8)


def test_forks_share_pages_until_they_write(rt):
    mirror, page_bytes = Mirror(1, 4, page_size=8), 8 * 2 * 4 * 4
    mirror.append([a := mirror.new()], [20])
    forks = [mirror.fork(a) for _ in range(5)]
    assert mirror.cache.nbytes == 3 * page_bytes
    mirror.append(forks, [1] * 5)
    assert mirror.cache.nbytes == 8 * page_bytes
    mirror.check([a, *forks], [1] * 6)


# Memory


def test_a_window_frees_the_pages_behind_it(rt):
    mirror, most = Mirror(1, 4, page_size=8, window=20, rollback=0), 0
    a = mirror.new()
    for _ in range(300):
        mirror.append([a], [1])
        most = max(most, mirror.cache.nbytes)
    assert most == 4 * 8 * 2 * 4 * 4
    mirror.check([a], [1])
    with pytest.raises(startile.StateError, match=r"tokens from 271 on, but those before 280"):
        mirror.cache.truncate(a, 290)
    with pytest.raises(startile.StateError, match="behind the window"):
        mirror.cache.attention(random_rows((1, 1, 9, 4)), [a])
    mirror.truncate(a, 0)
    mirror.append([a], [30])
    mirror.check([a], [30])


def test_rollback_lets_tokens_be_taken_back_that_were_appended_one_by_one(rt):
    mirror = Mirror(1, 4, page_size=2, window=3, rollback=5)
    mirror.append([a := mirror.new()], [4])
    for _ in range(10):
        for _ in range(6):
            mirror.append([a], [1])
        mirror.truncate(a, mirror.cache.length(a) - 5)
        mirror.check([a], [1])


def test_memory_follows_the_sequences(rt):
    def resident():
        return psutil.Process().memory_info().rss

    cache, rows = startile.KVCache(8, 128), np.ones((1, 8, 1024, 128), np.float32)
    cache.append([kept := cache.new()], rows, rows)
    before, a = resident(), cache.new()
    for _ in range(9):
        cache.append([a], rows, rows)
    assert 66 << 20 < resident() - before < 80 << 20
    cache.attention(rows[:, :, :1], [a])
    assert 80 << 20 <= rt.trace.peak_bytes["host"] < 81 << 20
    before = resident()
    cache.free(a)
    assert before - resident() > 66 << 20
    assert (cache.read(kept)[0] == 1).all()


def test_a_sequence_that_is_garbage_is_freed(rt):
    cache = startile.KVCache(1, 4)
    cache.append([cache.new()], *random_rows((2, 1, 1, 200, 4)))
    gc.collect()
    assert cache.nbytes == 0


def test_it_spills_under_a_memory_limit():
    with startile.Runtime(cpu=2, memory_limit="256KiB") as rt:
        mirror = Mirror(2, 16, page_size=32)
        sequences = [mirror.new(), mirror.new()]
        for _ in range(4):
            mirror.append(sequences, [500, 500])
        mirror.check(sequences, [1, 1])
    assert rt.trace.peak_bytes["host"] <= 256 << 10


# Failures


def test_a_full_disk_fails_one_append_and_loses_nothing(monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with startile.Runtime(cpu=2, memory_limit="128KiB"):
        mirror = Mirror(2, 16, page_size=16)
        mirror.append(sequences := [mirror.new(), mirror.new()], [20, 20])
        held = mirror.cache.nbytes
        with monkeypatch.context() as patch:
            patch.setattr(SpillFile, "_write", no_room)
            with pytest.raises(startile.StartileError, match="No space left"):
                mirror.cache.append(sequences[1:], *random_rows((2, 1, 2, 2000, 16)))
            assert mirror.cache.nbytes == held
            mirror.check(sequences, [1, 1])
        mirror.append(sequences[1:], [2000])
        mirror.check(sequences, [1, 1])


def test_a_full_cache_refuses_an_append_whole(rt):
    mirror = Mirror(1, 4, page_size=8, max_bytes=4 * 256)
    mirror.append(sequences := [mirror.new(), mirror.new()], [7, 7])
    with pytest.raises(startile.StateError, match=r"full, with 32 slots.*max_bytes"):
        mirror.cache.append(sequences, *random_rows((2, 2, 1, 10, 4)))
    mirror.append(sequences, [9, 9])
    mirror.check(sequences, [2, 2], causal=True)


def test_keys_that_a_failed_task_never_wrote_are_not_appended(rt):
    mirror = Mirror(1, 4)
    mirror.append([a := mirror.new()], [3])
    k = rt.empty((1, 1, 1, 4), np.float32)
    rt.submit(startile.codelet(("w",))(lambda x: 1 / 0), k)
    with pytest.raises(startile.TaskError, match="ZeroDivisionError"):
        mirror.cache.append([a], k, k)
    mirror.check([a], [1])
    with pytest.raises(startile.TaskError):
        rt.wait()


ROWS = np.zeros((1, 2, 3, 8), np.float32)
MISTAKES = {
    "was freed": lambda c, a: (c.free(b := c.fork(a)), c.append([b], ROWS, ROWS)),
    r"sequences\[1\] was freed": lambda c, a: (c.free(b := c.new()), c.attention(ROWS, [a, b])),
    "the sequence was freed": lambda c, a: (c.free(b := c.new()), c.free(b)),
    "another cache": lambda c, a: c.length(startile.KVCache(2, 8).new()),
    "must come from new": lambda c, a: c.fork(0),
    r"a list, such as \[a\]": lambda c, a: c.append(a, ROWS, ROWS),
    "listed twice": lambda c, a: c.append([a, a], *[ROWS.repeat(2, 0)] * 2),
    r"k is \(1, 1, 3, 8\)": lambda c, a: c.append([a], ROWS[:, :1], ROWS[:, :1]),
    r"v is \(1, 2, 2, 8\)": lambda c, a: c.append([a], ROWS, ROWS[:, :, :2]),
    r"v is \(1, 2, 3, 7\)": lambda c, a: c.append([a], ROWS, ROWS[..., :7]),
    r"for 2 sequence\(s\)": lambda c, a: c.append([a, c.new()], ROWS, ROWS),
    "k has dtype int8": lambda c, a: c.append([a], ROWS.astype(np.int8), ROWS),
    "go together": lambda c, a: c.append([a], ROWS, ROWS, cu_seqlens=[0, 3]),
    "with 1 tokens": lambda c, a: c.append([a], ROWS[0], ROWS[0], layout="thd", cu_seqlens=[0, 1]),
    "2 key heads of size 8": lambda c, a: c.attention(ROWS[..., :4], [a]),
    "only 5 tokens": lambda c, a: c.truncate(a, 6),
    "length must be": lambda c, a: c.truncate(a, -1),
    "knows the sequences' kv_lens": lambda c, a: c.attention(ROWS, [a], kv_lens=[1]),
    "did you mean 'causal'": lambda c, a: c.attention(ROWS, [a], casual=True),
    "sequence's 5 tokens": lambda c, a: c.attention(ROWS, [a], mask=np.ones(4, bool)),
    "only its own cache can copy it": lambda c, a: copy.copy(a),
    "is not one of": lambda c, a: startile.KVCache(2, 8, "int4"),
    "a page takes": lambda c, a: startile.KVCache(2, 8, page_size=1 << 40),
    "will not reserve": lambda c, a: startile.KVCache(2, 8, page_size=1 << 40, max_bytes=1 << 60),
    "window must be": lambda c, a: startile.KVCache(2, 8, window=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(rt, message):
    mirror = Mirror(2, 8)
    mirror.append([a := mirror.new()], [5])
    with pytest.raises(startile.StartileError, match=message):
        MISTAKES[message](mirror.cache, a)
    mirror.check([a], [1])


def test_a_closed_runtime_is_refused():
    with startile.Runtime():
        a = (cache := startile.KVCache(2, 8)).new()
    with pytest.raises(startile.StateError, match="closed"):
        cache.append([a], ROWS, ROWS)


def test_a_query_on_handles_sees_the_cache_as_it_was_at_the_call(rt):
    mirror, gate = Mirror(1, 4, page_size=4), threading.Event()
    mirror.append([a := mirror.new()], [6])
    q, (k, v) = rt.empty((1, 1, 1, 4), np.float32), mirror.rows[a]
    rt.submit(startile.codelet(("w",))(lambda x: x.fill(gate.wait())), q)
    out = mirror.cache.attention(q, [a])
    threading.Timer(0.05, gate.set).start()
    mirror.truncate(a, 1)
    mirror.append([a], [5])
    expected = dense(np.ones((1, 1, 1, 4)), k[None], v[None])[0]
    np.testing.assert_allclose(out.read(), expected, atol=1e-6)


def test_threads_share_a_cache(rt):
    mirror, errors = Mirror(1, 8, dtype=ml_dtypes.bfloat16, page_size=4), []

    def decode():
        try:
            a = mirror.new()
            for _ in range(40):
                mirror.append([a], [1])
                mirror.check([a], [1])
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=decode) for _ in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert errors == []


def test_a_sequence_that_gets_no_token_can_still_be_taken_back(rt):
    cache, x = startile.KVCache(1, 4, page_size=4, window=4, rollback=0), np.ones((100, 1, 4))
    both = [cache.new(), cache.new()]
    for ends in ([0, 100, 100], [0, 0, 100]):
        cache.append(both, x, x, layout="thd", cu_seqlens=ends)
    cache.truncate(both[0], 50)
    assert cache.length(both[0]) == 50


def test_a_page_must_fit_under_the_memory_limit():
    with (
        startile.Runtime(memory_limit="1MiB"),
        pytest.raises(startile.ArgumentError, match="page_size"),
    ):
        startile.KVCache(8, 128)
