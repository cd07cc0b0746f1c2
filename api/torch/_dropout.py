"""Dropout's seed for a call on tensors, drawn from PyTorch's generator.

A backward pass must see the seed that its forward pass did, even if it draws the seed again.
Checkpointing restores the generator for that. The compiler may also repeat any operator to save
memory, but restores the generator only for a random one that is marked for recomputation. So in a
traced program the draw is an operator of its own, `torch.ops.startile.seed`, and always so marked.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from startile._io.arrays import is_recording
from startile.torch._library import below_autograd, define

_NUMBERS = (float, int, np.floating, np.integer, torch.SymFloat)


def add_seed(options: dict[str, Any]) -> None:
    """Give `attention`'s options a seed, if they have dropout and none."""
    dropout = options.get("dropout")
    if not isinstance(dropout, _NUMBERS) or dropout == 0 or options.get("seed") is not None:
        return
    if is_recording():
        # PyTorch knows that `rand` is random. So with that as an argument, the compiler does not
        # merge two draws, and `vmap` applies its `randomness`. An empty one uses up no numbers.
        options["seed"] = torch.ops.startile.seed.default(torch.rand(0, device="cpu"))
    else:
        options["seed"] = _draw()


def _draw(*_: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (), device="cpu")


def _mark_for_recomputation(operator: Any, nonce: Tensor) -> Tensor:
    seed = below_autograd(operator, nonce)
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if mode is not None and _has_backward_pass(mode.tracer.graph):
        for node in mode.tracer.graph.find_nodes(op="call_function", target=operator):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return seed


def _has_backward_pass(graph: torch.fx.Graph) -> bool:
    """Whether the compiler will cut the graph in two. In any other it refuses a marked draw."""
    return any("tangents" in node.name for node in graph.find_nodes(op="placeholder"))


define(
    "seed",
    "(Tensor nonce) -> Tensor",
    run=_draw,
    fake=lambda nonce: nonce.new_empty((), dtype=torch.int64),
    autograd=_mark_for_recomputation,
    tags=[torch.Tag.nondeterministic_seeded],
)
