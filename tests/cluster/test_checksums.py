"""A mapped file is checked for changes block by block."""

import numpy as np
import pytest

from startile.runtime.cluster import checksums
from startile.runtime.cluster.checksums import BlockChecksums


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 6)


def test_a_change_to_any_element_is_seen_by_a_check_of_that_element():
    elements = np.zeros((7, 5), np.uint8)
    checksums = BlockChecksums(elements, ((3, 10), (1, 6)))
    for row, column in np.ndindex(elements.shape):
        box = (3 + row, 4 + row), (1 + column, 2 + column)
        assert not checksums.has_changed(box)
        elements[row, column] = 1
        assert checksums.has_changed(box)
        elements[row, column] = 0


def test_a_check_reads_only_the_blocks_that_it_overlaps(monkeypatch):
    blocks, nbytes = BlockChecksums(np.zeros((64, 3), np.uint8), ((0, 64), (0, 3))), []
    checksum = checksums.checksum
    monkeypatch.setattr(
        checksums, "checksum", lambda parts: nbytes.append(parts[0].nbytes) or checksum(parts)
    )
    assert not blocks.has_changed(((9, 11), (0, 3)))
    assert nbytes == [6, 6]
