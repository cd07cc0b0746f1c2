"""Running one task or transfer, and timing it."""

import operator
import sys
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from time import perf_counter
from typing import Any

import numpy as np

from startile.runtime.base.report import Report
from startile.runtime.data.root import View
from startile.runtime.devices import Device
from startile.runtime.engines import jit
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.transfer import Transfer
from startile.runtime.tasks.context import open_blocks
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import nest


def execute(job: TaskJob, cache: Path | None, blas: BlasLimit | None) -> BaseException | None:
    """Sets the job's `start` and `end`, and returns what it raised."""
    option, signature, request = job.option, job.signature, job.data_request
    assert option is not None
    try:
        if (function := option.function) is None:
            began = perf_counter()
            function = option.prepare(signature.dtypes, cache)
            jit.listen()
            job.note(compile_seconds=perf_counter() - began)
        may_call_blas = not option.implementation.compiles
        if blas and may_call_blas and blas.imposed.get(get_ident()) != len(sys.modules):
            blas.impose()
        arrays: list[Any] = (
            request.arrays() if request else [*map(View.ndarray, job.views, job.modes)]
        )
        if signature.list_lengths:
            arrays = nest(arrays, signature.list_lengths)
        # A Numba function compiles inside its first call with each set of types.
        overloads, device = option.overloads, option.device
        known = len(overloads)
        if job.context is None:
            run: Callable[..., Any] = operator.call
        else:
            run = job.context.run
            run(open_blocks.set, ())
        if type(device) is Device:
            job.start = perf_counter()
            result = run(function, *arrays, **job.args) if job.args else run(function, *arrays)
            job.end = perf_counter()
        else:
            before, job.start = device.read_meter(), perf_counter()
            result = run(device.run, function, arrays, job.args or {})
            job.end = perf_counter()
            if (seconds := device.read_timer()) is not None:
                job.start = max(job.start, job.end - seconds)
            if before is not None and (after := device.read_meter()) is not None:
                job.note(metered_joules=float(after - before) if after >= before else None)
        if jit.last_end > job.start and (seconds := jit.seconds_since(job.start)):
            job.note(compiled=True, jit_seconds=seconds)
        elif len(overloads) != known:
            job.note(compiled=True)
        if result is not None:
            _keep(result, job, option.implementation.reports)
    except BaseException as error:
        job.end = perf_counter()
        job.start = job.start or job.end
        return error
    finally:
        if request:
            request.drop_mapped_pages()
    return None


def _keep(result: Any, job: TaskJob, reports: bool) -> None:
    if reports and type(result) is Report:
        job.note(report=result)
    elif not job.codelet.returns:
        raise TypeError(
            f"the codelet returned a {type(result).__name__}, which would be lost: write results "
            "into an argument, as in out[...] = result, or declare it with returns=True"
        )
    else:
        job.note(value=_without_views(result))


def _without_views(result: Any) -> Any:
    """The result, with a copy of each array in it that may be a view of a task's argument. Later
    tasks would change that."""
    if type(result) in (tuple, list):
        return type(result)(map(_without_views, result))
    if type(result) is dict:
        return {key: _without_views(value) for key, value in result.items()}
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return result._make(map(_without_views, result))
    is_array = isinstance(result, np.ndarray) or hasattr(result, "__cuda_array_interface__")
    return result.copy() if is_array and getattr(result, "base", None) is not None else result


def execute_detached(
    job: TaskJob, cache: Path | None, blas: BlasLimit | None
) -> BaseException | None:
    """`execute` on a user's thread. A traceback keeps every calling frame alive, and with them the
    user's handles, unless it ends at a generator's frame, which forgets its caller."""
    (error,) = (execute(job, cache, blas) for _ in range(1))
    return error


def move(transfer: Transfer, spill: SpillFile | None) -> BaseException | None:
    """Like `execute`."""
    transfer.start = perf_counter()
    try:
        transfer.perform(spill)
    except BaseException as error:
        return error
    finally:
        transfer.end = perf_counter()
    return None
