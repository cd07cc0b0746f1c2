"""`startile.torch.scaled_dot_product_attention` against PyTorch's own."""

import inspect
import random
import sys

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import startile
from harness import ROOT, python
from startile._functions import attention as attention_module
from startile.torch import scaled_dot_product_attention as ours


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, *inputs, **options):
    out = function(*inputs, **options)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    learned = [x for x in inputs if x.requires_grad]
    return out, *torch.autograd.grad(out, learned, dout)


def assert_like_pytorch(*inputs, **options):
    expected = with_gradients(theirs, *inputs, **options)
    assert_close(with_gradients(ours, *inputs, **options), expected, atol=2e-5, rtol=1e-5)
    with torch.no_grad():
        assert_close(ours(*inputs, **options), expected[0], atol=2e-5, rtol=1e-5)


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    assert [
        (p.name, p.kind is p.KEYWORD_ONLY, None if p.default is p.empty else p.default)
        for p in inspect.signature(ours).parameters.values()
    ] == [(a.name, a.kwarg_only, a.default_value) for a in schema.arguments]


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3), (2, 3), (2, 3)),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3)),
        ((2, 3), (1, 3), (1, 3)),
        ((2, 3), (2, 1), (2, 1)),
        ((1, 1), (2, 3), (2, 3)),
        ((2, 3), (), (3,)),
        ((), (), (2, 3)),
        ((2, 1, 2, 3), (3, 1, 1), (2, 3, 1, 3)),
        ((0, 3), (0, 3), (0, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_leading_axes_broadcast(q, k, v, is_causal):
    assert_like_pytorch(*tensors((*q, 5, 8), (*k, 7, 8), (*v, 7, 4)), is_causal=is_causal)


@pytest.mark.parametrize(("k_heads", "v_heads"), [(3, 3), (1, 1), (2, 1), (2, 3), (12, 6)])
def test_grouped_queries(k_heads, v_heads):
    inputs = tensors((2, 12, 5, 8), (2, k_heads, 7, 8), (1, v_heads, 7, 8))
    assert_like_pytorch(*inputs, enable_gqa=True, scale=0.7)


def test_broadcast_inputs_are_not_copied(monkeypatch):
    seen, real = [], attention_module.forward
    monkeypatch.setattr(
        attention_module, "forward", lambda *x: seen.extend([*x[:3], x[3]["mask"]]) or real(*x)
    )
    inputs = [torch.randn(shape) for shape in [(2, 3, 1, 5, 8), (4, 7, 8), (7, 8)]]
    inputs.append(torch.rand(5, 7) < 0.7)
    ours(*inputs)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in inputs]


@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 3), (5, 7)),
        ((2, 3), (2, 1, 1, 7)),
        ((2, 3), (3, 5, 1)),
        ((3,), (7,)),
        ((3,), ()),
        ((), (5, 7)),
        ((2, 4, 3), (2, 1, 1, 5, 7)),
        ((2, 4, 3), (4, 3, 5, 7)),
        ((2, 4, 3), (1, 1, 3, 5, 7)),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["boolean", "learned"])
def test_masks_broadcast(leading, shape, kind):
    *inputs, bias = tensors((*leading, 5, 8), (*leading, 7, 8), (*leading, 7, 8), shape)
    assert_like_pytorch(*inputs, bias if kind == "learned" else bias > -0.5)


def test_a_query_that_sees_nothing_gives_zeros_as_in_pytorch():
    mask = torch.tensor([[0, -torch.inf], [-torch.inf, -torch.inf]])
    inputs = tensors(*[(1, 1, 2, 8)] * 3)
    assert_like_pytorch(*inputs, mask)
    assert_like_pytorch(*inputs, mask == 0)


def test_a_mask_and_is_causal_intersect():
    assert_like_pytorch(*tensors(*[(2, 3, 6, 8)] * 3), torch.rand(6, 6) < 0.8, is_causal=True)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(make):
    assert_like_pytorch(*tensors((2, 3, 4, 8), (2, 3, 9, 8), (2, 3, 9, 8)), attn_mask=make(4, 9))


def test_many_tiles():
    assert_like_pytorch(*tensors(*[(1, 4, 700, 64)] * 3), is_causal=True)


def test_the_output_keeps_the_order_of_the_query_in_memory():
    q, k, v = (x.transpose(1, 2) for x in tensors(*[(2, 5, 3, 8)] * 3))
    assert_like_pytorch(q, k, v, torch.randn(3, 5, 5, requires_grad=True))
    assert ours(q, k, v).stride() == theirs(q, k, v).stride()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(dtype):
    inputs = [*tensors(*[(2, 3, 9, 8)] * 3, dtype=dtype), *tensors((9, 9))]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    results = with_gradients(ours, *inputs)
    assert [x.dtype for x in results] == [dtype] * 4 + [torch.float32]
    for result, expected in zip(results, with_gradients(theirs, *exact), strict=True):
        error = 8 * max(torch.finfo(dtype).eps, torch.finfo(result.dtype).eps)
        assert_close(result.double(), expected, atol=error, rtol=error)


def test_autocast():
    q, k, v, bias = tensors(*[(2, 3, 8, 8)] * 3, (8, 8))
    with torch.autocast("cpu"):
        results = [with_gradients(f, q, k, v.bfloat16(), bias) for f in (ours, theirs)]
        assert ours(q.double(), k.double(), v.double()).dtype == torch.float64
    assert_close(*results, atol=0.06, rtol=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_rounds_a_floating_mask(dtype):
    inputs, mask = tensors(*[(2, 3, 8, 8)] * 3), 1000 + torch.randn(8, 8)
    mask[0] = torch.finfo(torch.float32).min  # It becomes -inf, and the row zero.
    with torch.autocast("cpu", dtype):
        assert_close(ours(*inputs, mask), theirs(*inputs, mask), atol=0.03, rtol=0.03)


def test_dropout_follows_the_seed_and_its_gradient_drops_the_same_weights():
    q, k = torch.zeros(2, 64, 8)
    v = torch.eye(64, requires_grad=True)  # The output is then the weights.
    torch.manual_seed(5)
    first, second = ours(q, k, v, dropout_p=0.25), ours(q, k, v, dropout_p=0.25)
    torch.manual_seed(5)
    assert_close(ours(q, k, v.detach(), dropout_p=0.25), first)
    assert not torch.equal(first, second)
    assert_close(first.unique(), torch.tensor([0, 1 / 48]))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    dout = torch.randn(64, 64)
    assert_close(torch.autograd.grad(first, v, dout)[0], first.T @ dout)


def test_dropout_of_none_draws_nothing_and_of_all_gives_zeros():
    inputs = tensors(*[(4, 8)] * 3)
    state = torch.get_rng_state()
    ours(*inputs)
    assert torch.equal(torch.get_rng_state(), state)
    assert_like_pytorch(*inputs, dropout_p=1.0)


def test_one_compiled_graph_serves_every_length():
    def layer(attend, q, k, v, bias):
        return attend(q.transpose(1, 2), k, v, bias, enable_gqa=True).sin()

    compiled = torch.compile(
        lambda *x: layer(ours, *x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        inputs = tensors((3, length, 4, 8), (3, 2, 7, 8), (3, 2, 7, 8), (length, 7))
        with torch.compiler.set_stance(stance):
            results = with_gradients(compiled, *inputs)
        assert_close(results, with_gradients(lambda *x: layer(theirs, *x), *inputs))


def test_compiled_dropout_draws_a_new_seed_for_each_call():
    compiled = torch.compile(
        lambda x: ours(x, x, x, dropout_p=0.5, is_causal=True), fullgraph=True, backend="aot_eager"
    )
    x = torch.randn(2, 9, 8)
    torch.manual_seed(3)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(3)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)


def test_export_keeps_the_operator():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return ours(x, x, x, is_causal=True)

    program = torch.export.export(Layer(), (torch.randn(2, 3, 5, 8),))
    assert "startile.attention" in str(program.graph)
    (x,) = tensors((2, 3, 5, 8))  # Exported without gradients, and now given some.
    expected = with_gradients(lambda x: theirs(x, x, x, is_causal=True), x)
    assert_close(with_gradients(program.module(), x), expected)


def test_meta_tensors_give_the_shape():
    q, k, v = (torch.empty(2, 3, 5, size, device="meta") for size in (8, 8, 4))
    assert ours(q, k, v).shape == (2, 3, 5, 4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients():
    def per_sample(attend):
        loss = lambda q, k: attend(q, k, k, is_causal=True).square().sum()  # noqa: E731
        return torch.vmap(torch.func.grad(loss, argnums=(0, 1)), in_dims=(1, None))(q, k)

    q, k = torch.randn(2, 3, 5, 8), torch.randn(2, 5, 8)
    assert_close(per_sample(ours), per_sample(theirs))


def test_other_derivatives_are_refused():
    (x,) = tensors((5, 8))
    (gradient,) = torch.autograd.grad(ours(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(startile.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()
    x = x.detach()
    with pytest.raises(startile.UnsupportedError, match="no forward-mode"):
        torch.func.jvp(lambda x: ours(x, x, x), (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        with pytest.raises(startile.UnsupportedError, match="no forward-mode"):
            ours(dual, x, x)


def test_training_losses_match_pytorchs():
    class Model(torch.nn.Module):
        def __init__(self, attend):
            super().__init__()
            self.attend = attend
            self.embed, self.head = torch.nn.Embedding(16, 32), torch.nn.Linear(32, 16)
            self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 96) for _ in range(2))
            self.positions = torch.nn.Parameter(torch.zeros(4, 12, 12))

        def forward(self, tokens):
            x = self.embed(tokens)
            bias = self.positions + torch.full((12, 12), -torch.inf).triu(1)
            for layer, options in zip(
                self.layers, ({"attn_mask": bias}, {"is_causal": True}), strict=True
            ):
                q, k, v = layer(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
                x = x + self.attend(q, k, v, **options).transpose(1, 2).flatten(2)
            return self.head(x)

    def losses(attend):
        torch.manual_seed(0)
        model = Model(attend)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
        for _ in range(40):
            text = torch.randint(16, (16, 2)).repeat(1, 7)  # Each token repeats an earlier one.
            loss = torch.nn.functional.cross_entropy(model(text[:, :12]).mT, text[:, 1:13])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    expected = list(losses(theirs))
    assert expected[-1] < expected[0] / 2
    assert list(losses(ours)) == pytest.approx(expected, rel=1e-4)


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": X.numpy()}, "query must be a tensor"),
        ({"key": X[0, 0, 0]}, "key needs 2 axes"),
        ({"value": X[0, 0], "enable_gqa": True}, "value needs 3 axes"),
        ({"value": X.to_sparse()}, "value is nested or sparse"),
        ({"key": X[:, :2], "value": X[:, :2]}, "need enable_gqa=True"),
        ({"key": X[:, :3], "enable_gqa": True}, "must divide"),
        ({"key": X[..., :4]}, "head size"),
        ({"key": X.double()}, "one dtype"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, "attn_mask must be boolean or float"),
        ({"attn_mask": torch.ones(5, 4)}, r"attn_mask is \(5, 4\)"),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 5)}, "must broadcast"),
        ({"attn_mask": causal_lower_right(3, 5)}, r"causal_lower_right\(3, 5\)"),
        ({"attn_mask": causal_upper_left(5, 5), "is_causal": True}, "causal already"),
        ({"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
        ({"dropout_p": None}, "dropout_p must be a number"),
        ({"is_causal": 1}, "is_causal must be True or False"),
        ({"scale": "2"}, "scale must be a number"),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_calls(rt, changes, message, requires_grad):
    arguments = {"query": X.clone().requires_grad_(requires_grad), "key": X, "value": X}
    with pytest.raises(startile.StartileError, match=message):
        ours(**arguments | changes)
    assert not rt.trace.tasks


def test_each_framework_is_loaded_only_on_demand():
    result = python("""
        import sys, startile
        loaded = lambda: [m for m in ("torch", "torch._dynamo", "jax") if m in sys.modules]
        print(loaded())
        attend = startile.torch.scaled_dot_product_attention
        x = sys.modules["torch"].ones(2, 8, requires_grad=True)
        attend(x, x, x).sum().backward()
        print(loaded())
        operators = sys.modules["torch"].ops.startile  # An exported program may need any of them.
        print(operators.merge_attention, operators.seed)
    """)
    expected = "[]\n['torch']\nstartile.merge_attention startile.seed\n"
    assert result.stdout == expected, result.stderr


@pytest.mark.parametrize(
    ("batch", "value_size", "dropout_p"), [((2,), 8, 0), ((2,), 8, 0.1), ((2,), 4, 0), ((), 8, 0)]
)
def test_the_output_has_pytorchs_strides(batch, value_size, dropout_p):
    q, v = (torch.randn(*batch, 5, 4, size).transpose(-2, -3) for size in (8, value_size))
    assert ours(q, q, v, None, dropout_p).stride() == theirs(q, q, v, None, dropout_p).stride()


def random_call(rng):
    """Tensors whose axes lie in any order in memory, and some of whose axes broadcast."""

    def make(*shape, requires_grad=True):
        order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
        stored = torch.randn([shape[axis] for axis in order])
        return stored.movedim([*range(len(shape))], order).requires_grad_(requires_grad)

    def shrunk(shape, chance):
        return [1 if rng.random() < chance else length for length in shape]

    leading = rng.choice([(), (4,), (2, 4), (2, 4), (2, 4), (2, 4), (2, 3, 4)])
    enable_gqa = bool(leading) and rng.random() < 0.3
    shared = shrunk((*leading[:-1], 2) if enable_gqa else leading, 0.15)
    inputs = [make(*leading, 5, 8), make(*shared, 6, 8), make(*shared, 6, rng.choice([8, 8, 4]))]
    if (kind := rng.choice([None, "boolean", "floating", "learned"])) is not None:
        shape = shrunk((*leading, 5, 6)[rng.randrange(len(leading) + 1) :], 0.2)
        mask = make(*shape, requires_grad=kind == "learned")
        inputs.append(mask > -1 if kind == "boolean" else mask)
    return inputs, {"enable_gqa": enable_gqa}


def gradients_after(change, attend, inputs, options):
    """None if PyTorch's autograd refuses the change, which is made between the two passes."""
    copies = [x if x.requires_grad else x.clone() for x in inputs]
    out = attend(*copies, **options)
    try:
        change(out, copies)
        return torch.autograd.grad(out.square().sum(), [x for x in inputs if x.requires_grad])
    except RuntimeError:
        return None


def test_random_calls_have_pytorchs_strides_and_allow_its_changes_in_place():
    def add_to_the_output(out, inputs):
        out += 1

    def reuse_the_mask(out, inputs):
        if not inputs[-1].requires_grad:
            inputs[-1].fill_(1)

    def on_copies(*inputs, **options):
        return theirs(*(x.clone() for x in inputs), **options).clone()

    rng, refused = random.Random(0), 0
    for _ in range(120):
        inputs, options = random_call(rng)
        assert ours(*inputs, **options).stride() == theirs(*inputs, **options).stride()
        with torch.no_grad():
            assert ours(*inputs, **options).stride() == theirs(*inputs, **options).stride()
        assert_like_pytorch(*inputs, **options)
        for change in (add_to_the_output, reuse_the_mask):
            found, allowed, expected = (
                gradients_after(change, f, inputs, options) for f in (ours, theirs, on_copies)
            )
            if found is None:
                assert allowed is None
                refused += 1
            else:
                assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert 0 < refused < 60


@pytest.mark.parametrize(("leading", "dtype"), [((2, 3), torch.bool), ((3,), torch.float32)])
def test_a_mask_made_for_inference_serves_in_training(leading, dtype):
    with torch.inference_mode():
        mask = torch.ones(5, 5).tril().to(dtype).expand(*leading, 5, 5)
    assert_like_pytorch(*tensors(*[(*leading, 5, 8)] * 3), mask)


def test_the_copy_of_an_expanded_mask_is_not_expanded():
    mask, sizes = (torch.rand(7) < 0.7).expand(2, 3, 5, 7), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append((x.dtype, x.untyped_storage().nbytes())), lambda _: None
    ):
        ours(*tensors((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)), mask)
    assert dict(sizes)[torch.bool] == 7


@pytest.mark.parametrize("shape", [(5, 3, 8), (2, 5, 3, 8)], ids=str)
def test_an_output_without_gradients_is_not_a_view(shape):
    x, (learned,) = torch.randn(shape).transpose(-2, -3), tensors((8,))
    with torch.no_grad():
        out = ours(x, x, x)
    out += learned
    out.sum().backward()
    assert_close(learned.grad, torch.full((8,), x.numel() / 8))


def test_tensors_whose_negation_was_put_off():
    x = torch.randn(2, 5, 8, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_close(ours(x, x, x), theirs(x, x, x))


def test_symbolic_trace_keeps_the_call():
    traced = torch.fx.symbolic_trace(lambda x, mask: ours(x, x, x, mask, scale=0.3))
    x, mask = torch.randn(2, 5, 8), torch.randn(5, 5)
    assert_close(traced(x, mask), theirs(x, x, x, mask, scale=0.3))


@pytest.mark.parametrize("number", [np.float32, torch.tensor, bool])
def test_numbers_of_other_kinds(number):
    assert_like_pytorch(*tensors(*[(2, 5, 8)] * 3), dropout_p=number(0.0), scale=number(0.5))


def test_what_would_compute_nothing_is_refused():
    q = torch.randn(2, 5, 8)
    with pytest.raises(startile.ArgumentTypeError, match="meta device"):
        ours(q, q.to("meta"), q)
    with pytest.raises(startile.UnsupportedError, match="axis of length 0"):
        torch.vmap(ours)(q[:0], q[:0], q[:0])


@pytest.mark.skipif(sys.platform != "linux", reason="only there are PyTorch's threads borrowed")
def test_pytorchs_threads_run_the_tasks_but_not_in_a_forked_child():
    result = python(
        """
        import os, threading, warnings, torch, startile
        from harness import frames, hooked_frames
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.set_num_threads(2)
        q, seen, both = torch.ones(64, 8), set(), threading.Barrier(2)

        def meeting():
            seen.add(threading.get_ident())
            both.wait(60)

        def workers_used():
            seen.clear()
            with startile.Runtime(cpu=2):
                startile.attention(q, q, q, tile=(32, 64))
                return sum(t.ident in seen for t in threading.enumerate() if "startile" in t.name)

        frames.kernel_frame = hooked_frames(meeting)
        print(workers_used(), flush=True)
        if os.fork() == 0:
            os._exit(workers_used())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """,
        PYTHONPATH=str(ROOT / "tests"),
    )
    assert (result.stdout, result.stderr) == ("0\n1\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="only there are PyTorch's threads borrowed")
def test_a_child_forked_after_a_call_can_use_pytorchs_threads():
    result = python("""
        import os, signal, warnings, torch, startile
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.set_num_threads(2)
        q = torch.ones(64, 8)

        def in_a_child(work):
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(work())
            return os.waitstatus_to_exitcode(os.wait()[1])

        def parallel_operator_and_fork():
            torch.ones(1 << 20).exp()
            return in_a_child(torch.get_num_threads)

        for _ in range(2):
            with startile.Runtime(cpu=2):
                total = startile.attention(q, q, q, tile=(32, 64)).sum().item()
            print(total, in_a_child(parallel_operator_and_fork), flush=True)
    """)
    assert (result.stdout, result.stderr) == ("512.0 2\n512.0 2\n", "")


@pytest.mark.parametrize(("queries", "keys"), [(1, 384), (48, 64)])
def test_a_small_call_on_tensors_is_shared_and_has_the_bits_of_one_task(queries, keys):
    q, (k, v) = torch.randn(1, 8, queries, 64), torch.randn(2, 1, 8, keys, 64)
    with startile.Runtime(cpu=2, devices=[], home=False) as rt:
        whole = startile.attention(q.numpy(), k.numpy(), v.numpy())
        for _ in range(10):
            assert np.array_equal(startile.attention(q, k, v), whole)
    assert (rt.trace.tasks_run, len(rt.trace.waits)) == (21, 10)
    assert [wait.dependencies for wait in rt.trace.waits] == [(n, n + 1) for n in range(1, 21, 2)]
