"""A collective's parts as the client describes them, and the batches that it makes of them."""

import pickle
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from startile.runtime.cluster import versions
from startile.runtime.cluster.batch import Batch, BatchBuilder, PendingBatch, Region, bundled
from startile.runtime.cluster.program import Buffer, Program
from startile.runtime.cluster.replica_map import State
from startile.runtime.cluster.replica_maps import ReplicaMaps
from startile.runtime.cluster.run_spec import Function
from startile.runtime.cluster.versions import Holding, Load
from startile.runtime.cluster.worker_state import RemoteDevice
from startile.runtime.tasks.job import Job

Outputs = list[tuple[Region, Holding]]


class Part(NamedTuple):
    device: RemoteDevice
    functions: Sequence[Function]
    """The first is called on the worker, with a `PartRun`. That has the others."""
    args: Any
    buffers: list[Buffer]
    reads: dict[Region, int]
    """The regions whose values it starts from, each with the index of its buffer."""
    writes: dict[Region, int]
    """Likewise, those that it gives new values. No two parts' may overlap."""
    pins: frozenset[str] = frozenset()
    """The `on=` that any worker must match to take it over."""


def bind(
    parts: Sequence[Part], builder: BatchBuilder, reader: Job
) -> Iterator[tuple[PendingBatch, Outputs]]:
    """Bind each part to the current versions. No replica map changes until `commit`."""
    made = [_bind(part, builder, reader) for part in parts]
    origin = tuple([pending.batch for pending, _ in made])
    for rank, (pending, outputs) in enumerate(made):
        for _, holding in outputs:
            holding.version.origin, holding.version.rank = origin, rank
            holding.sealed_at = pending.batch.number
        yield pending, outputs


def commit(outputs: Sequence[Outputs], replica_maps: ReplicaMaps) -> None:
    for of_part in outputs:
        for (replica_map, box), holding in of_part:
            replica_map.set(box, State(holding))
            replica_maps.note_write(replica_map.root)


def _bind(part: Part, builder: BatchBuilder, reader: Job) -> tuple[PendingBatch, Outputs]:
    ws, loads, places = part.device.ws, [], []
    for (replica_map, box), buffer in part.reads.items():
        replica_map.check_snapshots(box, reader)
        for piece, state in replica_map.pieces(box):
            assert state.holding is not None
            loads.append(Load(state.holding, piece, builder.replica(ws, replica_map, piece, state)))
            places.append((buffer, piece, state.holding.version.number))
    outputs = [(region, region[0].version(region[1]).hold(ws)) for region in part.writes]
    bundles, bundle_bytes, is_inline = bundled(outputs, loads, ws)
    program = Program(
        part.buffers, places, [], [], [],
        [[(part.writes[r], r[1], x.version.number) for r, x in bundle] for bundle in bundles],
        part.args,
    )  # fmt: skip
    batch = Batch(
        builder.next_number(), part.device, 0.0, (),
        versions.of_bytes(pickle.dumps(program, protocol=5)),
        [[(part.device.kind, None, function)] for function in part.functions],
        [(load.holding.version, load.box) for load in loads],
        [[weakref.ref(holding.version) for _, holding in bundle] for bundle in bundles],
        bundle_bytes, is_inline, part.pins,
    )  # fmt: skip
    return PendingBatch(batch, [], loads, [], {}, 0.0), outputs
