"""Attention as tasks: `options` checks a call, `pieces` and `plan` cut it into tiles, and `graph`
submits the codelets of `declarations` for them."""

from startile.codelets.declarations import flash, merge, pv, qk, softmax

__all__ = ["flash", "merge", "pv", "qk", "softmax"]
