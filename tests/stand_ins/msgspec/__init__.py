"""For on_gpu.py, on a machine that lacks msgspec: enough to keep a trace, and not to store it."""

import dataclasses


def Meta(**limits):
    return None


class Struct:
    def __init_subclass__(cls, frozen=False, **settings):
        for name in vars(cls).get("__annotations__", ()):
            if isinstance(vars(cls).get(name), dict):
                setattr(cls, name, dataclasses.field(default_factory=dict))
        dataclasses.dataclass(cls, frozen=frozen)
