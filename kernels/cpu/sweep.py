"""Which keys a block sees, and the order in which a panel goes through them.

Spans of keys are slices, counted from the tile's first key.
"""

from collections.abc import Iterator
from dataclasses import replace

from startile.kernels.codegen import ir
from startile.kernels.codegen.control import loop
from startile.kernels.codegen.ir import Index, Value, maximum, minimum, where
from startile.kernels.cpu.blocks import Panel, Rows
from startile.kernels.cpu.products import SharedKeys
from startile.kernels.tile import Visibility


def length(span: slice) -> Value:
    count: Value = span.stop - span.start
    return count


def within(span: slice, outer: slice) -> slice:
    """`span`, counted from the start of `outer`."""
    return slice(span.start - outer.start, span.stop - outer.start)


def seen_by_any(visible: Visibility, rows: Rows, span: slice) -> slice:
    """The part of `span` that at least one lane sees."""
    start, stop = visible.span(rows.query, ir)[0], visible.span(rows.last_query, ir)[1]
    return _clip(start, stop, span)


def seen_by_all(visible: Visibility, rows: Rows, span: slice) -> slice:
    """The part of `span` that every lane sees."""
    start, stop = visible.span(rows.last_query, ir)[0], visible.span(rows.query, ir)[1]
    return _clip(start, stop, span)


def shared_keys(visible: Visibility, rows: Rows, span: slice) -> SharedKeys:
    """The keys that both halves of the lanes need, counted from the start of `span`."""
    half = rows.lanes // 2
    low = replace(rows, count=minimum(rows.count, half))
    high = replace(rows, query=minimum(rows.query + half, rows.last_query))
    start = where(rows.count > half, seen_by_any(visible, high, span).start, span.stop)
    stop = maximum(seen_by_any(visible, low, span).stop, start)
    return SharedKeys(start - span.start, stop - span.start)


class Sweep:
    """The keys that some block of a panel sees, in spans of up to `most`. There is at least one
    span, even with no keys. Each block of the panel begins in one span and ends in one."""

    def __init__(
        self, visible: Visibility, panel: Panel, most: int, within: slice | None = None
    ) -> None:
        self._visible, self.panel, self._most = visible, panel, most
        start = minimum(visible.span(panel[0].query, ir)[0], visible.keys)
        stop = visible.span(panel[panel.count - 1].last_query, ir)[1]
        self._keys = slice(start, maximum(start, stop))
        if within is not None:
            self._keys = _clip(within.start, within.stop, self._keys)

    def __iter__(self) -> Iterator[slice]:
        start, stop = self._keys.start, self._keys.stop
        return map(self._span, loop(start, maximum(stop, start + 1), self._most))

    def after(self, span: slice) -> tuple[Panel, slice]:
        """The panel and the span that come after this span."""
        goes_on = span.stop < self._keys.stop
        panel = self.panel.following(where(goes_on, 0, 1))
        sweep = Sweep(self._visible, panel, self._most)
        return panel, sweep._span(where(goes_on, span.stop, sweep._keys.start))

    def begins(self, rows: Rows, span: slice) -> Value:
        """Whether this is the first span that the block works on."""
        start = seen_by_any(self._visible, rows, self._keys).start
        return self._holds(span, minimum(start, self._last_key(rows)))

    def ends(self, rows: Rows, span: slice) -> Value:
        """Whether this is the last span that the block works on."""
        return self._holds(span, self._last_key(rows))

    def _last_key(self, rows: Rows) -> Value:
        """The last key that the block sees. If it sees none, a key of the sweep at which it can
        end."""
        return maximum(seen_by_any(self._visible, rows, self._keys).stop - 1, self._keys.start)

    def _holds(self, span: slice, key: Value) -> Value:
        offset: Value = key - span.start
        return (offset >= 0) & (offset < self._most)

    def _span(self, start: Value) -> slice:
        return slice(start, minimum(start + self._most, self._keys.stop))


def _clip(start: Index, stop: Index, span: slice) -> slice:
    start = minimum(maximum(start, span.start), span.stop)
    return slice(start, maximum(minimum(stop, span.stop), start))
