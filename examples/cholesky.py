"""A tiled Cholesky factorisation: the classic task graph, with no attention in sight.

The codelets are Numba functions that call BLAS and LAPACK through SciPy's C pointers, so they hold
no GIL, and a captured graph of them replays without Python. Startile keeps BLAS to one thread
inside each.

The matrix is in Fortran order, so a tile is a BLAS matrix whose leading dimension is the order.
"""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import get_cython_function_address

import startile


def fortran(module: str, name: str, arguments: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{module}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


dpotrf, dtrsm = fortran("lapack", "dpotrf", 5), fortran("blas", "dtrsm", 11)
dsyrk, dgemm = fortran("blas", "dsyrk", 10), fortran("blas", "dgemm", 13)

# Fortran takes everything by address.
L, N, R, T = (np.array([ord(letter)], np.uint8) for letter in "LNRT")
ONE, MINUS_ONE = np.array([1.0]), np.array([-1.0])


@numba.njit
def sizes(tile: np.ndarray) -> np.ndarray:
    """Rows, columns, the leading dimension, and room for a status."""
    if tile.strides[0] != tile.itemsize and len(tile) > 1:
        raise ValueError("the matrix must be in Fortran order")
    leading = max(len(tile), tile.strides[1] // tile.itemsize)
    return np.array([tile.shape[0], tile.shape[1], leading, 0], np.int32)


def flops(factor: float) -> Callable[..., startile.Work]:
    """So many times the rows and columns of the last tile, and the columns of the first."""
    return lambda shapes, *_: startile.Work(factor * shapes[-1][0] * shapes[-1][1] * shapes[0][1])


@startile.codelet(modes=("rw",), cost=flops(1 / 3))
@numba.njit(nogil=True)
def potrf(a: np.ndarray) -> None:
    """a = the lower Cholesky factor of a."""
    s = sizes(a)
    dpotrf(L.ctypes, s.ctypes, a.ctypes, s[2:].ctypes, s[3:].ctypes)
    if s[3]:
        raise ValueError("the matrix is not positive definite")


@startile.codelet(modes=("r", "rw"), cost=flops(1))
@numba.njit(nogil=True)
def trsm(a: np.ndarray, b: np.ndarray) -> None:
    """b = b @ inverse(a).T"""
    sa, sb = sizes(a), sizes(b)
    dtrsm(
        R.ctypes, L.ctypes, T.ctypes, N.ctypes, sb.ctypes, sb[1:].ctypes,
        ONE.ctypes, a.ctypes, sa[2:].ctypes, b.ctypes, sb[2:].ctypes,
    )  # fmt: skip


@startile.codelet(modes=("r", "rw"), cost=flops(1))
@numba.njit(nogil=True)
def syrk(a: np.ndarray, c: np.ndarray) -> None:
    """The lower triangle of c -= a @ a.T"""
    sa, sc = sizes(a), sizes(c)
    dsyrk(
        L.ctypes, N.ctypes, sa.ctypes, sa[1:].ctypes,
        MINUS_ONE.ctypes, a.ctypes, sa[2:].ctypes, ONE.ctypes, c.ctypes, sc[2:].ctypes,
    )  # fmt: skip


@startile.codelet(modes=("r", "r", "rw"), cost=flops(2))
@numba.njit(nogil=True)
def gemm(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c -= a @ b.T"""
    sa, sb, sc = sizes(a), sizes(b), sizes(c)
    dgemm(
        N.ctypes, T.ctypes, sc.ctypes, sc[1:].ctypes, sa[1:].ctypes, MINUS_ONE.ctypes,
        a.ctypes, sa[2:].ctypes, b.ctypes, sb[2:].ctypes, ONE.ctypes, c.ctypes, sc[2:].ctypes,
    )  # fmt: skip


def cholesky(matrix: startile.Handle, tile: int) -> None:
    """Submit the tasks that turn the lower triangle into its factor. The next panel comes first."""
    submit, a = matrix.runtime.submit, matrix.partition((tile, tile))
    for k in range(len(a)):
        submit(potrf, a[k, k], priority=-k)
        for i in range(k + 1, len(a)):
            submit(trsm, a[k, k], a[i, k], priority=-k)
        for j in range(k + 1, len(a)):
            submit(syrk, a[j, k], a[j, j], priority=-j)
            for i in range(j + 1, len(a)):
                submit(gemm, a[i, k], a[j, k], a[i, j], priority=-j)


def positive_definite(order: int) -> np.ndarray:
    matrix = np.random.default_rng(0).random((order, order))
    return np.asfortranarray(matrix + matrix.T + 2 * order * np.eye(order))


def main(order: int = 2000, tile: int = 256) -> None:
    original = positive_definite(order)
    matrix = original.copy(order="F")
    with startile.Runtime() as rt:
        with rt.capture() as graph:
            cholesky(rt.register(matrix), tile)
        print(f"{len(graph)} tasks, compiled: {graph.compiled}")
        start = time.perf_counter()
        graph.run()
        seconds = time.perf_counter() - start
    factor = np.tril(matrix)
    np.testing.assert_allclose(factor @ factor.T, original, atol=1e-9)
    summary = rt.trace.summary()
    print(f"measured {order**3 / 3 / seconds / 1e9:.0f} GFLOP/s")
    print(f"makespan {summary.makespan / summary.lower_bound:.2f} times the lower bound")


if __name__ == "__main__":
    main()
