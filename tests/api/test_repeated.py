"""A call that is like an earlier one takes a shorter way, and nobody can tell but by the clock."""

import gc
import os
import signal
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest

import startile
from calls import random_call
from harness import fill, hooked_frames
from oracle import random_qkv
from startile._ops import call as _call
from startile._ops import forward as _forward
from startile._ops.graph_cache import graphs
from startile.codelets import decode, flash
from startile.kernels.abi import OUT_OF_MEMORY
from startile.policies import Eager
from startile.runtime.graphs import frames
from startile.runtime.graphs.parameters import Parameters
from startile.runtime.models import Store
from startile.runtime.recorded_call import RecordedCall, record_call

RNG = np.random.default_rng(0)
Q, K, V = RNG.standard_normal((3, 1, 4, 600, 16), np.float32)
SMALL = Q[:, :, :8], K[:, :, :8], V[:, :, :8]


@pytest.fixture
def checked(monkeypatch):
    """Grows with each call that is checked and planned anew."""
    calls = []
    monkeypatch.setattr(_forward, "Call", lambda *x, **o: calls.append(None) or _call.Call(*x, **o))
    return calls


def story(runtime):
    """What the trace says of its tasks, with ids, roots and groups counted from the first."""
    tasks, roots, groups = runtime.trace.tasks, {}, {None: None}
    runtime.trace.clear()
    return [
        (
            *(t.codelet, t.footprint, t.cost, t.tag, t.label, t.status, t.reason, t.on),
            groups.setdefault(t.group, len(groups)),
            [id - tasks[0].id for id in t.dependencies],
            [(c.implementation, c.ruled_out) for c in t.candidates],
            [
                (
                    roots.setdefault(r.root, len(roots)),
                    r.root_shape,
                    r.offset,
                    r.strides,
                    r.shape,
                    r.mode,
                    r.bytes,
                )
                for r in t.regions
            ],
        )
        for t in tasks
    ]


def as_submitted(monkeypatch, runtime, make):
    """The bits and the story of a call that registers its arrays and submits its tasks."""
    with monkeypatch.context() as patch:
        patch.setattr(RecordedCall, "run", lambda *_: False)
        return [np.asarray(x).tobytes() for x in make()], story(runtime)


@pytest.mark.parametrize("seed", range(40))
def test_a_recorded_graph_gives_the_bits_and_the_trace_of_submitted_tasks(rt, monkeypatch, seed):
    call = random_call(seed, dtype="float32")
    options = call.meaning | call.how | {"return_lse": True}

    def make():
        with rt.label("here"):
            results = startile.attention(call.q, call.k, call.v, **options)
            _, vjp = startile.attention_vjp(call.q, call.k, call.v, **options)
            return [*results, *(x for x in vjp(call.dout) if x is not None)]

    expected = as_submitted(monkeypatch, rt, make)
    for _ in range(2):
        assert ([x.tobytes() for x in make()], story(rt)) == expected


def test_a_lone_task_is_scored_as_if_the_policy_had_been_asked():
    cpu = startile.Device("warm", "cpu", "warm", 2, 1e11, 1e10, watts=5.0)
    with startile.Runtime(cpu=0, devices=[cpu], home=False) as rt:
        startile.attention(*SMALL)
        startile.attention(*SMALL, out=np.empty_like(SMALL[0]))
    for candidate in (task.candidates[0] for task in rt.trace.tasks):
        assert (candidate.wait, candidate.energy) == (0, 5 * candidate.duration)
        assert candidate.fitness == candidate.duration + 0.001 * candidate.energy


class Counting(Eager):
    pushed = 0

    def push(self, task, view):
        self.pushed += 1
        super().push(task, view)


@pytest.mark.parametrize("has_own_policy", [False, True])
def test_the_trace_the_models_and_a_users_policy_see_each_repeated_call(checked, has_own_policy):
    policy = Counting() if has_own_policy else "dmdas"
    with startile.Runtime(cpu=2, policy=policy, home=False) as rt:
        for n in range(100):
            out = startile.attention(Q[:, :, n : n + 8], K[:, :, :8], V[:, :, :8] * 0 + n)
            np.testing.assert_allclose(out, n, rtol=1e-6)
        assert rt.trace.summary().tasks == 100
    tasks = rt.trace.tasks
    assert (policy.pushed == 100) if has_own_policy else (len(checked) == 1)
    assert [task.id for task in tasks] == [*range(100)]
    assert [tasks[n].candidates[0].source for n in (0, -1)] == ["prior", "history"]
    assert len({region.root for task in tasks for region in task.regions}) == 100 * 5


def test_the_models_that_are_saved_have_learned_from_every_call(tmp_path):
    with startile.Runtime(cpu=2, home=tmp_path):
        for _ in range(5):
            startile.attention(*SMALL)
    assert [model.runs for model in Store(tmp_path).read()] == [5]


def test_a_new_seed_needs_no_new_graph(rt, checked):
    outs = [startile.attention(*SMALL, dropout=0.5, seed=seed) for seed in (1, -5, 1 << 70, 1)]
    assert len(checked) == 1
    for seed, out in zip((1, -5, 1 << 70, 1), outs, strict=True):
        submitted = startile.attention(*SMALL, dropout=0.5, seed=seed, out=np.empty_like(out))
        assert np.array_equal(out, submitted)


def test_the_cache_of_graphs_is_bounded_in_bytes_with_its_keys(monkeypatch):
    pool, q = np.ones((300, 1, 16, 8), "f4"), np.ones((2, 1, 1, 8), "f4")
    monkeypatch.setattr(graphs, "_capacity", 1 << 20)
    with startile.Runtime(cpu=1, home=False, trace_limit=0):
        for n in range(60):
            if n == 1:
                tracemalloc.start()
            table = [[n, 299, *range(-2000, 0)]] * 2
            startile.attention(q, pool, pool, page_table=table, kv_lens=[20, 20])
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 1.5 * (1 << 20)


def test_parameters_cannot_put_a_view_outside_its_array(rt):
    def submit_all(handles, submit):
        q, k, v, out, stats = handles
        views = q, k[:, :, 2:6], v[:, :, 2:6], out, stats, *[[]] * (len(flash.modes) - 5)
        submit(flash, *views, args={"queries": 8, "keys": 4, "scale": 0.25})

    arrays = [*SMALL, np.empty_like(SMALL[0]), np.empty((1, 4, 8, 1), np.float32)]
    starts, lengths = ({(0, slot, 2): n for slot in (1, 2)} for n in (0, 1))
    parameters = Parameters((2, 4), {}, starts, lengths, {(0, "keys"): 1})
    call = RecordedCall(rt, record_call(rt, arrays, submit_all), parameters)
    assert not any(call.run(rt, arrays, values) for values in ((5, 4), (-1, 4), (0, -1), (0, 9)))
    assert call.run(rt, arrays, (5, 3))
    assert (rt.trace.tasks[0].regions[1].offset, len(rt.trace.tasks)) == (5 * 16, 1)
    expected = startile.attention(SMALL[0], K[:, :, 5:8], V[:, :, 5:8])
    np.testing.assert_allclose(arrays[3], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"scale": 1}, {"scale": True}),
        ({"window": (1, 0)}, {"window": (1.0, 0)}),
        ({"kv_lens": [8]}, {"kv_lens": [8.0]}),
        ({"kv_lens": np.array([8])}, {"kv_lens": np.array([9])}),
        ({"kv_lens": [8]}, {"kv_lens": [[[8]]]}),
        ({"mask": np.ones(8, bool)}, {"mask": np.ones(8, np.uint8)}),
        ({"mask": np.ones(8, bool)}, {"mask": np.ma.ones(8, bool)}),
        ({"mask": np.ones(8, bool)}, {"mask": np.ones(7, bool)}),
        ({"runtime": None}, {"runtime": 0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [1, 8])
def test_a_good_call_does_not_vouch_for_a_bad_one_like_it(rt, good, bad, queries):
    qkv = Q[:, :, :queries], *SMALL[1:]
    startile.attention(*qkv, q_offset="bottom_right", **good)
    with pytest.raises(startile.StartileError, match=next(iter(bad))):
        startile.attention(*qkv, q_offset="bottom_right", **bad)


def test_what_may_change_between_like_calls_is_read_again(rt):
    lengths, mask = np.array([8]), np.ones(8, bool)
    startile.attention(*SMALL, kv_lens=lengths, mask=mask)
    mask[0] = False
    for lengths[0] in (8, 3):
        seen = [x[:, :, 1 : lengths[0]] for x in SMALL[1:]]
        out = startile.attention(*SMALL, kv_lens=lengths, mask=mask)
        np.testing.assert_allclose(out, startile.attention(SMALL[0], *seen), atol=1e-6)
    pool = [x.reshape(-1, 4, 8, 16)[:6] for x in (K, V)]
    for page in (1, 4, 1):
        out = startile.attention(SMALL[0], *pool, page_table=[[page]], kv_lens=[8])
        assert np.array_equal(out, startile.attention(SMALL[0], *(x[page, None] for x in pool)))
    first, second = (startile.attention(*SMALL, dropout=0.5) for _ in range(2))
    assert not np.array_equal(first, second)
    swapped = [x.astype(">f4") for x in SMALL]
    for _ in range(2):
        assert np.array_equal(startile.attention(*swapped), startile.attention(*SMALL))


MASK = RNG.random((1, 1, 1, 600)) < 0.8
LAST = {"causal": True, "q_offset": "bottom_right"}
STEPS = {
    "a growing cache": lambda n: ((K[:, :, :n].copy(), V[:, :, :n].copy()), LAST),
    "kv_lens": lambda n: ((K, V), {"kv_lens": [n], "mask": MASK, **LAST}),
    "a mask": lambda n: ((K[:, :2, :n], V[:, :2, :n]), {"mask": MASK[..., :n], "softcap": 9}),
    "sinks": lambda n: (
        (K[:, :, :n], V[:, :, :n]),
        {"sinks": Q[0, :, 0, 0], "bias": K[0, 0, :n, 0]},
    ),
    "a window": lambda n: ((K[:, :, :n], V[:, :, :n]), {"window": (526, 0), **LAST}),
    "an offset": lambda n: ((K[:, :, :n], V[:, :, :n]), {"causal": True, "q_offset": n - 1}),
    "dropout": lambda n: ((K[:, :, :n], V[:, :, :n]), {"dropout": 0.3, "seed": n, "q_offset": 7}),
    "a sliding window with everything": lambda n: (
        (K, V),
        {"kv_lens": [n], "window": (99, 0), "mask": MASK, "alibi": [1e-2] * 4, **LAST}
        | {"dropout": 0.3, "seed": n},
    ),
    "a window that starts to slide": lambda n: (
        (K[:, :, :n], V[:, :, :n]),
        {"window": (519, None), "alibi": [1e-2] * 4, "q_offset": n - 1},
    ),
}
UNSTEADY = {"causal": True, "q_offset": 515}, {"fuse": False}


@pytest.mark.parametrize(
    ("workers", "rate"), [(2, 1e11), (2, 1e9), (12, 5e8)], ids=["one task", "several", "split keys"]
)
@pytest.mark.parametrize("kind", [*STEPS, *UNSTEADY], ids=str)
def test_a_step_of_decoding_is_what_it_would_be_with_no_step_before_it(
    monkeypatch, checked, kind, workers, rate
):
    cpu = startile.Device("slow", "cpu", "slow", workers, rate, 1e10)
    counts, anew = [*range(506, 530), 514, 300], 0
    with startile.Runtime(cpu=0, devices=[cpu], home=False) as rt:
        for n in counts:
            is_steady = isinstance(kind, str)
            kv, options = STEPS[kind](n) if is_steady else ((K[:, :, :n], V[:, :, :n]), kind)

            def make(n=n, kv=kv, options=options):
                return startile.attention(Q[:, :, n : n + 1], *kv, return_lse=True, **options)

            checked.clear()
            found = [x.tobytes() for x in make()], story(rt)
            anew += len(checked)
            assert found == as_submitted(monkeypatch, rt, make)
    assert anew <= 5 or not is_steady
    if workers > 2 and kind == "kv_lens":
        assert [task[0] for task in found[1]].count("decode") > Q.shape[1]


def test_a_step_of_decoding_may_have_its_heads_third(rt, checked):
    q, k, v = (np.ascontiguousarray(x.transpose(0, 2, 1, 3)) for x in (Q, K, V))
    outs = [startile.attention(q[:, :1], k[:, :n], v[:, :n], layout="blhd") for n in (40, 50, 33)]
    assert len(checked) == 1
    for out, n in zip(outs, (40, 50, 33), strict=True):
        expected = startile.attention(Q[:, :, :1], K[:, :, :n], V[:, :, :n], out=0 * Q[:, :, :1])
        assert np.array_equal(out.transpose(0, 2, 1, 3), expected)
    with pytest.raises(ValueError, match="k and v may differ only in head size"):
        startile.attention(q[:, :1], k[:, :41], v[:, :40], layout="blhd")


def test_a_repeated_call_still_follows_the_task_that_writes_its_input(rt):
    v, go = np.zeros_like(SMALL[2]), threading.Event()
    startile.attention(*SMALL[:2], v)
    rt.submit(startile.codelet(("w",))(lambda x: go.wait() and x.fill(7)), rt.register(v))
    threading.Timer(0.05, go.set).start()
    np.testing.assert_allclose(startile.attention(*SMALL[:2], v), 7, rtol=1e-6)


def test_a_repeated_call_is_refused_where_a_first_would_be():
    with startile.Runtime(cpu=2, home=False) as rt:
        startile.attention(*SMALL, runtime=rt)
        with rt.capture(), pytest.raises(startile.StateError, match="inside capture"):
            startile.attention(*SMALL, runtime=rt)
        nested = startile.codelet(())(lambda: startile.attention(*SMALL, runtime=rt))
        with pytest.raises(startile.TaskError, match="a codelet cannot submit"):
            rt.run(nested)
    with pytest.raises(startile.StateError, match="closed"):
        startile.attention(*SMALL, runtime=rt)


def test_an_implementation_that_is_added_later_is_considered(rt, monkeypatch):
    qkv = Q[:, :, :1], *SMALL[1:]
    startile.attention(*qkv)
    monkeypatch.setattr(decode, "implementations", decode.implementations)
    decode.implementation("cpu", name="mine")(lambda *arrays, **args: None)
    startile.attention(*qkv)
    assert "mine" in [candidate.implementation for candidate in rt.trace.tasks[-1].candidates]


def test_nothing_remembered_keeps_an_array_or_a_runtime_alive():
    runtime, x = startile.Runtime(cpu=2, home=False), Q.copy()
    for fuse in (True, False, False):
        startile.attention(x, x, x, fuse=fuse, tile=(150, 600), runtime=runtime)
    references = weakref.ref(runtime), weakref.ref(x)
    del x
    gc.collect()
    assert references[1]() is None
    runtime.close()
    del runtime
    gc.collect()
    assert references[0]() is None


def test_threads_share_graphs(rt):
    forms = [(SMALL, {}), ((Q, K, V), {"tile": (200, 300), "fuse": False})] * 2
    expected, wrong = [startile.attention(*qkv, **options) for qkv, options in forms], []

    def repeat(qkv, options, out):
        for _ in range(8):
            if not np.array_equal(startile.attention(*qkv, runtime=rt, **options), out):
                wrong.append(options)

    threads = [
        threading.Thread(target=repeat, args=(*f, x)) for f, x in zip(forms, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, rt.status()) == ([], "nothing is unfinished")


@pytest.fixture
def hooks(monkeypatch):
    """Each is called before one of the next kernels. If it returns a status, the kernel fails."""
    hooks = []
    monkeypatch.setattr(frames, "kernel_frame", hooked_frames(lambda: hooks and hooks.pop(0)()))
    return hooks


def test_a_graph_of_one_task_runs_on_the_calling_thread(rt, hooks):
    threads = []
    hooks.append(lambda: threads.append(threading.current_thread()))
    startile.attention(*SMALL)
    assert threads == [threading.current_thread()]


def test_a_failure_is_raised_and_skips_what_follows_from_it(hooks):
    with startile.Runtime(cpu=1, home=False) as rt:
        hooks.append(lambda: OUT_OF_MEMORY)
        with pytest.raises(startile.TaskError, match=r"task 0 \(qk\) raised .*MemoryError"):
            startile.attention(*SMALL, fuse=False)
        assert [task.status for task in rt.trace.tasks] == ["failed", *["skipped"] * 3]
        np.testing.assert_allclose(
            startile.attention(*SMALL, fuse=False), startile.attention(*SMALL), atol=1e-6
        )


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_ctrl_c_drops_the_rest_of_a_call(kind):
    x = np.ones((1, 2, 1 << 16, 64), np.float32)
    x = x if kind == "numpy" else pytest.importorskip("torch").from_numpy(x)

    def interrupt():
        while "been in its task" not in rt.status():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with startile.Runtime(cpu=2, home=False) as rt:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                threading.Thread(target=interrupt).start()
                startile.attention(x[:, :, :16384], x, x, tile=(512, 1 << 16))
            rt.wait()
            assert sum(task.status == "done" for task in rt.trace.tasks) < len(rt.trace.tasks) / 2
            assert startile.attention(Q, K, V, tile=(10, 600)).shape == Q.shape
    finally:
        signal.signal(signal.SIGINT, previous)


def test_cancel_on_another_thread_stops_a_call(rt, hooks):
    def cancel():
        threading.Thread(target=rt._engine.cancel).start()
        while not rt._engine.core.failures.cancellations or rt._engine.stepper:
            time.sleep(0.001)

    hooks += [cancel] * 2
    with pytest.raises(startile.TaskError, match="cancelled"):
        startile.attention(Q, K, V, tile=(100, 600))
    assert sum(task.status == "done" for task in rt.trace.tasks) <= 2 < len(rt.trace.tasks)


@pytest.mark.parametrize("tile", [None, (8, 8)], ids=["one task", "many"])
def test_a_write_that_another_thread_submits_waits_for_the_call(rt, hooks, tile):
    q, k, v = random_qkv()
    expected, writes, told = startile.attention(q, k, v, tile=tile), [], []

    def write():
        writes.append(rt.submit(fill, rt.register(v), args={"value": 2}))
        told.append(rt.status())  # The scheduler has now seen the task.
        time.sleep(0.05)

    def on_another_thread():
        (thread := threading.Thread(target=write)).start()
        thread.join()

    hooks.append(on_another_thread)
    np.testing.assert_array_equal(startile.attention(q, k, v, tile=tile), expected)
    writes[0].wait()
    assert (v == 2).all()
    assert "waits for a call that another thread is in" in told[0]


def ragged_call(kind, rng):
    """(q, k, v) and the options of a call whose lengths, batch size and pages are drawn anew."""
    batch = int(rng.integers(20, 24))
    queries, keys = rng.integers(0, 20, (2, batch))
    cu_q, cu_k = (np.cumsum([0, *n]) for n in (queries, keys))
    pages = {"page_table": rng.integers(0, 90, (batch, 5)), "kv_lens": keys}
    pool, tokens = [(90, 2, 4, 8)] * 2, (cu_q[-1] + rng.integers(3), 4, 8)
    shapes, options = {
        "kv_lens": ([(batch, 4, 1, 8), *[(batch, 2, 20, 8)] * 2], {"kv_lens": keys, **LAST}),
        "q_offset": (
            [(batch, 9, 4, 8), *[(batch, keys.max(), 2, 8)] * 2],
            {"layout": "blhd", "q_offset": keys.tolist(), "alibi": rng.random((batch, 4))},
        ),
        "a mask": (
            [(batch, 4, 3, 8), *[(batch, 2, 20, 8)] * 2],
            {"kv_lens": keys, "mask": rng.random((batch, 1, 3, 20)) < 0.8},
        ),
        "cu_seqlens": (
            [tokens, *[(cu_k[-1], 2, 8)] * 2],
            {"layout": "thd", "cu_seqlens": (cu_q, cu_k), "dropout": 0.5, "seed": int(cu_k[-1])},
        ),
        "pages": ([(batch, 4, 1, 8), *pool], pages),
        "packed pages": ([tokens, *pool], {"layout": "thd", "cu_seqlens": (cu_q, None), **pages}),
    }[kind]
    return [rng.standard_normal(shape, np.float32) for shape in shapes], options


@pytest.mark.parametrize("rate", [1e11, 1e9], ids=["one task", "several"])
@pytest.mark.parametrize(
    "kind", ["kv_lens", "q_offset", "a mask", "cu_seqlens", "pages", "packed pages"]
)
def test_new_lengths_and_pages_reuse_a_ragged_calls_graph(monkeypatch, kind, rate):
    recorded, rng = [], np.random.default_rng(0)
    monkeypatch.setattr(_call, "record_call", lambda *x: recorded.append(None) or record_call(*x))
    cpu = startile.Device("slow", "cpu", "slow", 2, rate, 1e10)
    with startile.Runtime(cpu=0, devices=[cpu], home=False) as rt:
        for _ in range(15):
            qkv, options = ragged_call(kind, rng)

            def make(qkv=qkv, options=options):
                results = [*startile.attention(*qkv, return_lse=True, **options)]
                if "page_table" not in options:
                    results += startile.attention_vjp(*qkv, **options)[1](qkv[0])[:3]
                return results

            found = [x.tobytes() for x in make()], story(rt)
            assert found == as_submitted(monkeypatch, rt, make)
    passes = 1 if "pages" in kind else 3
    assert len(recorded) <= passes * (1 if rate == 1e11 else 3)


def test_every_call_is_counted_as_soon_as_it_returns(rt):
    for calls in range(1, 20):
        startile.attention(*SMALL)
        assert rt.trace.tasks_run == rt.trace.tasks_by_kind["cpu"] == calls
