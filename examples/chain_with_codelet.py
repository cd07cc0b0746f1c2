"""Attention followed by a codelet of your own, in one graph.

Each head is normalised as soon as attention has written it, while other heads are still running.
"""

import numpy as np

import startile


@startile.codelet(modes=("rw",))
def rms_norm(x: np.ndarray, *, epsilon: float) -> None:
    x /= np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def main() -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 8, 1024, 64), np.float32)

    with startile.Runtime() as rt:
        with rt.label("attention"):
            out = startile.attention(rt.register(q), rt.register(k), rt.register(v), causal=True)
        with rt.label("norm"):
            for head in out.partition((1, -1, -1)).flat:
                rt.submit(rms_norm, head, args={"epsilon": 1e-12}, priority=1)
        result = out.read()

    np.testing.assert_allclose(np.mean(result**2, axis=-1), 1, rtol=1e-4)
    for task in sorted(rt.trace.tasks, key=lambda task: task.start):
        waited = f"after {list(task.dependencies)}" if task.dependencies else ""
        print(f"{task.id:3} {task.codelet:9} on {task.worker}  {waited}")
    for label, summary in rt.trace.summary(by="label").items():
        print(f"{label}: {summary.tasks} tasks, {summary.busy * 1e3:.1f} ms of measured work")


if __name__ == "__main__":
    main()
