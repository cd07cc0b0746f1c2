"""What a kernel can ask of an sm_90 chip beyond `primitives`, each with its meaning in NumPy.

In a cubin, the function of the same name in `compiling/hopper_intrinsics.py` stands in each one's
place. Addresses in shared memory, and all the operands of TMA, are the same for a whole warp group.
`emulation/asynchrony.py` raises if a load or a product is not properly waited for.
"""

import functools
from typing import Any

import numpy as np

from startile.kernels.cuda.emulation.warp_groups import KernelFault, running
from startile.kernels.cuda.parameters import FOR_EVER, Tensor
from startile.kernels.cuda.primitives import each, elements, store
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.tile import Number

# Threads


def is_elected() -> bool:
    """True for one thread of the warp group. It alone runs what depends on this."""
    return True


def give_registers(count: int) -> None:
    """Lower the registers of each of the group's threads to a constant count."""
    running.asynchrony.set_registers(count, V.launch_registers)


def take_registers(count: int) -> None:
    """Raise them, once other groups have given up enough."""
    running.asynchrony.set_registers(count, V.launch_registers)


# An mbarrier has phases. One ends when all its arrivals and all its expected bytes have come.


def init_mbarrier(address: int, arrivals: int) -> None:
    """Of the elected thread. A barrier must follow before another thread uses it."""
    running.asynchrony.init(address, arrivals)


def arrive(address: int, when: Number) -> None:
    running.asynchrony.arrive(address, int(each(when).sum()))


def expect_bytes(address: int, nbytes: int) -> None:
    """The elected thread arrives, and has the phase wait for so many bytes of `load_box`."""
    running.asynchrony.arrive(address, 1, nbytes)


def wait_for_phase(address: int, parity: int, patience: int, alarms: Tensor, alarm: int) -> None:
    """Until the present phase has the other parity. After `patience` nanoseconds, set the alarm
    and go on."""
    if not running.asynchrony.wait(address, parity, may_give_up=patience != FOR_EVER):
        store(alarms, alarm, 1, True)


# TMA


def load_box(address: int, tensor: Tensor, corner: Any, mbarrier: int) -> None:
    """The elected thread starts loading a box of a tensor map, with zeros past the tensor's ends.
    `corner` lists axes from the innermost."""
    rows = tensor.data.box(corner)
    running.asynchrony.load(address, _swizzled(address + 2 * np.arange(rows.size)), rows, mbarrier)


# wgmma. A warp group multiplies 64 rows by 16, and its sums lie in registers as `mma` leaves them.


def shared_address(address: int) -> Number:
    """As the hardware counts it, for a descriptor."""
    return address


def fence_products() -> None:
    """Needed between writing registers, which must then be pinned, and a product that uses them."""
    running.asynchrony.fence()


def pin(registers: Any, count: int) -> None:
    """The compiler moves no use of these registers across this, nor any change to them. It is
    needed between waiting for a product and reading its sums. `count` is how many there are."""
    running.asynchrony.pin(registers)
    if len(registers) != count:
        raise KernelFault(f"{count} registers are pinned, of {len(registers)}")


def multiply_from_shared(sums: Any, columns: int, a: int, b: int, adds: bool) -> None:
    """Start making or adding to the sums A B^T. `a` and `b` are descriptors."""
    product = _operand(a, 64, False) @ _operand(b, columns, False).T
    running.asynchrony.multiply(sums, _fragments(product), adds, None)


def multiply_from_registers(sums: Any, columns: int, words: Any, first: int, b: int) -> None:
    """Start adding A B, where A is four words from `first`, laid out as for `mma`."""
    a = np.array([words[first + n] for n in range(4)]).reshape(2, 2, 4, 8, 4)
    left = elements(np.ascontiguousarray(a.transpose(2, 1, 3, 0, 4)).reshape(64, 8))
    running.asynchrony.multiply(sums, _fragments(left @ _operand(b, columns, True).T), True, words)


def commit_products() -> None:
    """Close a batch of the products that have been started."""
    running.asynchrony.commit()


def wait_for_products(unfinished: int) -> None:
    """Until no more than a constant number of batches, the latest, are unfinished."""
    running.asynchrony.finish(unfinished)


def _operand(descriptor: int, rows: int, is_transposed: bool) -> Any:
    places = _places(int(descriptor), rows, is_transposed)
    return elements(running.asynchrony.read(places).view(np.uint32))


@functools.lru_cache(maxsize=1024)
def _places(descriptor: int, rows: int, is_transposed: bool) -> np.ndarray:
    """The address of each of the 16 summed elements of each row."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * 16 for bit in (0, 16, 32))
    if descriptor >> 46 != 1 << 16:
        raise KernelFault(f"the descriptor {descriptor:#x} lacks the 128-byte swizzle")
    n, k = np.ogrid[:rows, :16]
    if is_transposed:
        return _swizzled(start + n // 64 * leading + n % 64 * 2 + k // 8 * stride + k % 8 * 128)
    return _swizzled(start + n // 8 * stride + n % 8 * 128 + k * 2)


def _swizzled(address: np.ndarray) -> np.ndarray:
    """Of the 16-byte chunks in each 128 bytes, chunk c of row r lies at c ^ (r % 8)."""
    swizzled: np.ndarray = address ^ (address >> 3 & 0x70)
    return swizzled


def _fragments(product: np.ndarray) -> np.ndarray:
    """By a thread's row, its column, and the thread."""
    return product.reshape(4, 2, 8, -1, 4, 2).transpose(1, 3, 5, 0, 2, 4).reshape(2, -1, THREADS)
