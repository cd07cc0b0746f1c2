"""Telling whether data has been written since some moment, as a saved input must not have been."""

from weakref import WeakSet

from startile.runtime.handle import Handle


class Watch:
    """`written` becomes true once a write to any element of the handle is submitted or acquired."""

    def __init__(self, handle: Handle) -> None:
        self.view, self.written = handle._view, False
        root = self.view.root
        if root.watches is None:
            root.watches = WeakSet()
        root.watches.add(self)
        handle.runtime._watched = True
