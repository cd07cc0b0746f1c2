"""A root with a fixed frame, that of its first use. Its copies are addressed by boxes in it."""

from startile.runtime.base.modes import Mode
from startile.runtime.data import boxes
from startile.runtime.data.boxes import Box
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root


class FramedRoot:
    def __init__(self, root: Root, first_use: Layout) -> None:
        self.root, self.frame = root, root.usage.fix_frame(first_use)
        self.array = None if root.array is None else root.array.reshape(self.frame, copy=False)
        strides = [1] * len(self.frame) if self.array is None else self.array.strides
        self.repeats = [stride == 0 for stride in strides]
        """For each axis, whether it is broadcast. A box has one element on such an axis."""
        self.whole = self._unexpanded(boxes.whole(self.frame))

    def box_of(self, layout: Layout) -> Box:
        return self._unexpanded(boxes.bounding_box(layout, self.frame))

    def access(self, layout: Layout, mode: Mode) -> tuple[Box, bool, bool]:
        """A view's box, and whether that is read and written. A write that leaves gaps in its box
        also reads, since the gaps must be kept."""
        box = self.box_of(layout)
        return box, mode.reads or boxes.volume(box) > layout.size, mode.writes

    def nbytes(self, box: Box) -> int:
        return boxes.volume(box) * self.root.dtype.itemsize

    def _unexpanded(self, box: Box) -> Box:
        if not self.root.broadcast:
            return box
        return tuple([(0, 1) if same else x for x, same in zip(box, self.repeats, strict=True)])
