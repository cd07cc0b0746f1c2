"""Copying scattered pages into a small pool of their own, and adding gradients back.

A paged task takes the pool from its lowest page to its highest. In one memory that costs nothing.
Where data moves, all of that range would, so the pages in use are gathered first.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from startile.codelets.cuda.implementations import attach_view_copies
from startile.runtime import Bucket, Handle, Work, codelet


def _cost(shapes: Any, dtypes: Any, args: Any) -> Work:
    return Work(bytes=2 * math.prod(shapes[1]) * dtypes[1].itemsize)


def _footprint(shapes: Any, dtypes: Any, args: Any) -> Bucket:
    return Bucket([math.prod(shapes[1]).bit_length(), len(shapes[0]).bit_length()])


@codelet(("r", "w"), cost=_cost, footprint=_footprint)
def gather(pages: list[np.ndarray], pool: np.ndarray) -> None:
    for page, place in zip(pages, pool, strict=True):
        place[...] = page


attach_view_copies(gather, source=0)
gather.skips_unwritten = True  # A sequence's last page may be partly filled.


@codelet(("r", "w"), cost=_cost, footprint=_footprint)
def copy_page(pages: list[np.ndarray], pool: np.ndarray) -> None:
    """`gather` for a cache on a cluster, which does not wait."""
    pool[...] = pages


copy_page.skips_unwritten = copy_page.outlives_cancel = True


@codelet(("rw", "r"), cost=_cost, footprint=_footprint)
def scatter(pages: list[np.ndarray], pool: np.ndarray) -> None:
    for page, addend in zip(pages, pool, strict=True):
        page += addend


attach_view_copies(scatter, source=1, adds=True)


def gathered(pool: Handle, pages: list[int], heads: slice, group: Hashable) -> Handle:
    views = [pool[page, heads] for page in pages]
    small = pool.runtime.empty((len(pages), *views[0].shape), pool.dtype)
    pool.runtime.submit(gather, views, small, group=group)
    return small


def add_back(small: Handle, pool: Handle, pages: list[int], heads: slice) -> None:
    pool.runtime.submit(scatter, [pool[page, heads] for page in pages], small)
