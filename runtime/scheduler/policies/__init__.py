"""Scheduling policies: where each ready task goes, and which an idle worker takes next."""

import inspect

from startile.runtime.scheduler.policies.dmda import Dm, Dmda, Dmdas
from startile.runtime.scheduler.policies.eager import Eager
from startile.runtime.scheduler.policies.heteroprio import Heteroprio
from startile.runtime.scheduler.policies.lws import Lws
from startile.runtime.scheduler.policies.policy import (
    MachineView,
    Option,
    Policy,
    ReadyTask,
    Worker,
)
from startile.runtime.scheduler.policies.weighted import Random

BY_NAME = {
    kind.__name__.lower(): kind for kind in (Dmdas, Dmda, Dm, Eager, Heteroprio, Lws, Random)
}


def settings_of(policy: Policy) -> dict[str, float] | None:
    """The arguments that make a built-in policy again. None for any other."""
    if type(policy) not in BY_NAME.values():
        return None
    return {name: getattr(policy, name) for name in inspect.signature(type(policy)).parameters}


__all__ = [
    "Dm",
    "Dmda",
    "Dmdas",
    "Eager",
    "Heteroprio",
    "Lws",
    "MachineView",
    "Option",
    "Policy",
    "Random",
    "ReadyTask",
    "Worker",
]
