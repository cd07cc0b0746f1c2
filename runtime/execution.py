"""Running one task: turn its views into arrays, call its implementation, and time it."""

import itertools
from pathlib import Path
from time import perf_counter
from typing import Any

from startile.runtime.data.root import View
from startile.runtime.job import TaskJob


def execute(job: TaskJob, cache: Path | None) -> BaseException | None:
    """Sets the job's `start` and `end`, and returns what it raised."""
    option, signature = job.option, job.signature
    assert option is not None
    try:
        function = option.function or option.prepare(signature.dtypes, cache)
        arrays: list[Any] = [*map(View.ndarray, job.views, job.modes)]
        if signature.list_lengths:
            arrays = _nest(arrays, signature.list_lengths)
        # A Numba function compiles inside its first call with each set of types.
        overloads = option.overloads
        known = len(overloads)
        job.start = perf_counter()
        result = function(*arrays, **job.args) if job.args else function(*arrays)
        job.end = perf_counter()
        job.compiled = len(overloads) != known
        if result is not None:
            raise TypeError(
                f"the codelet returned a {type(result).__name__}, which would be lost: "
                "write results into an argument, as in out[...] = result"
            )
    except BaseException as error:
        job.end = perf_counter()
        job.start = job.start or job.end
        return error
    return None


def execute_detached(job: TaskJob, cache: Path | None) -> BaseException | None:
    """`execute` on a user's thread. A traceback keeps every calling frame alive, and with them the
    user's handles, unless it ends at a generator's frame, which forgets its caller."""
    (error,) = (execute(job, cache) for _ in range(1))
    return error


def _nest(arrays: list[Any], lengths: tuple[int | None, ...]) -> list[Any]:
    rest = iter(arrays)
    return [next(rest) if n is None else [*itertools.islice(rest, n)] for n in lengths]
