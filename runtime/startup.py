"""Starting the engine that a runtime's settings ask for, on this machine or on a cluster."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from startile.runtime.base import checks
from startile.runtime.engines.assembly import local_engine, new_recorder, observed_core
from startile.runtime.engines.engine import Engine
from startile.runtime.engines.settings import Settings
from startile.runtime.graphs import log
from startile.runtime.models import Models
from startile.runtime.tracing import Trace


def start_engine(
    settings: Settings, models: Models, trace_file: Any = None
) -> tuple[Engine, Trace]:
    if settings.cluster is None:
        core, recorder = observed_core(settings, models, may_batch=not settings.virtual)
        start: Callable[[], Engine] = partial(local_engine, settings, core, models)
    else:
        from startile.runtime.cluster.engine import ClusterEngine  # Dask is slow to import.

        recorder = new_recorder(settings)
        start = partial(ClusterEngine, settings, models, recorder)
    with ExitStack() as undo:
        if trace_file is not None:
            recorder.stream_to(checks.path("trace_file", trace_file))
            undo.callback(recorder.close)
        engine = start()
        undo.pop_all()
    engine.report = log.report
    engine.recorder, engine.models, recorder.catch_up = recorder, models, engine.catch_up
    if not settings.virtual:
        recorder.running = engine.running_tasks
    return engine, Trace(recorder)
