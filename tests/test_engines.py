"""What the sequential program does, every engine does: threads, virtual time, a device with its own
memory, a memory limit and a cluster."""

import contextlib
import contextvars
import decimal
import functools
import gc
import threading
import types
import weakref

import numpy as np
import pytest

import startile
from clusters import Cluster
from gpus import shared_gpu
from harness import SETTING, Gate, Knobs, copy, fill, increment, read_setting, scale_by_knob
from oracle import assert_gradients_accurate, random_qkv
from startile.runtime.cluster import context
from startile.runtime.cluster.context import ContextPickler
from startile.runtime.tasks.context import task_context

ENGINES = ["threads", "virtual", "device", "limit", "cluster"]
pytestmark = pytest.mark.filterwarnings("ignore:.*declares no cost")


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Cluster(workers=1)) as made:
        yield made


@pytest.fixture(params=ENGINES)
def rt(request):
    """The device runs the CPU's implementations, in a memory of its own."""
    card = startile.Device(
        "card", "card", "toy", 1, 1e12, 1e11, memory_bytes="1GiB", stand_in="cpu",
        link=startile.Link(latency_seconds=1e-5, bytes_per_second=1e10),
    )  # fmt: skip
    if request.param == "cluster":
        settings = {"cluster": request.getfixturevalue("cluster").client}
    else:
        settings = {
            "threads": {"cpu": 2},
            "virtual": {"cpu": 2, "clock": "virtual"},
            "device": {"cpu": 0, "devices": [card]},
            "limit": {"cpu": 2, "memory_limit": "1MiB"},
        }[request.param]
    with startile.Runtime(home=False, **settings) as runtime:
        yield runtime


# Context variables


@startile.codelet(("rw",))
def invert(x):
    x[...] = 1 / x


def replayed(rt, *request):
    with np.errstate(all="ignore"), rt.capture() as graph:
        rt.submit(*request)
    graph.run()


WAYS = {
    "submit": lambda rt, *request: rt.submit(*request).wait(),
    "run": lambda rt, *request: rt.run(*request),
    "replay": replayed,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_task_has_numpys_error_state(rt, way):
    with np.errstate(divide="raise"), pytest.raises(startile.TaskError) as caught:
        way(rt, invert, rt.zeros(1))
    assert isinstance(caught.value.__cause__, FloatingPointError)
    with np.errstate(divide="ignore"):
        way(rt, invert, x := rt.zeros(1))
    assert x.read() == np.inf


def test_folding_a_reduction_has_it_too(rt):
    huge = startile.codelet(("reduce",), name="huge")(lambda x: x.fill(1e308))
    with np.errstate(over="raise"):
        task = rt.submit(huge, rt.register(np.full(1, 1e308)))
    with pytest.raises(startile.TaskError, match="overflow"):
        task.wait()


def test_each_task_sees_a_variable_as_it_was_at_submission_and_changes_it_for_nobody(rt):
    seen = rt.zeros(4)
    with seen.acquire("rw"):  # Nothing starts before the last change.
        for n in (1, 2):
            token = SETTING.set(n)
            rt.submit(read_setting, seen[2 * n - 2 : 2 * n - 1])
            SETTING.reset(token)
            rt.submit(read_setting, seen[2 * n - 1 : 2 * n])
    rt.run(read_setting, rt.zeros(1))
    assert (seen.read().tolist(), SETTING.get()) == ([1, 0, 2, 0], 0)


@pytest.mark.parametrize("value", [3.0, np.float32(3), np.full(2, 3)], ids=type)
def test_a_variable_may_be_an_attribute_and_hold_any_value(rt, value, request):
    request.addfinalizer(functools.partial(Knobs.factor.reset, Knobs.factor.set(value)))
    rt.submit(scale_by_knob, x := rt.register(np.ones(2)))
    assert x.read().tolist() == [3, 3]


def test_a_value_that_cannot_reach_a_worker_fails_only_the_task_that_uses_it(cluster, request):
    request.addfinalizer(functools.partial(Knobs.factor.reset, Knobs.factor.set(threading.Lock())))
    with cluster.runtime() as rt:
        rt.run(increment, x := rt.zeros(1))
        with pytest.raises(startile.TaskError, match=r"Knobs\.factor could not be sent"):
            rt.run(scale_by_knob, x)


def test_a_task_has_the_decimal_context_and_numpys_print_options(rt):
    @startile.codelet(("w",))
    def digits(x):
        x[...] = decimal.getcontext().prec, np.get_printoptions()["precision"]

    with decimal.localcontext(prec=50), np.printoptions(precision=3):
        rt.submit(digits, x := rt.empty(2))
    assert x.read().tolist() == [50, 3]


def test_tasks_with_equal_decimal_contexts_share_one_pickle():
    pickler = ContextPickler()
    with decimal.localcontext(prec=50) as own:
        first, second = (pickler.dumps(task_context()) for _ in range(2))
        own.prec = 9
        third = pickler.dumps(task_context())
    assert first is second
    assert third != first


def test_a_task_shares_no_decimal_context(rt):
    @startile.codelet(("w",))
    def swap_digits(x):
        x[...], decimal.getcontext().prec = decimal.getcontext().prec, 3

    seen = rt.zeros(2)
    with decimal.localcontext(prec=50) as own:
        with seen.acquire("rw"):
            rt.submit(swap_digits, seen[:1])
            rt.submit(swap_digits, seen[1:])
            own.prec = 40
        assert (seen.read().tolist(), own.prec) == ([50, 50], 40)


def test_a_finished_task_keeps_no_variable_alive():
    value = Gate()
    token, reference = SETTING.set(value), weakref.ref(value)
    with startile.Runtime(cpu=1, home=False) as rt:
        task = rt.run(invert, rt.register(np.ones(1)))
    SETTING.reset(token)
    del value
    gc.collect()
    assert (task.done, reference()) == (True, None)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_codelet_is_outside_its_submitters_runtime_block(way):
    @startile.codelet(("w",))
    def attend(out):
        out[...] = startile.attention(*[np.ones((4, 8))] * 3)

    with startile.Runtime(cpu=2, home=False) as rt:
        way(rt, attend, out := rt.empty((4, 8)))
        assert (out.read() == 1).all()


@pytest.mark.parametrize("on", ["cpu", "cuda", "photonic", "verified"])
def test_attention_does_not_depend_on_the_error_state(on):
    q, k, v = random_qkv(size=16)
    options = {"causal": True, "bias": np.arange(33, dtype="f4") % 3 * -400}  # Weights underflow.
    options |= {"on": "photonic", "tolerance": 0.5} if on == "verified" else {"on": on}
    devices = [shared_gpu(), startile.Photonic("crossbar-8bit")]
    with startile.Runtime(cpu=1, devices=devices, clock="virtual", home=False):
        with np.errstate(all="raise"):
            found = startile.attention(q, k, v, **options)
        np.testing.assert_array_equal(found, startile.attention(q, k, v, **options))


# Read-only data


def with_flag_cleared(array, folder):
    view = array.view()
    view.flags.writeable = False
    return array, view


def mapped_twice(array, folder):
    np.save(folder / "x.npy", array)
    return (np.load(folder / "x.npy", mmap_mode=mode) for mode in ("r+", "r"))


READ_ONLY = {
    "broadcast": lambda array, _: (array, np.broadcast_to(array, (2, array.size))),
    "flag": with_flag_cleared,
    "memoryview": lambda array, _: (array, np.frombuffer(array.data.toreadonly())),
    "file": mapped_twice,
}


@pytest.mark.parametrize("pair", READ_ONLY.values(), ids=READ_ONLY)
@pytest.mark.parametrize("is_replayed", [False, True], ids=["submitted", "replayed"])
def test_read_only_data_may_change_after_a_wait(rt, pair, is_replayed, tmp_path):
    writable, read_only = pair(np.ones(40_000), tmp_path)  # Large enough for a worker to keep.
    x, y = rt.register(read_only), rt.empty(read_only.shape)
    with rt.capture() as graph:
        rt.submit(copy, x, y)
    for value in (2, 3, 3, 4):
        writable[-1] = value
        if is_replayed:
            graph.run()
        else:
            rt.submit(copy, x, y)
            rt.wait()
        np.testing.assert_array_equal(y.read(), read_only)


# Data that nothing has written


def test_an_earlier_handles_values_are_never_read(rt):
    rt.run(fill, old := rt.empty(64), args={"value": 7})
    old.discard()
    x = rt.empty(64)
    rt.submit(fill, x[:32], args={"value": 1})
    for use in (x.read, x.to_dask, lambda: rt.submit(copy, x, rt.empty(64))):
        with pytest.raises(startile.ArgumentError, match="nothing has written"):
            use()
    x[32:].write(2)
    assert x.read().sum() == 96


def test_a_reader_of_an_abandoned_first_write_is_skipped(rt):
    x, y = rt.empty(4), rt.zeros(4)
    with contextlib.suppress(KeyError), x.acquire("w"):
        rt.submit(copy, x, y)
        raise KeyError
    with pytest.raises(startile.TaskError, match="gave up"):
        y.read()
    x.write(3)
    rt.submit(copy, x, y)
    assert (y.read() == 3).all()


# Gradients through the lse


def test_merged_attentions_have_the_gradients_of_the_whole(rt):
    q, k, v = random_qkv(queries=20, keys=30)
    dout, dlse = q[:, ::-1].copy(), k[:, :, :20, 0].copy()
    hq, hk, hv, *dmerged = map(rt.register, (q, k, v, dout, dlse))
    calls = [
        startile.attention_vjp(hq, hk[:, :, keys], hv[:, :, keys], return_lse=True)
        for keys in np.s_[:11, 11:]
    ]
    dparts = startile.merge_attention_vjp([part for part, _ in calls])[1](*dmerged)
    halves = [vjp(*dpart) for (_, vjp), dpart in zip(calls, dparts, strict=True)]
    dq, dk, dv = ([half[n].read() for half in halves] for n in range(3))
    whole = types.SimpleNamespace(
        dq=sum(dq), dk=np.concatenate(dk, 2), dv=np.concatenate(dv, 2), dbias=None, dsinks=None
    )
    assert_gradients_accurate(whole, dout, q, k, v, dlse=dlse)


def test_a_photonic_call_has_the_exact_gradient_of_its_lse():
    q, k, v = random_qkv()
    with startile.Runtime(1, [startile.Photonic("crossbar-8bit")], clock="virtual", home=False):
        gradients = startile.attention_vjp(q, k, v, on="photonic")[1](q, dlse := k[..., 0])
    assert_gradients_accurate(gradients, q, q, k, v, dlse=dlse)


def test_many_context_variables_take_one_search(monkeypatch):
    searches, nested = [], context._nested
    monkeypatch.setattr(context, "_nested", lambda modules: searches.append(1) or nested(modules))
    crowded = contextvars.Context()
    for n in range(300):
        crowded.run(contextvars.ContextVar(f"v{n}").set, n)
    crowded.run(SETTING.set, 7)
    for _ in range(2):
        assert context.load_context(ContextPickler().dumps(crowded))[SETTING] == 7
    assert len(searches) == 1
