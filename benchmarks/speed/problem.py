"""What every side of a contest is asked to compute, and the shape of its answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from method import Side
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    """Attention on tensors of (batch, heads, length, size). A window is causal too."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    window: int | None = None

    @property
    def flops(self) -> float:
        """Useful work only: the two products, on the scores that are visible."""
        _, heads, queries, size = self.q.shape
        if self.window:
            scores = sum(min(i + 1, self.window) for i in range(queries))
        else:
            scores = queries * self.k.shape[2] / (2 if self.causal else 1)
        return 4 * heads * scores * size

    @property
    def grouped(self) -> bool:
        return self.q.shape[1] != self.k.shape[1]

    def folded(self) -> Self:
        """Unmasked, the heads that share their keys may as well be more queries of one head."""
        return replace(self, q=self.q.view(*self.k.shape[:2], -1, self.q.shape[-1]))

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """The causal rule."""
        return (key <= query) & (query - key < self.window) if self.window else key <= query

    def blocks(self, queries: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
        """Each block of queries as (q, k, v, bias), with only the keys that some of them see."""
        length = self.q.shape[2]
        for first in range(0, length, queries):
            end, bias = min(first + queries, length), None
            keys = slice(max(first + 1 - (self.window or length), 0), end if self.causal else None)
            if self.causal:
                i, j = torch.arange(first, end)[:, None], torch.arange(keys.start, end)
                bias = torch.where(self.sees(i, j), 0, -torch.inf).to(self.q.dtype)
            yield self.q[:, :, first:end], self.k[:, :, keys], self.v[:, :, keys], bias


@dataclass(frozen=True)
class Form:
    """One way to get the answer. Only `call` is timed, on inputs already laid out as it likes.

    `read` puts the numbers of its result in the problem's order, to be checked.
    """

    call: Side
    read: Callable[[Any], Tensor] = lambda result: result


Forms = dict[str, Form]


def end_to_end(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def in_a_loop(forms: list[Form]) -> Form:
    return Form(
        lambda: [form.call() for form in forms],
        lambda results: end_to_end([f.read(x) for f, x in zip(forms, results, strict=True)]),
    )
