"""Wiring a core to its models, memory, trace and engine."""

from time import perf_counter

from startile.runtime.devices.cores import physical_cores, usable_cores
from startile.runtime.devices.device import description
from startile.runtime.engines.binding import Binding
from startile.runtime.engines.blas import BlasLimit
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.settings import Settings
from startile.runtime.engines.threads import ThreadEngine
from startile.runtime.engines.virtual import VirtualEngine
from startile.runtime.memory.disk import SpillFile
from startile.runtime.memory.nodes import Topology
from startile.runtime.models import Models
from startile.runtime.scheduler.budget import Budget
from startile.runtime.scheduler.core import Core
from startile.runtime.scheduler.placement import ImmediatePlacement
from startile.runtime.scheduler.policies import settings_of
from startile.runtime.tasks.signature import Signatures
from startile.runtime.trace.contents import Run
from startile.runtime.trace.recorder import Recorder


def new_recorder(settings: Settings, topology: Topology | None = None) -> Recorder:
    run = Run(
        "virtual" if settings.virtual else "wall",
        type(settings.policy).__name__.lower(),
        settings_of(settings.policy),
        tuple(map(description, settings.devices)),
        settings.limit_bytes,
        settings.overhead_seconds,
    )
    epoch = 0.0 if settings.virtual else perf_counter()
    return Recorder(run, settings.trace_limit, topology, epoch)


def observed_core(
    settings: Settings, models: Models, may_batch: bool = False
) -> tuple[Core, Recorder]:
    topology = None
    if settings.moves_data:
        links = {} if settings.described else models.links()
        topology = Topology(settings.devices, settings.limit_bytes, links)
    recorder = new_recorder(settings, topology)
    budget = Budget(settings.budget_bytes, settings.workers)
    placement = ImmediatePlacement(
        settings.devices, settings.policy, models, topology, settings.overhead_seconds,
        may_batch,
    )  # fmt: skip
    core = Core(placement, budget, settings.window, recorder.add, joins=True)
    return core, recorder


def local_engine(settings: Settings, core: Core, models: Models) -> Engine:
    cache = settings.home and settings.home / "kernels"
    spill = None if settings.spill_dir is None else SpillFile(settings.spill_dir)
    if settings.virtual:
        engine: Engine = VirtualEngine(core, cache, spill, settings.compute)
    else:
        cpu_workers = sum(device.workers for device in settings.devices if device.kind == "cpu")
        blas = BlasLimit(threads=max(1, usable_cores() // max(1, cpu_workers)))
        binding = Binding.of(settings.devices, physical_cores())
        engine = ThreadEngine(core, cache, spill, blas, binding)
    engine.signatures = Signatures(settings.devices, models, settings.described)
    core.bar = engine.signatures.bar
    return engine
