"""The kernels that join partial results, each in an order that its operands fix."""

from startile.kernels.codegen.control import loop, spans, when
from startile.kernels.cpu import stages
from startile.kernels.cpu.arrays import Array, add, copy
from startile.kernels.cpu.blocks import Rows, each_block, load_block, store_block
from startile.kernels.cpu.sweep import length
from startile.kernels.cpu.workspace import Workspace, workspace
from startile.kernels.tile import STATS

_TOTAL_BLOCK = 16, 256

_State = tuple[Array, Array]


def merge(partials: Array, stats: Array, out: Array, final_stats: Array, sinks: Array) -> None:
    """Join the states along the first axis, and the sinks, into finished rows."""
    with workspace(final_stats) as space:
        (total, total_stats), (one, one_stats) = _state(space, out), _state(space, out)
        for rows in each_block(out, space.lanes):
            total.fill(0.0)
            stages.clear(total_stats)
            _join_all(rows, (partials, stats), (total, total_stats), (one, one_stats))
            with when(sinks.given):
                one.fill(0.0)
                load_block(rows.of(sinks.broadcast()), one_stats)
                stages.from_lse(one_stats)
                stages.join(total, total_stats, one, one_stats)
            stages.finish(total, total_stats)
            store_block(total, rows.of(out))
            store_block(total_stats, rows.of(final_stats))


def absorb(partials: Array, stats: Array, joined: Array, joined_stats: Array) -> None:
    """Join the states along the first axis into another, which stays open for more."""
    with workspace(joined_stats) as space:
        (total, total_stats), one = _state(space, joined), _state(space, joined)
        for rows in each_block(joined, space.lanes):
            total.fill(0.0)
            stages.clear(total_stats)
            load_block(rows.of(joined), total)
            load_block(rows.of(joined_stats), total_stats)
            _join_all(rows, (partials, stats), (total, total_stats), one)
            store_block(total, rows.of(joined))
            store_block(total_stats, rows.of(joined_stats))


def reopen(out: Array, lse: Array, partial: Array, stats: Array) -> None:
    """Turn finished rows back into a state, for `merge`."""
    with workspace(stats) as space:
        statistics = space.array(STATS, space.lanes)
        for rows in each_block(out, space.lanes):
            stages.clear(statistics)
            load_block(rows.of(lse), statistics)
            stages.from_lse(statistics)
            store_block(statistics, rows.of(stats))
            copy(rows.of(out), rows.of(partial))


def total(parts: Array, out: Array) -> None:
    """Sum along the first axis, and round to the dtype of `out`."""
    with workspace(parts) as space:
        block = space.array(*_TOTAL_BLOCK)
        for b in loop(0, out.shape[0]):
            for h in loop(0, out.shape[1]):
                for rows in spans(0, out.shape[2], _TOTAL_BLOCK[0]):
                    for columns in spans(0, out.shape[3], _TOTAL_BLOCK[1]):
                        block[: length(rows)].fill(0.0)
                        for part in loop(0, parts.shape[0]):
                            add(parts[part, b, h, rows, columns], block)
                        copy(block[: length(rows), : length(columns)], out[b, h, rows, columns])


def _join_all(rows: Rows, states: _State, total: _State, one: _State) -> None:
    for run in loop(0, states[0].shape[0]):
        for source, block in zip(states, one, strict=True):
            load_block(rows.of(source[run]), block)
        stages.join(*total, *one)


def _state(space: Workspace, out: Array) -> _State:
    return space.array(out.shape[3], space.lanes), space.array(STATS, space.lanes)
