"""Check and time the CUDA back end on real hardware.

    python3 tests/on_gpu.py [PART ...] [--emulated] [pytest's options]

It prints the toolchain's versions, and runs the parts, the most telling first. A part is stopped
before ten minutes, and the next runs whether or not it failed. The benchmarks keep their
compiled kernels in build/gpu.

It installs nothing and does not need Dask. It needs NumPy, ml_dtypes, threadpoolctl, llvmlite,
xxhash, CuPy, numba-cuda, pytest and Hypothesis, and for the part "speed" PyTorch. Without
nvidia-cudnn-frontend the cuDNN tests are skipped, and it says so. With pytest-xdist, the kernels
are compiled on several cores. Without msgspec, a stand-in holds the traces.
"""

import argparse
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = {
    "primitives": ["tests/gpu/test_primitives.py"],
    "kernels": [f"tests/gpu/test_{name}.py" for name in ("hopper", "backward", "kernels")],
    "speed": ["benchmarks/cuda_attention.py"],
    "calls": [f"tests/gpu/test_{name}.py" for name in ("recorded", "resident", "device")],
    "tiles": ["benchmarks/cuda_tiles.py"],
    "conformance": ["tests/kernels/test_conformance.py"],
    "cache": ["tests/cache/test_sequences.py", "tests/cache/test_storage.py"],
    "functions": [f"tests/mods/test_{name}.py" for name in ("results", "language", "sparsity")],
    "choices": ["tests/gpu/test_placement.py", "tests/gpu/test_cudnn.py"],
}
"""The other files in tests/gpu do not depend on the GPU."""
PART_SECONDS = 560
MOST_PROCESSES = 12
TOOLS = re.compile(r"(nvidia|cuda|cupy|numba|llvmlite|numpy|torch)\b", re.IGNORECASE)
FIND_GPU = """
import sys, startile
try:
    device = startile.Cuda(0)
except startile.ArgumentError as error:
    sys.exit(str(error))
runtime = device._gpu.cupy.cuda.runtime
print("On", device.model, *device.features)
print("CUDA driver", runtime.driverGetVersion(), "and runtime", runtime.runtimeGetVersion())
"""


def print_versions():
    found = {f"{one.name} {one.version}" for one in metadata.distributions()}
    print(f"Python {platform.python_version()}", *sorted(filter(TOOLS.match, found)), sep=", ")
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,clocks.max.sm,power.limit"
        subprocess.run(["nvidia-smi", query, "--format=csv,noheader"], check=False)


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


def arguments_of(part, is_emulated, for_pytest):
    if (files := PARTS[part])[0].startswith("benchmarks/"):
        return [*files, *["--emulated"] * is_emulated]
    processes = [f"--numprocesses={min(os.cpu_count() or 1, MOST_PROCESSES)}"]
    options = ["-p", "no:cacheprovider", "-rfEs", "--tb=short", "-m", "not cpu_only"]
    return ["-m", "pytest", *options, *processes * bool(find_spec("xdist")), *files, *for_pytest]


def outcome_of(arguments, environment, seconds=PART_SECONDS):
    """Run Python. If that takes too long, end it and whatever it has started."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--emulated", action="store_true", help="rehearse it all with no GPU")
    parser.epilog = f"The parts: {', '.join(PARTS)}."
    options, rest = parser.parse_known_args(arguments)
    parts = []
    while rest and not rest[0].startswith("-"):
        if (part := rest.pop(0)) not in PARTS:
            parser.error(f"{part!r} is not a part. {parser.epilog}")
        parts.append(part)

    sys.stdout.reconfigure(line_buffering=True)
    print_versions()
    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder))
        paths = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        environment = {"STARTILE_HOME": str(ROOT / "build" / "gpu")} | dict(os.environ)
        environment |= {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        environment["STARTILE_TEST_GPU"] = "" if options.emulated else "1"
        if not options.emulated and outcome_of(["-c", FIND_GPU], environment) != "passed":
            return 2
        outcomes = []
        for part in parts or PARTS:
            print(f"\n## {part}\n")
            start = time.monotonic()
            outcome = outcome_of(arguments_of(part, options.emulated, rest), environment)
            outcomes.append((part, outcome, time.monotonic() - start))
    print(
        "", *(f"{part} {how}, after {seconds:.0f} s" for part, how, seconds in outcomes), sep="\n"
    )
    return int(any(how != "passed" for _, how, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
