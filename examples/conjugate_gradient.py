"""Conjugate gradients for Poisson's equation, captured once and repeated until it has converged.

The grid is cut into strips of rows. On a cluster each worker keeps some strips, and an iteration
moves only the rows at their edges and a few numbers. The client hears of no single iteration.
"""

import sys
import time

import numba
import numpy as np

import startile


@startile.codelet(modes=("r", "w", "w"))
@numba.njit(nogil=True, fastmath=True)
def apply(p: np.ndarray, q: np.ndarray, dot: np.ndarray) -> None:
    """q = A p for the five-point Laplacian, and dot = p . q. `p` has a border all round."""
    total = 0.0
    for i in range(q.shape[0]):
        for j in range(q.shape[1]):
            centre = p[i + 1, j + 1]
            q[i, j] = 4 * centre - p[i, j + 1] - p[i + 2, j + 1] - p[i + 1, j] - p[i + 1, j + 2]
            total += centre * q[i, j]
    dot[0] = total


@startile.codelet(modes=("r", "r", "w"))
@numba.njit(nogil=True)
def step_length(dots: np.ndarray, squared: np.ndarray, alpha: np.ndarray) -> None:
    alpha[0] = squared[0] / dots.sum()


@startile.codelet(modes=("r", "r", "r", "rw", "rw", "w"))
@numba.njit(nogil=True, fastmath=True)
def advance(
    alpha: np.ndarray, p: np.ndarray, q: np.ndarray, x: np.ndarray, r: np.ndarray, dot: np.ndarray
) -> None:
    """x += alpha p, r -= alpha q, and dot = r . r"""
    total = 0.0
    for i in range(q.shape[0]):
        for j in range(q.shape[1]):
            x[i, j] += alpha[0] * p[i, j + 1]
            r[i, j] -= alpha[0] * q[i, j]
            total += r[i, j] ** 2
    dot[0] = total


@startile.codelet(modes=("r", "rw", "w", "w"))
@numba.njit(nogil=True)
def judge(
    dots: np.ndarray, squared: np.ndarray, beta: np.ndarray, done: np.ndarray, tolerance: float
) -> None:
    beta[0], squared[0] = dots.sum() / squared[0], dots.sum()
    done[0] = squared[0] < tolerance**2


@startile.codelet(modes=("r", "r", "rw"))
@numba.njit(nogil=True, fastmath=True)
def turn(beta: np.ndarray, r: np.ndarray, p: np.ndarray) -> None:
    """p = r + beta p"""
    for i in range(r.shape[0]):
        for j in range(r.shape[1]):
            p[i, j + 1] = r[i, j] + beta[0] * p[i, j + 1]


def capture(
    rt: startile.Runtime, b: np.ndarray, strips: int, tolerance: float
) -> tuple[startile.CapturedGraph, startile.Handle, startile.Handle]:
    """One iteration towards A x = b, the handle of x, and a flag that says it has converged."""
    x, r, p = rt.zeros(b.shape), rt.register(b.copy()), rt.register(np.pad(b, 1))
    squared, done = rt.register(np.array([np.vdot(b, b)])), rt.zeros(1, bool)
    edges = np.linspace(0, len(b), strips + 1).astype(int).tolist()
    rows = [slice(*edges[n : n + 2]) for n in range(strips)]
    with rt.capture() as graph:
        _iterate(rt, rows, x, r, p, squared, done, tolerance)
    return graph, x, done


def _iterate(
    rt: startile.Runtime,
    rows: list[slice],
    x: startile.Handle,
    r: startile.Handle,
    p: startile.Handle,
    squared: startile.Handle,
    done: startile.Handle,
    tolerance: float,
) -> None:
    """Its own handles end with it, and so are the graph's temporaries."""
    q, dots, alpha, beta = rt.empty(x.shape), rt.empty((2, len(rows), 1)), rt.empty(1), rt.empty(1)
    inner = p[1:-1]
    for n, strip in enumerate(rows):
        rt.submit(apply, p[strip.start : strip.stop + 2], q[strip], dots[0, n])
    rt.submit(step_length, dots[0], squared, alpha)
    for n, strip in enumerate(rows):
        rt.submit(advance, alpha, inner[strip], q[strip], x[strip], r[strip], dots[1, n])
    rt.submit(judge, dots[1], squared, beta, done, args={"tolerance": tolerance})
    for strip in rows:
        rt.submit(turn, beta, r[strip], inner[strip])


def residual(x: np.ndarray, b: np.ndarray) -> float:
    u = np.pad(x, 1)
    return float(
        np.linalg.norm(4 * x - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:] - b)
    )


def main(side: int = 300) -> None:
    b = np.random.default_rng(0).standard_normal((side, side))
    with startile.Runtime(cluster=2) as rt:
        graph, x, done = capture(rt, b, strips=4, tolerance=1e-6)
        start = time.perf_counter()
        iterations = graph.run(times=10_000, until=done)
        seconds = time.perf_counter() - start
        assert residual(x.read(), b) < 2e-6
    print(f"converged in {iterations} iterations and {seconds:.1f} s, with compiling")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
