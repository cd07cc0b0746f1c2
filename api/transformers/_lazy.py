"""Tensors whose elements are computed only if a model's own code reads them.

Transformers hands masks, keys and values to attention as tensors. Startile's attention has no need
of their elements, but a model may do anything with them on the way.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):  # type: ignore[misc]
    """It is computed by the first function that reads or changes it. Until then `dense` is `None`.
    Its own storage is one element that nothing reads."""

    dense: Tensor | None

    @classmethod
    def like(cls, placeholder: Tensor) -> Self:
        """`torch.compile` refuses a class that has `__torch_dispatch__`, so only the instance gets
        it. PyTorch decides whether to call that when it creates a tensor, from the first class."""
        lazy: Self
        if torch.compiler.is_compiling():
            lazy = placeholder.as_subclass(cls)
        else:
            lazy = Tensor._make_subclass(_Dispatched, placeholder)
            lazy.__class__, lazy.__torch_dispatch__ = cls, _Dispatched.__torch_dispatch__
        lazy.dense = None
        return lazy

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.contiguous:  # `generate` calls this on a static cache's masks.
            return args[0]
        if function not in _METADATA:
            args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def materialize(self) -> Tensor:
        if self.dense is None:
            self.dense = self.compute()
        return self.dense

    def compute(self) -> Tensor:
        raise NotImplementedError


def materialized(x: Tensor) -> Tensor:
    return x.materialize() if isinstance(x, LazyTensor) else x


class _Dispatched(Tensor):  # type: ignore[misc]
    """Computes one for TorchScript and `torch.tensor`, which skip `__torch_function__`."""

    @classmethod
    def __torch_dispatch__(
        cls, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs or {}))
        return operator(*args, **kwargs)


# What reads no element. `torch.compile` asks most of these of a tensor that is passed in.
_PROPERTIES = (
    "_base", "device", "dtype", "grad", "grad_fn", "is_cuda", "is_leaf", "is_meta", "is_mkldnn",
    "is_nested", "is_quantized", "is_sparse", "layout", "ndim", "requires_grad", "shape",
)  # fmt: skip
_METHODS = (
    "_is_view", "dim", "is_conj", "is_floating_point", "is_neg", "size", "storage_offset", "stride",
    "untyped_storage",
)  # fmt: skip
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
)
