"""`startile.attention` on tensors that want gradients, and the operator that serves it."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import startile
import startile.torch  # Registers the operator.
from startile.torch._arguments import Arguments

RNG = np.random.default_rng(0)
BHLD = [(2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 4)]
CALLS = {
    "plain": (BHLD, {}),
    "positions": (
        BHLD,
        {"causal": True, "q_offset": [1, -2], "window": (3, None), "alibi": [0.1, 0.2, 0.3, 0.4]},
    ),
    "lengths": (BHLD, {"causal": True, "q_offset": "bottom_right", "kv_lens": np.array([3, 6])}),
    "scores": (
        BHLD,
        {
            "scale": -0.4, "softcap": 2.0, "bias": RNG.standard_normal((4, 1, 6)),
            "sinks": RNG.standard_normal(4), "mask": np.broadcast_to(RNG.random(6) < 0.7, (6, 6)),
        },
    ),
    "dropout": (BHLD, {"dropout": 0.3, "seed": 2**70 + 2**63 + 1}),
    "dilated": (BHLD, {"dilation": [(2, 1), (4, 2)], "q_offset": 0, "tile": (2, 3), "fuse": False}),
    "packed": (
        [(7, 4, 8), (9, 2, 8), (9, 2, 4)],
        {"layout": "thd", "cu_seqlens": ([0, 3, 7], np.array([0, 5, 9], np.int32))},
    ),
    "paged": (
        [(2, 4, 1, 8), (5, 2, 3, 8), (5, 2, 3, 4)],
        {"page_table": np.array([[4, 0], [1, 3]])[::-1], "kv_lens": [5, 2], "on": "cpu"},
    ),
}  # fmt: skip


def leaves(arrays):
    return [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in arrays]


def case(name):
    """q, k and v as leaves, and the options with a leaf for each that has a gradient."""
    shapes, options = CALLS[name]
    rng = np.random.default_rng(1)
    learned = {key: leaves([options[key]])[0] for key in ("bias", "sinks") if key in options}
    return leaves(map(rng.standard_normal, shapes)), options | learned


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_every_option_reaches_both_passes(name, compiled):
    inputs, options = case(name)
    learned = [*inputs, *(x for x in options.values() if torch.is_tensor(x))]
    arrays = {key: x.detach().numpy() if torch.is_tensor(x) else x for key, x in options.items()}
    (expected, expected_lse), vjp = startile.attention_vjp(
        *(x.detach().numpy() for x in inputs), return_lse=True, **arrays
    )

    def attend(*inputs):
        return startile.attention(*inputs, return_lse=True, **options)

    if compiled:
        torch.compiler.reset()
        options = {
            key: torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x
            for key, x in options.items()
        }
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out, lse = attend(*inputs)
    np.testing.assert_array_equal(out.detach(), expected)
    np.testing.assert_array_equal(lse.detach(), expected_lse)

    generator = torch.Generator().manual_seed(2)
    dout, dlse = (torch.randn(x.shape, generator=generator) for x in (out, lse))
    g = vjp(dout.numpy(), dlse.numpy())
    wanted = [x for x in (g.dq, g.dk, g.dv, g.dbias, g.dsinks) if x is not None]
    gradients = torch.autograd.grad((out, lse), learned, (dout, dlse))
    for gradient, array in zip(gradients, wanted, strict=True):
        np.testing.assert_array_equal(gradient, array)


@pytest.mark.parametrize(("name", "dtype"), [("scores", torch.float32), ("packed", torch.bfloat16)])
def test_opcheck(name, dtype):
    inputs, options = case(name)
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    arguments = tuple(Arguments.pack(*inputs, **options))
    torch.library.opcheck(torch.ops.startile.attention.default, arguments)

    arguments = tuple(x.detach() if torch.is_tensor(x) else x for x in arguments)
    saved = torch.ops.startile.attention(*arguments)
    backward = (True, [], torch.ones_like(saved[0]), None, *saved, *arguments)
    torch.library.opcheck(torch.ops.startile.attention_backward.default, backward)


def test_the_schema_lists_the_fields_in_order():
    schema = torch.ops.startile.attention.default._schema
    assert tuple(argument.name for argument in schema.arguments) == Arguments._fields


def test_gradients_match_finite_differences():
    def attend(q, k, v, bias, sinks):
        return startile.attention(q, k, v, bias=bias, sinks=sinks, softcap=3.0, causal=True)

    torch.manual_seed(0)
    shapes = [(2, 3, 4), (1, 3, 4), (1, 3, 2), (3, 3), (2,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(attend, inputs)


def test_only_the_sinks_need_want_a_gradient():
    q, (sinks,) = torch.zeros(1, 1, 8), leaves([[0.0]])
    startile.attention(q, q.numpy(), np.ones((1, 1, 8), np.float32), sinks=sinks).sum().backward()
    assert_close(sinks.grad, torch.tensor([-2.0]))  # Each of 8 outputs is 1 / (1 + e^sink).


def test_inputs_that_change_before_the_backward_pass_give_no_wrong_gradient():
    (q, k, v), _ = case("plain")
    lengths = np.array([2, 3])
    out = startile.attention(q, k, v, kv_lens=lengths)
    lengths[:] = 6
    assert not torch.autograd.grad(out.sum(), v)[0][:, :, 3:].any()

    lengths = torch.tensor([2, 3])
    out = startile.attention(q, k, v, kv_lens=lengths)
    lengths[:] = 6
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("named", [False, True], ids=["block", "runtime="])
def test_backward_runs_where_its_forward_did(compiled, named):
    def attend(runtime, *inputs):
        return startile.attention(*inputs, runtime=runtime)

    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for label in ("first", "second"):
        with startile.Runtime(cpu=1) as outer, startile.Runtime(cpu=1) as inner:
            used, unused = (outer, inner) if named else (inner, outer)
            with used.label(label):
                out = attend(used if named else None, *case("plain")[0])
            forward_tasks = len(used.trace.tasks)
            with startile.Runtime(cpu=1) as innermost:
                out.sum().backward()
        assert 0 < forward_tasks < len(used.trace.tasks)
        assert {task.label for task in used.trace.tasks} == {label}
        assert not unused.trace.tasks
        assert not innermost.trace.tasks


def test_backward_after_its_runtime_has_closed():
    with startile.Runtime(cpu=1):
        out = startile.attention(*case("plain")[0])
    with pytest.raises(startile.StateError, match="inside the same `with Runtime"):
        out.sum().backward()


def test_a_named_runtime_lives_as_long_as_the_result():
    runtime = startile.Runtime(cpu=1)
    alive = weakref.ref(runtime)
    out = startile.attention(*case("plain")[0], runtime=runtime)
    del runtime
    gc.collect()
    out.sum().backward()
    del out
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": torch.empty(2, 4, 6, 4)}, "out cannot receive"),
        ({"alibi": torch.ones(4, requires_grad=True)}, "alibi has no gradient"),
        ({"tolerance": -0.01}, "tolerance"),
        ({"causal": 1}, "causal must be True or False"),
        ({"window": 3}, "window"),
        ({"kv_lens": [1.5, 2]}, "kv_lens"),
        ({"dropout": 1.0}, "dropout"),
        ({"runtime": "cpu"}, "runtime must be a Runtime"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(startile.StartileError, match=message):
        startile.attention(*case("plain")[0], **options)


def test_arrays_and_handles_cannot_carry_gradients(rt):
    (q, k, v), _ = case("plain")
    with pytest.raises(startile.ArgumentTypeError, match="q must be a tensor"):
        startile.attention(q.detach().numpy(), k, v)
    with pytest.raises(startile.UnsupportedError, match="k is a handle"):
        startile.attention(q, rt.register(k.detach().numpy()), v)


def test_the_profiler_sees_each_call_that_is_not_an_operator():
    q = torch.randn(1, 2, 4, 8)
    with torch.profiler.profile() as profile:
        startile.torch.scaled_dot_product_attention(q, q, q)
        startile.merge_attention([startile.attention(q, q, q, return_lse=True)] * 2)
        startile.matmul(q[0, 0], q[0, 0].T)
        startile.attention_vjp(q, q, q)[1](q)
    rows = {row.key: row.count for row in profile.key_averages() if "startile::" in row.key}
    calls = {"attention": 2, "merge_attention": 1, "matmul": 1, "attention_vjp": 1, "vjp": 1}
    assert rows == {f"startile::{name}": count for name, count in calls.items()}
