"""Run the GPU tests on real hardware, and then the benchmark.

    python3 tests/on_gpu.py [--only tests|benchmark] [--emulated] [pytest's options]

It installs nothing and does not need Dask. It needs NumPy, ml_dtypes, threadpoolctl, llvmlite,
xxhash, CuPy, numba-cuda, pytest and Hypothesis, and for the benchmark PyTorch. Without
nvidia-cudnn-frontend the cuDNN tests are skipped, and it says so. With pytest-xdist, the kernels
are compiled on several cores. Without msgspec, a stand-in holds the traces.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = [
    "tests/gpu", "tests/kernels/test_conformance.py", "-m", "not cpu_only",
    "--ignore=tests/gpu/test_compiled.py", "--ignore=tests/gpu/test_ptx.py",
    "--ignore=tests/gpu/test_emulator.py",
]  # fmt: skip
"""What is left out does not depend on the GPU."""
MOST_PROCESSES = 12
FIND_GPU = """
import sys, startile
try:
    print("On", startile.Cuda(0).model)
except startile.ArgumentError as error:
    sys.exit(str(error))
"""


def link_package(folder):
    """The checkout's four folders, as the one package that they install as."""
    (package := folder / "startile").mkdir()
    for path in [
        *(ROOT / "api").iterdir(),
        *(ROOT / x for x in ("codelets", "kernels", "runtime")),
    ]:
        if path.name != "__pycache__":
            (package / path.name).symlink_to(path)
    if find_spec("msgspec") is None:
        print("msgspec is not installed, so tests/stand_ins has to do.")
        (folder / "msgspec").symlink_to(ROOT / "tests" / "stand_ins" / "msgspec")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--emulated", action="store_true", help="rehearse it all with no GPU")
    options, for_pytest = parser.parse_known_args()
    if find_spec("xdist") is not None:
        for_pytest.insert(0, f"--numprocesses={min(os.cpu_count() or 1, MOST_PROCESSES)}")
    steps = {
        "tests": ["-m", "pytest", "-p", "no:cacheprovider", "-rfEs", *TESTS, *for_pytest],
        "benchmark": ["benchmarks/cuda_attention.py", *["--emulated"] * options.emulated],
    }

    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder))
        paths = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        environment = {"STARTILE_HOME": folder} | dict(os.environ) | {"PYTHONPATH": paths}
        environment["STARTILE_TEST_GPU"] = "" if options.emulated else "1"

        def fails(arguments):
            command = [sys.executable, *arguments]
            return subprocess.run(command, cwd=ROOT, env=environment).returncode != 0

        if not options.emulated and fails(["-c", FIND_GPU]):
            return 2
        failed = [name for name in steps if options.only in (None, name) and fails(steps[name])]
    return f"Failed: {' and '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
