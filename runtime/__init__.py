"""The task-graph runtime. It knows nothing of attention.

    submit -> graph -> policy -> engine -> device
                |       ^   ^       |
             handles models memory  +-> trace, models

`runtime.py` is what users call, `scheduler/core.py` the scheduler, and `engines/` what drives it.
"""

from startile.runtime.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    ClusterError,
    Declined,
    Disabled,
    FileError,
    StartileError,
    StartileWarning,
    StateError,
    TaskError,
    UnsupportedError,
)
from startile.runtime.base.footprint import Bucket
from startile.runtime.base.modes import Reduce
from startile.runtime.base.report import Report
from startile.runtime.base.work import Work
from startile.runtime.captured import CapturedGraph
from startile.runtime.current import block_of, get_runtime
from startile.runtime.devices import Device, Link
from startile.runtime.devices.cuda import Cuda
from startile.runtime.devices.photonic.device import Photonic
from startile.runtime.handle import Handle
from startile.runtime.queries import (
    check_readable,
    check_usable,
    incomplete_rows,
    is_capturing,
    is_on_gpu,
    is_owned,
    kernel_cache_of,
    label_of,
    moves_data,
    policy_of,
    recording_of,
    settle,
    spent,
    weights_of,
)
from startile.runtime.runtime import Runtime
from startile.runtime.task import Task
from startile.runtime.tasks.codelet import Codelet, codelet
from startile.runtime.tracing import Trace

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Bucket",
    "CapturedGraph",
    "ClusterError",
    "Codelet",
    "Cuda",
    "Declined",
    "Device",
    "Disabled",
    "FileError",
    "Handle",
    "Link",
    "Photonic",
    "Reduce",
    "Report",
    "Runtime",
    "StartileError",
    "StartileWarning",
    "StateError",
    "Task",
    "TaskError",
    "Trace",
    "UnsupportedError",
    "Work",
    "block_of",
    "check_readable",
    "check_usable",
    "codelet",
    "get_runtime",
    "incomplete_rows",
    "is_capturing",
    "is_on_gpu",
    "is_owned",
    "kernel_cache_of",
    "label_of",
    "moves_data",
    "policy_of",
    "recording_of",
    "settle",
    "spent",
    "weights_of",
]
