import gc
import warnings

import pytest

import startile
from gpus import shared_gpu


@pytest.fixture(autouse=True)
def compiled_kernels_are_set_aside():
    """Numba keeps millions of objects, which every later collection would go through."""
    before = gc.get_stats()[2]["collections"]
    yield
    if gc.get_stats()[2]["collections"] > before:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def no_kernel_is_disabled_unseen():
    with warnings.catch_warnings():
        warnings.simplefilter("error", startile.StartileWarning)
        yield


@pytest.fixture
def rt():
    """A runtime with nothing but the GPU."""
    with startile.Runtime(cpu=0, devices=[shared_gpu()]) as runtime:
        yield runtime
