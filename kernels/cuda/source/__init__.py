"""The kernels, in Numba-CUDA.

- `rows` says which rows and keys a block and a thread have, and `softmax` what is done to scores.
- `tensor_cores` and `staged` are the two ways to take the products, in one layout.
- `forward`, `hopper`, `backward`, `tensor_backward` and `merging` have the kernels.

They keep three rules, so that the emulator can run them as they are. Branches and loops depend
only on what a whole warp group agrees on, or on `warp_any`: a thread selects with `where`, and
loads and stores `when`. Nothing is updated with `+=`, which in NumPy would change other names for
the value. And a float literal has the kernel's own real type, which the compiler sees to.
"""

import importlib
from collections.abc import Callable


def kernel(name: str) -> Callable[..., None]:
    """A name with one dot is of a module here."""
    module, _, function = name.rpartition(".")
    found: Callable[..., None] = getattr(
        importlib.import_module(module if "." in module else f"{__name__}.{module}"), function
    )
    return found
