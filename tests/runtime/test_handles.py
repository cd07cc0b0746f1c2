import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import startile
from harness import Gate, copy, fill, increment, look
from startile.runtime.data import overlap


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["owned", "C", "F"]))
def test_views_are_numpys(rt, data, storage):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    whole = np.arange(float(np.prod(shape))).reshape(shape)
    root = rt.empty(shape) if storage == "owned" else rt.register(np.empty(shape, order=storage))
    root.write(whole)
    handle, expected = root, whole
    for _ in range(2):
        key = data.draw(arrays.basic_indices(expected.shape, allow_newaxis=True))
        key = key if isinstance(key, tuple) else (key,)
        handle, expected = handle[key], expected[key if ... in key else (*key, ...)]
        axes = data.draw(st.permutations(range(expected.ndim)))
        handle, expected = handle.transpose(axes), expected.transpose(axes)
    assert (handle.shape, handle.ndim, handle.dtype) == (
        expected.shape,
        expected.ndim,
        expected.dtype,
    )
    assert np.array_equal(handle.read(), expected)
    rt.submit(fill, handle, args={"value": -1})
    expected[...] = -1
    assert np.array_equal(root.read(), whole)


def test_reshapes_are_views_and_never_copies(rt):
    array = np.zeros((4, 6))
    handle = rt.register(array)
    rt.submit(increment, handle.reshape(-1)[5:8])
    rt.submit(increment, handle[1:].reshape((3, 2, 3))[2, 1])
    rt.wait()
    assert np.flatnonzero(array).tolist() == [5, 6, 7, 21, 22, 23]
    for bad in (
        lambda: handle.reshape(5, 5),
        lambda: handle[:, :3].reshape(12),
        lambda: handle.transpose().reshape(24),
    ):
        with pytest.raises(startile.ArgumentError, match="cannot view"):
            bad()


def test_partition_is_ragged_at_the_edges(rt):
    array = np.arange(70).reshape(5, 7, 2)
    grid = rt.register(array).partition((2, 3, -1))
    assert grid.shape == (3, 3, 1)
    assert np.array_equal(grid[2, 2, 0].read(), array[4:, 6:])
    assert sum(tile.read().sum() for tile in grid.flat) == array.sum()


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda h: h[4], IndexError, "shape"),
        (lambda h: h[0, 0, 0], IndexError, "shape"),
        (lambda h: h[..., ...], IndexError, "shape"),
        (lambda h: h[::0], ValueError, "shape"),
        (lambda h: h[[0, 1]], TypeError, "copy"),
        (lambda h: h[True], TypeError, "copy"),
        (lambda h: h.transpose(0, 0), ValueError, "permutation"),
        (lambda h: h.partition((2,)), ValueError, "each axis"),
        (lambda h: h.partition((2, 0)), ValueError, "positive"),
        (lambda h: h.runtime.empty((10**6, 10**6)).partition((1, 1)), ValueError, "tiles"),
        (lambda h: h.write(np.ones(5)), ValueError, "cannot write"),
        (lambda h: h.write(np.ones(6, complex)), TypeError, "complex"),
        (lambda h: h.acquire("x").__enter__(), ValueError, "'x'"),
        (lambda h: h[1:].discard(), ValueError, "larger handle"),
        (np.asarray, TypeError, "read()"),
        (lambda h: h.runtime.register([1.0]), TypeError, "list"),
        (lambda h: h.runtime.empty(-1), ValueError, "at least 0"),
        (lambda h: h.runtime.empty(3, object), TypeError, "object"),
        (lambda h: h.runtime.empty(3, "floot"), TypeError, "floot"),
        (lambda h: h.runtime.zeros((10**12, 10**12)), ValueError, "too large"),
    ],
)
def test_misuse(rt, misuse, kind, message):
    with pytest.raises(kind, match=message) as caught:
        misuse(rt.zeros((4, 6)))
    assert isinstance(caught.value, startile.StartileError)


def test_register_shares_memory_and_read_does_not(rt):
    tensor = torch.zeros(3)
    handle = rt.register(tensor)
    rt.submit(increment, handle)
    handle.read()[:] = 9
    assert tensor.tolist() == [1, 1, 1]


def test_acquire_is_ordered_like_a_task(rt):
    handle, seen = rt.zeros(2), rt.empty(2)
    rt.submit(increment, handle)
    with handle.acquire("rw") as array:
        later = rt.submit(copy, handle, seen)
        rt.submit(increment, rt.zeros(1)).wait()
        assert not later.done
        array *= 10
    assert seen.read().tolist() == [10, 10]
    with handle.acquire("r") as array:
        rt.submit(look, handle).wait()
        assert not array.flags.writeable


def test_waiting_for_what_you_hold_is_an_error_and_not_a_hang(rt):
    handle = rt.zeros(2)
    with handle.acquire("w") as array:
        task = rt.submit(increment, handle)
        for wait in (task.wait, rt.wait, handle.read, rt.close):
            with pytest.raises(startile.StateError, match="acquired"):
                wait()
        array[:] = 1
    assert handle.read().tolist() == [2, 2]


def test_unrelated_data_can_be_read_while_every_worker_is_busy():
    with startile.Runtime(cpu=1, home=False) as rt:
        gate, handle = Gate(), rt.zeros(4)
        rt.submit(gate.codelet, handle[:2])
        assert gate.entered.wait(30)
        assert handle[2:].read().tolist() == [0, 0]
        gate.opened.set()


@pytest.mark.parametrize(
    "array",
    [np.frombuffer(bytes(32)), np.lib.stride_tricks.as_strided(np.zeros(4), (3, 2), (8, 8))],
    ids=["read-only", "overlapping itself"],
)
def test_some_arrays_may_only_be_read(rt, array):
    handle = rt.register(array)
    rt.submit(look, handle).wait()
    with pytest.raises(ValueError, match="read-only"):
        rt.submit(increment, handle)


def test_overlapping_registrations_may_only_be_read(rt):
    array = np.zeros((4, 4))
    left, right = rt.register(array[:, :2]), rt.register(array[:, 2:])
    rt.submit(increment, left)
    row = rt.register(array[0])
    assert row.read().tolist() == [1, 1, 0, 0]
    for handle in (left, right, row):
        with pytest.raises(ValueError, match="shares memory"):
            rt.submit(increment, handle)
    del row, handle
    rt.submit(increment, right).wait()


@pytest.mark.parametrize(
    ("first_mode", "second"), [("r", increment), ("rw", increment), ("rw", look)]
)
def test_a_new_registration_waits_for_the_tasks_of_an_old_one(rt, first_mode, second):
    array, gate = np.zeros(2), Gate(first_mode)
    earlier = rt.submit(gate.codelet, rt.register(array))
    later = rt.submit(second, rt.register(array))
    rt.zeros(1).read()
    gate.opened.set()
    rt.wait()
    assert rt.trace.tasks[later.id].dependencies == (earlier.id,)


def test_discard_lets_submitted_tasks_finish(rt):
    source, destination = rt.zeros(2), rt.empty(2)
    view = source[:]
    rt.submit(increment, source)
    rt.submit(copy, source, destination)
    source.discard()
    assert destination.read().tolist() == [1, 1]
    with pytest.raises(ValueError, match="discarded"):
        view.read()


def test_many_registrations_that_only_read_are_never_compared(rt, monkeypatch):
    array, compared = np.zeros(4), []
    monkeypatch.setattr(overlap, "shares_memory", lambda *pair: compared.append(pair) or True)
    handles = [rt.register(array) for _ in range(300)]
    for handle in handles:
        rt.submit(look, handle)
    rt.wait()
    assert compared == []
    with pytest.raises(ValueError, match="shares memory"):
        rt.submit(increment, handles[0])


def test_a_view_has_no_more_axes_than_an_array_can(rt):
    x = rt.zeros((1,) * 63)[None]
    assert x.read().ndim == 64
    with pytest.raises(IndexError, match="over 64 axes"):
        x[None]
