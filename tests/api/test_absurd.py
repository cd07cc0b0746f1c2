"""Absurd arguments are refused quickly, with an error of Startile's whose message is short."""

import functools
import inspect

import numpy as np
import pytest

import startile
from harness import look

X = np.ones((4, 8), "f4")


def nested(wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(3000), 1)


ABSURD = {
    "list": nested(lambda x: [x]),
    "pair": nested(lambda x: (x, 1)),
    "dict": nested(lambda x: {"a": x}),
    "long": [["x" * 1000] * 100] * 2,
    "digits": [10**5000, "x"],
}


def keywords(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def each_keyword(function, *arguments, names=None, **given):
    return {
        f"{function.__name__}({name})": lambda x, name=name: function(
            *arguments, **given | {name: x}
        )
        for name in names or keywords(function)[len(arguments) :]
    }


def entry_points(rt):
    handle, codelet = rt.zeros((4, 8)), startile.Codelet("a", ("r",))
    packed = dict.fromkeys("qkv", X[None])
    device = {"name": "a", "kind": "a", "model": "a", "workers": 1}
    device |= {"flops_per_second": 1e9, "bytes_per_second": 1e9}
    methods = "__getitem__", "reshape", "transpose", "partition", "check", "write"
    return {
        **each_keyword(startile.attention, q=X, k=X, v=X),
        **each_keyword(startile.attention, names=["cu_seqlens"], layout="thd", **packed),
        **each_keyword(startile.matmul, a=X, b=X.T),
        **each_keyword(startile.merge_attention, parts=[(X, X[:, 0])]),
        **each_keyword(startile.Runtime),
        **each_keyword(startile.Codelet, name="a", modes=("r",)),
        **each_keyword(codelet.implementation, kind="cpu", names=["kind", "can_run", "cost"]),
        **each_keyword(startile.Reduce, combine=np.add, identity=0),
        **each_keyword(startile.Link, latency_seconds=1e-5, bytes_per_second=1e9),
        **each_keyword(startile.Device, **device),
        **each_keyword(rt.empty, shape=3),
        **each_keyword(rt.submit, look, handle, names=["priority", "on", "tag", "why_not"]),
        **{f"Handle.{name}": getattr(handle, name) for name in methods},
        "Handle.to_dask": lambda x: handle.to_dask([x]),
        "register": rt.register,
        "submit(codelet)": rt.submit,
        "submit(handle)": functools.partial(rt.submit, look),
        "label": lambda x: rt.label(x).__enter__(),
        "explain": rt.trace.explain,
        "summary": rt.trace.summary,
    }  # fmt: skip


@pytest.mark.parametrize("value", ABSURD.values(), ids=ABSURD)
def test_every_argument_refuses(rt, value):
    problems = {}
    for name, call in entry_points(rt).items():
        try:
            call(value)
            problems[name] = "accepted"
        except Exception as error:
            if not isinstance(error, startile.StartileError) or len(str(error)) > 2000:
                problems[name] = type(error).__name__
    assert problems == {}


def test_args_and_a_group_that_cannot_be_kept_are_refused(rt):
    for how in ({"args": {"a": ABSURD["list"]}}, {"group": ABSURD["list"]}):
        with pytest.raises(startile.ArgumentTypeError, match=next(iter(how))):
            rt.submit(look, rt.zeros(1), **how)


@pytest.mark.parametrize(
    ("shape", "options", "settings", "remedy"),
    [
        ((10**5, 1), {"tile": (1, 1), "fuse": False}, {}, "larger tile"),
        ((10**5, 1), {"tile": (1, 1), "fuse": False, "causal": True}, {}, "larger tile"),
        ((10**9, 1), {"tile": (2, 2), "window": (1, 1)}, {}, "larger tile"),
        ((10**6, 100, 4096, 64), {"tile": (64, 64)}, {}, "larger tile"),
        ((10**9, 1), {"dilation": [(3, 2)]}, {}, "divide their segments"),
        ((10**7, 8), {}, {"memory_limit": 4096}, "more memory"),
        ((10**9, 8), {"fuse": False}, {}, "several calls"),
        ((10**9, 64, 1024, 64), {}, {}, "several calls"),
    ],
)
def test_a_call_of_too_many_tasks_is_refused_before_any(shape, options, settings, remedy):
    with startile.Runtime(cpu=2, home=False, **settings) as rt:
        x = rt.zeros(shape, "f4")
        with pytest.raises(startile.ArgumentError, match=f"33,554,432 is the most: .*{remedy}"):
            startile.attention(x, x, x, **options)
    assert rt.trace.tasks == []


def test_a_backward_pass_of_too_many_tasks_is_refused():
    with startile.Runtime(clock="virtual", compute=False, home=False) as rt:
        q, k = rt.empty((16, 1), "f4"), rt.empty((10**8, 1), "f4")
        _, vjp = startile.attention_vjp(q, k, k, tile=(16, 1))
        with pytest.raises(startile.ArgumentError, match="larger tile"):
            vjp(q)
