"""Every public name, with its parameters, as listed in public_api.txt.

A program that uses them must keep working. So a line may be added there, or gain an optional
parameter, and nothing else. `python tests/test_public_api.py` prints today's list.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer

from startile.cli import app
from startile.runtime import trace
from startile.runtime.trace import causes, comparison, counters, explanation, summary, totals

MODULES = ("", ".policies", ".photonic", ".torch", ".transformers", ".jax", ".flash_attn")
ANSWERS = (
    *(getattr(trace, name) for name in trace.__all__ if name != "Trace"),
    summary.Summary, summary.RunSummary, summary.WorkerTime, summary.Prediction, causes.Loss,
    totals.Traffic, counters.Counter, explanation.Explanation, explanation.Wait,
    comparison.Comparison,
)  # fmt: skip
"""Users get these from a trace, and do not make them."""
RUNTIMES_OWN = {
    "Option": {"history", "size", "energy_history", "function", "overloads", "prepare", "correct"}
}
"""Members that only the runtime's other modules use."""


def parameters(function):
    given = inspect.signature(function).parameters.values()
    plain = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in given
        if one.name not in ("self", "cls") and not one.name.startswith("_")
    ]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=")


def members(name, cls):
    names = {name for name in vars(cls) if not name.startswith("_")}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls) if field.name[0] != "_"}
    for member in sorted(names - RUNTIMES_OWN.get(cls.__name__, set())):
        value = getattr(cls, member, None)
        yield f"{name}.{member}{parameters(value) if inspect.isroutine(value) else ''}"


def commands(name, command):
    yield " ".join([name, *(one.opts[0] for one in command.params)])
    for part, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {part}", subcommand)


def public_api():
    for module in map(importlib.import_module, (f"startile{name}" for name in MODULES)):
        for short in sorted(module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            is_made = short not in ("Handle", "Task", "Trace", "CapturedGraph", "Option", "Worker")
            if inspect.isclass(value) and (issubclass(value, BaseException) or not is_made):
                yield name
            else:
                yield f"{name}{parameters(value) if callable(value) else ''}"
            yield from members(name, value) if inspect.isclass(value) else ()
    for answer in ANSWERS:
        yield from members(answer.__name__, answer)
    yield from commands("$ startile", typer.main.get_command(app))


@pytest.mark.cpu_only
def test_the_public_api_is_as_listed():
    assert [*public_api()] == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
