"""How long a root lives: until its handles are gone, or one of them is discarded."""

from typing import TYPE_CHECKING

from startile.runtime.base.modes import Mode
from startile.runtime.data.overlap import aliases, overlaps_itself
from startile.runtime.data.root import Root

if TYPE_CHECKING:
    from startile.runtime.state import RuntimeState


class Lease:
    """Shared by all the handles of a root, and by nothing else: it ends when they are gone."""

    __slots__ = ("__weakref__", "read_only", "root", "runtime", "state")

    def __init__(self, runtime: object, state: "RuntimeState", root: Root) -> None:
        """`runtime` is the `Runtime` whose state that is. It is kept for `Handle.runtime`."""
        self.runtime, self.state, self.root = runtime, state, root
        array = root.array
        self.read_only = array is not None and (not array.flags.writeable or overlaps_itself(array))

    def end(self) -> None:
        root = self.root
        if root.referenced:
            root.referenced = False
            if root.owned or self.state.moves_data:
                self.state.release(root)

    def __del__(self) -> None:
        if hasattr(self, "root"):  # Ctrl-C may have cut `__init__` short.
            self.end()

    def objection(self, mode: Mode) -> str | None:
        """Why the root cannot be used in this mode, if it cannot."""
        root = self.root
        if not root.referenced:
            return "was discarded"
        if mode.writes and self.read_only:
            return (
                "is of a read-only or broadcast array, or of a tensor that requires gradients, "
                "and cannot be written"
            )
        if mode.writes and root.shared and any(a.referenced for a in aliases(root, writes=True)):
            return (
                "shares memory with another registered array, so both may only be read: "
                "register the array once and slice its handle, or discard the other"
            )
        return None
