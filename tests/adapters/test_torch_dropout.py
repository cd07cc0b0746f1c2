"""Dropout on tensors: however a forward pass is repeated, it drops the same weights."""

from functools import partial

import pytest
import torch
from torch._functorch import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import startile
from startile.torch import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

Q = torch.zeros(2, 1, 16, 16)


def identities():
    """With these as values, the output is the weights that were kept."""
    return torch.eye(16).repeat(2, 1, 1, 1).requires_grad_()


def twice(q, v):
    first = scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    return torch.cat([first, startile.attention(q, q, v, dropout=0.5)], -2)


class Twice(torch.nn.Module):
    def forward(self, q, v):
        return twice(q, v)


def assert_draws_anew_and_backward_agrees(function):
    torch.manual_seed(0)
    v = identities()
    out, again = function(Q, v), function(Q, v)
    assert not torch.equal(*out.chunk(2, -2))
    assert not torch.equal(out, again)
    dout = torch.randn_like(out)
    state = torch.get_rng_state()
    out.backward(dout)
    assert_close(v.grad, out.mT @ dout)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0)
    assert torch.equal(function(Q, v), out)


def selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, twice, use_reentrant=False, context_fn=contexts)


WRAPPED = {
    "plain": twice,
    "reentrant": partial(checkpoint, twice, use_reentrant=True),
    "checkpoint": partial(checkpoint, twice, use_reentrant=False),
    "saving attention": selective([torch.ops.startile.attention.default]),
    "saving all": selective(lambda *_, **__: CheckpointPolicy.PREFER_SAVE),
    "vmap": torch.vmap(twice, randomness="different"),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_eagerly(name):
    assert_draws_anew_and_backward_agrees(WRAPPED[name])


@pytest.mark.parametrize(
    ("name", "budget"),
    [("plain", 1), ("plain", 0.5), *((name, 0) for name in ("plain", "checkpoint", "saving all"))],
)
def test_compiled_with_a_memory_budget(name, budget):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: WRAPPED[name](*x), fullgraph=True, backend="aot_eager")
    with config.patch(activation_memory_budget=budget):
        assert_draws_anew_and_backward_agrees(compiled)


def test_exported_and_then_compiled():
    exported = torch.export.export(Twice(), (Q, identities())).module()
    assert_draws_anew_and_backward_agrees(exported)
    with config.patch(activation_memory_budget=0):
        assert_draws_anew_and_backward_agrees(torch.compile(exported, backend="aot_eager"))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_traced():
    example = Q, identities().detach()
    assert_draws_anew_and_backward_agrees(make_fx(twice)(*example))
    assert_draws_anew_and_backward_agrees(torch.jit.trace(twice, example, check_trace=False))


def test_one_seed_drops_the_same_weights_in_every_mode():
    def seeded(function):
        torch.manual_seed(1)
        return function(Q, identities()).detach()

    def into_a_buffer(q, v):
        return torch.cat(
            [startile.attention(q, q, v.detach(), dropout=0.5, out=q.clone()) for _ in range(2)], -2
        )

    expected = seeded(twice)
    assert torch.equal(seeded(torch.no_grad()(twice)), expected)
    assert torch.equal(seeded(into_a_buffer), expected)
    assert torch.equal(seeded(lambda *x: torch.func.vjp(twice, *x)[0]), expected)
    assert torch.equal(seeded(torch.compile(twice, backend="aot_eager")), expected)


def test_vmap_follows_its_randomness():
    v = identities().detach()
    assert torch.equal(*torch.vmap(twice, randomness="same")(Q, v))
    assert not torch.equal(*torch.vmap(twice, randomness="different")(Q, v))
    unmapped = torch.vmap(lambda _: twice(Q, v), randomness="different")
    assert not torch.equal(*unmapped(torch.zeros(2)))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(lambda v: startile.attention(v, v, v, dropout=0.5))(v)
