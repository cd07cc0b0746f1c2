"""Kernels that do little but call the primitives, so that two ways of running them can be compared.

A tensor has a column for each thread. Those that are written are named for what they show.
"""

from startile.kernels.cuda.hopper_primitives import (
    arrive,
    commit_products,
    expect_bytes,
    fence_products,
    give_registers,
    init_mbarrier,
    is_elected,
    load_box,
    multiply_from_registers,
    multiply_from_shared,
    pin,
    shared_address,
    take_registers,
    wait_for_phase,
    wait_for_products,
)
from startile.kernels.cuda.primitives import (
    atomic_add,
    barrier,
    barrier_any,
    block_index,
    copy_async,
    divide,
    exact_fma,
    exp2,
    fma,
    is_minus_zero,
    load,
    load_float32,
    load_matrices,
    load_transposed,
    log,
    maximum,
    minimum,
    mma,
    narrow,
    opaque,
    pack,
    real,
    rebased,
    registers,
    rounded,
    rounded_product,
    shared_load,
    shared_load4,
    shared_load_index,
    shared_store,
    shared_store_index,
    shared_store_word,
    shuffle_xor,
    store,
    tanh,
    thread,
    to_tf32,
    wait_for_copies,
    warp_any,
    warp_group,
    where,
    word_registers,
)
from startile.kernels.cuda.variant import THREADS, V


def _get(tensor, row):
    return load(tensor, row * THREADS + thread(), True)


def _put(tensor, row, value):
    store(tensor, row * THREADS + thread(), value, True)


def _put_four(tensor, values):
    for i in range(4):
        _put(tensor, i, values[i])


def _scattered():
    """Every thread's number once, in an order that crosses warps."""
    return (37 * thread() + 11) % THREADS


def integers(x, flags, address, places, chosen, divided, voted, shared, passed, tile):
    a, b, flag = _get(x, 0), _get(x, 1), _get(flags, 0)
    _put(places, block_index(), 1000 * block_index() + thread())
    _put_four(
        chosen, (minimum(a, b), maximum(a, b), where(flag != 0, a, b), narrow(opaque(a) >> 32))
    )
    quotient, remainder = divide(a & 0x7FFFFFFF, (b & 0xFFF) + 1)
    _put(divided, 0, quotient)
    _put(divided, 1, remainder)
    for i in range(4):  # One thread says yes, in another warp each time, and at last none does.
        _put(voted, i, where(barrier_any(thread() == 50 * i + 1), 1, 0))
    _put(shared, 1, where(warp_any(thread() % 32 == thread() // 32), 1, 0))
    _put(shared, 2, where(warp_any(thread() >= THREADS), 1, 0))
    shared_store_index(8 * thread(), a)
    barrier()
    _put(shared, 0, shared_load_index(8 * _scattered()))
    _put(shared, 3, _get(rebased(x, _get(address, 0)), 1))
    _put_four(passed, (x.shape[0], x.strides[0], tile.visible.high, tile.threshold))


def reals(
    x, edges, shuffled, chosen, unfused, added, shared, shared_fours, passed, approximate, tile
):
    a, b, edge = _get(x, 0), _get(x, 1), _get(edges, 0)
    for i in range(4):
        _put(shuffled, i, shuffle_xor(a, 1 + 9 * i))
    signs = where(is_minus_zero(edge), real(thread()), -0.0)
    _put_four(chosen, (maximum(a, edge), maximum(edge, b), where(a < b, a, edge), signs))
    _put(unfused, 0, rounded_product(a, b) - _get(x, 2))
    if V.real_bytes == 4:
        _put(unfused, 1, exact_fma(a, b, -_get(x, 2)))
    atomic_add(added, _scattered() // 4, real(thread()), thread() % 3 != 0)
    _put_four(passed, (tile.scale, real(tile.block_size.block_keys), tile.boost, real(0.1)))
    _put_four(approximate, (fma(a, b, edge), exp2(edge), log(edge), tanh(edge)))

    own = registers(4)
    for i in range(4):
        own[i] = _get(x, i)
    for i in range(4):
        shared_store((4 * thread() + i) * V.real_bytes, own[i])
    barrier()
    _put(shared, 0, shared_load(3 * _scattered() * V.real_bytes))
    _put_four(shared_fours, shared_load4(4 * _scattered() * V.real_bytes))


def conversions(f16, bf16, f32, f64, i8, loaded, in_bytes, as_f16, as_bf16, as_f32, as_f64, tile):
    """A thread that stays out has an offset far from any memory."""
    when = thread() % 9 != 8
    at = where(when, thread(), 1 << 40)
    x = load(f64, at, when)
    _put_four(loaded, (load(f16, at, when), load(bf16, at, when), load(f32, at, when), x))
    _put(in_bytes, 0, real(load(i8, at, when)))
    _put(in_bytes, 1, load_float32(i8, 4 * at, when))
    store(as_f16, at, x, when)
    store(as_bf16, at, x, when)
    store(as_f32, at, x, when)
    store(as_f64, at, x, when)


def tensor_cores(
    matrices, x, edges, copied, plain, transposed, words, rounded_edges, product, tile
):
    for i in range(4):  # What the zeros of a copy must replace.
        shared_store_word(16 * thread() + 4 * i, to_tf32(_get(x, i)))
    barrier()
    copy_async(16 * thread(), matrices, _scattered() * V.chunk, thread() % 5 != 0)
    wait_for_copies()
    barrier()
    _put(copied, 0, shared_load_index(16 * thread()))
    _put(copied, 1, shared_load_index(16 * thread() + 8))

    a, b = load_matrices(16 * _scattered()), load_matrices(16 * thread())
    _put_four(plain, a)
    _put_four(transposed, load_transposed(16 * _scattered()))
    _put_four(product, mma(a, (b[0], b[3]), (_get(x, 0), _get(x, 1), _get(x, 2), _get(x, 3))))

    edge = _get(edges, 0)
    number = where(edge == edge, edge, 0.0)  # Which bits a NaN gets is up to the chip.
    _put(rounded_edges, 0, rounded(edge))
    _put(words, 0, to_tf32(number))
    if V.tf32:
        _put(words, 1, to_tf32(a[0]))
    else:
        _put(words, 1, pack(number, _get(x, 0)))
    shared_store_word(2048 + 4 * thread(), b[1])
    barrier()
    _put(words, 2, shared_load_index(2048 + 8 * (_scattered() // 2)))


def hopper(q, k, v, scores, sums, gave_up, tile):
    """Two consumers and a producer. Each of q, k and v is one panel, and k and v end early."""
    full, used = V.mbarriers, V.mbarriers + 8
    if warp_group() == 2 and is_elected():
        init_mbarrier(full, 1)
        init_mbarrier(used, 2 * THREADS)
    barrier()
    if warp_group() == 2:
        give_registers(V.producer_registers)
        if is_elected():
            expect_bytes(full, 128 * (V.rows + 2 * V.keys))
            load_box(0, q, (0, 0, 0, 0), full)
            load_box(V.k_tile, k, (0, 3, 0, 0), full)
            load_box(V.v_tile, v, (0, 3, 0, 0), full)
            wait_for_phase(used, 0, tile.patience, gave_up, 0)
            wait_for_phase(full, 1, tile.patience, gave_up, 1)  # Nothing ends this phase.
        return

    take_registers(V.consumer_registers)
    own, words = registers((2, V.own_keys)), word_registers(4)
    common = 1 << 62 | 64 << 32 | 1 << 16
    a, b = (
        common + shared_address(8192 * warp_group()) // 16,
        common + shared_address(V.k_tile) // 16,
    )
    wait_for_phase(full, 0, tile.patience, gave_up, 0)
    fence_products()
    multiply_from_shared(own, V.keys, a + 2, b + 2, False)
    commit_products()
    wait_for_products(0)
    pin(own, V.keys // 2)
    _put_sums(scores, own)

    for n in range(4):
        words[n] = pack(real(thread() % 7 + n), real(thread() % 5 - n))
    pin(words, 4)
    fence_products()
    multiply_from_registers(own, V.keys, words, 0, common + shared_address(V.v_tile + 2048) // 16)
    commit_products()
    wait_for_products(0)
    pin(own, V.keys // 2)
    _put_sums(sums, own)
    arrive(used, True)


def _put_sums(tensor, own):
    for r in range(2):
        for c in range(V.own_keys):
            _put(tensor, 2 * (r * V.own_keys + c), own[r, c])
