"""The trace: what ran where and when, and what each alternative was predicted to cost."""

from startile.runtime.trace.records import (
    AcquireRecord,
    Candidate,
    RecoveryRecord,
    RegionRecord,
    TaskRecord,
    TransferRecord,
)
from startile.runtime.trace.summary import Summary
from startile.runtime.trace.trace import Trace

__all__ = [
    "AcquireRecord",
    "Candidate",
    "RecoveryRecord",
    "RegionRecord",
    "Summary",
    "TaskRecord",
    "Trace",
    "TransferRecord",
]
