"""Declaring codelets, submitting tasks, and starting a runtime."""

import threading

import numba
import numpy as np
import pytest

import startile
from harness import copy, fill, increment, python


def test_args_are_copied(rt):
    x, values = rt.empty(2), np.ones(2)
    with x.acquire("w"):
        rt.submit(fill, x, args={"value": values})
        values[:] = 5
    assert x.read().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("submit", "kind", "message"),
    [
        (lambda rt, x: rt.submit(print, x), TypeError, "not a codelet"),
        (lambda rt, x: rt.submit(copy, x), TypeError, "takes 2 handle"),
        (lambda rt, x: rt.submit(increment, np.ones(2)), TypeError, "register arrays first"),
        (lambda rt, x: rt.submit(increment, [x, 3]), TypeError, "lists of handles"),
        (lambda rt, x: rt.submit(fill, x), TypeError, "value"),
        (lambda rt, x: rt.submit(increment, x, args={"by": 2}), TypeError, "by"),
        (lambda rt, x: rt.submit(fill, x, args=[1]), TypeError, "dict"),
        (lambda rt, x: rt.submit(fill, x, args={"value": x}), TypeError, "by position"),
        (lambda rt, x: rt.submit(fill, x, args={"value": threading.Lock()}), TypeError, "copied"),
        (lambda rt, x: rt.submit(increment, x, priority=0.5), TypeError, "priority"),
        (lambda rt, x: rt.submit(increment, x, group=[]), TypeError, "hashable"),
        (lambda rt, x: rt.submit(increment, x, tag=3), TypeError, "tag"),
        (lambda rt, x: rt.submit(increment, x, on="cuda"), ValueError, "on='cuda'"),
        (lambda rt, x: rt.submit(startile.Codelet("bare", ())), ValueError, "no implementation"),
        (
            lambda rt, x: rt.submit(startile.codelet((), cost=lambda: 1)(print)),
            ValueError,
            "cost function",
        ),
        (
            lambda rt, x: rt.submit(startile.codelet((), cost=lambda *_: -1)(print)),
            ValueError,
            "-1",
        ),
        (
            lambda rt, x: rt.submit(startile.codelet((), footprint=lambda *_: x)(print)),
            TypeError,
            "Handle",
        ),
        (lambda rt, x: startile.codelet("rw")(print), TypeError, "tuple"),
        (lambda rt, x: startile.codelet(print), TypeError, "modes"),
        (lambda rt, x: startile.codelet(("x",))(print), ValueError, "'x'"),
        (lambda rt, x: startile.codelet(("sum",))(print), ValueError, "or a Reduce"),
        (lambda rt, x: fill.implementation("cpu", name="fill")(print), ValueError, "already has"),
    ],
)
def test_mistakes_are_raised_at_once(rt, submit, kind, message):
    with pytest.raises(kind, match=message) as caught:
        submit(rt, rt.zeros(2))
    assert isinstance(caught.value, startile.StartileError)
    rt.wait()
    assert rt.trace.tasks == []


@pytest.mark.parametrize(
    "wrong",
    [
        {"cpu": 0},
        {"cpu": 1.5},
        {"cpu": 10**6},
        {"policy": "fastest"},
        {"policy": startile.policies.Dmda},
        {"memory_limit": "2 lots"},
        {"memory_limit": 0},
        {"home": 3},
        {"clock": "sundial"},
        {"trace_limit": -1},
        {"devices": [3]},
        {"cluster": 0},
        {"cluster": True},
        {"cluster": 2.0},
        {"cluster": " "},
        {"cluster": 2, "clock": "virtual"},
        {"cpu": 2, "cluster": "tcp://127.0.0.1:1"},
        {"memory_limit": "1GiB", "cluster": "tcp://127.0.0.1:1"},
        {"memory_limit": "1KiB", "cluster": 2},
        {"cluster_timeout": 0},
        {"watchdog": 0},
        {"machine": "m.toml"},
        {"compute": False},
        {"spill_dir": "spill"},
    ],
    ids=str,
)
def test_bad_and_unsupported_settings(wrong):
    with pytest.raises(startile.StartileError, match=next(iter(wrong))):
        startile.Runtime(**wrong)


def test_a_closed_runtime_and_a_foreign_handle(rt):
    with startile.Runtime(cpu=1, home=False) as other:
        x = other.zeros(1)
        task = other.submit(increment, x)
        with pytest.raises(ValueError, match="another runtime"):
            rt.submit(increment, x)
    task.wait()
    for use in (
        x.read,
        other.wait,
        other.__enter__,
        lambda: other.submit(increment, x),
        lambda: other.zeros(1),
    ):
        with pytest.raises(startile.StateError, match="closed"):
            use()


def test_can_run_picks_the_implementation_and_the_trace_says_why(rt):
    @startile.codelet(
        ("w",), can_run=lambda shapes, dtypes, args: shapes[0][0] % 2 == 0 or "odd length"
    )
    def pairs(x):
        x[...] = 2

    with pytest.raises(ValueError, match="odd length"):
        rt.submit(pairs, rt.empty(3))

    @pairs.implementation("cuda")
    def _(x):
        raise AssertionError

    @pairs.implementation("cpu", name="any length")
    def _(x):
        x[...] = 1

    rt.submit(pairs, x := rt.empty(3))
    assert x.read().tolist() == [1, 1, 1]
    assert [(c.implementation, c.chosen, c.ruled_out) for c in rt.trace.tasks[0].candidates] == [
        ("any length", True, None),
        ("pairs", False, "odd length"),
        ("cuda", False, "no cuda worker"),
    ]


def test_a_numba_codelet_does_not_learn_its_compile_time(rt):
    @startile.codelet(("r", "rw"))
    @numba.njit(nogil=True)
    def add(x, y, *, factor):
        for i in range(len(x)):
            y[i] += factor * x[i]

    x, y = rt.register(np.ones(3)), rt.zeros(3)
    for _ in range(3):
        rt.submit(add, x, y, args={"factor": 2.0})
    assert y.read().tolist() == [6, 6, 6]
    first, second, third = rt.trace.tasks
    assert (first.predicted, second.predicted) == (None, None)
    assert third.predicted == pytest.approx(second.end - second.start)


def test_footprints_follow_shapes_dtypes_and_what_is_declared():
    program = """
        import startile
        def declared(shapes, dtypes, args): return {"steps": args["n"], "tags": {"a", "b"}}
        @startile.codelet(("r",), footprint=declared)
        def work(x, *, n, other): x in {"p", "q", "r"} if n < 0 else None
        with startile.Runtime(home=False) as rt:
            tasks = [(2, "f4", 1), (2, "f4", 1), (3, "f4", 1), (2, "i4", 1), (2, "f4", 2)]
            for other, (shape, dtype, n) in enumerate(tasks):
                rt.submit(work, rt.zeros(shape, dtype), args={"n": n, "other": other})
        print(work.implementations[0].version, *[task.footprint for task in rt.trace.tasks])
    """
    once, again = (python(program, PYTHONHASHSEED=seed).stdout.split() for seed in "12")
    assert once == again
    assert once[1] == once[2]
    assert len(set(once[2:])) == 4
    assert len(bytes.fromhex(once[1])) == 8


def test_the_version_follows_the_code():
    def version(function):
        return startile.codelet(())(function).implementations[0].version

    def closure(n):
        return lambda: print(n)

    assert version(lambda: print(1)) == version(lambda: print(1)) != version(lambda: print(2))
    assert version(closure(1)) == version(closure(1)) != version(closure(2))
