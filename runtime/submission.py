"""From the arguments of `submit` to jobs. Every mistake is raised before any job is handed over."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from startile.runtime import reads
from startile.runtime.arguments import check_hints, check_reasons, copy_args
from startile.runtime.base.checks import shown
from startile.runtime.base.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.runtime.base.modes import READ, Mode
from startile.runtime.data.root import View
from startile.runtime.devices import Device
from startile.runtime.handle import Handle, handle_list, lease_of, use
from startile.runtime.memory.needs import Needs
from startile.runtime.recording import Recording
from startile.runtime.state import RuntimeState, labels
from startile.runtime.task import Task, jobs_of
from startile.runtime.tasks import builtin
from startile.runtime.tasks.codelet import Codelet
from startile.runtime.tasks.context import task_context
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import SpecList


class Request(NamedTuple):
    codelet: Codelet
    handles: tuple[Any, ...]
    args: Mapping[str, Any] | None = None
    priority: int = 0
    on: str | None = None
    group: Hashable = None
    tag: str | None = None
    why_not: Mapping[Device, str] | None = None
    after: Sequence[Task] | None = None


def make_job(
    state: RuntimeState,
    ids: Iterator[int],
    codelet: Codelet,
    handles: tuple[Any, ...],
    args: Mapping[str, Any] | None,
    priority: int,
    on: str | None,
    group: Hashable,
    tag: str | None,
    why_not: Mapping[Device, str] | None,
    after: Sequence[Task] | None,
) -> TaskJob:
    """Takes the fields of a `Request`, which would cost more to make than to pass."""
    views, specs = [], []
    for handle, mode in zip(handles, codelet.modes):  # noqa: B905, since the keyword is slow.
        if type(handle) is Handle:
            views.append(view := use(handle, state, mode))
            specs.append(view.spec)
        else:
            listed = [use(item, state, mode) for item in handle_list(handle)]
            views += listed
            specs.append(SpecList([view.spec for view in listed]))  # type: ignore[arg-type]

    if args is not None:
        args = copy_args(args)
    if type(priority) is not int or on is not None or group is not None or tag is not None:
        priority = check_hints(priority, on, group, tag)
    signatures = state.engine.signatures
    signature, needs = signatures.get(codelet, specs, args, on), None
    if (topology := state.topology) is not None:
        needs = Needs.of(views, signature.modes, topology)
        if needs and (misfits := needs.misfits(topology)):
            signature = signatures.get(codelet, specs, args, on, misfits)
    if why_not is not None:
        signature = signatures.explained(signature, check_reasons(why_not))
    earlier = () if after is None else jobs_of(after, state.recording() or state.engine)
    if state.is_watched:
        for view, mode in zip(views, signature.modes, strict=True):
            if mode.writes:
                view.note_write()
    job = TaskJob(
        next(ids), views, signature.modes, labels.get().get(state), state.engine.now(),
        signature, args, priority, group, tag,
    )  # fmt: skip
    job.needs, job.context, job.after = needs, task_context(), earlier
    return job


def submit_or_record(state: RuntimeState, request: Request, own: Callable[..., Handle]) -> Task:
    """For a task that reduces, and so brings others with it, or that may be captured.

    `own(shape, dtype, initial)` makes a handle of runtime-owned data.
    """
    folds: list[Request] = []

    def part_of(total: Handle, mode: Mode) -> Handle:
        assert mode.reduction is not None
        use(total, state, mode)
        identity = builtin.identity_for(mode.reduction, total.dtype)
        part = own(total.shape, total.dtype, identity)
        folds.append(Request(builtin.folding(mode), (part, total), priority=request.priority))
        return part

    handles = list(request.handles)
    for i, mode in enumerate(request.codelet.modes):
        if mode.reduction is not None and type(handles[i]) is Handle:
            handles[i] = part_of(handles[i], mode)
        elif mode.reduction is not None:
            handles[i] = [part_of(total, mode) for total in handle_list(handles[i])]

    recording, engine = state.recording(), state.engine
    if recording is not None and request.codelet.returns:
        raise UnsupportedError(
            f"{request.codelet.name} returns a value, which a captured graph would lose: "
            "write it into a handle"
        )
    requests = [request._replace(handles=tuple(handles)), *folds]
    ids = engine.ids if recording is None else itertools.repeat(0)
    jobs = [make_job(state, ids, *one) for one in requests]
    accesses = [access for job in jobs for access in reads.accesses_of(job)]
    if recording is not None:
        recording.accesses += accesses
        for job, one in zip(jobs, requests, strict=True):
            lists = [[x] if type(x) is Handle else handle_list(x) for x in one.handles]
            recording.add(job, map(lease_of, itertools.chain(*lists)))
        return Task(jobs[0], recording, tuple(jobs[1:]))
    reads.check(accesses)
    for job in jobs:
        engine.submit(job)
    reads.note_writes(accesses)
    return Task(jobs[0], engine, tuple(jobs[1:]))


def flag_of(state: RuntimeState, recording: Recording, until: Any) -> View:
    """The view of the handle that ends a captured graph's repeats."""
    if not isinstance(until, Handle):
        raise ArgumentTypeError(f"until must be a handle, not {shown(until)}")
    view = use(until, state, READ)
    if view.layout.size != 1 or until.dtype.kind not in "biuf" or until.dtype.itemsize > 8:
        raise ArgumentError(f"until must hold one bool, integer or float, not be {until!r}")
    if not any(map(view.overlaps, recording.written.get(view.root, ()))):
        raise ArgumentError(f"until is {until!r}, which no task of the graph writes")
    return view
