"""Dropout's seed for a call on tensors, drawn from PyTorch's generator.

A backward pass must see the seed that its forward pass did, even if it draws the seed again.
Checkpointing restores the generator for that. The compiler may also repeat any operator to save
memory, but restores the generator only for a random one that is marked for recomputation. So in a
traced program the draw is an operator of its own, `torch.ops.startile.seed`, and always so marked.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from startile._io.pytorch import (
    draw_seed,
    is_recording,
    lacks_seed,
)
from startile.torch._library import below_autograd, define


def add_seed(options: dict[str, Any]) -> None:
    """Give `attention`'s options a seed, if they have dropout and none."""
    if not lacks_seed(options):
        return
    if is_recording(torch):
        # PyTorch knows that `rand` is random. So with that as an argument, the compiler does not
        # merge two draws, and `vmap` applies its `randomness`. An empty one uses up no numbers.
        options["seed"] = torch.ops.startile.seed.default(torch.rand(0, device="cpu"))
    else:
        options["seed"] = draw_seed()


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
    run=lambda nonce: draw_seed(),
    fake=lambda nonce: nonce.new_empty((), dtype=torch.int64),
    autograd=_mark_for_recomputation,
    tags=[torch.Tag.nondeterministic_seeded],
)
