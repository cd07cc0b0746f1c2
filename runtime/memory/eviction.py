"""Reserving memory for a job on a node, and evicting other copies to get it.

All of a job's copies are reserved together, or none is, so jobs cannot evict each other's inputs
for ever. Copies that no job holds are evicted least recently used first, after their modified parts
have been written to the home.
"""

import math
from collections.abc import Iterator

from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.devices.device import Device, holds_ndarrays
from startile.runtime.memory.coherence import Coherence
from startile.runtime.memory.directory import Copy, Directory
from startile.runtime.memory.needs import Need
from startile.runtime.memory.nodes import Node
from startile.runtime.memory.request import DataRequest

_WHOLE_SHARE = 4
"""A root this many times smaller than a node gets one whole copy there, while memory is free.
Its views then share one copy, of which only the parts in use are moved."""


def choose_copies(request: DataRequest) -> list[Copy] | None:
    """Choose an existing or new copy for each of the request's needs. Returns None if they do not
    fit beside the copies that other jobs hold."""
    node, needs = request.node, request.needs
    request.extra_bytes = needs.scratch_bytes(node)
    if request.writes_back:
        return [need.directory.home for need in needs.all]
    if node.device is None and node.capacity_bytes < math.inf:
        mapped = sum(n.directory.nbytes(n.box) for n in needs.all if n.directory.mapping)
        request.extra_bytes += min(mapped, int(node.capacity_bytes) - needs.least_bytes(node))
    for exact in (False, True):
        chosen: dict[tuple[Directory, Box], Copy] = {}
        copies = [_copy_for(need, node, exact, chosen) for need in needs.all]
        unpinned = sum([copy.nbytes for copy in _counted(copies) if not copy.users])
        if node.pinned_bytes + unpinned + request.extra_bytes <= node.capacity_bytes:
            return copies
    return None


def evict_for(request: DataRequest, copies: list[Copy], coherence: Coherence) -> bool:
    """Evict until `copies` fit on the node, and return True if they do now. Otherwise transfers
    must end first. If they will not fit even then, the request gets an error."""
    node, wanted = request.node, _counted(copies)
    new_bytes = request.extra_bytes + sum(
        [copy.nbytes for copy in wanted if copy not in node.copies]
    )
    excess = node.used_bytes + new_bytes - node.capacity_bytes
    if excess <= 0:
        return True
    victims = []
    for copy in _evictable(request, wanted):
        victims.append(copy)
        if (excess := excess - copy.nbytes) <= 0:
            break
    else:
        request.error = request.eviction_error
        return False
    for copy in victims:
        if not copy.transfers:
            _evict(copy, coherence, request.job)
    return node.used_bytes + new_bytes <= node.capacity_bytes


def allocate(request: DataRequest, copies: list[Copy], coherence: Coherence) -> bool:
    """Allocate the new copies on a device, evicting others while it is out of memory. That can
    happen before our count says so, since other programs use the memory and it fragments. Returns
    as `evict_for` does."""
    node, wanted = request.node, _counted(copies)
    if node.device is None or holds_ndarrays(node.device):
        return True
    new = [copy for copy in wanted if copy not in node.copies]
    while (error := _take_memory(request, node.device, new)) is not None:
        is_full = isinstance(error, MemoryError)
        victim = next(_evictable(request, wanted), None) if is_full else None
        if victim is None and not (is_full and node.pinned_bytes):
            request.error = request.eviction_error or error
        elif victim is not None and not victim.transfers:
            _evict(victim, coherence, request.job)
        if victim is None or victim in node.copies:
            return False
    return True


def _take_memory(request: DataRequest, device: Device, copies: list[Copy]) -> Exception | None:
    try:
        for copy in copies:
            copy.buffer()
        request.take_scratch(device)
    except Exception as error:
        for copy in copies:
            copy.free()
        return error.with_traceback(None)
    return None


def _evictable(request: DataRequest, wanted: dict[Copy, None]) -> Iterator[Copy]:
    for copy in request.node.copies:
        if (
            not copy.users
            and copy not in wanted
            and not (request.eviction_error and copy.modified())
        ):
            yield copy


def _evict(copy: Copy, coherence: Coherence, job: int) -> None:
    """Drop the copy if nothing in it is modified. Otherwise start writing those parts home."""
    modified = copy.modified()
    for box in modified:
        coherence.send(copy.directory.home, box, "evict", job)
    if not modified:
        coherence.forget(copy)
        vacate(copy)


def vacate(copy: Copy) -> None:
    del copy.node.copies[copy], copy.directory.copies[copy.node, copy.box]
    copy.node.used_bytes -= copy.nbytes
    copy.free()


def pin(request: DataRequest, copies: list[Copy]) -> None:
    node, request.copies = request.node, copies
    node.take(request.extra_bytes)
    node.pinned_bytes += request.extra_bytes
    for copy in _counted(copies):
        if copy not in node.copies:
            node.copies[copy] = None
            copy.directory.copies[node, copy.box] = copy
            node.take(copy.nbytes)
        node.pinned_bytes += 0 if copy.users else copy.nbytes
        copy.users += 1


def unpin(request: DataRequest) -> None:
    node, copies, request.copies = request.node, request.copies or [], None
    request.scratch = {}
    node.used_bytes -= request.extra_bytes
    node.pinned_bytes -= request.extra_bytes
    for copy in _counted(copies):
        copy.users -= 1
        node.pinned_bytes -= 0 if copy.users else copy.nbytes
        node.copies.move_to_end(copy)


def _counted(copies: list[Copy]) -> dict[Copy, None]:
    return {copy: None for copy in copies if copy is not copy.directory.home}


def _copy_for(
    need: Need, node: Node, exact: bool, chosen: dict[tuple[Directory, Box], Copy]
) -> Copy:
    directory, span = need.directory, need.span
    if directory.home.node is node:
        return directory.home
    if (directory, span) not in chosen:
        copy = None if exact else _enclosing(directory, span, node, chosen)
        copy = copy or directory.copies.get((node, span)) or Copy(directory, node, span)
        chosen[directory, span] = chosen.setdefault((directory, copy.box), copy)
    return chosen[directory, span]


def _enclosing(
    directory: Directory, span: Box, node: Node, chosen: dict[tuple[Directory, Box], Copy]
) -> Copy | None:
    """A copy on `node` that contains `span`, if there is one or the whole root is worth copying. A
    copy that already holds the span's first element is preferred."""
    ((_, state),) = directory.states.items(tuple([(low, low + 1) for low, _ in span]))
    holders = [c for c in state.valid if c.node is node and boxes.contains(c.box, span)]
    if holders:
        return min(holders, key=lambda copy: (copy.nbytes, copy.box))
    whole = directory.copies.get((node, directory.whole)) or chosen.get(
        (directory, directory.whole)
    )
    spare_bytes = min(node.capacity_bytes / _WHOLE_SHARE, node.capacity_bytes - node.used_bytes)
    if whole is None and directory.home.nbytes <= spare_bytes:
        return Copy(directory, node, directory.whole)
    return whole
