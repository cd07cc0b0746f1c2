"""Compiling generated functions to machine code, caching that on disk, and loading it."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding as llvm

from startile.kernels.cache import cached, source_version
from startile.kernels.codegen import ndarrays
from startile.kernels.codegen.control import Function, define
from startile.kernels.codegen.target import Target

T = TypeVar("T")

_loaded: dict[Hashable, Any] = {}
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child could never finish another thread's compile.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


class Library:
    """Machine code in this process. Its addresses are valid while the object lives."""

    def __init__(
        self, functions: Sequence[Function], key: object, on: Target, cache: Path | None
    ) -> None:
        """Load the functions from the folder `cache`, or compile them and store them there.

        `repr(key)` must hold all that their code depends on, outside this package.
        """
        ndarrays.check_layout()
        key = key, on, source_version("codegen"), llvm.llvm_version_info, ndarrays.FIELDS
        code = cached(cache, functions[0].name, key, partial(object_code, functions, on))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(on))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


def load_once(key: Hashable, load: Callable[[], T]) -> T:
    """What `load` returned the first time for this key. LLVM serves one thread at a time."""
    with _loading:
        if key not in _loaded:
            _loaded[key] = load()
        found: T = _loaded[key]
        return found


def assembly(functions: Sequence[Function], on: Target) -> str:
    """The functions as text, for any target that LLVM knows."""
    return str(_machine(on).emit_assembly(_optimise(functions, on)))


def object_code(functions: Sequence[Function], on: Target) -> bytes:
    return bytes(_machine(on).emit_object(_optimise(functions, on)))


def _optimise(functions: Sequence[Function], on: Target) -> Any:
    machine = _machine(on)
    module = llvm.parse_assembly(define(functions, on))
    module.data_layout = str(machine.target_data)
    module.verify()
    # The generators vectorise and unroll for themselves. LLVM's attempts only add compile time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )
