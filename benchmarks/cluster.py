"""Two one-thread Dask worker processes, beside two local threads and beside plain Dask.

Attention is causal, with 16 heads of 16,384 tokens of size 64 in float32. On the cluster, each side
starts with its inputs on the workers, and ends with its result there. Dask's side is `map_blocks`
over heads, with tiled NumPy that skips hidden tiles, at the best of a few tile sizes.

A chain is tasks that each add one to the same four numbers, timed from the first submission until
the result is in this process. Dask's graph is built before its clock starts.
"""

import statistics
import time
from functools import partial
from typing import Any

import dask.array as da
import distributed
import numpy as np
from dask.task_spec import Task, TaskRef
from method import command_line, print_header, print_row, ratio, take_turns

import startile

HEADS, TOKENS, SIZE = 16, 16384, 64
TILES = [(256, 256), (256, 1024), (512, 512), (1024, 1024)]


def tiled_numpy(q: Any, k: Any, v: Any, tile: tuple[int, int]) -> np.ndarray:
    (rows, columns), out = tile, np.empty_like(q)
    q, k, v = q[0, 0] / np.float32(np.sqrt(SIZE)), k[0, 0], v[0, 0]
    for first in range(0, len(q), rows):
        last = first + rows
        top, total = np.full((rows, 1), -np.inf, q.dtype), np.zeros((rows, 1), q.dtype)
        partial_out = np.zeros((rows, SIZE), q.dtype)
        for start in range(0, last, columns):
            stop = min(start + columns, last)
            scores = q[first:last] @ k[start:stop].T
            if stop > first:
                scores[np.arange(first, last)[:, None] < np.arange(start, stop)] = -np.inf
            new_top = np.maximum(top, scores.max(1, keepdims=True))
            scores -= new_top
            np.exp(scores, out=scores)
            rescale, top = np.exp(top - new_top), new_top
            total = total * rescale + scores.sum(1, keepdims=True)
            partial_out = partial_out * rescale + scores @ v[start:stop]
        out[0, 0, first:last] = partial_out / total
    return out


def spread(client: Any, array: np.ndarray, axis: int, parts: int) -> Any:
    """Equal chunks along an axis: the first half of them on one worker, the rest on the other."""
    workers, chunks = sorted(client.scheduler_info()["workers"]), []
    for i, part in enumerate(np.split(array, parts, axis)):
        future = client.scatter(part.copy(), workers=[workers[2 * i // parts]], hash=False)
        chunks.append(da.from_delayed(future, part.shape, part.dtype))
    whole = da.concatenate(chunks, axis).persist()
    distributed.wait(whole)
    return whole


def attention(client: Any, rounds: int) -> None:
    qkv = np.random.default_rng(0).standard_normal((3, 1, HEADS, TOKENS, SIZE), np.float32)
    by_heads = [spread(client, x, 1, HEADS) for x in qkv]
    by_tokens = [spread(client, x, 2, 2) for x in qkv]

    def map_blocks(tile: tuple[int, int], inputs: list[Any] = by_heads) -> Any:
        out = da.map_blocks(tiled_numpy, *inputs, tile=tile, meta=inputs[0]._meta).persist()
        distributed.wait(out)
        return out

    pair = [x[:, 7:9] for x in by_heads]
    trials = take_turns({tile: partial(map_blocks, tile, pair) for tile in TILES}, 2)
    tile = min(TILES, key=lambda tile: trials[tile].min())

    with startile.Runtime(cpu=2) as local, startile.Runtime(cluster=client) as remote:
        attend = partial(startile.attention, causal=True)
        sides = {
            "two local threads": partial(attend, *qkv, runtime=local),
            f"`map_blocks`, tiles of {tile[0]} by {tile[1]}": partial(map_blocks, tile),
            "Startile, chunked by heads": partial(attend, *by_heads, runtime=remote),
            "Startile, chunked by tokens": partial(attend, *by_tokens, runtime=remote),
            "Startile, from and to NumPy arrays": partial(attend, *qkv, runtime=remote),
        }
        # Nothing. For each head, either the earlier keys and values, or the later queries and their
        # partial results. Everything once.
        half = qkv[0].nbytes / 2
        least = [None, None, 0, 2 * half, 8 * half]
        expected = None
        for side in sides.values():
            result = np.asarray(side())
            expected = result if expected is None else expected
            np.testing.assert_allclose(result, expected, atol=1e-4)

        def counting(side: Any, tally: list[int]) -> None:
            remote.trace.clear()
            side()
            tally.append(sum(transfer.bytes for transfer in remote.trace.transfers))

        moved = {name: [] for name in sides}
        seconds = take_turns({n: partial(counting, s, moved[n]) for n, s in sides.items()}, rounds)

    threads, dask = [*seconds.values()][:2]
    print_header("", "seconds", "times local", "times `map_blocks`", "MiB moved", "least possible")
    for (name, taken), fewest in zip(seconds.items(), least, strict=True):
        traffic = [statistics.median(moved[name]), fewest] if fewest is not None else []
        cells = [f"{nbytes / 2**20:.0f}" for nbytes in traffic] or ["", ""]
        print_row(
            name, f"{np.median(taken):.2f}", ratio(threads, taken), ratio(dask, taken), *cells
        )


@startile.codelet(modes=("rw",))
def add_one(x: np.ndarray) -> None:
    x += 1


def our_chains(client: Any, chains: int, tasks: int) -> float:
    with startile.Runtime(cluster=client) as rt:
        start, handles = time.perf_counter(), [rt.zeros(4) for _ in range(chains)]
        for i in range(tasks):
            rt.submit(add_one, handles[i % chains])
        assert sum(handle.read()[0] for handle in handles) == tasks
        return (time.perf_counter() - start) / tasks


def dask_chains(client: Any, chains: int, tasks: int) -> float:
    name, graph = f"chain-{time.time_ns()}", {}
    for i in range(tasks):
        before = TaskRef((name, i - chains)) if i >= chains else np.zeros(4)
        graph[name, i] = Task((name, i), np.add, before, 1)
    start = time.perf_counter()
    assert sum(x[0] for x in client.get(graph, [*graph][-chains:])) == tasks
    return (time.perf_counter() - start) / tasks


def small_tasks(client: Any, rounds: int) -> None:
    print_header("µs a task", "Startile, 50,000 tasks", "Dask, 1,000 tasks")
    for chains in (1, 2, 16):
        times = [
            (our_chains(client, chains, 50_000), dask_chains(client, chains, 1000))
            for _ in range(rounds)
        ]
        cells = [
            f"{np.median(t):.0f} ({min(t):.0f} to {max(t):.0f})" for t in 1e6 * np.array(times).T
        ]
        print_row(f"{chains} chain{'s' * (chains > 1)}", *cells)
    with startile.Runtime(cluster=client) as rt:
        x = rt.zeros(4)
        round_trip = take_turns({"": lambda: (rt.submit(add_one, x), x.read())}, rounds)[""]
    print(f"\nOne task and a read of its result: {1e3 * np.median(round_trip):.0f} ms.")


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    parser.add_argument("--only", choices=["attention", "chains"])
    options = parser.parse_args()
    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1",
            dashboard_address=None, scheduler_kwargs=loopback,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):  # fmt: skip
        model = startile.get_runtime().devices[0].model
        print(f"Measured on {model}, with a LocalCluster of distributed {distributed.__version__}.")
        if options.only != "chains":
            attention(client, options.rounds)
        if options.only != "attention":
            small_tasks(client, options.rounds)


if __name__ == "__main__":
    main()
