"""Turning the options `score_mod` and `mask_mod` into the options that stand for their program."""

import sys
from typing import Any

import numpy as np

from startile._io.pytorch import is_being_compiled, uncompiled
from startile._mods.captures import Captures
from startile._mods.numpy_arrays import CapturedArray
from startile._mods.traced import Trace, Traced
from startile.codelets.options.mods import CAPTURED, Source
from startile.runtime import ArgumentTypeError
from startile.runtime.base.checks import shown
from startile.runtime.data.arrays import imported_torch, is_tensor

MODS = ("score_mod", "mask_mod")

_INDICES = ("batch", "head", "query", "key")


def trace_mods(q: Any, options: dict[str, Any]) -> list[np.ndarray]:
    """In `options`, replace the two functions with a `source`, and an option for each array that
    they capture. Returns the NumPy arrays that they read outside the program."""
    given = {name: options.pop(name, None) for name in MODS}
    functions = {name: x for name, x in given.items() if x is not None}
    if not functions:
        return []
    for name, function in functions.items():
        if not callable(function):
            raise ArgumentTypeError(f"{name} must be a function, not {shown(function)}")
    trace = Trace(_dtypes(q), q.device if is_tensor(q) else "cpu")
    if is_being_compiled():
        import startile._mods.dynamo  # noqa: F401

        return _trace_all(trace, functions, options, None)
    # After a graph break, `torch.compile` runs this as Python but would compile what it calls.
    is_watched = "torch._dynamo" in sys.modules
    run = uncompiled(_trace_all) if is_watched else _trace_all
    return run(trace, functions, options, Captures(trace))


def _trace_all(
    trace: Trace, functions: dict[str, Any], options: dict[str, Any], captures: Captures | None
) -> list[np.ndarray]:
    for name, function in functions.items():
        _trace(trace, name, function if captures is None else captures.replaced(function))
    integers, reals = trace.numbers.values()
    options["source"] = Source(trace.builder.text, (*integers,), (*reals,))
    for n, array in enumerate(trace.arrays):
        options[f"{CAPTURED}{n}"] = array.original if isinstance(array, CapturedArray) else array
    return [] if captures is None else captures.read_by_numpy


def _trace(trace: Trace, name: str, function: Any) -> None:
    trace.subject, is_mask = name, name == "mask_mod"
    inputs = _INDICES if is_mask else ("score", *_INDICES)
    returned = function(*[Traced(trace, [trace.builder.input(x)]) for x in inputs])
    if returned is None or isinstance(returned, tuple | list | str):
        raise ArgumentTypeError(f"{name} must return one value, not {shown(returned)}")
    if len(items := trace.lift(returned).items) > 1:
        raise ArgumentTypeError(f"{name} must return one value, not a row of {len(items)}")
    if is_mask and items[0].kind != "bool":
        raise ArgumentTypeError("mask_mod must return a boolean, with True to keep, not a number")
    trace.builder.output("mask" if is_mask else "score", items[0].to("bool" if is_mask else "real"))


def _dtypes(q: Any) -> dict[str, Any]:
    """The dtype of each kind of value, in the library that `q` comes from."""
    library = imported_torch() if is_tensor(q) else np
    is_double = str(getattr(q, "dtype", "")).endswith("float64")
    real = library.float64 if is_double else library.float32
    found = {"bool": library.bool, "int": library.int64, "real": real}
    return found if is_tensor(q) else {kind: np.dtype(x) for kind, x in found.items()}
