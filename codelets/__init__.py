"""Attention as tasks. A call passes through these parts in order:

- `options/` checks the arguments, and turns them into one `Options`.
- `workers` sums up the runtime's workers, and `tiling/` cuts the call into tiles for them.
- `operands` finds each tile's views, and `forward` and `backward` submit its tasks.
- `declarations` lists the codelets. A `contract` checks each task before its kernel runs.
- `cuda/` and `photonic/` implement the codelets on those devices.

`merging`, `matmul` and `copying` submit the tasks of the operations around attention.
"""

from startile.codelets.declarations import decode, flash, merge, pv, qk, softmax

__all__ = ["decode", "flash", "merge", "pv", "qk", "softmax"]
