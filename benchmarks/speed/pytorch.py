"""Every form in which PyTorch might be at its best."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from speed.problem import Form, Forms, Problem, end_to_end

QUERY_BLOCK = 128

# Past its limit, Dynamo would run FlexAttention uncompiled.
torch._dynamo.config.recompile_limit = 256


def forward(problem: Problem) -> Forms:
    if problem.window:
        return {
            "SDPA by blocks": by_blocks(scaled_dot_product_attention, problem),
            "matmuls by blocks": by_blocks(_matmuls, problem),
            **{f"Flex, blocks of {block}": _flex(problem, block) for block in (32, 64, 128)},
        }
    if problem.q.shape[2] == 1:
        return _one_query(problem)
    forms = {"SDPA": sdpa(problem)}
    if problem.q.itemsize == 2:
        forms["SDPA in float32"] = _widened(problem)
    else:
        forms["matmuls by blocks"] = by_blocks(_matmuls, problem)
    if problem.q.dtype != torch.float64:  # FlexAttention has no such kernel.
        forms["Flex"] = _flex(problem, QUERY_BLOCK)
    return forms


def backward(problem: Problem, dout: Tensor) -> Forms:
    """The backward pass alone. On a CPU, FlexAttention has none."""

    def gradients(form_of: Callable[[Problem], Form]) -> Form:
        q, k, v = (x.detach().requires_grad_() for x in (problem.q, problem.k, problem.v))
        out = form_of(replace(problem, q=q, k=k, v=v)).call()
        douts = dout if isinstance(out, Tensor) else dout.split(QUERY_BLOCK, dim=2)
        call = partial(torch.autograd.grad, out, (q, k, v), douts, retain_graph=True)
        return Form(call, end_to_end)

    forms = {"SDPA": sdpa, "matmuls by blocks": partial(by_blocks, _matmuls)}
    if problem.q.itemsize == 2:
        forms["SDPA in float32"] = _widened
    return {name: gradients(form_of) for name, form_of in forms.items()}


def sdpa(p: Problem) -> Form:
    options = {"is_causal": p.causal, "enable_gqa": p.grouped}
    return Form(partial(scaled_dot_product_attention, p.q, p.k, p.v, **options))


def _one_query(p: Problem) -> Forms:
    q, scale = p.folded().q, p.q.shape[-1] ** -0.5
    return {
        "SDPA": sdpa(p),
        **({"SDPA, folded": sdpa(p.folded())} if p.grouped else {}),
        "matmuls": Form(partial(_matmuls, q, p.k, p.v, None)),
        "matmuls, keys first": Form(lambda: (p.k @ (q * scale).mT).mT.softmax(-1) @ p.v),
        "Flex": _flex(p.folded(), QUERY_BLOCK),
    }


def _widened(p: Problem) -> Form:
    def call() -> Tensor:
        wide = p.q.float(), p.k.float(), p.v.float()
        return scaled_dot_product_attention(*wide, is_causal=p.causal).to(p.q.dtype)

    return Form(call)


def _matmuls(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Faster than SDPA's own unfused back end, which also guards against empty rows."""
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    if bias is not None:
        scores += bias
    return scores.softmax(-1) @ v


def by_blocks(attend: Callable[..., Tensor], p: Problem) -> Form:
    """Each block of queries on the keys that it sees, so that its scores stay in the cache."""
    blocks = [*p.blocks(QUERY_BLOCK)]
    return Form(lambda: [attend(*block) for block in blocks], partial(torch.cat, dim=2))


def _flex(p: Problem, block: int) -> Form:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return p.sees(query, key)

    @functools.cache
    def compiled() -> Callable[..., Tensor]:
        length, blocks = p.q.shape[2], None
        if p.causal:
            blocks = create_block_mask(visible, None, None, length, length, "cpu", block)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)

    return Form(lambda: compiled()(p.q, p.k, p.v))
