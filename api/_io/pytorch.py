"""What PyTorch is doing around a call: tracing, differentiating, compiling or profiling it.

Tasks read a tensor's memory directly, where PyTorch cannot see them. So a call first asks
`is_unobserved`, and the other functions here only if the answer is no. None imports PyTorch.
"""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import Any

import numpy as np

from startile.runtime import Handle, Runtime, block_of, get_runtime
from startile.runtime.data.arrays import imported_torch, is_tensor

_NEVER_TENSORS = frozenset({type(None), bool, int, float, str, tuple, list, np.ndarray, Handle})
"""Looking here is quicker than `isinstance(value, torch.Tensor)` is to say no."""


def is_unobserved(*values: Any) -> bool:
    """Whether nothing in PyTorch can have an interest in a call that takes these arguments."""
    torch = imported_torch()
    if torch is None:
        return True
    if (
        is_recording(torch)
        or torch.autograd.profiler._is_profiler_enabled
        or torch._C._is_key_in_tls("context")  # Inside `backward()`.
    ):
        return False
    tensor = torch.Tensor
    for value in values:
        if (kind := type(value)) is tensor:
            if value.is_meta or (value.requires_grad and torch.is_grad_enabled()):
                return False
        elif kind not in _NEVER_TENSORS and isinstance(value, tensor):
            return False
    return True


def needs_autograd(*values: Any) -> bool:
    """Whether gradients are on, and a tensor among `values` requires one."""
    torch = imported_torch()
    if torch is None or not torch.is_grad_enabled():
        return False
    tensor = torch.Tensor
    for value in values:
        is_a_tensor = type(value) not in _NEVER_TENSORS and isinstance(value, tensor)
        if is_a_tensor and value.requires_grad:
            return True
    return False


def is_traced(*values: Any) -> bool:
    """Whether PyTorch is recording or transforming a tensor among `values`.

    Tasks must not then read its memory directly: a tracer would keep their result as a constant,
    and a transform would pass over them. A meta tensor counts, and so does one of a subclass.
    """
    torch = imported_torch()
    if torch is None:
        return False
    if is_recording(torch):
        return holds_tensor(values)
    plain = torch.Tensor, torch.nn.Parameter
    return any(type(x) not in plain or x.is_meta for x in values if isinstance(x, torch.Tensor))


def is_recording(torch: Any) -> bool:
    """Whether a compiler, tracer, dispatch mode or transform is active on this thread."""
    state = torch._C
    return bool(
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or (state._is_torch_function_mode_enabled() and _is_pre_dispatch(state))
    )


def _is_pre_dispatch(state: Any) -> Any:
    """Export traces at this level, with modes that are not on the dispatch stack."""
    return state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)


def is_being_compiled() -> bool:
    """Whether `torch.compile` is reading the caller's code. It takes NumPy arrays for tensors, and
    must not go on into the runtime: a call that is not an operator has to be `uncompiled`."""
    torch = imported_torch()
    return torch is not None and torch.compiler.is_dynamo_compiling()


def uncompiled(function: Any) -> Any:
    """`function`, run as plain Python between two compiled graphs."""
    return imported_torch().compiler.disable(function)


def profiled(name: str) -> AbstractContextManager[Any]:
    """A block that `torch.profiler`, if it is running, shows as the row `startile::name`."""
    torch = imported_torch()
    if torch is None or not torch.autograd.profiler._is_profiler_enabled:
        return nullcontext()
    row: AbstractContextManager[Any] = torch.profiler.record_function(f"startile::{name}")
    return row


def runtime_behind_backward() -> Runtime | None:
    """The current runtime of the thread that called `backward()`, or None outside that.

    Checkpointing runs a forward pass inside `backward()`, and for CUDA tensors on one of PyTorch's
    threads. Some releases of PyTorch pass the caller's context on to that thread.
    """
    state = imported_torch()._C
    if not state._is_key_in_tls("context") or block_of(threading.get_ident()):
        return None
    context = state._get_obj_in_tls("context")
    return context.copy().run(get_runtime) if isinstance(context, Context) else None


def lacks_seed(options: Mapping[str, Any]) -> bool:
    """Whether `attention`'s options ask for dropout and give no seed."""
    dropout, numbers = options.get("dropout"), (float, int, np.floating, np.integer)
    is_number = isinstance(dropout, (*numbers, imported_torch().SymFloat))
    return is_number and dropout != 0 and options.get("seed") is None


def draw_seed() -> Any:
    """A seed from PyTorch's CPU generator, as a tensor. It follows `torch.manual_seed`."""
    return imported_torch().randint(2**63 - 1, (), device="cpu")


def holds_tensor(value: Any, depth: int = 5) -> bool:
    """Whether `value` is a tensor, or has one inside at most `depth` nested lists or tuples."""
    if isinstance(value, list | tuple):
        return depth > 0 and any(holds_tensor(item, depth - 1) for item in value)
    return is_tensor(value)
