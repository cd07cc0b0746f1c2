import platform

import numpy as np
import pytest

import startile
from harness import python
from startile.runtime.base import heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps the holes")
def test_holes_in_the_heap_are_given_back():
    result = python("""
        import time, psutil, startile
        from startile.runtime.base import heap
        heap._PERIOD_SECONDS, resident = 0.0, lambda: psutil.Process().memory_info().rss >> 20
        blocks = [b"x" * (60_000 + i % 2) for i in range(4000)]
        del blocks[::2]
        before, deadline = resident(), time.monotonic() + 30
        with startile.Runtime(home=False, watchdog=0.1) as rt:
            rt.zeros(1).read()
            while resident() > before - 80 and time.monotonic() < deadline:
                time.sleep(0.02)
        print(resident() < before - 60)
    """)
    assert result.stdout == "True\n", result.stderr


def test_a_large_result_is_reused_only_once_every_view_of_it_is_gone(rt, monkeypatch):
    monkeypatch.setattr(heap, "_KEPT_BYTES", range(1, 1 << 20))
    q, k = np.ones((2, 2, 64, 8), np.float32)
    startile.attention(q, k, q)
    first = startile.attention(q, k, q)
    address, part = first.ctypes.data, first[1, ::2]
    del first
    second = startile.attention(q, k, 2 * q)
    assert (np.allclose(part, 1), np.allclose(second, 2)) == (True, True)
    del part
    decoy = np.empty_like(q)
    assert startile.attention(q, k, q).ctypes.data == address != decoy.ctypes.data


def test_a_spare_block_does_not_stay(monkeypatch):
    trimmer = heap.Trimmer()
    heap.empty((8, 1 << 20), np.dtype("f4"))
    trimmer.look(0)
    assert len(heap._spare) == 1
    monkeypatch.setattr(heap, "_PERIOD_SECONDS", -1.0)
    trimmer.look(0)
    assert not heap._spare
