"""Routines: the tasks that some code submits on a few arrays, recorded once to run on any others
of the same shapes and dtypes.

All that submission works out is kept: signatures, views and dependencies. A run registers nothing,
so it is only for when no other work could conflict with it. Its jobs then go through the same core,
policy, models and trace as any others.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from startile.runtime.base.work import Work
from startile.runtime.data.root import Root
from startile.runtime.devices import Device
from startile.runtime.engines.guests import Team
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.handle import Handle
from startile.runtime.routines.parts import Part, bind
from startile.runtime.submission import Request, make_job
from startile.runtime.tasks.codelet import Codelet
from startile.runtime.tasks.dependencies import Graph
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import Signature

if TYPE_CHECKING:
    from startile.runtime.runtime import Runtime


class Step(NamedTuple):
    signature: Signature
    parts: Sequence[Part]
    args: dict[str, Any] | None
    tag: str | None
    group: str | None
    after: tuple[int, ...]
    """The places of the steps that it waits for."""
    temporaries: tuple[int, ...]
    """Their slots."""

    def stretched(
        self, arrays: Sequence[np.ndarray], axes: Mapping[int, int], length: int, *rooms: int
    ) -> tuple[Signature, list[Part]]:
        """For a task whose view of each slot in `axes` is `Part.stretched` on that axis. The caller
        vouches that it can still run, keeps its footprint, and has flops in proportion."""
        parts, work, growth = [*self.parts], self.signature.work, 1.0
        nbytes = work.bytes
        for n, part in enumerate(parts):
            if (axis := axes.get(part.slot)) is not None:
                parts[n], shape = part.stretched(axis, length, *rooms), part.where[1]
                each = math.prod(shape) // shape[axis] * arrays[part.slot].itemsize
                nbytes, growth = nbytes + each * (length - shape[axis]), length / shape[axis]
        return self.signature.costing(Work(float(round(work.flops * growth)), nbytes)), parts


@dataclass(slots=True, eq=False)
class Routine:
    """It holds no array, and no reference to its runtime."""

    steps: Sequence[Step]
    _roots: Sequence[tuple[tuple[int, ...], int, bool]]
    """For each slot, its root's identity less the id."""
    _temporaries: Sequence[Root]
    """Patterns, which each run copies."""
    _codelets: Sequence[tuple[Codelet, Any]]
    """Each with the implementations that it must still have for the routine to run."""

    @staticmethod
    def suits(runtime: "Runtime") -> bool:
        """Whether it has one memory, the wall clock, and only workers that any thread can be."""
        is_local = isinstance(runtime._engine, ThreadEngine) and not runtime._moves_data
        return is_local and all(type(device) is Device for device in runtime.devices)

    @classmethod
    def record(
        cls,
        runtime: "Runtime",
        arrays: Sequence[np.ndarray],
        submit_all: Callable[[list[Handle], Callable[..., Any]], None],
    ) -> "Routine":
        """Of what `submit_all` does with handles on the arrays and a stand-in for `submit`. It may
        slice and transpose them, and no array may be empty."""
        jobs: list[TaskJob] = []
        graph, places = Graph(), count()

        def submit(codelet: Codelet, *handles: Any, **how: Any) -> None:
            jobs.append(job := make_job(runtime, places, *Request(codelet, handles, **how)))
            graph.add(job)

        slots = {Root(n, x.shape, x.dtype, x): n for n, x in enumerate(arrays)}
        submit_all([*map(runtime._handle, slots)], submit)
        for job in jobs:
            for root in job.owned:
                slots.setdefault(root, len(slots))
        steps = [
            Step(
                job.signature, [Part.of(slots[view.root], view) for view in job.views],
                job.args, job.tag, None if job.group_key is None else str(job.group_key),
                job.dependencies, tuple([slots[root] for root in job.owned]),
            )
            for job in jobs
        ]  # fmt: skip
        patterns = [_copy(root, 0) for root in islice(slots, len(arrays), None)]
        # A run does not make its inputs read-only, which another implementation may rely on.
        is_plain = all(len(job.options) == 1 for job in jobs)
        codelets = {job.codelet: is_plain and job.codelet.implementations for job in jobs}
        return cls(steps, [root.identity[1:] for root in slots], patterns, [*codelets.items()])

    def with_steps(self, steps: Sequence[Step], arrays: Sequence[np.ndarray]) -> "Routine":
        """With its steps `stretched` for other arrays in the first slots."""
        roots = [(x.shape, x.itemsize, False) for x in arrays]
        roots += self._roots[len(roots) :]
        return Routine(steps, roots, self._temporaries, self._codelets)

    def run(
        self, runtime: "Runtime", arrays: list[Any], label: str | None, team: Team | None
    ) -> bool:
        """Run the tasks and wait for them, or return False if they must be submitted instead.
        Nothing else may refer to the arrays that they write."""
        engine: Any = runtime._engine
        engine.check_usable()
        if not engine.is_undisturbed() or (runtime._recordings and runtime._recording()):
            return False
        for codelet, implementations in self._codelets:
            if codelet.implementations is not implementations:
                return False

        ids = runtime._root_ids
        roots = [(next(ids), shape, size, owned) for shape, size, owned in self._roots]
        temporaries: list[Root] = []
        if self._temporaries:
            temporaries += map(_copy, self._temporaries, [root[0] for root in roots[len(arrays) :]])
        data, jobs = arrays + temporaries, []
        label, now = label or runtime._label(), engine.now()
        for signature, parts, args, tag, group, after, owned in self.steps:
            job = TaskJob(next(engine.ids), (), (), label, now, signature, args, 0, None, tag)
            jobs.append(job)
            job.bind = partial(bind, parts, data)
            job.regions = [(roots[slot],) + where for slot, where, _, _ in parts]  # noqa: RUF005
            if group is not None:
                job.group_key = f"{group} from task {jobs[0].id}"
            if after:
                job.dependencies = tuple([jobs[place].id for place in after])
            if owned:
                job.owned = tuple([data[slot] for slot in owned])
        engine.run_bound(jobs, temporaries, team)
        for job in jobs:
            if job.failure is not None:
                for failure in filter(None, [other.failure for other in jobs]):
                    failure.seen = True  # One error stands for the whole run.
                job.raise_failure()
        return True


def _copy(temporary: Root, id: int) -> Root:
    return Root(id, temporary.shape, temporary.dtype, initial=temporary.initial)
