"""The launcher: a generated function that puts commands on a CUDA stream, and does not wait.

Workers call it for a submitted task, and the graph executor for a recorded one. Its frame (see
`kernels/abi.py`) has the address of a `Link` table, the stream, the number of commands, and the
commands. Each command starts with its kind:

    ZERO    address, bytes
    UPLOAD  address, bytes, host address
    LAUNCH  function, blocks, threads, shared bytes, operands, scalars,
            for each operand: axes, item size, box rows, address, shape, strides in bytes,
            the scalars

An operand becomes the kernel's parameters as `parameters.py` lays them out. If it has box rows, a
tensor map takes the place of its address. The function returns the driver's first error, or 0.
"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from pathlib import Path

from startile.kernels.abi import DeviceArray
from startile.kernels.cache import source_version
from startile.kernels.codegen import ir, jit, target
from startile.kernels.codegen.control import Function, leave, loop, when, while_
from startile.kernels.codegen.ir import Index, Value, Variable, Words, where
from startile.kernels.cuda import parameters
from startile.kernels.cuda.driver import libcuda
from startile.kernels.cuda.launches import Launch, Upload, Zero
from startile.kernels.cuda.parameters import MAP_BYTES, MOST_PARAMETERS
from startile.kernels.cuda.variant import PANEL_COLUMNS

_ZERO, _UPLOAD, _LAUNCH = range(3)
_MOST_MAPS = 3


class Link(IntEnum):
    """The words of a table that has a CUDA context, and then the addresses of these functions."""

    context = 0
    cuCtxPushCurrent_v2 = 1
    cuCtxPopCurrent_v2 = 2
    cuMemsetD8Async = 3
    cuMemcpyHtoDAsync_v2 = 4
    cuLaunchKernel = 5
    cuTensorMapEncodeTiled = 6


class Launcher:
    def __init__(self, cache: Path | None) -> None:
        functions = [Function("launcher", [ir.POINTER], _launcher)]
        self._library = jit.Library(functions, source_version("cuda"), target.host(), cache)
        self.address = self._library.address("launcher")
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.address)

    @classmethod
    def load(cls, cache: Path | None) -> "Launcher":
        return jit.load_once(__name__, partial(cls, cache))

    def __call__(self, frame: Sequence[int]) -> int:
        return int(self._function((ctypes.c_int64 * len(frame))(*frame)))


def transfer_words(command: Zero | Upload) -> list[int]:
    return [_ZERO if isinstance(command, Zero) else _UPLOAD, *command]


def launch_words(launch: Launch, function: int, alarms: DeviceArray) -> list[int]:
    variant, scalars = launch.variant, parameters.scalars(launch.variant, launch.tile)
    arrays = [*launch.arrays.values(), alarms, *launch.of_program][: len(variant.tensors)]
    words = [_LAUNCH, function, launch.blocks, variant.threads, variant.shared_bytes]
    words += len(arrays), len(scalars)
    for array, (_, axes), box_rows in zip(arrays, variant.tensors, variant.box_rows, strict=True):
        if array is None:
            words += axes, 1, 0, *[0] * (1 + 2 * axes)
        else:
            words += axes, array.dtype.itemsize, box_rows, array.address
            words += *array.shape, *array.strides
    return words + scalars


def _launcher(frame: Value) -> None:
    words = Words(frame)
    link, stream = Words(words[0]), words[1]
    status = Variable(_call(link, Link.cuCtxPushCurrent_v2, link[Link.context]))
    with when(~status.equals(0)):
        leave(status)
    at, left = Variable(ir.constant(3)), Variable(words[2])
    for _ in while_(lambda: (left > 0) & status.equals(0)):
        command = words.after(at)
        with when(command[0].equals(_ZERO)):
            status.set(_call(link, Link.cuMemsetD8Async, command[1], _int(0), command[2], stream))
            at.set(at + 3)
        with when(command[0].equals(_UPLOAD)):
            given = command[1], command[3], command[2], stream
            status.set(_call(link, Link.cuMemcpyHtoDAsync_v2, *given))
            at.set(at + 4)
        with when(command[0].equals(_LAUNCH)):
            at.set(at + _launch(command, link, stream, status))
        left.set(left - 1)
    _call(link, Link.cuCtxPopCurrent_v2, Words.on_stack(1).pointer(0))
    leave(status)


def _launch(command: Words, link: Words, stream: Value, status: Variable) -> Value:
    """Returns the command's length in words."""
    pointers, strides = Words.on_stack(MOST_PARAMETERS), Words.on_stack(MOST_PARAMETERS)
    room = ir.to_address(Words.on_stack((_MOST_MAPS + 1) * MAP_BYTES // 8).pointer(0))
    next_map = Variable((room + (MAP_BYTES - 1)) & -MAP_BYTES)
    count, at = Variable(ir.constant(0)), Variable(ir.constant(7))

    def add(pointer: Value) -> None:
        pointers[count] = ir.to_address(pointer)
        count.set(count + 1)

    for _ in loop(0, command[5]):
        axes, item_bytes, box_rows = (command[at + n] for n in range(3))
        operand = command.after(at + 3)
        add(where(box_rows > 0, ir.to_pointer(next_map), operand.pointer(0)))
        with when((box_rows > 0) & status.equals(0)):
            status.set(_encode_map(link, next_map, operand, box_rows))
            next_map.set(next_map + MAP_BYTES)
        for axis in loop(0, axes):
            add(operand.pointer(1 + axis))
        for axis in loop(0, axes):
            strides[count] = where(operand[1 + axis] > 1, operand[1 + axes + axis] // item_bytes, 0)
            add(strides.pointer(count))
        at.set(at + 4 + 2 * axes)
    for n in loop(0, command[6]):
        add(command.pointer(at + n))

    with when(status.equals(0)):
        sizes: list[Index] = [command[2], 1, 1, command[3], 1, 1, command[4]]
        given = command[1], *map(_int, sizes), stream, pointers.pointer(0), ir.constant(0)
        status.set(_call(link, Link.cuLaunchKernel, *given))
    return at + command[6]


def _encode_map(link: Words, address: Value, operand: Words, box_rows: Value) -> Value:
    """Describe a 16-bit array of four axes to TMA, which lists axes from the innermost. A box is
    one panel of a tile. The stride of an axis of length 1 is never used, but must be valid."""
    lengths, strides, box, steps = (Words.on_stack(4) for _ in range(4))
    for n in range(4):
        lengths[n] = operand[4 - n]
    for n in range(3):
        strides[n] = where(lengths[n + 1] > 1, operand[7 - n], 2 * lengths[0])
    sides: list[Index] = [PANEL_COLUMNS, box_rows, 1, 1]
    for n, side in enumerate(sides):
        ir.store(ir.advance(box.pointer(0), 4 * n), _int(side))
        ir.store(ir.advance(steps.pointer(0), 4 * n), _int(1))
    no_interleave = zero_fill = 0
    how = no_interleave, libcuda.TENSOR_MAP_SWIZZLE_128B, libcuda.TENSOR_MAP_L2_PROMOTION_L2_128B
    return _call(
        link, Link.cuTensorMapEncodeTiled, address, _int(libcuda.TENSOR_MAP_DATA_TYPE_UINT16),
        _int(4), operand[0], *(x.pointer(0) for x in (lengths, strides, box, steps)),
        *map(_int, (*how, zero_fill)),
    )  # fmt: skip


def _call(link: Words, function: Link, *arguments: Value) -> Value:
    return ir.call_address(link[function], ir.I32, *arguments)


def _int(number: Index) -> Value:
    return ir.cast("trunc", ir.value(number), ir.I32)
