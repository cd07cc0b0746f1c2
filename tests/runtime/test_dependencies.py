import numpy as np
import pytest

import startile
from harness import fill, increment, look
from startile.runtime.data import usage


def dependencies(rt):
    rt.wait()
    return [task.dependencies for task in rt.trace.tasks]


def test_modes_give_the_dependencies(rt):
    x = rt.zeros(4)
    for codelet in (look, increment, look, look, increment, increment):
        rt.submit(codelet, x)
    assert dependencies(rt) == [(), (0,), (1,), (1,), (1, 2, 3), (4,)]


def test_partitions_of_one_root_coexist_without_false_dependencies(rt):
    x = rt.zeros((4, 4))
    for tile in x.partition((2, 2)).flat:
        rt.submit(increment, tile)
    for view in (x[0], x[:, 3], x[1:3, 1:3], x[2:2]):
        rt.submit(look, view)
    rt.submit(increment, x[3, 2:])
    assert dependencies(rt)[3:] == [(), (0, 1), (1, 3), (0, 1, 2, 3), (), (3, 5)]


@pytest.mark.parametrize(
    "views",
    [
        lambda x: x.reshape(6, 4).partition((3, 2)).flat,
        lambda x: x.reshape(2, 3, 4).transpose(2, 0, 1),
        lambda x: (x[::2], x[1::2]),
    ],
)
def test_disjoint_reshaped_and_stepped_views_are_independent(rt, views):
    for view in views(rt.zeros(24)):
        rt.submit(increment, view)
    assert set(dependencies(rt)) == {()}


def test_scratch_is_private_and_orders_nothing(rt):
    buffers = []
    codelet = startile.codelet(("scratch",))(lambda x: buffers.append(x))
    scratch = rt.register(array := np.ones((2, 3), "f4"))
    rt.submit(codelet, scratch)
    rt.submit(codelet, scratch)
    assert dependencies(rt) == [(), ()]
    assert [(x.shape, x.dtype, x.flags.writeable) for x in buffers] == [((2, 3), "f4", True)] * 2
    assert not np.shares_memory(*buffers)
    assert not np.shares_memory(buffers[0], array)


def test_a_list_of_views_is_one_argument(rt):
    @startile.codelet(("r", "w", "r"))
    def total(parts, out, nothing):
        out[...] = sum(parts) + len(nothing)

    tiles, out = rt.empty(6).partition((2,)), rt.empty(2)
    for i, tile in enumerate(tiles):
        rt.submit(fill, tile, args={"value": i})
    rt.submit(total, tiles, out, [])
    assert out.read().tolist() == [3, 3]
    assert dependencies(rt)[-1] == (0, 1, 2)


def test_the_record_of_a_root_stays_bounded(rt, monkeypatch):
    monkeypatch.setattr(usage, "HISTORY", 200)
    cache, constant = rt.zeros(3000), rt.zeros(1)
    for step in range(3000):
        rt.submit(increment, cache[step])
        rt.submit(look, constant)
        rt.submit(look, cache[: step + 1]).wait()
    rt.submit(increment, constant)
    assert max(map(len, dependencies(rt))) <= 400
    assert (cache.read() == 1).all()
