"""The tasks that some code submits on a few arrays, recorded once to run on others like them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, cast

import numpy as np

from startile.runtime.data.resident import GpuArray, Phantom, library_of, phantom_at
from startile.runtime.devices import Device
from startile.runtime.devices.cuda import Cuda, device_holding, refuse_capture
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.graphs.arguments import placeholder, with_axes
from startile.runtime.graphs.compiled import NO_PARAMETERS, CompiledGraph
from startile.runtime.graphs.frames import NotCompilable
from startile.runtime.graphs.gpu_lowering import GpuLowering
from startile.runtime.graphs.graph import TaskGraph, graph_of
from startile.runtime.graphs.parameters import Parameters, Values
from startile.runtime.graphs.run import GraphRun, Team
from startile.runtime.handle import Handle, whole_handle
from startile.runtime.runtime import Runtime, state_of
from startile.runtime.scheduler.policies import Dmdas
from startile.runtime.state import RuntimeState
from startile.runtime.submission import Request, make_job
from startile.runtime.tasks.codelet import Codelet
from startile.runtime.tasks.job import TaskJob

_BYTES = np.dtype(np.uint8)
_BYTES_PER_TASK = 12_000
"""About what a task of ten operands takes in the graph, its frame, its tables and the trace."""


def can_record_calls(runtime: Runtime) -> bool:
    """Whether the executor may run calls on this runtime, without asking its policy.

    It needs one memory, the wall clock, and workers that any thread can stand in for. Every policy
    but the default must see each task.
    """
    state = state_of(runtime)
    is_local = isinstance(state.engine, ThreadEngine) and not state.moves_data
    is_plain = all(type(device) is Device for device in runtime.devices)
    return is_local and is_plain and type(state.settings.policy) is Dmdas


def gpu_for_calls(runtime: Runtime, arrays: Iterable[Any]) -> Cuda | None:
    """The GPU on which the executor may launch a call, if all these arrays are one library's there.
    As for `can_record_calls`, it needs the wall clock and the default policy."""
    state, (first, *others) = state_of(runtime), arrays
    is_local = isinstance(state.engine, ThreadEngine) and type(state.settings.policy) is Dmdas
    if not (is_local and isinstance(first, GpuArray) and library_of(first.owner)):
        return None
    is_together = all(isinstance(x, GpuArray) and x.library is first.library for x in others)
    return device_holding(first, runtime.devices) if is_together else None


def record_call(
    runtime: Runtime,
    arrays: Sequence[np.ndarray],
    submit_all: Callable[[list[Handle], Callable[..., Any]], None],
) -> TaskGraph:
    """The graph of what `submit_all` does with handles on the arrays and a stand-in for `submit`.

    It may slice and transpose the handles, and make temporaries. No array may be empty. The arrays
    get the graph's first slots.
    """
    jobs: list[TaskJob] = []
    state, ids = state_of(runtime), count()

    def submit(codelet: Codelet, *handles: Any, **how: Any) -> None:
        jobs.append(job := make_job(state, ids, *Request(codelet, handles, **how)))
        job.label = None  # Each run has its own.

    roots = [placeholder(slot, array) for slot, array in enumerate(arrays)]
    submit_all([whole_handle(runtime, state, root) for root in roots], submit)
    return with_axes(*graph_of(jobs, lambda root: root.owned, roots), arrays)


class RecordedCall:
    """A graph from `record_call`, compiled. It holds no array, and no reference to its runtime."""

    __slots__ = ("_codelets", "_compiled", "nbytes", "parameters")

    def __init__(
        self,
        runtime: Runtime,
        graph: TaskGraph,
        parameters: Parameters = NO_PARAMETERS,
        gpu: Cuda | None = None,
        arrays: Sequence[np.ndarray] = (),
    ) -> None:
        """With a `gpu`, all the tasks run there, on arrays like these: `Phantom`s that are aligned
        as they are, and compact tables on the host."""
        options = {task.signature.options for task in graph.tasks}
        devices = {option.device for choices in options for option in choices}
        codelets = {task.signature.codelet for task in graph.tasks}
        self._codelets = [(codelet, codelet.implementations) for codelet in codelets]
        """Each with the implementations that it must still have for the graph to be of use."""
        self.nbytes, self.parameters = _BYTES_PER_TASK * len(graph.tasks), parameters
        self._compiled: CompiledGraph | None = None
        """None if the policy has a choice to make, or the executor cannot call some task."""
        has_no_choice = len(devices) == 1 and all(len(choices) == 1 for choices in options)
        if graph.tasks and (gpu is not None or has_no_choice):
            engine = state_of(runtime).engine
            assert isinstance(engine, ThreadEngine)
            with suppress(NotCompilable):
                device = gpu or devices.pop()
                self._compiled = CompiledGraph(graph, engine, device, None, parameters, arrays)

    def run(
        self,
        runtime: Runtime,
        arrays: Sequence[np.ndarray],
        values: Values = (),
        label: str | None = None,
        team: Team | None = None,
        beside: GpuArray | None = None,
        addresses: Sequence[int] = (),
    ) -> bool:
        """Run the tasks and wait for them, or return False if they must be submitted instead. On a
        GPU they are only put on the stream of `beside`, whose library allocates their temporaries.
        There the `Phantom`s among the arrays are taken to lie at `addresses`.

        The arrays have the recorded dtypes and shapes, but for the parameters, which have these
        `values`. Nothing else may refer to the arrays that the tasks write.
        """
        if (compiled := self._compiled) is None:
            return False
        compiled.engine.check_usable()
        state = state_of(runtime)
        if state.recordings and state.recording():
            return False
        for codelet, implementations in self._codelets:
            if codelet.implementations is not implementations:
                return False
        on_gpu: tuple[int, ...] = ()
        if beside is not None:
            lowering, stream = cast(GpuLowering, compiled.lowering), beside.stream
            if state.on_gpus and _are_registered(state, arrays, addresses):
                return False  # The core must order the call with the tasks that may use them.
            if (nbytes := lowering.arena_bytes) > (compiled.device.memory_bytes or 0):
                return False
            if lowering.uploads:
                reason = "dropout, alibi, page_table and block masks come from the host"
                refuse_capture(cast(Cuda, compiled.device), stream, reason)
            arena = beside.new((nbytes,), _BYTES) if nbytes else beside
            on_gpu = stream or 0, *addresses, arena.address
        run = GraphRun(compiled, label or state.label(), values)
        if not run.execute(arrays, team, on_gpu):
            return False
        if run.failure is not None:
            raise run.failure.exception()
        return True


def _are_registered(
    state: RuntimeState, arrays: Sequence[np.ndarray], addresses: Sequence[int]
) -> bool:
    pairs = zip([x for x in arrays if isinstance(x, Phantom)], addresses, strict=True)
    return any(
        state.registrations.touch(phantom_at(at, x.shape, x.dtype, x.strides)) for x, at in pairs
    )
