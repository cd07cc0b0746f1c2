"""`startile.torch.flex_attention`, against the oracle and against PyTorch's own."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from score_mods import assert_near, cases, dense, leaf
from torch.nn.attention import flex_attention as flex

import startile
from oracle import random_qkv
from startile.torch import flex_attention

SHAPE = (2, 4, 150, 200)


def tensors(**changes):
    shape = dict(zip(("batch", "heads", "queries", "keys"), SHAPE, strict=True))
    return [*map(leaf, random_qkv(**shape | changes))]


def case_of(name, block_size=64):
    case = cases(SHAPE, torch, leaf)[name]
    blocks = case.mask_mod and flex.create_block_mask(case.mask_mod, *SHAPE, "cpu", block_size)
    return case, {"score_mod": case.score_mod, "block_mask": blocks}


def assert_same_with_gradients(found, expected, inputs):
    for a, b in zip(found, expected, strict=False):
        assert_near(a, b, 1e-11)
    losses = (x[0].sin().sum() + x[1].nan_to_num(neginf=0).cos().sum() for x in (found, expected))
    for a, b in zip(*(torch.autograd.grad(loss, inputs) for loss in losses), strict=True):
        assert_near(a, b, 1e-11)


def test_it_has_pytorchs_parameters():
    ours, theirs = (inspect.signature(f).parameters for f in (flex_attention, flex.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours.values()] == [
        (x.name, x.kind, x.default) for x in theirs.values()
    ]


@pytest.mark.parametrize(
    ("name", "block_size"),
    [("documents", 64), ("documents", (5, 7)), ("strided", 128), ("low rank", 0)],
)
def test_results_and_gradients(rt, name, block_size):
    (case, options), inputs = case_of(name, block_size), tensors(kv_heads=2)
    request = flex.AuxRequest(lse=True, max_scores=True)
    out, aux = flex_attention(*inputs, **options, enable_gqa=True, return_aux=request)
    assert_same_with_gradients((out, *aux), dense(*inputs, *case[:2]), [*inputs, *case.learned])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_it_agrees_with_pytorch_where_keys_serve_the_whole_batch(rt):
    (q, k, v), options = (x.detach() for x in tensors()), case_of("documents")[1]
    how = {"scale": 0.3, "return_aux": flex.AuxRequest(lse=True), **options}
    how["kernel_options"] = {"fwd_BLOCK_M": 32}
    (out, aux), (expected, their_aux) = (
        f(q, k[:1], v[:1], **how) for f in (flex_attention, flex.flex_attention)
    )
    assert_near(out, expected, 1e-11)
    assert_near(aux.lse, their_aux.lse, 1e-6)
    assert aux.max_scores is None


@pytest.mark.parametrize("side", [8, 64])
def test_listed_blocks_overrule_the_function(rt, side):
    """An unlisted block is hidden, and a full one is shown whatever the function says."""
    inputs, rng = tensors(), np.random.default_rng(0)
    states = torch.from_numpy(rng.integers(0, 3, (2, 4, -(-150 // side), -(-200 // side))))
    lists = [
        x.int()
        for state in (1, 2)
        for x in ((states == state).sum(-1), (states != state).int().argsort(stable=True))
    ]
    blocks = flex.BlockMask.from_kv_blocks(*lists, side, lambda b, h, i, j: j <= i, SHAPE[2:])
    each = states.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., :150, :200]
    expected = dense(*inputs, keep=(each == 2) | ((each == 1) & torch.ones(150, 200).tril().bool()))
    assert_same_with_gradients(
        flex_attention(*inputs, None, blocks, return_lse=True), expected, inputs
    )


def test_a_learned_scalar_and_a_module(rt):
    class Bias(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
            self.table = torch.nn.Embedding(200, 4, dtype=torch.float64)

        def forward(self, score, b, h, i, j):
            return self.gain * score + self.table.weight.T[h, j] * self.gain

    bias, inputs = Bias(), tensors()
    found = flex_attention(*inputs, bias, return_lse=True)
    assert_same_with_gradients(found, dense(*inputs, bias), [*inputs, *bias.parameters()])


def test_autocast(rt):
    inputs, table = [x.float() for x in tensors()], torch.randn(200, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = flex_attention(*inputs, lambda s, b, h, i, j: s + table[j])
    expected = dense(*inputs, lambda s, b, h, i, j: s + table[j])[0]
    assert out.dtype == torch.bfloat16
    assert_near(out, expected, 3e-2)
    assert_near(*(torch.autograd.grad(x.square().sum(), table)[0] for x in (out, expected)), 3e-2)


def test_a_compiled_graph_follows_what_is_captured(rt):
    inputs, (case, options) = tensors(), case_of("documents")

    def attend(factor, window):
        def score_mod(score, b, h, i, j):
            near = ~(abs(i - j) > window)
            return case.score_mod(score, b, h, i, j) * torch.where(near, factor, 1.0).double()

        found = compiled(*inputs, score_mod, options["block_mask"], return_lse=True)
        expected = dense(*inputs, score_mod, case.mask_mod)
        assert_same_with_gradients(found, expected, [*inputs, *case.learned])

    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    attend(0.5, 3)
    case.learned[0].detach().mul_(2)
    attend(0.25, 9)
    attend(0.25, 20)


def test_floats_and_numpy_arrays_need_no_new_graph(rt):
    inputs, table, graphs = [x.detach() for x in tensors()], np.linspace(0, 1, 200), []

    def score_mod(score, b, h, i, j):
        alias = capped = torch.tanh(score / cap) * cap
        alias += table[j]
        return capped

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(
        lambda *qkv: flex_attention(*qkv, score_mod), backend=backend, fullgraph=True
    )
    for cap in (0.5, 1.1, 2.3, 3.7):
        expected = dense(*inputs, lambda s, *_, c=cap: (s / c).tanh() * c + torch.tensor(table))
        assert_near(compiled(*inputs), expected[0], 1e-11)
    assert len(graphs) <= 2


def test_a_compiled_call_may_be_the_first_of_a_process():
    program = """if True:
        import torch
        from startile.torch import flex_attention

        def attend(x):
            return flex_attention(x, x, x, lambda s, b, h, i, j: s + (j - i))

        x = torch.randn(1, 2, 9, 4)
        found = torch.compile(attend, backend="eager", dynamic=True, fullgraph=True)(x)
        torch.testing.assert_close(found, attend(x))
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_mask_serves_a_smaller_batch(rt):
    inputs, options = tensors(), case_of("documents")[1]
    found = flex_attention(*(x[:1, :3] for x in inputs), **options)
    assert_near(found, flex_attention(*inputs, **options)[:1, :3], 1e-11)


def test_rows_under_export(rt):
    rows = torch.randn(200, 3, dtype=torch.float64)

    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return flex_attention(q, k, v, lambda s, b, h, i, j: s + rows[i] @ rows[j])

    inputs = tuple(x.detach() for x in tensors())
    expected = dense(*inputs, lambda s, *_: s + rows[:150] @ rows.T)[0]
    for is_strict in (False, True):
        exported = torch.export.export(Model(), inputs, strict=is_strict)
        assert_near(exported.module()(*inputs), expected, 1e-11)


def test_bad_arguments(rt):
    (q, k, v), blocks = tensors(), case_of("documents")[1]["block_mask"]
    outside = flex.BlockMask.from_kv_blocks(
        blocks.kv_num_blocks, blocks.kv_indices + 2, BLOCK_SIZE=64, seq_lengths=SHAPE[2:],
        compute_q_blocks=False,
    )  # fmt: skip
    for message, arguments, options in [
        ("enable_gqa", (q, k[:, :2], v[:, :2]), {}),
        ("must be .batch", (q[0], k, v), {}),
        ("made for 150 queries", (q[:, :, :9], k, v), {"block_mask": blocks}),
        ("batch and heads", tensors(heads=6), {"block_mask": blocks}),
        ("outside the 4", (q, k, v), {"block_mask": outside}),
        ("must be a BlockMask", (q, k, v), {"block_mask": torch.ones(150, 200)}),
        ("'TILES'", (q, k, v), {"kernel_options": {"TILES": 1}}),
        ("not both", (q, k, v), {"return_lse": True, "return_aux": flex.AuxRequest()}),
    ]:
        with pytest.raises(startile.StartileError, match=message):
            flex_attention(*arguments, **options)
