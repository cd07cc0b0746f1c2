"""Data from `empty` cannot be read before it is written, to the element."""

import contextlib
import random
import threading

import numpy as np
import pytest

import startile
from calls import random_call, read, slots_in_use
from harness import copy, explode, fill, increment, look
from oracle import assert_accurate, assert_gradients_accurate, random_qkv

refused = pytest.raises(startile.ArgumentError, match="nothing has written")


def random_view(draw, x):
    """The same draws give the same view of an array and of a handle."""
    if draw.random() < 0.3:
        x = x.reshape(draw.choice([(24,), (2, 12), (4, 3, 2), (6, 4)]))
    if draw.random() < 0.3:
        x = x.transpose()
    steps = [1, 1, 1, 1, 2, 3, -1]
    ends = [sorted(draw.choices(range(n + 1), k=2)) for n in x.shape]
    return x[(*[slice(*one) if draw.random() < 0.6 else slice(None) for one in ends],)][
        (*[slice(None, None, draw.choice(steps)) for _ in ends],)
    ]


def test_a_read_is_refused_exactly_when_an_element_has_no_value(rt):
    outcomes = set()
    for seed in range(300):
        handle, values = rt.empty((4, 6)), np.full((4, 6), np.nan)
        for step in range(14):
            part, expected = (
                random_view(random.Random(f"{seed} {step}"), x) for x in (handle, values)
            )
            if (seed + step * step) % 3 == 0:
                rt.submit(fill, part, args={"value": step})
                expected[...] = step
                continue
            outcomes.add(is_missing := bool(np.isnan(expected).any()))
            with refused if is_missing else contextlib.nullcontext():
                np.testing.assert_array_equal(part.read(), expected)
    assert outcomes == {True, False}


def with_mode(mode):
    return startile.codelet((mode,), name="any")(lambda x: None)


READS = {
    "read": lambda rt, x: x.read(),
    "acquire": lambda rt, x: x.acquire("rw").__enter__(),
    "check": lambda rt, x: x.check("r"),
    "to_dask": lambda rt, x: x.to_dask(),
    "r": lambda rt, x: rt.submit(look, x),
    "run": lambda rt, x: rt.run(look, x),
    "list": lambda rt, x: rt.submit(look, [x[:1], x[1:]]),
    "rw": lambda rt, x: rt.submit(increment, x),
    "its own output": lambda rt, x: rt.submit(copy, x, x),
    "commute": lambda rt, x: rt.submit(with_mode("commute"), x),
    "reduce": lambda rt, x: rt.submit(with_mode("reduce"), x),
    "q": lambda rt, x: startile.attention(x, *[rt.zeros((4, 4))] * 2),
    "v": lambda rt, x: startile.attention(*[rt.zeros((4, 4))] * 2, x),
    "bias": lambda rt, x: startile.attention(*[rt.zeros((4, 4))] * 3, bias=x),
    "merge": lambda rt, x: startile.merge_attention([(x, rt.zeros(4))]),
    "matmul": lambda rt, x: startile.matmul(rt.zeros((4, 4)), x),
}


@pytest.mark.parametrize("use", READS.values(), ids=READS)
def test_every_kind_of_read_is_refused_and_submits_nothing(rt, use):
    x = rt.empty((4, 4))
    x[:3].write(1)
    x[3, :3].write(1)
    with refused:
        use(rt, x)
    rt.wait()
    assert rt.trace.tasks == []
    x[3, 3].write(1)
    rt.submit(look, x).wait()


def test_what_does_not_read_is_allowed(rt):
    x = rt.empty(4)
    rt.run(with_mode("scratch"), x)
    x.wait()
    assert x[:0].read().size == 0
    with refused:
        x.read()


def test_a_write_that_was_refused_or_abandoned_gives_no_value(rt):
    x = rt.empty(4)
    with pytest.raises(startile.ArgumentError):
        rt.submit(fill, x, args={"value": 1}, on="nowhere")
    with pytest.raises(KeyError), x.acquire("w"):
        raise KeyError
    with refused:
        x.read()


def test_a_write_that_failed_is_named(rt):
    x = rt.empty(4)
    rt.submit(startile.codelet(("w",))(explode.implementations[0].function), x)
    with pytest.raises(startile.TaskError, match="boom"):
        x.read()


def test_a_task_submitted_inside_acquire_may_read_what_the_block_writes(rt):
    x, y = rt.empty(4), rt.empty(2)
    with x[:2].acquire("w") as array:
        rt.submit(copy, x[:2], y)
        for beyond in (x[2:], x[1:3], x):
            with refused:
                rt.submit(look, beyond)
        array[...] = 5
    assert y.read().tolist() == [5, 5]


def test_threads_may_write_and_read_their_own_parts(rt):
    x = rt.empty((4, 300))

    def work(row):
        for n in range(300):
            rt.submit(fill, row[n : n + 1], args={"value": n})
            rt.submit(look, row[max(0, n - 1) : n + 1])

    threads = [threading.Thread(target=work, args=(row,)) for row in x]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert (x.read() == np.arange(300)).all()


def test_slices_of_a_huge_handle_cost_no_memory_for_each_element():
    with startile.Runtime(cpu=1, memory_limit="1MiB", home=False) as rt:
        x = rt.empty((1 << 20, 1 << 20), "u1")
        x[:2, :8].write(1)
        x[:2, 8:16].write(2)
        assert x[1, 7:9].read().tolist() == [1, 2]
        with refused:
            rt.submit(look, x[1:3, :8])


def test_a_graph_is_checked_when_it_runs_and_a_refusal_changes_nothing(rt):
    x, y = rt.empty(4), rt.empty(4)
    with rt.capture() as graph:
        rt.submit(fill, x[:2], args={"value": 1})
        rt.submit(copy, x, y)
    for attempt in (graph.run, x[:2].read, y.read):
        with refused:
            attempt()
    x[2:].write(2)
    graph.run()
    assert y.read().tolist() == [1, 1, 2, 2]


def test_a_graph_that_reads_its_own_unwritten_temporary_never_runs(rt):
    with rt.capture() as graph:
        rt.submit(increment, rt.empty(4))
    for _ in range(2):
        with refused:
            graph.run()


def test_a_captured_call_checks_its_inputs_at_the_run_and_has_no_result_before(rt):
    q, k, v = random_qkv()
    keys = rt.empty(k.shape, k.dtype)
    with rt.capture() as graph:
        out = startile.attention(rt.register(q), keys, rt.register(v), fuse=False)
    for attempt in (graph.run, out.read):
        with refused:
            attempt()
    keys.write(k)
    graph.run()
    assert_accurate(out.read(), None, q, k, v)


@pytest.mark.parametrize("settings", [{}, {"memory_limit": "8MiB"}], ids=["one memory", "moving"])
@pytest.mark.parametrize("option", ["kv_lens", "page_table"])
def test_attention_needs_only_the_slots_of_a_cache_that_are_in_use(option, settings):
    with startile.Runtime(cpu=2, home=False, **settings) as rt:
        for seed in range(8):
            call = random_call(seed, longest=12, options=[option], layout="bhld")
            slots = [*map(tuple, np.argwhere(slots_in_use(call.q, call.k, call.meaning)).tolist())]
            if not slots:
                continue
            k, v = (rt.empty(x.shape, x.dtype) for x in call.qkv[1:])
            last = slots[seed % len(slots)]
            for slot in slots:
                k[slot].write(call.k[slot])
                if slot != last:
                    v[slot].write(call.v[slot])
            with pytest.raises(startile.ArgumentError, match=r"^v: .*nothing has written"):
                startile.attention(call.q, k, v, **call.meaning, **call.how)
            v[last].write(call.v[last])
            out, vjp = startile.attention_vjp(call.q, k, v, **call.meaning, **call.how)
            assert_accurate(read(out), None, *call.qkv, **call.meaning)
            assert_gradients_accurate(vjp(call.dout), call.dout, *call.qkv, **call.meaning)
