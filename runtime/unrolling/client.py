"""The client's side of an unrolled call."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from msgspec.structs import replace

from startile.runtime import reads
from startile.runtime.base.modes import READ, Mode
from startile.runtime.cluster.collective import Answer, collective
from startile.runtime.cluster.engine import ClusterEngine
from startile.runtime.cluster.parts import Part
from startile.runtime.cluster.program import PartFailed
from startile.runtime.cluster.run_spec import Function
from startile.runtime.data import boxes
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import View
from startile.runtime.devices import HOST, NETWORK
from startile.runtime.graphs.log import take_ids
from startile.runtime.graphs.replay import AFTER, BEFORE
from startile.runtime.handle import Handle, use
from startile.runtime.runtime import Runtime, state_of
from startile.runtime.trace import TaskRecord, TransferRecord
from startile.runtime.trace.records import UNROLLED
from startile.runtime.trace.replays import Reported
from startile.runtime.unrolling import pickling
from startile.runtime.unrolling.site import SiteSettings, Unroller

_FIRST_ROOT_ID, _ROOTS_EACH = 1 << 40, 1 << 24
"""A worker numbers its own roots apart from the client's."""


class Share(NamedTuple):
    """One worker's part in a call. Its rank is its place among the shares."""

    host: str
    uses: Sequence[tuple[Handle, Mode]]
    """The pieces of data that it keeps. No two shares may write the same element."""
    args: Any


def unroll(runtime: Runtime, function: Callable[..., None], shares: Sequence[Share]) -> bool:
    """Call `function(site, share.args)` on each share's worker, and wait for all of them.

    Returns False, with nothing changed, if the client must submit the tasks after all: a share
    does not fit its worker, some input is spoiled, or a task fails.
    """
    state = state_of(runtime)
    assert state.cluster is not None
    state.check_may_wait()
    engine, label = state.cluster, state.label()
    views = [[(use(handle, state, mode), mode) for handle, mode in x.uses] for x in shares]
    written = [view for own in views for view, mode in own if mode.writes]
    roots = {view.root: BEFORE for own in views for view, _ in own}
    roots |= {view.root: AFTER for view in written}
    wholes = [View(root, Layout.whole(root.shape), root.array) for root in roots]
    with collective(engine, wholes, [*roots.values()], label) as turn:
        parts: list[Part | None] = []
        engine.atomically(lambda: parts.extend(_parts(engine, function, shares, views, label)))
        if turn.has_spoiled_data or None in parts:
            return False
        for view in written if state.is_watched else ():
            view.note_write()
        try:
            answers = turn.run([*filter(None, parts)])
        except PartFailed:
            return False
        reads.note_writes([reads.Access(view, None, True) for view in written])
        engine.atomically(partial(_report, engine, answers))
    return True


def _parts(
    engine: ClusterEngine,
    function: Callable[..., None],
    shares: Sequence[Share],
    views: Sequence[Sequence[tuple[View, Mode]]],
    label: str | None,
) -> list[Part | None]:
    """None stands for a share that cannot be a part. No other thread may be in the core."""
    replica_maps, cpus = engine.placement.replica_maps, {x.node: x for x in engine.present}

    def framing_of(view: View) -> pickling.Framing:
        replica_map, root = replica_maps.get(view), view.root
        return pickling.Framing(root.identity, root.dtype, replica_map.frame, replica_map.whole)

    code = Function.of(
        pickle.dumps(Unroller(pickling.dumps(function, framing_of))), is_reused=False
    )

    def part(share: Share, own: Sequence[tuple[View, Mode]]) -> Part | None:
        if (cpu := cpus.get(share.host)) is None:
            return None
        first_root_id = _FIRST_ROOT_ID + _ROOTS_EACH * next(engine.root_ids)
        settings = SiteSettings(share.args, label, first_root_id, engine.recorder.most_wanted)
        made = Part(cpu, [code], settings, [], {}, {})
        for view, mode in own:
            replica_map = replica_maps.get(view)
            region = replica_map, (box := replica_map.box_of(view.layout))
            if mode.writes and boxes.volume(box) > view.layout.size:  # Another's may overlap it.
                return None
            if view.layout.size and (mode is not READ or region not in made.reads):
                if mode.reads:
                    made.reads[region] = len(made.buffers)
                if mode.writes:
                    made.writes[region] = len(made.buffers)
                made.buffers.append(replica_map.buffer(box, mode.writes))
        nbytes = sum([buffer.nbytes for buffer in made.buffers])
        return made if nbytes <= cpu.ws.capacity_bytes else None

    return [*map(part, shares, views)]


def _report(engine: ClusterEngine, answers: Sequence[Answer]) -> None:
    """Add to the totals now. The records, which are many, are unpickled only if they are read."""
    recorder, now = engine.recorder, perf_counter()
    for answer, ws in answers:
        shift = answer.epoch - ws.clock_offset
        threads = {x.name.removeprefix(f"{ws.name}/"): x for d in ws.devices for x in d.threads}
        for (label, codelet, worker, _), total in answer.totals.items():
            times = total.first_start + shift, total.last_end + shift
            given = total.tasks, total.busy, total.joules, *times, total.peak_bytes or 0
            recorder.add_total(label, codelet, threads[worker], *given)
        if answer.tasks:
            first_id = take_ids(engine.ids, answer.tasks)
            records = partial(_records, answer.records, first_id, shift - recorder.epoch, ws.name)
            recorder.add_together(Reported(records), answer.tasks)
        for (rank, root), nbytes in answer.received.items():
            source = NETWORK if rank is None else answers[rank].ws.name
            predicted = ws.link_from(None).seconds(nbytes)
            route = root, source, ws.name, nbytes
            record = TransferRecord(*route, "exchange", None, now, now, predicted, timing="none")
            recorder.add_record(record)


def _records(pickled: bytes, first_id: int, shift: float, host: str) -> list[TaskRecord]:
    """A worker's records, with the client's ids, clock and names."""

    def moved(task: TaskRecord) -> TaskRecord:
        nodes = [
            x.node and (host if x.node == HOST else f"{host}/{x.node}") for x in task.candidates
        ]
        return replace(
            task,
            id=first_id + task.id,
            dependencies=tuple([first_id + id for id in task.dependencies if id >= 0]),
            worker=task.worker and f"{host}/{task.worker}",
            candidates=tuple(
                [replace(x, node=n) for x, n in zip(task.candidates, nodes, strict=True)]
            ),
            reason=f"{UNROLLED}{task.reason}",
            **{
                name: getattr(task, name) + shift for name in ("submitted", "ready", "start", "end")
            },
        )

    return sorted(map(moved, pickle.loads(pickled)), key=lambda task: task.end)
