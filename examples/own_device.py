"""A device with memory of its own, added from outside Startile.

The "card" is a toy: its memory is a Python bytearray that only its own methods can reach, and it
has a meter. A driver for real hardware has the same shape. To offer it to every program, name it in
your package's pyproject.toml, and then write `Runtime(devices=["card"])`:

    [project.entry-points."startile.devices"]
    card = "own_device:Card"
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import startile


@dataclass(frozen=True)
class CardArray:
    """What the card's implementations get. The runtime never looks inside."""

    cells: np.ndarray


class Card(startile.Device):
    def __init__(self, name: str = "card", memory_bytes: int = 1 << 26) -> None:
        super().__init__(
            name,
            kind="card",
            model="toy card",
            workers=1,
            flops_per_second=1e11,
            bytes_per_second=2e10,
            memory_bytes=memory_bytes,
            link=startile.Link(latency_seconds=2e-5, bytes_per_second=5e9),
        )
        self._joules = 0.0

    def allocate(self, nbytes: int) -> bytearray:
        return bytearray(nbytes)

    def view(
        self,
        buffer: bytearray,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
    ) -> CardArray:
        return CardArray(np.ndarray(shape, dtype, buffer, offset, strides))

    def copy_in(self, destination: CardArray, source: np.ndarray) -> None:
        np.copyto(destination.cells, source)

    def copy_out(self, destination: np.ndarray, source: CardArray) -> None:
        np.copyto(destination, source.cells)

    def copy_within(self, destination: CardArray, source: CardArray) -> None:
        np.copyto(destination.cells, source.cells)

    def run(
        self, function: Callable[..., Any], arrays: Sequence[Any], args: Mapping[str, Any]
    ) -> Any:
        """A real card would launch on its stream here, and wait for that."""
        start = time.perf_counter()
        result = function(*arrays, **args)
        self._joules += 30 * (time.perf_counter() - start)
        return result

    def read_meter(self) -> float:
        return self._joules


@startile.codelet(modes=("r", "r", "commute"))
def gemm(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    c += a @ b


@gemm.implementation("card")
def _(a: CardArray, b: CardArray, c: CardArray) -> None:
    c.cells[...] += a.cells @ b.cells


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024))
    product = np.zeros((1024, 1024))
    # The card holds a sixth of the data, so tiles are evicted and fetched again.
    with startile.Runtime(cpu=1, devices=[Card(memory_bytes=4 << 20)], home=False) as rt:
        ta, tb, tc = (rt.register(x).partition((256, 256)) for x in (a, b, product))
        for i, j, k in np.ndindex(4, 4, 4):
            rt.submit(gemm, ta[i, k], tb[k, j], tc[i, j])
    np.testing.assert_allclose(product, a @ b, atol=1e-9)

    for kind, summary in rt.trace.summary(by="kind").items():
        print(f"{kind}: {summary.tasks} tasks")
    moved = sum(transfer.bytes for transfer in rt.trace.transfers)
    print(f"{moved >> 20} MiB moved; the card held up to {rt.trace.peak_bytes['card'] >> 20} MiB")


if __name__ == "__main__":
    main()
