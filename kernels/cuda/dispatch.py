"""Which kernel runs a task: one table, of which the first row that fits is taken.

A compute capability is written as in sm_80. A row fits only if the chip has the shared memory for
it. `benchmarks/cuda_tiles.py` times other tile sizes on a GPU, and prints the best as such rows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from startile.kernels.cuda.variant import PANEL_COLUMNS, WIDTH, Variant, shared_limit
from startile.kernels.expressions.program import Program
from startile.kernels.scoring import SCORE_OPERANDS

MAX_HEAD_SIZE = 256
MAX_INDEX = (1 << 31) - 1024
"""Of a task's rows, keys and slots. A block's step past the last still fits in 32 bits."""
LEAST_SCALE = 1e-30
"""That counts as positive. Less could be zero in float32."""
OLDEST, TENSOR_CORES, HOPPER = 60, 80, 90
"""The least capability for any kernel and for tensor cores, and the only one with wgmma."""

_ANY_SIZE = 1 << 62
_NODES_IN_A_CHANGE = 40
_WIDE_ROWS = 128
"""A task with fewer rows to a key head would leave half of a wide block idle."""


class Entry(NamedTuple):
    operation: str
    products: tuple[str, ...]
    least_capability: int
    most_size: int
    kernel: str
    keys: int = WIDTH
    warp_tiles: int = 1
    """With two, the entry is only for long tasks whose operands and options need no registers."""
    warp_groups: int = 1
    splits_weights: bool = True
    """Whether it has the registers for a forward pass whose gradients will be wanted."""


HALVES, _TF32, REALS = ("float16", "bfloat16"), ("tf32",), ("float32", "float64")
_BACKWARD = "tensor_backward.backward"

TABLE = (
    Entry("hopper_flash", HALVES, HOPPER, 64, "hopper.flash", 128, 1, 3, splits_weights=False),
    Entry("hopper_flash", HALVES, HOPPER, 128, "hopper.flash", keys=128, warp_groups=2),
    Entry("hopper_flash", HALVES, HOPPER, 256, "hopper.flash", 80, 1, 2, splits_weights=False),
    Entry("hopper_flash", HALVES, HOPPER, 256, "hopper.flash", keys=64, warp_groups=2),
    Entry("flash", HALVES, TENSOR_CORES, 64, "forward.tensor_flash", keys=128, warp_tiles=2),
    Entry("flash", HALVES, TENSOR_CORES, 128, "forward.tensor_flash", keys=64, warp_tiles=2),
    Entry("flash", HALVES, TENSOR_CORES, 128, "forward.tensor_flash", keys=64),
    Entry("flash", HALVES, TENSOR_CORES, 256, "forward.tensor_flash"),
    Entry("flash", _TF32, TENSOR_CORES, 128, "forward.tensor_flash"),
    Entry("flash", REALS, OLDEST, 256, "forward.shared_flash"),
    Entry("qk", HALVES, TENSOR_CORES, 256, "forward.qk"),
    Entry("qk", _TF32, TENSOR_CORES, 128, "forward.qk"),
    Entry("qk", REALS, OLDEST, _ANY_SIZE, "forward.qk"),
    Entry("softmax", REALS, OLDEST, _ANY_SIZE, "forward.softmax"),
    Entry("pv", HALVES, TENSOR_CORES, 256, "forward.pv"),
    Entry("pv", _TF32, TENSOR_CORES, 128, "forward.pv"),
    Entry("pv", REALS, OLDEST, 256, "forward.pv"),
    Entry("backward", HALVES, TENSOR_CORES, 128, _BACKWARD, keys=64, warp_groups=2),
    Entry("backward", HALVES, TENSOR_CORES, 128, _BACKWARD, keys=64),
    Entry("backward", HALVES, TENSOR_CORES, 256, _BACKWARD, warp_groups=2),
    Entry("backward", HALVES, TENSOR_CORES, 256, _BACKWARD),
    Entry("backward", HALVES, TENSOR_CORES, 256, _BACKWARD, keys=16),
    Entry("survey", ("float32",), TENSOR_CORES, 256, "tensor_backward.survey"),
    Entry("backward", REALS, OLDEST, 256, "backward.backward"),
    Entry("sink_gradient", REALS, OLDEST, _ANY_SIZE, "backward.sink_gradient"),
    Entry("merge", REALS, OLDEST, _ANY_SIZE, "merging.merge"),
    Entry("reopen", REALS, OLDEST, _ANY_SIZE, "merging.reopen"),
    Entry("merge_gradient", REALS, OLDEST, _ANY_SIZE, "merging.merge_gradient"),
    Entry("total", REALS, OLDEST, _ANY_SIZE, "merging.total"),
    Entry("copy_views", REALS, OLDEST, _ANY_SIZE, "merging.copy_views"),
)


ROW_WISE = frozenset(entry.operation for entry in TABLE if entry.kernel.startswith("merging."))
"""The operations that take no keys or values, so that `out` gives their value size."""


def product_types(operation: str) -> list[str]:
    """The types in which some kernel takes the operation's products."""
    return [*dict.fromkeys(p for e in TABLE if e.operation == operation for p in e.products)]


def wanted(dtype: str, precision: str) -> str:
    """The type for the products of inputs of `dtype`, where a kernel has it."""
    if precision == "auto" or dtype == "float64":
        return dtype
    if dtype == "bfloat16" and precision == "float16":
        return "tf32"  # It has the range of the one and the digits of the other.
    return dtype if dtype in HALVES and precision in HALVES else precision


def products(operation: str, capability: int, dtype: str, precision: str, size: int) -> str | None:
    """The wanted type, else the real one. None if no kernel has either."""
    real = "float64" if dtype == "float64" else "float32"
    choices = wanted(dtype, precision), real
    if operation == "backward" and choices[0] != dtype:  # It narrows no input.
        choices = real, real
    return next((p for p in choices if entries(operation, capability, p, size)), None)


def entries(operation: str, capability: int, products: str, size: int) -> list[Entry]:
    return [
        entry
        for entry in TABLE
        if entry.operation == operation
        and products in entry.products
        and capability >= entry.least_capability
        and (capability == HOPPER or entry.least_capability != HOPPER)
        and size <= entry.most_size
    ]


class Task(NamedTuple):
    """What a variant depends on."""

    operation: str
    products: str
    tensors: Mapping[str, tuple[str, int]]
    """The dtype and the number of axes of each operand, absent ones included."""
    size: int = 0
    value_size: int = 0
    features: frozenset[str] = frozenset()
    """The variant's `has_` fields that hold."""
    rows: int = 0
    """To a key head."""
    has_positive_scale: bool = True
    is_aligned: bool = False
    program: Program | None = None
    of_program: Sequence[tuple[str, int]] = ()
    """Like `tensors`, for the program's operands."""

    @property
    def changes(self) -> int:
        """How many things are done to each score. A long program counts as several."""
        of_program = -(-len(self.program.nodes) // _NODES_IN_A_CHANGE) if self.program else 0
        return len(self.features.intersection(SCORE_OPERANDS)) + of_program


_MOST_WITH_MORE_KEYS = {"flash": 2, "backward": 0}
"""Of the options that take registers for each score. With more, a block takes few keys."""


def variant(task: Task, capability: int) -> Variant:
    fitting = entries(task.operation, capability, task.products, max(task.size, task.value_size))
    options = task.changes + ("seed" in task.features)
    if options > _MOST_WITH_MORE_KEYS.get(task.operation, options):
        fitting = [entry for entry in fitting if entry.keys <= WIDTH]
    if "split_weights" in task.features:
        fitting = [entry for entry in fitting if entry.splits_weights]
    is_long = task.has_positive_scale and not (task.features or options) and task.rows >= _WIDE_ROWS
    return next(
        one
        for one in (variant_from(entry, task) for entry in fitting)
        if one.shared_bytes <= shared_limit(capability)
        and (one.warp_tiles == 1 or (is_long and one.aligned))
    )


def variant_from(entry: Entry, task: Task) -> Variant:
    """Whatever a kernel does not depend on is left at its default, to keep the variants few."""
    stored = "float32" if task.products == "tf32" else task.products
    on_tensor_cores = task.products not in REALS
    aligned = task.is_aligned and on_tensor_cores
    aligned &= all(task.tensors[x][0] == stored for x in task.tensors.keys() & {*"qkv", "dout"})
    is_plain = task.has_positive_scale and not task.changes
    scales_last = is_plain and entry.kernel in ("forward.tensor_flash", "hopper.flash")

    step = PANEL_COLUMNS if entry.kernel in (_BACKWARD, "hopper.flash") else WIDTH
    size, value_size = (max(1, -(-n // step)) * step for n in (task.size, task.value_size))
    if entry.kernel == _BACKWARD:
        size = value_size = max(size, value_size)
    elif task.operation in ROW_WISE:
        value_size = WIDTH if value_size == WIDTH else 4 * WIDTH
    elif task.operation in ("backward", "survey", "sink_gradient"):
        value_size = WIDTH
    if not on_tensor_cores and task.operation != "backward":
        size = WIDTH
    tensors = *task.tensors.values(), ("int64", 1), *task.of_program
    return Variant(
        entry.kernel, tensors, task.products, size, value_size,
        entry.keys, entry.warp_tiles, entry.warp_groups, task.program,
        **{f"has_{name}": True for name in task.features}, scales_first=not scales_last,
        aligned=aligned,
    )  # fmt: skip
