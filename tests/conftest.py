import gc
import os
import sys

# OpenBLAS reads this as it loads. Its idle threads would spin on the core that another test needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Or each of the many child processes would compile Startile's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
from hypothesis import HealthCheck, settings

import startile
from gpus import ON_HARDWARE, cupy_for, shared_gpu
from harness import ROOT, cache_kernels_in
from startile.runtime.tasks import states
from startile.runtime.tasks.job import Job

states.validate(Job)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LONG = ("test_install.py", "gpu", "kernels/test_conformance.py", "test_docs.py", "cluster")
"""These start first, so that no process is left to finish one alone."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the most tests first.


def pytest_collection_modifyitems(items):
    def rank(item):
        within = [item.path.is_relative_to(ROOT / "tests" / name) for name in LONG]
        return [*within, True].index(True)

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks makes a million objects that stay. The garbage collector is spared
    from going through them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_home(request, tmp_path_factory):
    """No test reads or writes the user's own models. Kernels are compiled once for all the
    processes of a run, unless a test names another home."""
    base, is_one_of_several = tmp_path_factory.getbasetemp(), hasattr(request.config, "workerinput")
    kernels = (base.parent if is_one_of_several else base) / "kernels"
    kernels.mkdir(exist_ok=True)
    home = tmp_path_factory.mktemp("home")
    (home / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch, cache_kernels_in(kernels):
        patch.setenv("STARTILE_HOME", str(home))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_default_gpus():
    """Only the tests that ask for a GPU get one."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("STARTILE_TEST_GPU"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture
def rt():
    with startile.Runtime(cpu=2, home=False) as runtime:
        yield runtime


@pytest.fixture
def cupy(monkeypatch):
    """CuPy, or a stand-in whose arrays are on the shared emulated GPU."""
    if ON_HARDWARE:
        yield pytest.importorskip("cupy")
    else:
        monkeypatch.setitem(sys.modules, "cupy", stand_in := cupy_for(shared_gpu()))
        yield stand_in
        stand_in.cuda.get_current_stream().synchronize()
