"""The instructions of sm_90a: mbarriers, tensor copies and wgmma.

The layouts are those that CUTLASS states in `cute/atom/mma_traits_sm90_gmma.hpp`. A copy arrives
only when something tries to wait for it. A product is made when it is issued.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

from ptx.block import THREADS, instruction
from ptx.collectives import layout
from ptx.memory import UNSET, addresses
from ptx.parsing import TYPES, PtxError
from startile.kernels.cuda.emulation.tensor_maps import TensorMap

_PARAMETER_WINDOW = 1 << 60
"""Where the parameters lie among the generic addresses."""
_SHARED = r"(?:\.shared(?:::cta)?)"


@instruction(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", is_collective=True)
@instruction(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned", is_collective=True)
@instruction(r"fence\.proxy\.async(?:\.shared::cta)?")
def _change_no_value():
    return lambda group, *operands: None


@instruction(r"cvta\.param\.u64")
def _parameter_address():
    return lambda group, result, x: group.write(result, group.read(x, "u64") + _PARAMETER_WINDOW)


def _swizzled(address, width_bytes):
    """CuTe's Swizzle<B, 4, 3>, for a width of 16 << B bytes."""
    return address ^ (address >> 7) % max(1, width_bytes // 16) << 4


# mbarriers


@dataclass
class _Mbarrier:
    expected: int
    pending: int
    transactions: int = 0
    phase: int = 0
    copies: list = field(default_factory=list)
    """Each is the shared memory, the places in it, and their bytes."""

    def count(self, arrivals, transactions):
        self.pending -= arrivals
        self.transactions += transactions
        if self.pending == self.transactions == 0:
            self.pending, self.phase = self.expected, self.phase + 1


def _of_each(group, operand, kind="s32"):
    """The value in each active thread."""
    values = addresses(group, operand) if kind == "address" else group.read(operand, kind)
    return values[group.active].tolist()


def _mbarriers(group, operand):
    try:
        return [group.block.mbarriers[at] for at in _of_each(group, operand, "address")]
    except KeyError as error:
        raise PtxError(f"there is no mbarrier at {error}") from None


@instruction(rf"mbarrier\.init{_SHARED}\.b64")
def _init():
    def run(group, address, count):
        for at, n in zip(_of_each(group, address, "address"), _of_each(group, count), strict=True):
            group.spaces.spans["shared"](at, 8)[:] = UNSET
            group.block.mbarriers[at] = _Mbarrier(n, n)

    return run


@instruction(rf"mbarrier\.inval{_SHARED}\.b64")
def _invalidate():
    def run(group, address):
        for at in _of_each(group, address, "address"):
            del group.block.mbarriers[at]

    return run


@instruction(rf"mbarrier\.arrive(?:\.expect_tx)?{_SHARED}\.b64")
def _arrive():
    def run(group, state, address, nbytes=0):
        for mbarrier, n in zip(_mbarriers(group, address), _of_each(group, nbytes), strict=True):
            mbarrier.count(1, n)
            group.block.changes += 1

    return run


@instruction(rf"mbarrier\.try_wait\.parity{_SHARED}\.b64")
def _try_wait():
    def run(group, result, address, parity):
        is_over, mbarriers = np.zeros(THREADS, bool), _mbarriers(group, address)
        while mbarriers[0].copies:
            shared, places, data = mbarriers[0].copies.pop(0)
            shared[places] = data
            mbarriers[0].count(0, -data.size)
        is_over[group.active] = np.array([x.phase % 2 for x in mbarriers]) != _of_each(
            group, parity
        )
        group.write(result, is_over)
        if not is_over[group.active].all():
            yield

    return run


# Tensor copies


@instruction(
    r"cp\.async\.bulk\.tensor\.(\d)d\.shared::c(?:luster|ta)\.global"
    r"\.mbarrier::complete_tx::bytes"
)
def _load_box(axes):
    def run(group, destination, box, mbarrier):
        starts, maps = (
            _of_each(group, destination, "address"),
            _of_each(group, box.tensor_map, "u64"),
        )
        given = starts, maps, _of_each(group, box.corner), _mbarriers(group, mbarrier)
        for start, at, corner, waiting in zip(*given, strict=True):
            spans = group.spaces.spans
            tensor = TensorMap.unpack(spans["param"](at - _PARAMETER_WINDOW, 128).tobytes())
            if at % 64 or start % 128 or len(tensor.box) != int(axes):
                raise PtxError("a misaligned address, or a tensor map of another rank")
            data = _box_bytes(tensor, corner, spans["global"])
            shared = spans["shared"](start, data.size)
            places = _swizzled(start + np.arange(data.size), tensor.swizzle_bytes) - start
            shared[:] = UNSET
            waiting.copies.append((shared, places, data))
            group.block.changes += 1

    return run


def _box_bytes(tensor, corner, memory):
    """With the innermost axis running fastest, and zeros for what is out of bounds."""
    places = np.unravel_index(np.arange(np.prod(tensor.box)), tensor.box, order="F")
    indices = np.array(places) + np.array(corner)[:, None]
    is_inside = ((indices >= 0) & (indices < np.array(tensor.lengths)[:, None])).all(0)
    data = np.zeros((is_inside.size, tensor.item_bytes), np.uint8)
    if is_inside.any():
        offsets = np.dot(tensor.strides, indices[:, is_inside])
        span = memory(tensor.address, int(offsets.max()) + tensor.item_bytes)
        data[is_inside] = span[offsets[:, None] + np.arange(tensor.item_bytes)]
    return data.ravel()


# wgmma


@functools.lru_cache(maxsize=1024)
def _operand_addresses(descriptor, rows, is_mn_major):
    """Of a matrix of 16-bit elements, by its row and then its place on the summed axis."""
    start, leading, stride = (16 * (descriptor >> bit) % (16 << 14) for bit in (0, 16, 32))
    if descriptor >> 62 != 1 or descriptor >> 49 & 7:
        raise PtxError("only the 128-byte swizzle, with no base offset, is known")
    if is_mn_major:
        places = layout(
            (8, 8, -(-rows // 64), 8, 2), (2, 16, leading, 128, stride), -(-rows // 64) * 64
        )
    else:
        places = layout((8, rows // 8, 8, 2), (128, stride, 2, 16), rows)
    return _swizzled(start + places[:rows], 128)


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2", is_collective=True)
def _multiply(columns, kind):
    """The indices of a fragment are m + 64n, or m + 64k."""
    columns = int(columns)
    in_d, in_a = (
        layout((4, 8, 4, 2, 2, n // 8), (128, 1, 16, 64, 8, 512), THREADS) for n in (columns, 16)
    )

    def from_shared(group, descriptor, rows, is_mn_major):
        (descriptor,) = set(group.read(descriptor, "u64").tolist())
        places = _operand_addresses(descriptor, rows, is_mn_major)
        span = group.spaces.spans["shared"](low := int(places.min()), int(places.max()) + 2 - low)
        return span.view(TYPES[kind])[(places - low) // 2].astype(np.float64)

    def run(group, d, a, b, keeps_d, sign_a, sign_b, *are_mn_major):
        if type(a) is list:
            left = np.empty(64 * 16)
            left[in_a] = group.read(a, "b32").view(TYPES[kind])
            left = left.reshape(16, 64).T
        else:
            left = from_shared(group, a, 64, are_mn_major[0])
        product = sign_a * sign_b * left @ from_shared(group, b, columns, are_mn_major[-1]).T
        old = np.where(group.read(keeps_d, "pred")[:, None], group.read(d, "f32"), 0)
        group.write(d, (product.T.ravel()[in_d] + old).astype(np.float32))

    return run
