"""How far the cost models' predictions are from what attention's tasks then take.

A runtime with empty models is warmed up on some shapes. *Seen* is those shapes again. *Unseen* is
each task of other shapes whose footprint had never run when it was placed. An error is
|predicted - measured| / measured.
"""

import argparse
from collections import defaultdict

import numpy as np

import startile

# (heads, tokens, head size, causal)
WARM = [(8, 512, 64, False), (8, 1024, 64, True), (4, 2048, 128, False), (8, 4096, 64, True)]
NEW = [
    (12, 768, 80, False), (3, 3000, 96, True), (16, 400, 32, False), (2, 6000, 48, False),
    (6, 1500, 160, True), (5, 2500, 112, False), (32, 256, 72, True), (1, 9000, 40, True),
]  # fmt: skip


def run(rt: startile.Runtime, shape: tuple[int, int, int, bool], fuse: bool) -> list:
    heads, tokens, size, causal = shape
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, heads, tokens, size), np.float32)
    rt.trace.clear()
    startile.attention(q, k, v, causal=causal, fuse=fuse)
    rt.wait()
    return rt.trace.tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds

    errors: dict[tuple[str, str], list[float]] = defaultdict(list)
    for fuse in (True, False) * rounds:
        with startile.Runtime(home=False) as rt:
            warm_up = [task for shape in WARM * 4 for task in run(rt, shape, fuse)]
            known = {(task.codelet, task.footprint) for task in warm_up}
            for shape in WARM + NEW:
                for task in run(rt, shape, fuse):
                    is_new = (task.codelet, task.footprint) not in known
                    if shape in WARM or is_new:
                        error = abs(task.predicted / (task.end - task.start) - 1)
                        for row in (task.codelet, "all"):
                            errors[row, "seen" if shape in WARM else "unseen"].append(error)
                    known.add((task.codelet, task.footprint))

    print("Measured median error, and the number of tasks.\n\n| Codelet | Seen | Unseen |")
    print("|---" * 3 + "|")
    for row in ("flash", "qk", "softmax", "pv", "merge", "all"):
        found = [errors[row, column] for column in ("seen", "unseen")]
        print(f"| {row} |", " | ".join(f"{np.median(x):.1%} ({len(x):,})" for x in found), "|")


if __name__ == "__main__":
    main()
