"""Under every tracer and transform of PyTorch's, a call on tensors is right or raises.

Each case is a function of one tensor, which stands in one of a call's arguments.
"""

import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import startile
from harness import python
from startile import attention, merge_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)

RNG = np.random.default_rng(0)
X, Y, Q, K, V = (torch.tensor(x) for x in RNG.standard_normal((5, 2, 2, 4, 4)))
FIRST_OF_X = X[0, 0, 0, 0].item()


def two_counts(x):
    """[1, 4] for X, and [2, 3] for Y."""
    is_y = (x[0, 0, 0, 0] != FIRST_OF_X).long()
    return torch.stack([1 + is_y, 4 - is_y])


def packed(x):
    bounds = [0, two_counts(x)[0], 4]
    return attention(*(y[0].transpose(0, 1) for y in (Q, K, V)), layout="thd",
                     cu_seqlens=(bounds, bounds))  # fmt: skip


DIFFERENTIABLE = {
    "q": lambda x: attention(x, K, V, causal=True),
    "k": lambda x: attention(Q, x, V),
    "v": lambda x: attention(Q, K, x),
    "bias": lambda x: attention(Q, K, V, bias=x, return_lse=True)[1],
    "sinks": lambda x: attention(Q, K, V, sinks=x[0, 0, 0, :2]),
    "a part's out": lambda x: merge_attention([(Q, K[..., 0]), (x, V[..., 0])])[0],
    "a part's lse": lambda x: merge_attention([(Q, K[..., 0]), (V, x[..., 0])])[1],
    "the drop-in": lambda x: startile.torch.scaled_dot_product_attention(Q[0], K[0], V[0], x[0]),
}
CASES = DIFFERENTIABLE | {
    "mask": lambda x: attention(Q, K, V, mask=x > 0),
    "alibi": lambda x: attention(Q, K, V, alibi=x[0, 0, 0, :2]),
    "kv_lens": lambda x: attention(Q, K, V, kv_lens=two_counts(x)),
    "q_offset": lambda x: attention(Q, K, V, causal=True, q_offset=two_counts(x)[0] - 2),
    "page_table": lambda x: attention(
        Q, K, V, page_table=two_counts(x)[:, None] % 2, kv_lens=[4, 3]
    ),
    "seed": lambda x: attention(Q, K, V, dropout=0.5, seed=two_counts(x)[0]),
    "cu_seqlens": packed,
    "out": lambda x: (attention(Q, K, V, out=(out := x.clone())), out + x)[1],
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def everything(x):
    return [case(x) for case in CASES.values()]


def fx(**how):
    return lambda f, x: make_fx(f, _allow_non_fake_inputs=True, **how)(x)


TRACERS = {
    "make_fx": fx(),
    "make_fx, fake": fx(tracing_mode="fake"),
    "make_fx, symbolic": fx(tracing_mode="symbolic"),
    "make_fx, pre-dispatch": fx(pre_dispatch=True),
    "jit.trace": torch.jit.trace,
    "export": lambda f, x: torch.export.export(Module(f), (x,)).module(),
    "compile": lambda f, x: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "functionalize": lambda f, x: torch.func.functionalize(f),
    "functionalize, traced": lambda f, x: fx()(torch.func.functionalize(f), x),
}


def test_every_case_depends_on_its_tensor():
    assert [name for name, case in CASES.items() if torch.allclose(case(X), case(Y))] == []


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_program_follows_its_input(tracer):
    traced = TRACERS[tracer](everything, X)
    for x in (X, Y):
        assert_close(dict(zip(CASES, traced(x), strict=True)), {n: f(x) for n, f in CASES.items()})


@pytest.mark.parametrize("name", CASES)
def test_vmap(name):
    case = CASES[name]
    assert_close(torch.vmap(case)(torch.stack([X, Y])), torch.stack([case(X), case(Y)]))


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("out", "cu_seqlens")])
def test_a_subclass_that_holds_other_tensors(name):
    case = CASES[name]
    both = case(TwoTensor(X, Y))
    assert_close((both.a, both.b), (case(X), case(Y)))


def test_a_plain_subclass_is_kept():
    class Marked(torch.Tensor):
        pass

    for case in DIFFERENTIABLE.values():
        result = case(X.as_subclass(Marked))
        assert type(result) is Marked
        assert_close(result.as_subclass(torch.Tensor), case(X))


def test_fake_tensors_give_the_shape():
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = everything(mode.from_tensor(X))
    assert [(x.shape, x.dtype) for x in fakes] == [(x.shape, x.dtype) for x in everything(X)]


def test_meta_tensors_give_the_shape_and_do_not_mix_with_others():
    x = X.to("meta")
    out, lse = merge_attention([attention(x, x, x[..., :3], return_lse=True)] * 2)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 2, 4, 3), (2, 2, 4), True)
    for name in ("q", "k", "bias", "kv_lens", "a part's out"):
        with pytest.raises(startile.ArgumentTypeError, match="meta device"):
            CASES[name](x)


def test_a_dispatch_mode_sees_the_operators():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.add(operator.name())
            return operator(*arguments, **keywords or {})

    seen = set()
    with Watching():
        results = everything(X)
    assert_close(results, everything(X))
    assert {"startile::attention", "startile::merge_attention"} <= seen


def test_a_default_device_does_not_move_the_result():
    def attend():
        return attention(Q, K, V, kv_lens=[1, 3], dropout=0.5, seed=1)

    with torch.device("meta"):
        results = attend(), torch.func.functionalize(attend)()
    assert_close(results, (attend(), attend()))


def loss_of(case):
    return lambda x: case(x).sin().sum()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_reverse_mode_transforms_agree_with_autograd(name):
    loss, leaf = loss_of(CASES[name]), Y.clone().requires_grad_()
    assert torch.autograd.gradcheck(loss, leaf, fast_mode=True)
    (expected,), grad = torch.autograd.grad(loss(leaf), leaf), torch.func.grad
    assert_close(grad(loss)(Y), expected)
    assert_close(torch.func.jacrev(loss)(Y), expected)
    assert_close(torch.vmap(grad(loss))(torch.stack([X, Y]))[1], expected)
    assert_close(grad(lambda x: torch.vmap(loss)(x).sum())(torch.stack([X, Y]))[1], expected)
    assert_close(fx()(grad(loss), X)(Y), expected)
    assert_close(grad(fx()(loss, X))(Y), expected)
    assert_close(torch.func.functionalize(grad(loss))(Y), expected)
    assert_close(torch.autograd.grad(torch.jit.trace(loss, X)(leaf), leaf)[0], expected)


def test_a_compiled_gradient():
    gradient = torch.func.grad(lambda x: sum(loss_of(f)(x) for f in DIFFERENTIABLE.values()))
    assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(X), gradient(X))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "alibi"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_forward_mode_is_refused(name, traced):
    case = fx()(CASES[name], X) if traced else CASES[name]
    with pytest.raises(startile.UnsupportedError, match="no forward-mode"):
        torch.func.jvp(case, (X,), (Y,))
    with pytest.raises(startile.UnsupportedError, match="no forward-mode"):
        torch.func.jacfwd(case)(X)
    with forward_ad.dual_level(), pytest.raises(startile.UnsupportedError, match="no forward-mode"):
        case(forward_ad.make_dual(X, Y))


def test_forward_mode_may_pass_by_a_call_that_has_no_tangent():
    _, tangent = torch.func.jvp(lambda x: x * attention(Q, K, V), (X,), (Y,))
    assert_close(tangent, Y * attention(Q, K, V))
    assert_close(torch.func.jvp(CASES["out"], (X,), (Y,))[1], Y)


@pytest.mark.parametrize("name", ["q", "a part's lse"])
def test_second_derivatives_are_refused(name):
    loss = loss_of(CASES[name])
    with pytest.raises(startile.UnsupportedError, match="no second derivative"):
        torch.func.grad(loss_of(torch.func.grad(loss)))(X)
    with pytest.raises(startile.UnsupportedError, match="no forward-mode"):
        torch.func.hessian(loss)(X)


def test_a_traced_program_refuses_a_gradient_for_alibi():
    with pytest.raises(startile.UnsupportedError, match="alibi has no gradient"):
        torch.func.grad(loss_of(fx()(CASES["alibi"], X)))(X)


def test_an_out_that_autograd_follows_is_refused():
    with pytest.raises(startile.UnsupportedError, match="out cannot receive"):
        CASES["out"](X.clone().requires_grad_())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: attention(Q.numpy(), x, V), "q must be a tensor"),
        (lambda x: attention(x, K, V, out=np.empty(X.shape)), "out must be a tensor"),
        (lambda x: attention(Q[:1], K[:1], V[:1], out=x), r"out is torch.float64 \(2, 2, 4, 4\)"),
        (lambda x: attention(Q, K, V, scale=x.sum()), "scale holds a tensor"),
        (lambda x: attention(Q, K, V, window=(two_counts(x)[0], 0)), "window holds a tensor"),
        (lambda x: attention(x, K, V, kv_lens=[1.5, 2]), "kv_lens must hold integers"),
        (lambda x: attention(x, K, V, runtime="cpu"), "runtime must be a Runtime"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(call, message):
    with pytest.raises(startile.StartileError, match=message):
        fx()(call, X)


REFUSED = {
    "make_fx": lambda f, x: fx()(f, x),
    "pre-dispatch": lambda f, x: fx(pre_dispatch=True)(f, x),
    "export": TRACERS["export"],
    "jit.trace": torch.jit.trace,
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "subclass": lambda f, x: f(TwoTensor(x, x)),
}


@pytest.mark.parametrize("transform", REFUSED)
def test_calls_that_are_not_operators_are_refused(transform):
    layer = startile.torch.PhotonicFlashAttention(4, 2, device="photonic", dtype=torch.float64)
    layer.requires_grad_(False)
    for call in (
        lambda x: startile.matmul(x[0], Q[0, 0]),
        lambda x: startile.matmul(RNG.standard_normal((4, 4)), x[0]),
        lambda x: layer(x),
    ):
        with pytest.raises(startile.UnsupportedError, match="cannot be traced or transformed"):
            REFUSED[transform](call, X[0])


def test_the_compiler_runs_other_calls_between_its_graphs():
    def program(x):
        array = x.numpy()
        out, _ = merge_attention([attention(array, array, array, return_lse=True)] * 2)
        return startile.matmul(x, torch.from_numpy(out)) + 1

    compiled = torch.compile(program, backend="eager")
    for x in (X[0, 0], Y[0, 0]):
        assert_close(compiled(x), program(x))


def test_the_first_call_of_a_program_may_be_compiled():
    result = python("""
        import torch, startile

        @torch.compile(fullgraph=True, backend="eager")
        def attend(x):
            return startile.merge_attention([startile.attention(x, x, x, return_lse=True)])[0]

        print(attend(torch.ones(2, 4)).sum().item())
    """)
    assert result.stdout == "8.0\n", result.stderr


def test_compiling_never_reads_the_table_of_modules(monkeypatch):
    """The compiler would copy it, and fail if another thread imported something meanwhile."""
    from torch._dynamo.variables.builder import VariableBuilder

    def program(q, mask):
        part = startile.attention(q, q, q, return_lse=True, dropout=0.1)
        return startile.merge_attention([part])[0] + startile.torch.scaled_dot_product_attention(
            q, q, q, mask
        )

    seen, wrap = [], VariableBuilder._wrap
    monkeypatch.setattr(
        VariableBuilder, "_wrap", lambda self, x: seen.append(x is sys.modules) or wrap(self, x)
    )
    torch.compile(program, backend="eager", fullgraph=True)(torch.ones(1, 1, 4, 8), torch.eye(4))
    assert seen
    assert not any(seen)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("shape", [(2, 2, 8, 4), (2, 8, 4)])
@pytest.mark.parametrize("attend", [attention, startile.torch.scaled_dot_product_attention])
def test_a_model_with_parameters_passes_jit_traces_own_check(attend, shape):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return attend(*[super().forward(x)] * 3)

    model = Model(4, 4).eval()
    traced, x = torch.jit.trace(model, torch.randn(shape)), torch.randn(shape)
    found, expected = (torch.autograd.grad(f(x).sum(), model.weight) for f in (traced, model))
    assert_close((traced(x), found), (model(x), expected))
