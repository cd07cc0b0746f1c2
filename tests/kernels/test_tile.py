import itertools

import numpy as np

from startile.kernels.tile import Visibility


def as_mask(visible):
    return np.tri(visible.queries, visible.keys, visible.diagonal, dtype=bool)


def test_counts_agree_with_the_mask():
    for queries, keys, diagonal in itertools.product(range(6), range(6), [None, *range(-8, 8)]):
        visible = Visibility.of(queries, keys, diagonal)
        mask = np.tri(queries, keys, keys if diagonal is None else diagonal, dtype=bool)
        assert np.array_equal(as_mask(visible), mask)
        assert visible.pairs == mask.sum()
        assert visible.seen_keys == mask.any(0).sum()
        assert visible.blind_queries == (~mask.any(1)).sum()


def test_a_tile_sees_its_part_of_the_whole():
    for diagonal, top, left in itertools.product(range(-8, 9), range(5), range(5)):
        whole = Visibility.of(7, 8, diagonal)
        tile = whole.tile(range(top, top + 3), range(left, left + 4))
        assert np.array_equal(as_mask(tile), as_mask(whole)[top : top + 3, left : left + 4])
