"""`startile models`."""

import itertools
import math
from typing import Annotated

import typer

from startile import ArgumentError
from startile.cli.output import JsonFlag, duration, print_json, print_table, printable
from startile.runtime.base.home import default_home
from startile.runtime.models import Store, StoredModel
from startile.runtime.models.model import Regression

_COLUMNS = 48


def models(
    codelet: Annotated[str | None, typer.Argument(help="Only this codelet's models.")] = None,
    plot: Annotated[
        bool, typer.Option("--plot", help="Draw samples beside the regression.")
    ] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Delete them.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List, plot or reset the stored cost models: what each footprint was measured to take."""
    if plot and (reset or as_json):
        raise ArgumentError("--plot goes with neither --reset nor --json")
    store = Store(default_home())
    if reset:
        count = store.remove(codelet)
        print_json({"removed": count}) if as_json else print(f"Removed {count} stored models.")
        return
    everything = sorted(store.read(), key=lambda model: (model.key, model.value))
    stored = [model for model in everything if codelet in (None, model.key.codelet)]
    if everything and not stored:
        known = ", ".join(dict.fromkeys(model.key.codelet for model in everything))
        raise ArgumentError(f"no model is stored for {codelet!r}, only for {known}")
    if as_json:
        print_json(
            [
                model.key._asdict()
                | {"footprint": model.footprint, "description": model.description}
                | {"runs": model.runs, "measured": model.value}
                for model in stored
            ]
        )
    elif not stored:
        print(f"No cost models in {printable(str(store.path))} yet. Try: startile calibrate")
    elif plot:
        print("o median and - range, measured.  x regression, modelled.  The scale is logarithmic.")
        for _, family in itertools.groupby(stored, lambda model: model.key):
            _plot([*family])
    else:
        print_table(
            ("codelet", "implementation", "version", "device", "runs", "measured", "footprint"),
            [
                (*m.key[:2], m.key.version[:6], m.key.device, m.runs, _amount(m), m.description)
                for m in stored
            ],
        )


def _amount(model: StoredModel, value: float | None = None) -> str:
    value = model.value if value is None else value
    return duration(value) if model.key.unit == "seconds" else f"{value:.3g} J"


def _plot(family: list[StoredModel]) -> None:
    """A row for each footprint of one implementation on one device."""
    regression, first = Regression(), family[0]
    for model in family:
        regression.add(model.size, model.value, weight=1)
    values = [sample * model.size for model in family for sample in model.samples]
    low, high = min(values) / 1.5, max(values) * 1.5

    def column(value: float) -> int:
        return min(_COLUMNS - 1, max(0, int(_COLUMNS * math.log(value / low, high / low))))

    key = first.key
    print(printable(f"{key.codelet} ({key.implementation}) on {key.device}").join("\n\n"), end="")
    print(f" {_amount(first, low):<{_COLUMNS // 2}}{_amount(first, high):>{_COLUMNS // 2}}")
    for model in family:
        row = [" "] * _COLUMNS
        left, right = (column(end(model.samples) * model.size) for end in (min, max))
        row[left : right + 1] = "-" * (right + 1 - left)
        if predicted := regression.predict(model.size):
            row[column(predicted)] = "x"
        row[column(model.value)] = "o"
        print(f"|{''.join(row)}| {_amount(model):>9}  {printable(model.description)}")
