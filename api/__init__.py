"""Startile: a task-graph runtime in the style of StarPU, with tiled attention built on it."""

import functools
import importlib
from types import ModuleType

from startile import policies
from startile._cache.kv_cache import KVCache
from startile._functions.attention import attention
from startile._functions.matmul import matmul
from startile._functions.merge import merge_attention
from startile._functions.vjp import attention_vjp, merge_attention_vjp
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Bucket,
    CapturedGraph,
    ClusterError,
    Codelet,
    Cuda,
    Device,
    FileError,
    Handle,
    Link,
    Photonic,
    Reduce,
    Report,
    Runtime,
    StartileError,
    StartileWarning,
    StateError,
    Task,
    TaskError,
    Trace,
    UnsupportedError,
    Work,
    codelet,
    get_runtime,
)
from startile.runtime.tracing import set_page_loader as _set_page_loader

__version__ = "0.1.0"

_EXTRAS = {
    "flash_attn": "torch",
    "jax": "jax",
    "photonic": None,
    "torch": "torch",
    "transformers": "hf",
}

_set_page_loader(functools.partial(importlib.import_module, f"{__name__}.page"))

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Bucket",
    "CapturedGraph",
    "ClusterError",
    "Codelet",
    "Cuda",
    "Device",
    "FileError",
    "Handle",
    "KVCache",
    "Link",
    "Photonic",
    "Reduce",
    "Report",
    "Runtime",
    "StartileError",
    "StartileWarning",
    "StateError",
    "Task",
    "TaskError",
    "Trace",
    "UnsupportedError",
    "Work",
    "attention",
    "attention_vjp",
    "codelet",
    "get_runtime",
    "matmul",
    "merge_attention",
    "merge_attention_vjp",
    "policies",
]


def __getattr__(name: str) -> ModuleType:
    """The adapters import their frameworks, so each is loaded when it is first asked for."""
    if name not in _EXTRAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if _EXTRAS[name]:
            error.add_note(
                f"startile.{name} needs Startile installed with its {_EXTRAS[name]} extra"
            )
        raise
