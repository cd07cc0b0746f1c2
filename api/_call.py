"""One attention call: checked once, then run forward or backward."""

import copy
import dataclasses
import difflib
import inspect
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from startile._arrays import Data, as_host, as_input, as_operand, new_like, on_runtime
from startile._loan import Loan, check, runtime_of
from startile._routing import Routing
from startile.codelets.backward import Saved, submit_backward
from startile.codelets.cuda.offers import warn_if_slow
from startile.codelets.forward import Forward, saved_columns
from startile.codelets.operands import Operands
from startile.codelets.options import parse
from startile.codelets.photonic.route import Route
from startile.codelets.pieces import Form
from startile.codelets.plan import Plan, plan
from startile.codelets.resources import Resources
from startile.codelets.ring import RingPlan, is_sharded
from startile.codelets.sequences import host_array
from startile.kernels.tile import state_dtype
from startile.runtime import (
    ArgumentError,
    ArgumentTypeError,
    Handle,
    Runtime,
    is_capturing,
    is_on_gpu,
    moves_data,
)
from startile.runtime.data.resident import GpuArray

_OPERANDS = ("q", "k", "v", "mask", "bias", "sinks")
_OPTIONS = {*inspect.signature(parse).parameters, "on", "tolerance", "runtime"}


class Gradients(NamedTuple):
    """Each has the shape and dtype of its input, or is None if there was no such input."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any


class Call:
    """Takes the options of `attention` but for `out` and `return_lse`. Its results are where `q`
    is: handles, arrays on a GPU, or NumPy arrays."""

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        on: Any = None,
        tolerance: Any = None,
        runtime: Runtime | None = None,
        **options: Any,
    ) -> None:
        refuse_unknown(options, _OPTIONS)
        self.inputs = {"q": as_input("q", q), "k": as_input("k", k), "v": as_input("v", v)}
        for name in _OPERANDS[3:]:
            if (value := options.pop(name, None)) is not None:
                self.inputs[name] = as_input(name, _listed_as_array(name, value))
        if "alibi" in options:
            options["alibi"] = as_host("alibi", options["alibi"])
        seed = options.pop("seed") if isinstance(options.get("seed"), Handle) else None
        self._options, self._tables = parse(**self.inputs, **options)
        if seed is not None:
            if seed.dtype != np.int64 or seed.shape not in ((), (1,)):
                raise ArgumentError(f"a handle given as seed must hold one int64, not {seed!r}")
            self.inputs |= {"seed": seed} if self._options.scoring.dropout else {}
        self.shape = (*self.inputs["q"].shape[:-1], self._options.shapes.value_size)
        self.dtype, self.needs_positions = self._options.dtype, self._options.needs_positions
        self.runtime = runtime_of(self.inputs.values(), runtime)
        if on is not None and not isinstance(on, str):
            raise ArgumentError(f"on={on!r} is not a kind of device, such as 'cpu'")
        routing = Routing.of(self.runtime, self._options, on, tolerance, options.get("fuse"))
        on = None if routing.route else on  # Only the stages of the forward pass can go optical.
        keys = self.inputs["k"]
        on_gpu = isinstance(keys, GpuArray) or (isinstance(keys, Handle) and is_on_gpu(keys))
        self._on, self._resources = on, Resources.of(self.runtime, on, self._options, on_gpu)
        if self._options.precision != "auto" and on in (None, "cuda"):
            warn_if_slow(self.runtime.devices, self._options.precision)
        self.inputs = dict(
            zip(self.inputs, on_runtime(self.runtime, self.inputs.values()), strict=True)
        )
        self._route, self._why_not = routing.priced(self.runtime, self._options, self._submit_to)

    def count_tasks(self) -> int:
        planned = self._plan(False, self.inputs)
        is_checked = self._route is not None and self._route.is_checked
        return planned.count_tasks() + is_checked * sum(bool(tile.runs) for tile in planned)

    def forward(self, out: Any = None, for_backward: bool = False) -> tuple[Any, Any]:
        """The output, and the stats of its rows: the lse and, `for_backward`, what that needs."""
        empty = partial(new_like, self.inputs["q"])
        result = empty(self.shape, self.dtype) if out is None else self._like_result("out", out)
        columns = saved_columns(self.dtype.itemsize, self.shape[-1]) if for_backward else 1
        stats = empty((*self.shape[:-1], columns), state_dtype(self.dtype))
        with Loan(self.runtime) as loan:
            inputs = {name: loan.handle(name, x) for name, x in self.inputs.items()}
            planned = self._plan(False, inputs)
            out_handle, stats_handle = loan.result("out", result), loan.result("lse", stats)
            if out is not None:
                for name, handle in inputs.items():
                    if out_handle.overlaps(handle):
                        raise ArgumentError(
                            f"out overlaps {name}: give the result memory of its own"
                        )
                check("out", out_handle, "w")
            submit = loan.submitter(planned.is_small, on=self._on, why_not=self._why_not)
            given = self._operands(inputs), submit, out_handle, stats_handle, self._route
            Forward(*given).submit_all(planned)
            loan.wait_for([stats_handle, out_handle] if for_backward else [stats_handle])
        return result, stats

    def backward(self, out: Any, stats: Any, dout: Any, bias_gradient: bool = True) -> Gradients:
        """`out` and `stats` come from `forward(for_backward=True)` with the same seed. If that
        may have been optical or narrowed, it is done again exactly: its maxima and sums would not
        suit the scores that this pass makes."""
        precision = self._options.precision
        is_narrowed = self.dtype == np.float32 and precision not in ("auto", "float32")
        has_gpu = self._on != "cpu" and any(d.kind == "cuda" for d in self.runtime.devices)
        if self._route is not None or (is_narrowed and has_gpu):
            self._saved("dout", dout)
            options = dataclasses.replace(self._options, precision="auto")
            exact = self._changed(_route=None, _options=options)
            return exact.backward(*exact.forward(for_backward=True), dout, bias_gradient)
        saved = {
            "out": self._saved("out", out),
            "dout": self._saved("dout", dout),
            "stats": as_input("stats", stats),
        }
        runtime_of(saved.values(), self.runtime)
        zeros = partial(new_like, self.inputs["q"], zeroed=True)
        wanted = ("q", "k", "v", "bias" if bias_gradient else None, "sinks")
        sources = [self.inputs.get(name or "") for name in wanted]
        gradients = [None if x is None else zeros(x.shape, x.dtype) for x in sources]
        with Loan(self.runtime) as loan:
            inputs = {name: loan.handle(name, x) for name, x in self.inputs.items()}
            planned = self._plan(True, inputs)
            held = Saved(*(loan.handle(name, x) for name, x in saved.items()))
            results = [None if x is None else loan.result("a gradient", x) for x in gradients]
            submit = loan.submitter(planned.is_small, on=self._on)
            submit_backward(self._operands(inputs), submit, planned, held, results)
            loan.wait_for(filter(None, results))
        return Gradients(*gradients)

    def _plan(self, backward: bool, inputs: dict[str, Any]) -> Plan:
        is_fused = self._options.fuse and self._route is None
        form = Form.BACKWARD if backward else Form.FUSED if is_fused else Form.STAGED
        mask = self.inputs.get("mask")
        # A captured graph reads the mask anew in each run, so it cannot leave out what that hides.
        prunes = isinstance(mask, np.ndarray) and not is_capturing(self.runtime)
        given = self._options, form, self._resources, mask if prunes else None
        if moves_data(self.runtime) and is_sharded(inputs["q"], inputs["k"]):
            return RingPlan(*given, inputs["q"], inputs["k"], self._tables.page_table is not None)
        return plan(*given)

    def _operands(self, inputs: dict[str, Handle]) -> Operands:
        tables = [None if x is None else self.runtime.register(x) for x in self._tables]
        if "seed" in inputs:
            tables[-1] = inputs["seed"].reshape(1)
        handles: list[Any] = [*map(inputs.get, _OPERANDS), *tables, self._tables.page_table]
        return Operands(self._options, *handles)

    def _saved(self, name: str, value: Any) -> Data:
        return self._like_result(name, *on_runtime(self.runtime, [as_input(name, value)]))

    def _like_result(self, name: str, value: Any) -> Data:
        data = as_operand(name, value)
        runtime_of([data], self.runtime)
        if (data.shape, data.dtype) != (self.shape, self.dtype):
            result = f"{self.dtype} {self.shape}"
            raise ArgumentError(f"{name} is {data.dtype} {data.shape}, and the result is {result}")
        return data

    def _submit_to(self, route: Route | None, twin: Runtime) -> None:
        def like(x: Any) -> Handle:
            return twin.register(np.empty(x.shape, x.dtype))

        inputs = {name: like(x) for name, x in self.inputs.items()}
        self._changed(runtime=twin, inputs=inputs, _route=route, _why_not=None).forward(like(self))

    def _changed(self, **fields: Any) -> "Call":
        vars(other := copy.copy(self)).update(fields)
        return other


def refuse_unknown(options: dict[str, Any], known: Collection[str]) -> None:
    for name in options.keys() - known:
        hints = [f": did you mean {m!r}?" for m in difflib.get_close_matches(name, known, n=1)]
        raise ArgumentTypeError(f"attention has no option {name!r}{''.join(hints)}")


def _listed_as_array(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple | bool | int | float | np.generic):
        return value
    array = host_array(name, value)
    return array.astype(float) if name != "mask" and array.dtype.kind in "iu" else array
