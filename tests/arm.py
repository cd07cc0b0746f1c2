"""The CPU kernels as aarch64 machine code, run by qemu-user.

Each kernel is linked into a program that needs no C library. That maps a file, which Python has
mapped too, and calls the kernel on the frame at its start whenever a byte comes on its input.
"""

import functools
import mmap
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from startile.kernels import abi
from startile.kernels.codegen import jit
from startile.kernels.codegen.target import NEON, Target

TARGET = Target("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+bf16", NEON)
QEMU, ASSEMBLER, LINKER = "qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
IS_INSTALLED = all(map(shutil.which, (QEMU, LINKER)))

_START, _FILE_BYTES, _FRAME_BYTES, _HEAP_BYTES = 1 << 33, 1 << 28, 4096, 1 << 26
_PROGRAM = f"""
    .global _start, malloc, free, memset, memcpy
_start:
    mov x0, {_START}; mov x1, {_FILE_BYTES}; mov x2, 3; mov x3, 0x11; mov x4, FILE; mov x5, 0
    mov x8, 222; svc 0                              // mmap, shared and at that address
    sub sp, sp, 16
1:  mov x0, 0; mov x1, sp; mov x2, 1; mov x8, 63; svc 0     // read
    cbz x0, 2f
    adrp x1, used; str xzr, [x1, :lo12:used]
    mov x0, {_START}; LINK; bl KERNEL; str w0, [sp]
    mov x0, 1; mov x1, sp; mov x2, 4; mov x8, 64; svc 0     // write its status
    b 1b
2:  mov x8, 93; svc 0                               // exit

malloc:
    adrp x1, used; ldr x2, [x1, :lo12:used]; add x3, x2, x0; str x3, [x1, :lo12:used]
    ldr x0, =heap; add x0, x0, x2
free:
    ret
memset:
    subs x2, x2, 1; b.mi free; strb w1, [x0, x2]; b memset
memcpy:
    subs x2, x2, 1; b.mi free; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b memcpy

    .lcomm used, 8
    .lcomm heap, {_HEAP_BYTES}
"""


class ArmKernel:
    """Takes the place of a `kernel.Kernel`, for a variant of `TARGET`."""

    def __init__(self, variant, folder):
        self._variant, self._lock = variant, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(_FILE_BYTES)
        self._memory = np.frombuffer(mmap.mmap(self._file.fileno(), _FILE_BYTES), np.uint8)
        program = _linked(variant, self._file.fileno(), Path(tempfile.mkdtemp(dir=folder)))
        self._process = subprocess.Popen(
            [QEMU, "-cpu", "max", program], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            pass_fds=[self._file.fileno()],
        )  # fmt: skip

    def __call__(self, *operands, **scalars):
        with self._lock:
            words, copies, used = [], [], _FRAME_BYTES
            for given, (_, rank) in zip(operands, self._variant.arrays, strict=True):
                if (array := next(iter(given), None) if type(given) is list else given) is None:
                    words += [0] * abi.operand_words(rank)
                    continue
                low, high = byte_bounds(array)
                first = used + array.ctypes.data - low
                copy = np.ndarray(array.shape, array.dtype, self._memory, first, array.strides)
                copy[...], used = array, used + high - low + 64
                words += _START + first, *array.shape, *array.strides
                copies += [(array, copy)] * array.flags.writeable
            defaults = self._variant.scalars
            codes = "q" * len(words) + "".join("qd"[type(x) is float] for x in defaults.values())
            struct.pack_into(
                codes, self._memory, 0, *words, *map(scalars.get, defaults, defaults.values())
            )
            self._process.stdin.write(b".")
            assert self._process.stdout.read(4) == bytes(4)
            for array, copy in copies:
                array[...] = copy

    def close(self):
        self._process.communicate()
        self._file.close()


def _linked(variant, file, folder):
    """A program's entry is linked with its kernel, whose address is the frame's last word."""
    plain, words = (
        getattr(variant, "plain", None),
        sum(abi.operand_words(n) for _, n in variant.arrays),
    )
    last = 8 * (words + len(variant.scalars) - 1)
    text = _PROGRAM.replace("KERNEL", variant.name).replace("FILE", str(file))
    text = text.replace("LINK", f"ldr x1, ={plain.name}; str x1, [x0, {last}]" if plain else "nop")
    subprocess.run([ASSEMBLER, "-o", "main.o"], input=text.encode(), cwd=folder, check=True)
    parts = {f"{one.name}.o": one for one in (variant, plain) if one}
    for name, one in parts.items():
        (folder / name).write_bytes(_object_code(one))
    subprocess.run([LINKER, "main.o", *parts, "-o", "kernel"], cwd=folder, check=True)
    return folder / "kernel"


@functools.cache
def _object_code(variant):
    return jit.object_code(variant.functions[:-1], variant.target)
