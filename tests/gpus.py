"""The GPU that tests use: an emulated one, or with STARTILE_TEST_GPU=1 the real one."""

import functools
import math
import os
import sys
import types
from unittest import mock

import numpy as np
import pytest

import startile
from startile.runtime.data import resident

ON_HARDWARE = bool(os.environ.get("STARTILE_TEST_GPU"))

needs_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="needs a GPU: see `make gpu`")
needs_emulation = pytest.mark.skipif(ON_HARDWARE, reason="looks inside the emulated GPU")


def new_gpu(capability=80, **settings):
    """On hardware the chip is whatever there is. What a test disables on it stays its own."""
    if ON_HARDWARE:
        with mock.patch.dict(resident.contexts, clear=True):
            return startile.Cuda(0, **settings)
    return startile.Cuda(emulated=True, capability=capability, **settings)


shared_gpu = functools.cache(new_gpu)
"""For tests that leave it as it was. Its kernels check themselves only once."""


def to_gpu(values):
    """A user's own array on the shared GPU. It needs the `cupy` fixture."""
    return sys.modules["cupy"].asarray(values)


def address(array):
    return array.__cuda_array_interface__["data"][0]


def cupy_for(device):
    """What Startile and its tests ask of CuPy, for users' arrays on an emulated GPU."""
    context = device._gpu.context
    cuda = context.cupy.cuda

    class ndarray:
        """NumPy cannot read it."""

        def __init__(self, inside):
            self.inside = inside
            self.shape, self.strides, self.dtype = inside.shape, inside.strides, inside.dtype
            self.data = types.SimpleNamespace(ptr=inside.ctypes.data, device_id=context.index)

        @property
        def __cuda_array_interface__(self):
            return self.inside.__array_interface__ | {"stream": cuda.get_current_stream().ptr or 1}

        def __array__(self, *args, **kwargs):
            raise TypeError("implicit conversion to a NumPy array is not allowed")

        def __getitem__(self, key):
            return ndarray(self.inside[key])

        def transpose(self, *axes):
            return ndarray(self.inside.transpose(*axes))

        def copy(self):
            copyto(made := empty(self.shape, self.dtype), self)
            return made

        def get(self):
            cuda.get_current_stream().synchronize()
            return np.array(self.inside)

    def empty(shape, dtype):
        memory = cuda.Memory(math.prod(shape) * np.dtype(dtype).itemsize)
        return ndarray(context.cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0)))

    def asarray(values):
        (made := empty(values.shape, values.dtype)).inside[...] = values
        return made

    def copyto(destination, source):
        context.cupy.copyto(destination.inside, source.inside)

    module = types.ModuleType("cupy")
    vars(module).update(ndarray=ndarray, empty=empty, asarray=asarray, copyto=copyto, cuda=cuda)
    module.zeros = lambda shape, dtype: asarray(np.zeros(shape, dtype))
    return module
