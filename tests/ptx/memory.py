"""The state spaces, and the instructions that use them. A stray or misaligned address raises."""

import numpy as np

from ptx.arithmetic import flushed
from ptx.block import THREADS, instruction
from ptx.parsing import SHARED_START, TYPES, PtxError

UNSET = 0xFF
"""Makes a NaN of every float."""


class Spaces:
    """As one warp group sees them. `memory` gives so many bytes of global memory at an address."""

    def __init__(self, memory, parameters, shared, local_bytes):
        self._local_bytes = local_bytes + -local_bytes % 16
        self.spans = {
            "global": memory,
            "param": _within(parameters),
            "shared": _within(shared, SHARED_START),
            "local": _within(np.full(THREADS * self._local_bytes, UNSET, np.uint8)),
        }
        self.copies = [[]]
        """The groups of those in flight, oldest first. The last has not been committed."""

    def read(self, space, addresses, nbytes, threads):
        data = np.zeros((THREADS, nbytes), np.uint8)
        if threads.any():
            rows, indices = self.locate(space, addresses, nbytes, threads)
            data[threads] = rows[indices]
        return data

    def write(self, space, addresses, data, threads):
        if threads.any():
            rows, indices = self.locate(space, addresses, data.shape[1], threads)
            rows[indices] = data[threads]

    def locate(self, space, addresses, nbytes, threads):
        """Some memory as rows of `nbytes`, and the row of each of the threads."""
        addresses = addresses[threads]
        if (addresses % nbytes).any():
            raise PtxError(f"a misaligned {space} address")
        if space == "local":
            if (addresses // self._local_bytes).any():
                raise PtxError("an address outside the thread's local memory")
            addresses = addresses + np.flatnonzero(threads) * self._local_bytes
        low, high = int(addresses.min()), int(addresses.max()) + nbytes
        return self.spans[space](low, high - low).reshape(-1, nbytes), (addresses - low) // nbytes


def _within(data, start=0):
    def span(address, nbytes):
        if not start <= address <= start + len(data) - nbytes:
            raise PtxError(f"the {nbytes} bytes at {address} are outside their state space")
        return data[address - start :][:nbytes]

    return span


def addresses(group, operand):
    base, offset = operand
    is_short = type(base) is not int and base.dtype.itemsize == 4
    return (group.read(base, "s32" if is_short else "s64") + offset).astype(np.int64)


@instruction(r"ld\.(param|global|shared|local)(?:\.nc)?(?:\.v([24]))?\.([bsuf]\d+)")
def _load(space, count, kind):
    nbytes = int(count or 1) * TYPES[kind].itemsize

    def run(group, result, address):
        data = group.spaces.read(space, addresses(group, address), nbytes, group.active)
        group.write(result, data.view(TYPES[kind])[:, slice(None) if count else 0])

    return run


@instruction(r"st\.(global|shared|local)(?:\.v[24])?\.([bsuf]\d+)")
def _store(space, kind):
    def run(group, address, source):
        data = group.read(source, kind).reshape(THREADS, -1).view(np.uint8)
        group.spaces.write(space, addresses(group, address), data, group.active)

    return run


@instruction(r"red\.global\.add\.(f32|f64)")
def _add(kind):
    def run(group, address, source):
        if (threads := group.active).any():
            values, at = group.read(source, kind)[threads], addresses(group, address)
            rows, indices = group.spaces.locate("global", at, values.itemsize, threads)
            values = flushed(values) if kind == "f32" else values
            np.add.at(rows.view(values.dtype)[:, 0], indices, values)

    return run


@instruction(r"cp\.async\.c[ag]\.shared\.global(?:\.L2::(?:64|128|256)B)?")
def _start_copy():
    """Nothing arrives before its wait. What the source's size leaves out becomes zeros."""

    def run(group, destination, source, nbytes, source_bytes=None):
        if getattr(source_bytes, "dtype", None) == np.dtype(bool):  # It says to ignore the source.
            sizes = np.where(group.read(source_bytes, "pred"), 0, nbytes)
        else:
            sizes = group.read(nbytes if source_bytes is None else source_bytes, "u32")
        spaces, threads, to = group.spaces, group.active, addresses(group, destination)
        if nbytes not in (4, 8, 16) or not np.isin(sizes[threads], (0, nbytes)).all():
            raise PtxError("only copies of all or none of 4, 8 or 16 bytes are known")
        data = spaces.read("global", addresses(group, source), nbytes, threads & (sizes > 0))
        spaces.write("shared", to, np.full_like(data, UNSET), threads)
        spaces.copies[-1].append((to, data, threads))

    return run


@instruction(r"cp\.async\.(commit_group|wait_group|wait_all)", is_collective=True)
def _order_copies(action):
    def run(group, pending=0):
        groups = group.spaces.copies
        if action != "wait_group":
            groups.append([])
        while action != "commit_group" and len(groups) > pending + 1:
            for copy in groups.pop(0):
                group.spaces.write("shared", *copy)

    return run
