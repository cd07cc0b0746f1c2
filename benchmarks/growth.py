"""How the runtime's own cost grows: each way of cutting up data, with n parts and with 10 n.

The tasks are empty and run on the virtual clock, so the processor time is all the runtime's. A
ratio near 10 is linear growth, and one near 100 is quadratic. Edges are the dependencies that the
trace names, for each part.
"""

import argparse
import contextlib
import gc
import math
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import startile
from startile import Handle, Runtime


def empty_codelet(*modes: str) -> startile.Codelet:
    return startile.codelet(modes, name="_".join(modes), cost=lambda *_: 1e-6)(lambda *_: None)


READ, WRITE, UPDATE, COMMUTE = map(empty_codelet, ("r", "w", "rw", "commute"))


@startile.codelet(("w",), cost=lambda *_: 1e-6)
def fail(x: np.ndarray) -> None:
    raise ValueError


Cutting = tuple[tuple[int, ...], list[Any]]
"""The shape of an array, and the indices of about n disjoint parts of it."""


def tiles(n: int) -> Cutting:
    side = round(math.sqrt(n))
    edges = [slice(2 * i, 2 * i + 2) for i in range(side)]
    return (2 * side, 2 * side), [(rows, columns) for rows in edges for columns in edges]


def shuffled(cutting: Cutting) -> Cutting:
    random.Random(0).shuffle(cutting[1])
    return cutting


CUTTINGS: dict[str, Callable[[int], Cutting]] = {
    "rows": lambda n: ((n, 4), [*range(n)]),
    "rows, last first": lambda n: ((n, 4), [*reversed(range(n))]),
    "rows, shuffled": lambda n: shuffled(((n, 4), [*range(n)])),
    "columns": lambda n: ((4, n), [np.s_[:, i] for i in range(n)]),
    "tiles": tiles,
    "tiles, shuffled": lambda n: shuffled(tiles(n)),
    "strided slices": lambda n: ((4 * n,), [np.s_[i::n] for i in range(n)]),
}


def each(rt: Runtime, codelet: startile.Codelet, x: Handle, parts: Sequence[Any]) -> None:
    for part in parts:
        rt.submit(codelet, x[part])


def whole_then_parts(first: startile.Codelet) -> Callable[..., None]:
    def program(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
        x = rt.zeros(shape)
        each(rt, first, x, [...] * len(parts))
        each(rt, UPDATE, x, parts)

    return program


def parts_then_whole(second: startile.Codelet) -> Callable[..., None]:
    def program(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
        x = rt.zeros(shape)
        each(rt, UPDATE, x, parts)
        each(rt, second, x, [...] * len(parts))

    return program


def alternately(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    x = rt.zeros(shape)
    for part in parts:
        rt.submit(UPDATE, x[part])
        rt.submit(READ, x)


def reads_then_writes(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    x = rt.zeros(shape)
    each(rt, READ, x, parts)
    each(rt, UPDATE, x, parts)


def first_writes(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    x = rt.empty(shape)
    for part in parts:
        rt.submit(WRITE, x[part])
        rt.submit(READ, x[part])


def failures(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    x = rt.zeros(shape)
    for codelet in (fail, READ, WRITE):
        each(rt, codelet, x, parts)
    for _ in parts:
        with contextlib.suppress(startile.TaskError):
            rt.wait()


def registered(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    array = np.zeros(shape)
    handles = [rt.register(array[part]) for part in parts]
    for codelet in (READ, UPDATE):
        for handle in handles:
            rt.submit(codelet, handle)


def in_one_list(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    x = rt.zeros(shape)
    for codelet in (UPDATE, COMMUTE):
        rt.submit(codelet, [x[part] for part in parts])


def growing_cache(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    x = rt.empty(shape)
    for row in parts:
        rt.submit(WRITE, x[row])
        rt.submit(READ, x[: row + 1])


def separate_arrays(rt: Runtime, shape: tuple[int, ...], parts: list[Any]) -> None:
    arrays = [rt.zeros(4) for _ in parts]
    for array in arrays:
        rt.submit(UPDATE, array)
    rt.submit(READ, arrays)


PROGRAMS: dict[str, Callable[..., None]] = {
    "n reads of it all, then a write of each part": whole_then_parts(READ),
    "n commuting tasks on it all, then a write of each part": whole_then_parts(COMMUTE),
    "a write of each part, then n reads of it all": parts_then_whole(READ),
    "a write of each part, then n writes of it all": parts_then_whole(UPDATE),
    "a write of each part, then n commuting tasks on it all": parts_then_whole(COMMUTE),
    "a write of one part and a read of it all, in turn": alternately,
    "a read of each part, then a write of each": reads_then_writes,
    "each part of empty() written and read": first_writes,
    "each part spoiled, read and overwritten": failures,
    "each part registered, read and written": registered,
    "all the parts in one task's list": in_one_list,
}
ROW_PROGRAMS: dict[str, Callable[..., None]] = {
    "a write of a row and a read of the rows so far, in turn": growing_cache,
    "n arrays, each written, then all in one task's list": separate_arrays,
}


def cases() -> Iterator[tuple[str, str, Callable[..., None]]]:
    for name, program in PROGRAMS.items():
        yield from ((name, cutting, program) for cutting in CUTTINGS)
    yield from ((name, "rows", program) for name, program in ROW_PROGRAMS.items())


def run(program: Callable[..., None], cutting: Cutting, limited: bool) -> tuple[float, float]:
    """The processor seconds, and the edges for each part. With `limited`, the array is too large
    for one copy to serve all its parts, so each part gets its own."""
    shape, parts = cutting
    limit = 2 * 8 * math.prod(shape) if limited else None
    with Runtime(2, [], clock="virtual", home=False, memory_limit=limit, trace_limit=1 << 30) as rt:
        gc.collect()
        start = time.process_time()
        program(rt, shape, parts)
        rt.wait()
        seconds = time.process_time() - start
    records = *rt.trace.tasks, *rt.trace.acquires
    return seconds, sum(len(record.dependencies) for record in records) / len(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    options = parser.parse_args()
    print("| Program | Parts | Memory | n, s | 10 n, s | Ratio | Edges, n | Edges, 10 n |")
    print("|---|---|---|---|---|---|---|---|")
    for limited in (False, True):
        for name, cutting, program in cases():
            row = f"| {name} | {cutting} | {'memory_limit' if limited else 'one node'} |"
            if re.search(options.only, row):
                (small, few), (large, many) = (
                    run(program, CUTTINGS[cutting](n), limited) for n in (options.n, 10 * options.n)
                )
                times = f"{small:.3f} | {large:.3f} | {large / small:.0f}"
                print(f"{row} {times} | {few:.1f} | {many:.1f} |", flush=True)


if __name__ == "__main__":
    main()
