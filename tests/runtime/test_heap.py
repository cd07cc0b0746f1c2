import platform

import pytest

from harness import python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps the holes")
def test_holes_in_the_heap_are_given_back():
    result = python("""
        import time, psutil, startile
        from startile.runtime import heap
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
