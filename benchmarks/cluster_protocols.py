"""What it costs to keep other programs out of `Runtime(cluster=2)`, with one thread in each worker.

The columns are Dask's open TCP, Startile's default, and Dask's TLS. Each round starts a cluster of
each kind in turn. A cell is the median over rounds. Attention is causal, with 16 heads of 4,096
tokens of size 64 in float32, from and to NumPy arrays.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import dask
import numpy as np
import trustme
from method import command_line, print_header, print_row, turn

import startile
from startile.runtime.cluster import authentication

PROTOCOLS = ["tcp", authentication.PRIVATE, "tls"]
SMALL_TASKS, BULK_BYTES = 20_000, 128 << 20


@startile.codelet(modes=("rw",))
def add_one(x: np.ndarray) -> None:
    x += 1


@contextmanager
def certificates() -> Iterator[None]:
    authority = trustme.CA()
    with tempfile.TemporaryDirectory() as folder:
        authority.cert_pem.write_to_path(ca := f"{folder}/ca.pem")
        certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        certificate.write_to_path(pem := f"{folder}/both.pem")
        roles = {f"{role}.cert": pem for role in ("scheduler", "worker", "client")}
        files = {f"distributed.comm.tls.{name}": x for name, x in (roles | {"ca-file": ca}).items()}
        with dask.config.set(files):
            yield


def measure(protocol: str, qkv: Any) -> dict[str, float]:
    start = time.perf_counter()
    with mock.patch.object(authentication, "local_protocol", return_value=protocol):
        rt = startile.Runtime(cluster=2, cpu=1)
    start_seconds = time.perf_counter() - start

    def chain(length: int) -> None:
        for _ in range(length):
            rt.submit(add_one, x)
        x.read()

    def there_and_back() -> None:
        rt.submit(add_one, rt.register(bulk))
        rt.wait()

    with rt:
        x, bulk = rt.zeros(4), np.zeros(BULK_BYTES, np.uint8)
        sides = [lambda: chain(1), lambda: chain(SMALL_TASKS), there_and_back]
        sides.append(lambda: startile.attention(*qkv, causal=True))
        one, many, both_ways, attention = [min(turn(side) for _ in range(3)) for side in sides]
    return {
        "start, s": start_seconds,
        "one task and a read, ms": 1e3 * one,
        "a small task in a chain, µs": 1e6 * many / SMALL_TASKS,
        f"{BULK_BYTES >> 20} MiB to a worker and back, s": both_ways,
        "attention, s": attention,
    }


def main() -> None:
    rounds = command_line(__doc__, rounds=5).parse_args().rounds
    qkv = np.random.default_rng(0).standard_normal((3, 1, 16, 4096, 64), np.float32)
    with certificates():
        results = [{name: measure(name, qkv) for name in PROTOCOLS} for _ in range(rounds)]
    print_header("", *(f"`{name}://`" for name in PROTOCOLS))
    for row in results[0]["tcp"]:
        medians = [np.median([result[name][row] for result in results]) for name in PROTOCOLS]
        print_row(row, *(f"{median:.3g}" for median in medians))


if __name__ == "__main__":
    main()
