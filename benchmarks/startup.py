"""Seconds for a new process to import startile, run a GPT-2-sized layer, and exit.

First with an empty home, where it must compile, then the median of five with that home.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import numpy as np, startile
q, k, v = np.ones((3, 1, 12, 1024, 64), np.float32)
assert np.allclose(startile.attention(q, k, v, causal=True, fuse={fuse}), 1)
"""


def seconds(program: str, home: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"STARTILE_HOME": home}, check=True
    )
    return time.perf_counter() - start


def main() -> None:
    print("Measured seconds.\n\n| Form | Empty cache | Afterwards |\n|---|---|---|")
    for name, fuse in (("fused", True), ("staged", False)):
        with tempfile.TemporaryDirectory() as home:
            cold, *warm = (seconds(PROGRAM.format(fuse=fuse), home) for _ in range(6))
        print(f"| {name} | {cold:.2f} | {statistics.median(warm):.2f} |")


if __name__ == "__main__":
    main()
