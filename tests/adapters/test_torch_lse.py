"""Gradients on tensors through the lse, and through `merge_attention`."""

import io

import pytest
import torch
from torch.testing import assert_close

import startile
import startile.torch
from startile._ops.call import Call


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def reference(q, k, v, *, mask, sinks=None, kept=1):
    """`kept` multiplies the weights, as dropout does."""
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask, -1e30)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1)[..., : k.shape[-2]] * mask * kept
    return weights @ v, lse.masked_fill(lse < -1e29, -torch.inf)


def in_two_parts(q, k, v, *, mask, sinks=None):
    first = at_once(q, k[..., :3, :], v[..., :3, :], mask=mask[:, :3], sinks=sinks)
    rest = at_once(q, k[..., 3:, :], v[..., 3:, :], mask=mask[:, 3:])
    return startile.merge_attention([first, rest])


def at_once(q, k, v, **options):
    return startile.attention(q, k, v, return_lse=True, **options)


def with_gradients(function, inputs, used=(0, 1)):
    """The outputs, and the gradients of a fixed random sum of those that are `used`."""
    outputs, generator = function(*inputs), torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in outputs]
    chosen, weights = ([x[n] for n in used] for x in (outputs, weights))
    return *outputs, *torch.autograd.grad(chosen, inputs, weights, materialize_grads=True)


SHAPES = (2, 3, 4, 8), (2, 3, 7, 8), (2, 3, 7, 5)
# The queries see every key, those of the first part, those of the second, and none.
MASK = torch.tensor([[1] * 7, [1] * 3 + [0] * 4, [0] * 3 + [1] * 4, [0] * 7]).bool()


def masked(attend):
    return lambda q, k, v, sinks=None: attend(q, k, v, mask=MASK, sinks=sinks)


@pytest.mark.parametrize("attend", [at_once, in_two_parts])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["out", "lse", "both"])
@pytest.mark.parametrize("sinks", [[], [(3,)]], ids=["empty rows", "sinks"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_gradients_match_plain_pytorchs(attend, used, sinks, dtype):
    inputs = leaves(*SHAPES, *sinks, dtype=dtype)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found = with_gradients(masked(attend), inputs, used)
    assert {x.dtype for x in found[2:]} == {dtype}
    error = 16 * torch.finfo(dtype).eps
    expected = with_gradients(masked(reference), exact, used)
    assert_close(found, expected, atol=error, rtol=error, check_dtype=False)


def test_dropout_changes_the_outputs_gradient_but_not_the_lses():
    inputs, options = leaves(*SHAPES), {"mask": MASK, "dropout": 0.5, "seed": 3}
    zeros = [torch.zeros_like(x) for x in inputs[:2]]
    kept = 2 * (at_once(*zeros, torch.eye(7).double().expand(2, 3, 7, 7), **options)[0] > 0)
    assert_close(
        with_gradients(lambda *x: at_once(*x, **options), inputs),
        with_gradients(lambda *x: reference(*x, mask=MASK, kept=kept), inputs),
    )


def test_gradients_match_finite_differences():
    def attend(q, k, v, bias, sinks):
        return at_once(q, k, v, bias=bias, sinks=sinks, softcap=3.0, dropout=0.2, seed=1)

    def merge(*flat):
        return startile.merge_attention([flat[:2], flat[2:4], flat[4:], flat[:2]])

    shapes = (2, 3, 2), (1, 3, 2), (1, 3, 2), (3, 3), (2,)
    assert torch.autograd.gradcheck(attend, leaves(*shapes), check_batched_grad=True)
    assert torch.autograd.gradcheck(merge, leaves(*[(2, 3), (2,)] * 3))


def test_merging_takes_arrays_beside_tensors_and_an_lse_of_another_dtype():
    (out,), (lse,) = leaves((4, 3)), leaves((4,), dtype=torch.float32)
    other = torch.zeros(4, 3).double().numpy(), lse.detach().numpy()
    startile.merge_attention([(out, lse), other])[0].sum().backward()
    assert_close(out.grad, torch.full_like(out, 0.5))
    assert_close(lse.grad, out.sum(1).float() / 4)
    with pytest.raises(startile.ArgumentTypeError, match="out of part 0 must be a tensor"):
        startile.merge_attention([other, (out, lse)])
    with pytest.raises(startile.ArgumentError, match=r"part 1 has out \(2, 3\)"):
        startile.merge_attention([(out, lse), (out[:2], lse[:2])])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_an_unused_lse_adds_nothing_to_the_backward_pass(compiled, monkeypatch):
    def output(q, k, v):
        return at_once(q, k, v)[0]

    given, real = [], Call.backward
    monkeypatch.setattr(Call, "backward", lambda *x: given.append(x[4]) or real(*x))
    output = torch.compile(output, fullgraph=True, backend="aot_eager") if compiled else output
    output(*leaves(*SHAPES)).sum().backward()
    assert given == [None]


class Layer(torch.nn.Module):
    def forward(self, q, k, v, sinks):
        return in_two_parts(q, k, v, mask=MASK, sinks=sinks)


def test_compiled():
    inputs = leaves(*SHAPES, (3,))
    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, inputs), with_gradients(masked(reference), inputs))


def test_compiled_autograd_takes_an_eager_forward_pass():
    inputs = leaves(*SHAPES, (3,))
    expected = with_gradients(masked(reference), inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_close(with_gradients(Layer(), inputs), expected)


def test_exported_without_gradients_and_loaded():
    example = tuple(x.detach() for x in leaves(*SHAPES, (3,)))
    torch.export.save(torch.export.export(Layer(), example), file := io.BytesIO())
    loaded, inputs = torch.export.load(file).module(), leaves(*SHAPES, (3,))
    assert_close(with_gradients(loaded, inputs), with_gradients(masked(reference), inputs))


def test_opcheck():
    parts = leaves(*[(2, 4, 3), (2, 4)] * 2, dtype=torch.bfloat16)
    torch.library.opcheck(torch.ops.startile.merge_attention.default, (parts, None))
    parts = [x.detach() for x in parts]
    backward = parts, *torch.ops.startile.merge_attention(parts, None)
    torch.library.opcheck(torch.ops.startile.merge_attention_backward.default, backward)


def test_a_merges_backward_pass_runs_where_its_forward_pass_did():
    out, lse = leaves((4, 3), (4,))
    with startile.Runtime(cpu=1) as used:
        with used.label("ring"):
            merged, _ = startile.merge_attention([(out, lse)] * 2)
        forward_tasks = len(used.trace.tasks)
        with startile.Runtime(cpu=1) as unused:
            merged.sum().backward()
    assert 0 < forward_tasks < len(used.trace.tasks)
    assert {task.label for task in used.trace.tasks} == {"ring"}
    assert not unused.trace.tasks


def test_a_merge_has_no_second_derivative():
    out, lse = leaves((4, 3), (4,))
    merged, _ = startile.merge_attention([(out, lse), (out * 2, lse * 2)])
    (gradient,) = torch.autograd.grad(merged.sum(), lse, create_graph=True)
    with pytest.raises(startile.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()
