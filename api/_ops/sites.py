"""Where tasks are submitted, as a number that a compiled graph can carry.

Only arrays pass from a framework's compiled forward pass to its backward pass. So the forward pass
returns the number of its site, and the backward pass finds the runtime and the label by it.
A number keeps no runtime alive, and is never given to another site.
"""

import itertools
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from startile.runtime import Runtime

_counter = itertools.count()
_numbers = weakref.WeakKeyDictionary[Runtime, dict[str | None, int]]()
_sites: dict[int, tuple[weakref.ref[Runtime], str | None]] = {}


class Site(NamedTuple):
    """A runtime, and a label in its trace."""

    runtime: Runtime
    label: str | None = None

    @classmethod
    def find(cls, number: int) -> "Site | None":
        """None once the runtime has closed."""
        reference, label = _sites.get(number, (None, None))
        runtime = None if reference is None else reference()
        return None if runtime is None or runtime.closed else cls(runtime, label)

    def number(self) -> int:
        numbers = _numbers.setdefault(self.runtime, {})
        if self.label not in numbers:
            number = next(_counter)
            reference = weakref.ref(self.runtime, lambda _: _sites.pop(number))
            _sites[number] = reference, self.label
            numbers[self.label] = number
        return numbers[self.label]

    def labelling(self) -> AbstractContextManager[None]:
        """A block whose tasks get the label, if there is one."""
        return nullcontext() if self.label is None else self.runtime.label(self.label)
