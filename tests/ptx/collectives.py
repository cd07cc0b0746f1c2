"""The instructions that a warp or a block carries out together.

Where a fragment's elements lie is given as a CuTe layout: the shapes and strides are those that
CUTLASS states in `cute/atom/mma_traits_sm80.hpp` and `copy_traits_sm75.hpp`.
"""

import numpy as np

from ptx.block import THREADS, instruction
from ptx.memory import addresses
from ptx.parsing import TYPES, PtxError

_WARPS, _LANE = THREADS // 32, np.arange(THREADS) % 32


def _meet(group, vote):
    """Wait for all the block's groups. Returns their votes."""
    block = group.block
    (votes := block.votes).append(vote)
    block.changes += 1
    if len(votes) == len(block.groups):
        block.votes = []
    while len(votes) < len(block.groups):
        yield
    return votes


@instruction(r"bar(?:rier)?\.sync(?:\.aligned)?", is_collective=True)
def _barrier():
    return lambda group, number: _meet(group, None)


@instruction(r"bar(?:rier)?\.red\.(and|or)(?:\.aligned)?\.pred", is_collective=True)
def _reducing_barrier(operation):
    def run(group, result, number, condition):
        votes = yield from _meet(group, group.read(condition, "pred"))
        group.write(result, np.full(THREADS, (np.all if operation == "and" else np.any)(votes)))

    return run


@instruction(r"shfl\.sync\.(bfly|idx)\.b32", is_collective=True)
def _shuffle(mode):
    def run(group, result, source, *controls):
        b, c, members = (group.read(x, "u32") for x in controls)
        if (members != 0xFFFFFFFF).any():
            raise PtxError("only shuffles of a whole warp are known")
        segment = c >> 8 & 31
        other = _LANE ^ b & 31 if mode == "bfly" else _LANE & segment | b & 31 & ~segment
        other = np.where(other <= (_LANE & segment | c & 31 & ~segment), other, _LANE)
        group.write(result, group.read(source, "b32")[np.arange(THREADS) - _LANE + other])

    return run


@instruction(r"elect\.sync", is_collective=True)
def _elect():
    """Which lane is elected is up to the chip."""

    def run(group, results, members):
        group.write(results, [np.zeros(THREADS, np.uint32), _LANE == 0])

    return run


@instruction(r"vote\.sync\.any\.pred", is_collective=True)
def _vote():
    def run(group, result, condition, members):
        if (group.read(members, "u32") != 0xFFFFFFFF).any():
            raise PtxError("only votes of a whole warp are known")
        group.write(result, group.read(condition, "pred").reshape(_WARPS, 32).any(1).repeat(32))

    return run


def layout(shape, strides, threads=32):
    """An index for each thread and each of its values. The leftmost coordinate runs fastest."""
    coordinates = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return np.dot(strides, coordinates).reshape(-1, threads).T


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16", is_collective=True)
def _load_matrices(count, is_transposed):
    """Indices count 16-bit elements, of which lane i points to those from 8i on."""
    count = int(count)
    if is_transposed:
        places = layout((4, 8, 2, count), (16, 1, 8, 64))
    else:
        places = layout((32, 2, count), (2, 1, 64))

    def run(group, results, address):
        rows = group.spaces.read("shared", addresses(group, address), 16, 8 * count > _LANE)
        elements = rows.view(np.uint16).reshape(_WARPS, -1).take(places, axis=1)
        group.write(results, elements.reshape(THREADS, -1).view(np.uint32))

    return run


# The indices are m + 16k in A, n + 8k in B, and m + 16n in C and D.
_A = {
    16: layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)),
    8: layout((4, 8, 2, 2), (16, 1, 8, 64)),
}
_B = {16: layout((4, 8, 2, 2), (16, 1, 8, 64)), 8: layout((4, 8, 2), (8, 1, 32))}
_C = layout((4, 8, 2, 2), (32, 1, 16, 8))


@instruction(r"mma\.sync\.aligned\.m16n8k(16)\.row\.col\.f32\.(b?f16)\.\2\.f32", is_collective=True)
@instruction(r"mma\.sync\.aligned\.m16n8k(8)\.row\.col\.f32\.(tf32)\.\2\.f32", is_collective=True)
def _multiply(depth, kind):
    def elements(words):
        return (words >> 13 << 13).view(np.float32) if kind == "tf32" else words.view(TYPES[kind])

    def matrices(values, places, rows):
        flat = np.empty((_WARPS, places.size))
        flat[:, places] = values.astype(np.float64).reshape(_WARPS, *places.shape)
        return flat.reshape(_WARPS, -1, rows).mT

    def run(group, d, a, b, c):
        left = matrices(elements(group.read(a, "b32")), _A[int(depth)], 16)
        right = matrices(elements(group.read(b, "b32")), _B[int(depth)], 8)
        total = left @ right.mT + matrices(group.read(c, "f32"), _C, 16)
        own = total.mT.reshape(_WARPS, -1)[:, _C]
        group.write(d, own.reshape(THREADS, -1).astype(np.float32))

    return run
