"""Submitting the tasks that join finished results over different keys, and their gradients.

A *part* is an (out, lse) pair. Every lse here has a last axis of length 1.
"""

from collections.abc import Iterator, Sequence

from startile.codelets.declarations import merge, merge_gradient, reopen
from startile.codelets.forward import Submit, new_state
from startile.codelets.options.layouts import four_axes
from startile.codelets.row_boxes import row_boxes
from startile.codelets.workers import resources_near
from startile.kernels.tile import FINAL_STATS, STATS, state_dtype
from startile.runtime import Handle

Part = Sequence[Handle]


def submit_merge(submit: Submit, parts: Sequence[Part], merged: Part) -> None:
    """Submit the tasks that join `parts` into `merged`."""
    for *some_parts, (out, lse) in _in_boxes([*parts, merged], len(parts)):
        _join(submit, some_parts, out, lse)


def submit_merge_gradients(
    submit: Submit, parts: Sequence[Part], dmerged: Part, dparts: Sequence[Part]
) -> None:
    """`dmerged` is (dout, dlse), or dout alone.

    The parts are merged again, since their weights cannot be had exactly from a rounded lse.
    """
    count = len(parts)
    for (dout, *dlse), *rest in _in_boxes([dmerged, *parts, *dparts], count):
        out, stats = (_new_rows(dout, (), columns) for columns in (dout.shape[3], FINAL_STATS))
        _join(submit, rest[:count], out, stats)
        for part, dpart in zip(rest[:count], rest[count:], strict=True):
            submit(merge_gradient, out, dout, stats, dlse, *part, *dpart)


def _in_boxes(groups: Sequence[Part], parts: int) -> Iterator[list[list[Handle]]]:
    """Cut all the handles alike, into boxes of as many rows as one task can merge from so many
    `parts`."""
    groups = [[four_axes(x) for x in group] for group in groups]
    first = groups[0][0]
    for box in row_boxes(first.shape[:3], parts * (first.shape[3] + STATS), resources_near(first)):
        yield [[x[box] for x in group] for group in groups]


def _join(submit: Submit, parts: Sequence[Part], out: Handle, final_stats: Handle) -> None:
    partials, stats = (_new_rows(out, (len(parts),), columns) for columns in (out.shape[3], STATS))
    for n, part in enumerate(parts):
        submit(reopen, *part, partials[n], stats[n])
    submit(merge, partials, stats, out, final_stats, [])


def _new_rows(like: Handle, leading: tuple[int, ...], columns: int) -> Handle:
    return new_state(like.runtime, (*leading, *like.shape[:3]), columns, state_dtype(like.dtype))
