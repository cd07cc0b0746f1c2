"""A task's run spec: its implementations, args and context, pickled when it is submitted."""

import hashlib
import importlib
import sys
from typing import Any, NamedTuple

import cloudpickle

from startile.runtime.base.errors import ArgumentTypeError
from startile.runtime.base.footprint import PLAIN
from startile.runtime.cluster import versions
from startile.runtime.cluster.context import ContextPickler
from startile.runtime.cluster.program import Code, Slot
from startile.runtime.cluster.versions import Holding, Load, Replica
from startile.runtime.cluster.worker_state import WorkerState
from startile.runtime.tasks.codelet import Codelet, Implementation
from startile.runtime.tasks.failure import describe
from startile.runtime.tasks.job import TaskJob
from startile.runtime.tasks.signature import Signature

_CACHED_CODELETS = 1024


class Function(NamedTuple):
    """A pickled implementation, which is sent to each worker once."""

    digest: bytes
    compiles: bool
    reports: bool
    pickle: Holding
    replicas: dict[WorkerState, Replica] | None
    """None if it is to be used once, and so is best sent inside its Dask task."""

    @classmethod
    def of(
        cls, data: bytes, is_reused: bool, compiles: bool = False, reports: bool = False
    ) -> "Function":
        digest = hashlib.blake2b(data, digest_size=16).digest()
        return cls(digest, compiles, reports, versions.of_bytes(data), {} if is_reused else None)

    def load(self, ws: WorkerState) -> Load:
        box = self.pickle.version.box
        if self.replicas is None:
            return Load(self.pickle, box)
        return Load(self.pickle, box, self.replicas.setdefault(ws, Replica(box, ws)))

    def code(self, slot: Slot) -> Code:
        return Code(self.digest, self.compiles, self.reports, slot)


Functions = dict[Implementation, Function | str]
"""Each implementation's pickle, or the reason why it has none."""


class RunSpec(NamedTuple):
    functions: Functions
    args: dict[str, Any] | bytes | None
    """Pickled, unless every value is a plain number, flag or string."""
    context: bytes


class RunSpecs:
    """Makes run specs. A function is pickled with the globals that it uses, and again after each
    wait, so that what a notebook changes in between takes effect."""

    def __init__(self) -> None:
        self._functions: dict[tuple[Implementation, ...], Functions] = {}
        self._earlier = self._functions.copy()
        self.contexts = ContextPickler()

    def pack(self, job: TaskJob) -> None:
        assert job.context is not None
        functions, context = self.functions_of(job.signature), self.contexts.dumps(job.context)
        job.run_spec = RunSpec(functions, packed_args(job.args), context)

    def functions_of(self, signature: Signature) -> Functions:
        codelet = signature.codelet
        functions = self._functions.get(codelet.implementations) or self._pickle(codelet)
        for option in signature.options if len(functions) > 1 else signature.options[:1]:
            if isinstance(reason := functions[option.implementation], str):
                raise ArgumentTypeError(f"{codelet.name} cannot be sent to a cluster: {reason}")
        return functions

    def refresh(self) -> None:
        """Pickle each function and context again when it is next used."""
        self.contexts.forget()
        if self._functions:
            self._earlier, self._functions = self._functions, {}

    def _pickle(self, codelet: Codelet) -> Functions:
        if len(self._functions) >= _CACHED_CODELETS:
            self.refresh()
        earlier = self._earlier.get(codelet.implementations, {})
        functions = {one: _function(one, earlier.get(one)) for one in codelet.implementations}
        self._functions[codelet.implementations] = functions
        return functions


def _function(implementation: Implementation, earlier: Function | str | None) -> Function | str:
    try:
        data = cloudpickle.dumps(implementation.function)
    except Exception as error:
        if (reference := _Reference.to(implementation)) is None:
            return f"{describe(error)}. Define it in a module that the workers can import"
        data = cloudpickle.dumps(reference)
    function = Function.of(data, True, implementation.compiles, implementation.reports)
    if isinstance(earlier, Function) and earlier.digest == function.digest:  # Workers may have it.
        return earlier
    return function


class _Reference(NamedTuple):
    """Stands for an implementation that cannot be pickled, by naming its codelet in a module."""

    module: str
    codelet: str
    place: int

    @classmethod
    def to(cls, implementation: Implementation) -> "_Reference | None":
        module = getattr(implementation.function, "__module__", None) or "__main__"
        names = {} if module == "__main__" else getattr(sys.modules.get(module), "__dict__", {})
        for name, value in names.items():
            if isinstance(value, Codelet) and implementation in value.implementations:
                return cls(module, name, value.implementations.index(implementation))
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (*self,)


def _look_up(module: str, codelet: str, place: int) -> Any:
    return getattr(importlib.import_module(module), codelet).implementations[place].function


def packed_args(args: dict[str, Any] | None) -> dict[str, Any] | bytes | None:
    if not args or PLAIN.issuperset(map(type, args.values())):
        return args
    try:
        return bytes(cloudpickle.dumps(args))
    except Exception as error:
        raise ArgumentTypeError(f"args cannot be sent to a cluster: {describe(error)}") from None
