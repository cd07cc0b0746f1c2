"""A call that is like an earlier one takes a shorter way, and nobody can tell but by the clock."""

import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import startile
from calls import random_call
from harness import fill
from oracle import random_qkv
from startile._ops import call as _call
from startile._ops import precedent as _precedent
from startile.codelets import decode
from startile.kernels.cpu.kernel import Kernel
from startile.policies import Eager
from startile.runtime.routines import routine

RNG = np.random.default_rng(0)
Q, K, V = RNG.standard_normal((3, 1, 4, 600, 16), np.float32)
SMALL = Q[:, :, :8], K[:, :, :8], V[:, :, :8]


@pytest.fixture
def checked(monkeypatch):
    """Grows with each call that is checked and planned anew."""
    calls = []
    monkeypatch.setattr(
        _precedent, "Call", lambda *x, **o: calls.append(None) or _call.Call(*x, **o)
    )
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
        patch.setattr(routine.Routine, "suits", lambda runtime: False)
        patch.setattr(routine.Routine, "run", lambda *_: False)
        return [np.asarray(x).tobytes() for x in make()], story(runtime)


@pytest.mark.parametrize("seed", range(40))
def test_a_routine_gives_the_bits_and_the_trace_of_submitted_tasks(rt, monkeypatch, seed):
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


def test_a_repeated_call_is_not_checked_again_yet_models_and_policies_see_it(checked):
    class Counting(Eager):
        pushed = 0

        def push(self, task, view):
            self.pushed += 1
            super().push(task, view)

    with startile.Runtime(cpu=2, policy=(policy := Counting()), home=False) as rt:
        for n in range(6):
            out = startile.attention(Q[:, :, n : n + 8], K[:, :, :8], V[:, :, :8] * 0 + n)
            np.testing.assert_allclose(out, n, rtol=1e-6)
    tasks = rt.trace.tasks
    assert (len(checked), policy.pushed, [t.id for t in tasks]) == (1, 6, [*range(6)])
    assert [tasks[n].candidates[0].source for n in (0, -1)] == ["prior", "history"]
    assert len({region.root for task in tasks for region in task.regions}) == 6 * 5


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
}
UNSTEADY = {"causal": True, "q_offset": 515}, {"alibi": [1, 2, 3, 4], **LAST}, {"fuse": False}


@pytest.mark.parametrize("rate", [1e11, 1e9], ids=["one task", "several"])
@pytest.mark.parametrize("kind", [*STEPS, *UNSTEADY], ids=str)
def test_a_step_of_decoding_is_what_it_would_be_with_no_step_before_it(
    monkeypatch, checked, kind, rate
):
    cpu = startile.Device("slow", "cpu", "slow", 2, rate, 1e10)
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


def test_threads_share_routines(rt):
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


def sabotage(monkeypatch, at, deed):
    """Do the deed as that many tasks have been given their arrays."""
    bind, count = routine.bind, iter(range(1 << 30))
    monkeypatch.setattr(routine, "bind", lambda *x: (next(count) == at and deed(), bind(*x))[1])


def test_a_failure_is_raised_and_skips_what_follows_from_it(monkeypatch):
    with startile.Runtime(cpu=1, home=False) as rt:
        sabotage(monkeypatch, 0, lambda: np.empty(1 << 58, "u1"))
        with pytest.raises(startile.TaskError, match=r"task 0 \(qk\) raised .*MemoryError"):
            startile.attention(*SMALL, fuse=False)
        assert [task.status for task in rt.trace.tasks] == ["failed", *["skipped"] * 3]
        np.testing.assert_allclose(
            startile.attention(*SMALL, fuse=False), startile.attention(*SMALL), atol=1e-6
        )


def test_ctrl_c_drops_the_rest_of_a_routine(monkeypatch):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with startile.Runtime(cpu=1, home=False) as rt:
            sabotage(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                startile.attention(Q, K, V, tile=(10, 600))
            rt.wait()
            assert sum(task.status == "done" for task in rt.trace.tasks) < len(rt.trace.tasks) / 2
            assert startile.attention(Q, K, V, tile=(10, 600)).shape == Q.shape
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("tile", [None, (8, 8)], ids=["one task", "many"])
def test_a_write_that_another_thread_submits_waits_for_the_call(rt, monkeypatch, tile):
    q, k, v = random_qkv()
    for _ in range(3):
        expected = startile.attention(q, k, v, tile=tile)
    real, writes = Kernel.__call__, []

    def write():
        writes.append(rt.submit(fill, rt.register(v), args={"value": 2}))
        rt.status()  # The scheduler has now seen the task.
        time.sleep(0.05)

    def interrupted(*operands, **args):
        if threading.current_thread() is threading.main_thread() and not writes:
            (thread := threading.Thread(target=write)).start()
            thread.join()
        real(*operands, **args)

    monkeypatch.setattr(Kernel, "__call__", interrupted)
    np.testing.assert_array_equal(startile.attention(q, k, v, tile=tile), expected)
    writes[0].wait()
    assert (v == 2).all()
