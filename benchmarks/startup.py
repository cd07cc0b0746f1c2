"""Seconds for a new process to import startile, run a GPT-2-sized layer, and exit. And in another,
seconds for the first `run()` of that layer as a captured graph.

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
CAPTURED = """
import time, numpy as np, startile
rt = startile.get_runtime()
q, k, v = map(rt.register, np.ones((3, 1, 12, 1024, 64), np.float32))
with rt.capture() as graph:
    out = startile.attention(q, k, v, causal=True, fuse={fuse})
start = time.perf_counter()
graph.run()
print(time.perf_counter() - start)
assert graph.compiled and np.allclose(out.read(), 1)
"""


def output_of(program: str, home: str) -> bytes:
    environment = os.environ | {"STARTILE_HOME": home}
    return subprocess.check_output([sys.executable, "-c", program], env=environment)


def whole_process(fuse: bool, home: str) -> float:
    start = time.perf_counter()
    output_of(PROGRAM.format(fuse=fuse), home)
    return time.perf_counter() - start


def first_run(fuse: bool, home: str) -> float:
    return float(output_of(CAPTURED.format(fuse=fuse), home))


def main() -> None:
    print("Measured seconds.\n\n| What | Form | Empty cache | Afterwards |\n|---|---|---|---|")
    for what, measure in (("the whole process", whole_process), ("the first `run()`", first_run)):
        for form, fuse in (("fused", True), ("staged", False)):
            with tempfile.TemporaryDirectory() as home:
                cold, *warm = (measure(fuse, home) for _ in range(6))
            print(f"| {what} | {form} | {cold:.2f} | {statistics.median(warm):.2g} |")


if __name__ == "__main__":
    main()
