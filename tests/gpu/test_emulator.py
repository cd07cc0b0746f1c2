"""The emulator catches what a GPU would only sometimes show: each bug here is planted in a copy of
the kernels' own source."""

import ast
import inspect
import re
import types

import numpy as np
import pytest

import startile
from oracle import random_qkv
from startile import Cuda
from startile.codelets.cuda.self_check import Mismatch
from startile.codelets.declarations import absorb
from startile.kernels.cuda.emulation.warp_groups import KernelFault
from startile.kernels.cuda.source import (
    backward,
    forward,
    hopper,
    merging,
    rows,
    softmax,
    staged,
    tensor_backward,
    tensor_cores,
)
from startile.kernels.tile import STATS

MODULES = backward, forward, hopper, merging, rows, softmax, staged, tensor_backward, tensor_cores
ORDERING = (
    "barrier()", "wait_for_copies()", "wait_for_products(", "commit_products(", "fence_products(",
    "pin(", "_wait(", "_release(", "_pass_turn(", "expect_bytes(", "give_registers(",
)  # fmt: skip


def plant(monkeypatch, function, change):
    """Replace the function's code by that of `change(lines)`, on the same lines."""
    lines, first = inspect.getsourcelines(function)
    changed = change(list(lines))
    assert changed != lines
    tree = ast.increment_lineno(ast.parse("".join(changed)), first - 1)
    module = compile(tree, function.__code__.co_filename, "exec")
    code = next(x for x in module.co_consts if isinstance(x, types.CodeType))
    monkeypatch.setattr(function, "__code__", code)


def fault(dtype, fuse=True, capability=80):
    """What the emulator raises in the first kernel that is wrong, if any is."""
    q, k, v = random_qkv(queries=70 if capability == 90 else 20, keys=70, size=40, dtype=dtype)
    device = Cuda(emulated=True, capability=capability)
    rivals = [("flash", "tensor-float16")] * (capability == 90)
    device._gpu.context.disabled |= dict.fromkeys(rivals, "Hopper's kernel is under test")
    try:
        with startile.Runtime(cpu=0, devices=[device], home=False) as rt:
            out, vjp = startile.attention_vjp(q, k, v, fuse=fuse, tile=(70, 70), sinks=np.zeros(2))
            vjp(out)
            states = [rt.zeros((2, 1, 1, 3, n), "f4") for n in (8, STATS)]
            rt.submit(absorb, *(x[:1] for x in states), *(x[1] for x in states))
    except startile.TaskError as error:
        while error.__cause__ or error.__context__:
            error = error.__cause__ or error.__context__
        return error
    return None


def waits():
    """Every barrier, wait, fence and arrival that is a statement of its own."""
    for module in MODULES:
        for name, function in vars(module).items():
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                for i, line in enumerate(inspect.getsourcelines(function)[0]):
                    if line.strip().startswith(ORDERING) and "Only for speed" not in line:
                        yield pytest.param(function, i, id=f"{name}+{i} {line.split()[0]}")


@pytest.mark.parametrize(("function", "line"), list(waits()))
def test_no_barrier_or_wait_can_be_left_out(monkeypatch, function, line):
    def without(lines):
        indent = lines[line].removesuffix(lines[line].lstrip())
        return [*lines[:line], f"{indent}pass\n", *lines[line + 1 :]]

    plant(monkeypatch, function, without)
    is_staged = function in (forward.qk, forward.pv)
    module = inspect.getmodule(function)
    dtype = "f2" if module in (forward, hopper, tensor_backward) else "f4"
    found = fault(dtype, not is_staged, 90 if module is hopper else 80)
    assert isinstance(found, KernelFault | Mismatch), found
    assert re.search("race|nothing waits|deadlock|waited for ever", str(found))


def replacing(old, new):
    return lambda lines: [line.replace(old, new) for line in lines]


@pytest.mark.parametrize(
    ("function", "old", "new", "message"),
    [
        (staged.share, "own_row(r)", "own_row(r) // 2", "a race for byte"),
        (staged._at, "DIRECTORY_BYTES", "DIRECTORY_BYTES + 4", "misaligned shared address"),
        (staged._at, "DIRECTORY_BYTES", "DIRECTORY_BYTES + 65536", "past the shared memory"),
        (rows.own_offset, "first + own_column(0)", "first", "a race in global memory"),
        (rows.load_at, "column * ", "(column + 999) * ", "outside its tensor"),
    ],
)
def test_other_planted_bugs(monkeypatch, function, old, new, message):
    plant(monkeypatch, function, replacing(old, new))
    assert isinstance(found := fault("f4"), KernelFault), found
    assert message in str(found)


def test_a_race_names_both_of_its_lines(monkeypatch):
    plant(monkeypatch, staged.share, replacing("own_row(r)", "own_row(r) // 2"))
    assert str(fault("f4")).count(" at staged.py:") == 2


def test_with_no_bug_planted_there_is_no_fault():
    assert [fault("f2", fuse) for fuse in (True, False)] == [None, None]
    assert fault("f2", capability=90) is None


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_no_kernel_updates_a_value_in_place(module):
    """In NumPy that would change every other name for it, and on a GPU it would not."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    assert any(isinstance(node, ast.Assign) for node in nodes)
    assert [node.lineno for node in nodes if isinstance(node, ast.AugAssign)] == []
