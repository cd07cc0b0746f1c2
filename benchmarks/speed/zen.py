"""Every form in which zentorch, AMD's plugin for PyTorch, might be at its best. It has no backward
pass, and takes part only on AMD's processors."""

from functools import partial
from importlib import import_module, metadata

import torch
from torch import Tensor

from speed import pytorch
from speed.problem import Form, Forms, Problem
from startile.kernels.codegen.target import host

TAKES_PART = host().cpu.startswith("znver")
VERSION = metadata.version("zentorch") if TAKES_PART else None
if TAKES_PART:
    import_module("zentorch")  # It registers its operators.


def forward(problem: Problem) -> Forms:
    if not TAKES_PART or problem.q.dtype == torch.float64:
        return {}
    if problem.window:  # Its own window is a whole mask, which skips no key.
        return {"SDPA by blocks": pytorch.by_blocks(_masked, problem)}
    problem = problem if problem.causal else problem.folded()
    forms = {"SDPA": sdpa(problem)}
    return forms | ({"SDPA in float32": _widened(problem)} if problem.q.itemsize == 2 else {})


def sdpa(p: Problem) -> Form:
    out = torch.empty_like(p.q)
    attend = torch.ops.zentorch.zentorch_sdpa.out
    return Form(partial(attend, p.q, p.k, p.v, 0.0, p.causal, out=out), lambda _: out)


def _widened(p: Problem) -> Form:
    def call() -> Tensor:
        wide = p.q.float(), p.k.float(), p.v.float()
        return torch.ops.zentorch.zentorch_sdpa(*wide, 0.0, p.causal)[0].to(p.q.dtype)

    return Form(call)


def _masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.zentorch.zentorch_sdpa(q, k, v, attn_mask=bias)[0]
