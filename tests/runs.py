"""Files for `startile run` to read, and checks of what it writes."""

import os
import shlex

import numpy as np
import safetensors.numpy
import safetensors.torch

import startile
from oracle import random_qkv
from startile.cli import main


def save(path, **arrays):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    elif path.endswith(".safetensors"):
        safetensors.numpy.save_file(arrays, path)
    else:
        os.mkdir(path)
        for name, array in arrays.items():
            np.save(f"{path}/{name}.npy", array)


def load_out(path, dtype, name="out"):
    if path.endswith(".safetensors"):
        tensor = safetensors.torch.load_file(path)[name]
        assert str(tensor.dtype) == f"torch.{dtype}"
        return tensor.double().numpy().astype(dtype)
    array = np.load(path)[name] if path.endswith(".npz") else np.load(f"{path}/{name}.npy")
    return array.view(dtype)


def save_qkv(path="in.npz", **shape):
    q, k, v = random_qkv(**shape)
    save(path, q=q, k=k, v=v)
    return q, k, v


def assert_same_as_the_function(source, flags, q, k, v, **options):
    assert main(["run", source, "-o", "out.npz", "--lse", *shlex.split(flags)]) == 0
    expected = startile.attention(q, k, v, return_lse=True, **options)
    for name, array in zip(("out", "lse"), expected, strict=True):
        np.testing.assert_array_equal(np.load("out.npz")[name], array, strict=True)
