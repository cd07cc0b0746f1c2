"""`memory_limit`: the spill file, and memory-mapped arrays."""

import errno
import mmap
import os

import numpy as np
import pytest

import startile
from harness import copy, fill, increment, python
from startile.runtime.memory.disk import Extents, SpillFile


def test_one_handle_may_be_far_larger_than_the_limit(tmp_path):
    values = np.random.default_rng(0).random((600, 700))
    with startile.Runtime(cpu=2, memory_limit="400KB", spill_dir=tmp_path, home=False) as rt:
        x = rt.empty(values.shape)
        x.write(values)
        for shape in ((100, 130), (-1, 7), (11, -1)):
            for tile in x.partition(shape).flat:
                rt.submit(increment, tile)
        assert np.array_equal(x.transpose()[::-3].read(), (values + 1 + 1 + 1).T[::-3])
        assert list(tmp_path.iterdir()) == []  # The file has no name, so it cannot be left behind.
    assert rt.trace.peak_bytes["host"] <= 400_000


def test_nothing_spills_while_it_fits(tmp_path):
    with startile.Runtime(cpu=2, memory_limit="1MiB", home=False) as rt:
        x = rt.zeros(1000)
        for _ in range(500):
            rt.submit(copy, x, y := rt.empty(1000))
            rt.submit(increment, x := y)
        assert (x.read() == 500).all()
    assert "disk" not in {transfer.destination for transfer in rt.trace.transfers}


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with startile.Runtime(cpu=2, memory_limit=2000, spill_dir=tmp_path, home=False) as rt:
        registered = rt.register(array := np.arange(100.0))
        a, b, c = (rt.empty(100) for _ in range(3))
        rt.run(copy, registered, a)
        rt.run(fill, b, args={"value": 2})
        with monkeypatch.context() as patch:
            patch.setattr(SpillFile, "_at", full)
            with pytest.raises(startile.TaskError, match=r"No space left .* another spill_dir"):
                rt.run(copy, registered, c)
            assert np.array_equal(a.read(), np.arange(100))
        rt.run(copy, b, c)
        assert (a.read().sum(), b.read().sum(), c.read().sum()) == (4950, 200, 200)
    assert np.array_equal(array, np.arange(100))


def test_spilling_needs_no_call_that_windows_lacks(tmp_path, monkeypatch):
    for name in ("pread", "preadv", "pwrite", "pwritev", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)
    for name in ("MAP_PRIVATE", "MADV_DONTNEED", "MADV_HUGEPAGE"):
        monkeypatch.delattr(mmap, name, raising=False)
    values = np.random.default_rng(0).random((512, 256))
    with startile.Runtime(cpu=2, memory_limit="512KiB", spill_dir=tmp_path, home=False) as rt:
        x = rt.empty(values.shape)
        x.write(values)
        assert np.array_equal(x.transpose().read(), values.T)
    assert "disk" in {transfer.source for transfer in rt.trace.transfers}


def test_the_system_refusing_a_larger_file_is_such_an_error(tmp_path):
    result = python("""
        import resource, sys, startile
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        with startile.Runtime(memory_limit="1MiB", spill_dir=sys.argv[1], home=False) as rt:
            rt.zeros(1 << 20).write(1.0)
    """, tmp_path)  # fmt: skip
    assert "StateError" in result.stderr
    assert f"cannot spill to {tmp_path}: File too large" in result.stderr


def test_waiting_for_room_that_the_thread_holds_is_an_error():
    with startile.Runtime(cpu=1, memory_limit=1000, home=False) as rt:
        x, y = rt.zeros(100), rt.zeros(100)
        with x.acquire("rw"):
            task = rt.submit(increment, y)
            with pytest.raises(startile.StateError, match="room under memory_limit"):
                task.wait()
        assert (y.read() == 1).all()


def test_bad_spill_dirs(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(startile.FileError, match="spill_dir"):
        startile.Runtime(memory_limit="1GiB", spill_dir=tmp_path / "file")


def test_a_copy_on_write_mapping_keeps_its_changes(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(1 << 16))
    for mode in ("c", "r+"):
        array = np.load(tmp_path / "x.npy", mmap_mode=mode)
        with startile.Runtime(cpu=1, memory_limit=1000, home=False) as rt:
            x = rt.register(array)
            rt.submit(increment, x)
            rt.submit(increment, x)
        assert (array == 2).all()


def test_freed_extents_are_joined_and_used_again():
    extents = Extents()
    assert [extents.take(10) for _ in range(4)] == [0, 10, 20, 30]
    for start in (0, 20, 10):
        extents.give_back(start, 10)
    assert [extents.take(31), extents.take(30)] == [40, 0]


def test_a_reshaped_view_is_read_and_written_within_the_limit():
    values = np.arange(40_000.0)
    with startile.Runtime(cpu=1, memory_limit=100_000, home=False) as rt:
        x = rt.empty((4, 10_000))
        x.reshape(-1).write(values)
        assert np.array_equal(x.reshape(160, 250).read().ravel(), values)
