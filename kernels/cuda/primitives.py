"""All that a kernel can ask of the hardware, each with its meaning in NumPy.

The emulator calls these. In a cubin, the function of the same name in `intrinsics` stands in each
one's place. Here a value is an array with an element for each thread of a warp group, or a
scalar that is the same for them all.

Within a warp, lane 4g + t is thread t of *quad* g. The layouts of fragments are those of the PTX
ISA's sections on `mma` and `ldmatrix`.
"""

from typing import Any

import ml_dtypes
import numpy as np

from startile.kernels.cuda.emulation.warp_groups import KernelFault, running
from startile.kernels.cuda.parameters import Tensor
from startile.kernels.cuda.variant import THREADS, V
from startile.kernels.tile import Number

_THREAD = np.arange(THREADS)
_WARP, _LANE = _THREAD // 32, _THREAD % 32
_G, _T = _LANE // 4, _LANE % 4
_FOUR = np.arange(4)[:, None]
_HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# Threads


def thread() -> Number:
    return running.threads


def warp_group() -> Number:
    """Which four warps of the block this thread is among."""
    return running.group


def block_index() -> Number:
    return running.block


def barrier() -> None:
    barrier_any(False)


def barrier_any(condition: Number) -> bool:
    """A barrier that tells all the threads whether the condition holds for any."""
    return running.groups.barrier(bool(np.any(condition)), running.shared.barrier)


def warp_any(condition: Number) -> bool:
    """Whether it holds for any thread of the warp. Here the whole group stands for the warp, so
    use it only to skip arithmetic that would change nothing."""
    return bool(np.any(condition))


def shuffle_xor(x: Number, lanes: int) -> Number:
    """The real `x` of the lane whose number differs from this one's by the bits of `lanes`."""
    running.shared.shuffles += 1
    return each(x)[_THREAD ^ lanes]


class Registers(dict[Any, Any]):
    def __init__(self, shape: Any, dtype: Any) -> None:
        self._indices = set(np.ndindex(shape) if isinstance(shape, tuple) else range(shape))
        self._dtype = dtype
        self.in_flight = 0
        """How many products that use them have been started, and not waited for."""
        self.is_fenced = True
        """False from when they are written until the next `fence_products`."""

    def __missing__(self, index: Any) -> Number:
        raise KernelFault(f"nothing has written register {index}, or nothing waits for its product")

    def __setitem__(self, index: Any, value: Number) -> None:
        if index not in self._indices:
            raise IndexError(f"there is no register {index}")
        if self.in_flight:
            raise KernelFault("a register is written while a product that uses it is in flight")
        self.is_fenced = False
        dict.__setitem__(self, index, np.asarray(value, self._dtype))


def registers(shape: int | tuple[int, int]) -> Any:
    """An array of reals for each thread. Index it only in loops of constant length."""
    return Registers(shape, V.real)


def word_registers(count: int) -> Any:
    """Likewise, of words."""
    return Registers(count, np.uint32)


# Arithmetic


def real(x: Number) -> Number:
    return np.asarray(x, V.real)


def where(condition: Number, a: Number, b: Number) -> Number:
    return np.where(condition, a, b)


def minimum(a: Number, b: Number) -> Number:
    return np.minimum(a, b)


def maximum(a: Number, b: Number) -> Number:
    """Of two integers, or of two reals with a NaN passed over."""
    return np.fmax(a, b)


def narrow(x: Number) -> Number:
    """An integer that is known to fit in 32 bits, so that it takes one register."""
    if np.any((x + (1 << 31)) >> 32):
        raise OverflowError(f"{x} does not fit in 32 bits")
    return x


def opaque(x: Number) -> Number:
    """An integer that the compiler takes as it is, and where it is. It would otherwise regroup the
    terms of offsets, and hold in registers all those that do not change in a loop."""
    return x


def divide(a: Number, b: Number) -> tuple[Number, Number]:
    """The quotient and remainder of integers below 2**31. Wider division is many times slower."""
    if np.any((a | b) >> 31):
        raise OverflowError(f"{a} and {b} must be from 0 to 2**31")
    return a // b, a % b


def fma(a: Number, b: Number, c: Number) -> Number:
    """On hardware the product is not rounded."""
    return a * b + c


def exact_fma(a: Number, b: Number, c: Number) -> Number:
    """The same instruction, for float32 formulas that depend on that. It is slower to emulate."""
    return real(np.multiply(a, b, dtype=np.float64) + c)


def rounded_product(a: Number, b: Number) -> Number:
    """Never fused with what follows, so that a score less itself is zero."""
    return a * b


def exp2(x: Number) -> Number:
    return np.exp2(x)


def log(x: Number) -> Number:
    return np.log(x)


def tanh(x: Number) -> Number:
    return np.tanh(x)


def is_minus_zero(x: Number) -> Number:
    return (x == 0) & np.signbit(x)


# Global memory. Offsets count elements, and a thread touches memory only `when` it says so.


def load(tensor: Tensor, offset: Number, when: Number) -> Number:
    """A real, or of a tensor of integers, booleans or bytes an integer. Zero if it is not read."""
    values = tensor.data.read(each(offset), each(when))
    return values.astype(np.int64 if values.dtype.kind in "biu" else V.real)


def load_float32(tensor: Tensor, offset: Number, when: Number) -> Number:
    """The real that four bytes hold, in a tensor of bytes."""
    return real(tensor.data.read_words(each(offset), each(when), 1).view(np.float32)[:, 0])


def store(tensor: Tensor, offset: Number, value: Number, when: Number) -> None:
    tensor.data.write(each(offset), each(value), each(when))


def atomic_add(tensor: Tensor, offset: Number, value: Number, when: Number) -> None:
    tensor.data.add(each(offset), each(value), each(when))


def rebased(tensor: Tensor, address: Number) -> Any:
    """A tensor like this one at another address, which is the same for the whole block."""
    (only,) = np.unique(address).tolist()
    return running.resolved(tensor._replace(data=only), tensor.data.dtype)


# Shared memory. Addresses count bytes.


def shared_load(address: Number) -> Number:
    return running.shared.read(each(address), V.real_bytes).view(V.real)[:, 0]


def shared_load4(address: Number) -> Any:
    """Four reals."""
    return running.shared.read(each(address), 4 * V.real_bytes).view(V.real).T


def shared_store(address: Number, value: Number) -> None:
    running.shared.write(each(address), each(real(value))[:, None])


def shared_load_index(address: Number) -> Number:
    return running.shared.read(each(address), 8).view(np.int64)[:, 0]


def shared_store_index(address: Number, index: Number) -> None:
    running.shared.write(each(address), each(np.asarray(index, np.int64))[:, None])


def shared_store_word(address: Number, word: Number) -> None:
    running.shared.write(each(address), word[:, None])


def copy_async(address: Number, tensor: Tensor, offset: Number, when: Number) -> None:
    """Start copying 16 bytes to shared memory, or writing zeros there."""
    running.shared.start_copy(each(address), tensor.data.read_words(each(offset), each(when), 4))


def wait_for_copies() -> None:
    """For this thread's own. Others may read them after a barrier."""
    running.shared.finish_copies()


# Tensor cores. A word has 32 bits: two 16-bit elements with the first in its low half, or a tf32.


def pack(first: Number, second: Number) -> Number:
    """Two reals, rounded to the 16-bit type of the products."""
    pairs = np.stack([each(first), each(second)], -1)
    return pairs.astype(_HALVES[V.products]).view(np.uint32)[:, 0]


def to_tf32(x: Number) -> Number:
    """A float32, or its word, rounded to ten bits of mantissa with ties away from zero."""
    word = np.ascontiguousarray(each(x)).view(np.uint32)
    return np.where(np.isnan(word.view(np.float32)), 0x7FFFFFFF, (word + 0x1000) & 0xFFFFE000)


def rounded(x: Number) -> Number:
    """A real as the products would take it."""
    if V.tf32:
        return to_tf32(x).astype(np.uint32).view(np.float32)
    return x.astype(_HALVES[V.products]).astype(np.float32)


def load_matrices(address: Number) -> Any:
    """Four matrices of eight rows of 16 bytes. Lane 8j + r has the address of row r of matrix j,
    and each thread gets word t of row g of each."""
    rows = running.shared.read(each(address), 16, by_warp=True)
    return rows[32 * _WARP + 8 * _FOUR + _G, _T]


def load_transposed(address: Number) -> Any:
    """Likewise, but a thread gets 16-bit element g of rows 2t and 2t + 1."""
    rows = running.shared.read(each(address), 16, by_warp=True).view(np.uint16)
    first = 32 * _WARP + 8 * _FOUR + 2 * _T
    return rows[first, _G] | rows[first + 1, _G].astype(np.uint32) << 16


def mma(a: Any, b: Any, c: Any) -> Any:
    """For each warp, A B + C, where A has 16 rows of eight words and B eight columns of them.

    a: of rows g, g + 8, g, g + 8, the words t, t, t + 4, t + 4
    b: of column g, the words t and t + 4
    c: of rows g, g, g + 8, g + 8, the reals 2t, 2t + 1, 2t, 2t + 1
    """
    left = np.array(a).reshape(2, 2, 4, 8, 4).transpose(2, 1, 3, 0, 4).reshape(4, 16, 8)
    right = np.array(b).reshape(2, 4, 8, 4).transpose(1, 2, 0, 3).reshape(4, 8, 8)
    product = elements(left) @ elements(right).mT
    own = product.reshape(4, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, THREADS)
    return own[0] + c[0], own[1] + c[1], own[2] + c[2], own[3] + c[3]


def elements(words: np.ndarray) -> Any:
    if V.tf32:
        return (words & 0xFFFFE000).view(np.float32)
    return words.view(_HALVES[V.products]).astype(np.float32)


def each(x: Number) -> np.ndarray:
    return x if type(x) is np.ndarray and x.ndim else np.full(THREADS, x)
