"""The options of one attention call, checked once. Later code trusts them."""

import math
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from startile.codelets.options.late import LateOperands
from startile.codelets.options.mods import CAPTURED, Mods, Source
from startile.codelets.options.sequences import Lengths, Sequences, host_array
from startile.codelets.options.shapes import Shaped, Shapes, check_float
from startile.kernels.expressions.program import Program
from startile.kernels.scoring import Scoring
from startile.kernels.tile import MAX_LENGTH, PRECISIONS, Band, state_dtype
from startile.runtime import ArgumentError, ArgumentTypeError, UnsupportedError
from startile.runtime.base import checks
from startile.runtime.base.checks import shown

_MOST_PATTERNS = 64


@dataclass(frozen=True, slots=True)
class Options:
    """Everything that decides a call's tasks, except the values in its mask and page table."""

    shapes: Shapes
    dtype: np.dtype[Any]
    layout: str
    grid: tuple[int, int, int, int]
    """(sequences, heads, most queries, most keys): what a mask or a bias broadcasts to."""
    sequences: Sequences
    scoring: Scoring
    mods: Mods | None
    dilation: tuple[tuple[int, int], ...]
    needs_positions: bool
    needs_origin: bool
    has_sinks: bool
    pair_bytes: int
    """What the mask and the bias hold for each query and key."""
    tile: tuple[int, int] | None
    fuse: bool
    precision: str
    key_bytes: int
    """What K and V hold for one key of one head."""
    is_paged: bool
    late_band: Band | None
    """If lengths, offsets or pages are *late*: read only when the tasks run. `sequences` then has
    the most keys that there may be, and hides none."""

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.shapes.heads // max(1, self.shapes.kv_heads)

    @property
    def program(self) -> Program | None:
        return self.mods.program if self.mods else None

    @property
    def numbers(self) -> dict[str, Any]:
        """The args that only a task which runs the program takes."""
        return self.mods.args if self.mods else {}


def parse(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    *,
    causal: Any = False,
    scale: Any = None,
    q_offset: Any = None,
    window: Any = None,
    mask: Shaped | None = None,
    bias: Shaped | None = None,
    kv_lens: Any = None,
    cu_seqlens: Any = None,
    page_table: Any = None,
    softcap: Any = None,
    alibi: Any = None,
    sinks: Shaped | None = None,
    dilation: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    layout: Any = "bhld",
    tile: Any = None,
    fuse: Any = "auto",
    precision: Any = "auto",
    lengths: Shaped | None = None,
    offsets: Shaped | None = None,
    table: Shaped | None = None,
    cached_value_size: int | None = None,
    source: Source | None = None,
) -> tuple[Options, dict[str, np.ndarray]]:
    """Check a call's arguments, and return its `Options` and its tables.

    The tables are private copies of the small arrays that the kernels read. They are named "table"
    (of pages), "seed", "sequences", "lengths" and "offsets", and a call has only those that it
    needs. ALiBi's slopes are a table too, named as the program's last captured array.

    The last five arguments are not the user's. `lengths`, `offsets` and `table` stand for a late
    `kv_lens`, `q_offset` and `page_table`. `cached_value_size` says that k and v are the pools of a
    `KVCache`. A mask or a bias may then have fewer columns than the page table has slots. `source`
    stands for `score_mod` and `mask_mod`.
    """
    is_paged = page_table is not None or table is not None
    shapes = Shapes.parse(q, k, v, layout, is_paged, cached_value_size)
    columns = MAX_LENGTH
    if cached_value_size is not None:
        widths = [x.shape[-1] for x in (mask, bias) if x is not None and x.shape]
        columns = min([n for n in widths if n > 1], default=MAX_LENGTH)
    late = None
    if lengths is not None or offsets is not None or table is not None:
        late = LateOperands(lengths, offsets, table)
    given_lengths = cu_seqlens, kv_lens, page_table, late, columns
    checked = Lengths.parse(shapes, layout == "thd", k.shape[0], *given_lengths)
    grid = checked.batch, shapes.heads, checked.longest_queries, checked.longest_keys
    _check_operands(mask, bias, sinks, grid)
    wide = state_dtype(q.dtype)
    scoring = _scoring(scale, dropout, shapes.size, wide)
    cap = None if softcap is None else _softcap(softcap, wide)
    slopes, mods = _slopes(alibi, grid, wide), Mods.of(source, cap, alibi is not None)
    tables = {"seed": _seed(seed, scoring.dropout)}
    if mods is not None and slopes is not None:
        tables[f"{CAPTURED}{len(mods.program.ranks) - 1}"] = slopes

    left, right = parse_window(window)
    causal, patterns = flag("causal", causal), _dilation(dilation)
    users = {
        "causal": causal,
        "window": (left, right) != (None, None),
        "alibi": alibi is not None,
        "dilation": patterns,
    }
    given = [name for name, is_given in users.items() if is_given]
    if source is not None and q_offset is not None:
        given.append("score_mod or mask_mod")
    reach, band = (left, 0 if causal else right), None
    if late is None:
        sequences = checked.sequences(q_offset, reach, given)
        tables = {"table": sequences.page_table} | tables
    else:
        sequences, band, own = late.plan_for(checked, q_offset, reach, given)
        tables |= own
    tables["sequences"] = sequences.table if late is None else None

    fused = (isinstance(fuse, str) and fuse == "auto") or flag("fuse", fuse, "'auto', ")
    return Options(
        shapes, q.dtype, layout, grid, sequences, scoring, mods, patterns,
        needs_positions=bool(given),
        needs_origin=scoring.dropout > 0 or (mods is not None and mods.program.needs_origin),
        has_sinks=sinks is not None,
        pair_bytes=sum([_pair_bytes(x) for x in (mask, bias) if x is not None]),
        tile=_tile(tile),
        fuse=fused,
        precision=_precision(precision, q.dtype),
        key_bytes=k.shape[-1] * k.dtype.itemsize + v.shape[-1] * v.dtype.itemsize,
        is_paged=is_paged,
        late_band=band,
    ), {name: x for name, x in tables.items() if x is not None}  # fmt: skip


def flag(name: str, value: Any, other_values: str = "") -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be {other_values}True or False, not {shown(value)}")
    return bool(value)


def _check_operands(
    mask: Shaped | None, bias: Shaped | None, sinks: Shaped | None, grid: tuple[int, ...]
) -> None:
    if mask is not None and mask.dtype != np.bool_:
        raise ArgumentTypeError(
            f"mask must be boolean, with True to keep, not {mask.dtype}: "
            "cast ones and zeros to bool, or pass numbers that are to be added as bias="
        )
    for name, operand in (("bias", bias), ("sinks", sinks)):
        if operand is not None:
            check_float(f"{name} has", operand.dtype)
    for name, operand in (("mask", mask), ("bias", bias)):
        if operand is not None and (
            len(operand.shape) > 4
            or any(n not in (1, m) for n, m in zip(operand.shape[::-1], grid[::-1], strict=False))
        ):
            raise ArgumentError(
                f"{name} is {operand.shape}, which does not broadcast to "
                f"(batch, heads, queries, keys) = {grid}"
            )
    if sinks is not None and sinks.shape != grid[1:2]:
        raise ArgumentError(f"sinks is {sinks.shape}, and must be (heads,) = {grid[1:2]}")


def _pair_bytes(operand: Shaped) -> int:
    """The bytes that a mask or a bias holds for each score. 0 if it repeats by row or column."""
    return operand.dtype.itemsize if min((1, 1, *operand.shape)[-2:]) > 1 else 0


def _number(name: str, value: Any, dtype: np.dtype[Any]) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise ArgumentTypeError(
            f"{name} must be a number, not {type(value).__name__} {shown(value)}"
        )
    if not abs(value.item() if isinstance(value, np.generic) else value) <= _LARGEST[dtype]:
        raise ArgumentError(f"{name} must be finite in {dtype}, not {shown(value)}")
    return float(value)


_LARGEST = {np.dtype(type_): float(np.finfo(type_).max) for type_ in (np.float32, np.float64)}


def _scoring(scale: Any, dropout: Any, size: int, dtype: np.dtype[Any]) -> Scoring:
    scale = 1 / math.sqrt(size or 1) if scale is None else _number("scale", scale, dtype)
    if not 0 <= _number("dropout", dropout, dtype) < 1:
        raise ArgumentError(f"dropout must be in [0, 1), not {shown(dropout)}")
    return Scoring(scale, float(dropout))


def _softcap(softcap: Any, dtype: np.dtype[Any]) -> float:
    cap, most = _number("softcap", softcap, dtype), _LARGEST[dtype] * float(np.finfo(dtype).eps) / 4
    if not cap * _LARGEST[dtype] > 4:
        raise ArgumentError(f"softcap must be positive in {dtype}, or None, not {shown(softcap)}")
    if cap > most:  # score / softcap would underflow.
        raise ArgumentError(
            f"softcap goes up to {most:.1e} in {dtype}, not {shown(softcap)}: None is no cap"
        )
    return cap


def _precision(precision: Any, dtype: np.dtype[Any]) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ArgumentError(f"precision={shown(precision)} is not one of {', '.join(PRECISIONS)}")
    if precision == "float64" and dtype != np.float64:
        raise UnsupportedError(f"precision='float64' needs float64 inputs, not {dtype}")
    return str(precision)


def parse_window(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentTypeError(
            f"window must be (left, right), not {shown(window)}: (w - 1, 0) keeps the last w keys"
        )
    name = "each side of window that is not None"
    left, right = (None if side is None else checks.integer(name, side, 0) for side in window)
    return left, right


def _pair(name: str, value: Any, form: str) -> tuple[int, int]:
    numbers = checks.integers(name, value, at_least=1)
    if len(numbers) != 2:
        raise ArgumentError(f"{name} must be {form}, not {shown(value)}")
    return numbers[0], numbers[1]


def _tile(tile: Any) -> tuple[int, int] | None:
    if tile is None:
        return None
    queries, keys = _pair("tile", tile, "(queries, keys)")
    return min(queries, MAX_LENGTH), min(keys, MAX_LENGTH)


def _dilation(dilation: Any) -> tuple[tuple[int, int], ...]:
    if dilation is None:
        return ()
    if not isinstance(dilation, tuple | list):
        raise ArgumentTypeError(
            f"dilation must be a list of (segment, rate), not {shown(dilation)}"
        )
    if not 0 < len(dilation) <= _MOST_PATTERNS:
        raise ArgumentError(f"dilation takes 1 to {_MOST_PATTERNS} patterns, not {len(dilation)}")
    patterns = tuple(_pair("dilation", one, "a list of (segment, rate)") for one in dilation)
    if max(map(max, patterns)) > MAX_LENGTH:
        raise ArgumentError(f"dilation's segments and rates go up to 2**48, not {shown(dilation)}")
    return patterns


def _slopes(alibi: Any, grid: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray | None:
    if alibi is None:
        return None
    slopes, (batch, heads, *_) = host_array("alibi", alibi), grid
    if slopes.dtype.kind not in "iuf" and slopes.dtype.name != "bfloat16":
        raise ArgumentTypeError(f"alibi must hold a slope for each head, not {slopes.dtype} values")
    if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
        raise ArgumentError(
            f"alibi is {slopes.shape}, and must be (heads,) or (batch, heads) = {(batch, heads)}"
        )
    with np.errstate(over="ignore"):
        slopes = np.atleast_2d(slopes.astype(dtype))
    if not np.isfinite(slopes).all():
        raise ArgumentError(f"alibi's slopes must be finite in {dtype}")
    return slopes


def _seed(seed: Any, dropout: float) -> np.ndarray | None:
    if seed is not None:
        seed = checks.integer("seed", seed)
    return seed_table(seed) if dropout else None


def seed_table(seed: int | None) -> np.ndarray:
    """The operand from which kernels read dropout's seed. With None, the seed is a new one."""
    bits = secrets.randbits(64) if seed is None else int(seed) % (1 << 64)
    return np.array([bits], np.uint64).view(np.int64)
