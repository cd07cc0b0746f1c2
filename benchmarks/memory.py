"""Peak memory of one head of 65,536 tokens, beyond the inputs, the output and an idle process.

Each case runs in a process of its own with an empty home, so the compiler's memory is counted too.
The baseline is that process after importing startile and filling the arrays. Needs Linux.
"""

import itertools
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import startile

LENGTH = 65_536


def status_mib(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


def measure(size: int, fuse: bool, policy: str) -> None:
    q, k, v, out = np.random.default_rng(0).standard_normal((4, LENGTH, size), np.float32)
    idle, start = status_mib("VmRSS"), time.perf_counter()
    with startile.Runtime(policy=policy, home=False):
        startile.attention(q, k, v, out=out, fuse=fuse)
    extra, seconds = status_mib("VmHWM") - idle, time.perf_counter() - start

    weights = np.exp(q[-4:] @ k.T / np.sqrt(size))
    np.testing.assert_allclose(out[-4:], weights @ v / weights.sum(1, keepdims=True), atol=1e-5)
    print(f"| {'fused' if fuse else 'staged'} | {size} | {policy} | {extra:.0f} | {seconds:.1f} |")


def main() -> None:
    print("Measured.\n\n| Form | Size | Policy | MiB | Seconds |\n" + "|---" * 5 + "|", flush=True)
    cases = [*itertools.product(("64", "128"), ("fused", "staged"), ["dmdas"])]
    for case in [*cases, ("64", "staged", "eager")]:
        subprocess.run([sys.executable, __file__, *case], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        measure(int(sys.argv[1]), sys.argv[2] == "fused", sys.argv[3])
    else:
        main()
