import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from startile.kernels import scoring
from startile.kernels.tile import OPEN, Visibility


def as_mask(visible):
    """By the definition, not by `span`."""
    i, j = np.ogrid[: visible.queries, : visible.keys]
    segments = (
        (i + visible.query_phase) // visible.segment,
        (j + visible.key_phase) // visible.segment,
    )
    return (visible.low <= j - i) & (j - i <= visible.high) & (segments[0] == segments[1])


lengths, limits = st.integers(0, 14), st.integers(-16, 16)
bands = st.tuples(lengths, lengths, limits | st.just(-OPEN), limits | st.just(OPEN))
segments = st.tuples(st.integers(1, 9), st.integers(0, 20), limits) | st.just(())
visibilities = st.builds(lambda band, cut: Visibility(*band, *cut), bands, segments)


@settings(max_examples=1500)
@given(visibilities)
def test_spans_and_counts_agree_with_the_definition(visible):
    mask, keys = as_mask(visible), np.arange(visible.keys)
    starts, stops = visible.span(np.arange(visible.queries)[:, None], np)
    assert np.array_equal((starts <= keys) & (keys < stops), mask)
    assert visible.pairs == mask.sum()
    assert set(keys[mask.any(0)]) <= set(visible.seen_keys)


@settings(max_examples=1500)
@given(visibilities, lengths, lengths, lengths, lengths)
def test_a_tile_sees_its_part_of_the_whole(whole, top, bottom, left, right):
    tile = whole.tile(range(whole.queries)[top:bottom], range(whole.keys)[left:right])
    assert np.array_equal(as_mask(tile), as_mask(whole)[top:bottom, left:right])


def test_tiles_that_no_limit_touches_are_equal():
    whole = Visibility(64, 64, low=-40, high=0, segment=32)
    inner = [whole.tile(range(i, i + 4), range(j, j + 4)) for i, j in ((8, 0), (20, 9), (60, 33))]
    assert inner == [Visibility(4, 4)] * 3


def test_the_dropout_formula_gives_the_same_on_any_kind_of_number():
    """Python's integers stand for a device whose words are wider than 32 bits."""
    indices = list(itertools.product([0, 1, 2**32 - 1], repeat=4))

    def keeps(word):
        seed = word([7] * len(indices)), word([2**32 - 9] * len(indices))
        batch, head, query, key = map(word, zip(*indices, strict=True))
        return scoring.keeps(scoring.stream(seed, batch, head, query), key, scoring.DRAWS // 2)

    narrow, wide = (keeps(lambda x, t=t: np.array(x, t)) for t in (np.uint32, object))
    assert np.array_equal(narrow, wide)
    assert 0.3 < narrow.mean() < 0.7
