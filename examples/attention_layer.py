"""A multi-head attention layer and its four projections as one graph, captured once and replayed.

No task waits for a whole projection: attention on the first tokens starts as soon as their queries,
keys and values exist.
"""

import numba
import numpy as np

import startile

TOKENS, HEADS, SIZE = 1024, 8, 64
WIDTH, ROWS = HEADS * SIZE, 128


@startile.codelet(
    modes=("r", "r", "w"),
    cost=lambda shapes, *_: startile.Work(flops=2 * shapes[0][0] * shapes[0][1] * shapes[1][1]),
)
@numba.njit(nogil=True)
def matmul(x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    np.dot(x, weight, out)


def project(x: startile.Handle, weight: startile.Handle) -> startile.Handle:
    out = x.runtime.empty((TOKENS, WIDTH), x.dtype)
    for row in range(0, TOKENS, ROWS):
        x.runtime.submit(matmul, x[row : row + ROWS], weight, out[row : row + ROWS])
    return out


def layer(x: startile.Handle, weights: startile.Handle) -> startile.Handle:
    rt = x.runtime
    with rt.label("projections"):
        q, k, v = (project(x, weights[i]).reshape(1, TOKENS, HEADS, SIZE) for i in range(3))
    with rt.label("attention"):
        mixed = startile.attention(q, k, v, causal=True, layout="blhd")
    with rt.label("output"):
        return project(mixed.reshape(TOKENS, WIDTH), weights[3])


def plain_layer(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    q, k, v = ((x @ w).reshape(TOKENS, HEADS, SIZE).swapaxes(0, 1) for w in weights[:3])
    scores = np.where(np.tri(TOKENS, dtype=bool), q @ k.mT / SIZE**0.5, -np.inf)
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = exponentials / exponentials.sum(-1, keepdims=True) @ v
    return mixed.swapaxes(0, 1).reshape(TOKENS, WIDTH) @ weights[3]


def main() -> None:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((4, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
    with startile.Runtime() as rt:
        x = rt.empty((TOKENS, WIDTH), np.float32)
        with rt.capture() as graph:
            y = layer(x, rt.register(weights))
        print(f"{len(graph)} tasks, compiled: {graph.compiled}")
        for tokens in rng.standard_normal((3, TOKENS, WIDTH), np.float32):
            x.write(tokens)
            graph.run()
            np.testing.assert_allclose(y.read(), plain_layer(tokens, weights), atol=1e-4)
    for label, summary in rt.trace.summary(by="label").items():
        print(f"{label}: {summary.tasks} tasks, {summary.busy * 1e3:.1f} ms measured")


if __name__ == "__main__":
    main()
