"""A sweep's plot. Colour tells the devices and widths apart, and the line's style the links."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from startile.cli.sweep_costs import Point, Setup, curves
from startile.runtime.base.atomic import replacing

_RIVALS = {"cpu": ("black", "s"), "gpu": ("tab:gray", "^")}
_COLOURS = "tab:blue", "tab:orange", "tab:green", "tab:red", "tab:purple", "tab:brown", "tab:cyan"
_MARKERS = "oDv"
_MOST_TICKS = 8


def save(path: Path, title: str, points: Sequence[Point], tolerance: float | None) -> None:
    # The title has a user's text, which is neither TeX nor a formula, and stays text in an SVG.
    with matplotlib.rc_context({"text.usetex": False, "svg.fonttype": "none"}):
        figure = _draw(points, tolerance)
        figure.suptitle(title, parse_math=False)
        with replacing(path) as draft, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure.savefig(draft, dpi=150)


def _draw(points: Sequence[Point], tolerance: float | None) -> Figure:
    panels = {
        "seconds": "Latency (modelled; the CPU's is measured)",
        "joules": "Energy (modelled)",
        "error": "Relative L2 error (measured on the simulator)",
    }
    if tolerance is not None:
        panels["optical_share"] = "Optical flops, less redone tiles"
    figure = Figure(figsize=(4.6 * len(panels), 5), layout="constrained")
    axes = dict(zip(panels, figure.subplots(1, len(panels)), strict=True))

    by_setup = curves(points)
    lengths = sorted({point.length for point in points})
    widths = [*dict.fromkeys(setup.bits for setup in by_setup if setup.bits)]
    for field, title in panels.items():
        for setup, curve in by_setup.items():
            if None not in (heights := [getattr(point, field) for point in curve]):
                axes[field].plot(lengths, heights, **_style(setup, widths))
        _frame(axes[field], title, lengths)
    if tolerance is not None:
        axes["error"].axhline(tolerance, color="black", linestyle=":", label="tolerance")

    for field, unit in (("seconds", "s"), ("joules", "J")):
        axes[field].set_yscale("log")
        axes[field].yaxis.set_major_formatter(EngFormatter(unit))
    for field in panels.keys() - {"seconds", "joules"}:
        axes[field].set_ylim(0, 1.05 * max(axes[field].dataLim.ymax, 0.01))
        axes[field].yaxis.set_major_formatter(PercentFormatter(1))

    lines = {line.get_label(): line for panel in axes.values() for line in panel.get_lines()}
    figure.legend(handles=[*lines.values()], loc="outside lower center", ncols=5, frameon=False)
    return figure


def _style(setup: Setup, widths: list[str]) -> dict[str, Any]:
    if setup.bits is None:
        name, (colour, marker), size = setup.device.upper(), _RIVALS[setup.device], 6.0
    else:
        lap, place = divmod(widths.index(setup.bits), len(_COLOURS))
        name, colour, marker = f"chip, {setup.bits} bits", _COLOURS[place], _MARKERS[lap]
        size = 11 * 0.7 ** min(place, 3)  # Where curves coincide, each shows around the next.
    shares_memory = setup.link == "co-packaged"
    return {
        "label": f"{name}, {setup.link}" if setup.link else name,
        "color": colour,
        "marker": marker,
        "markersize": size,
        "linestyle": "--" if shares_memory else "-",
        "markerfacecolor": "none" if shares_memory else colour,
    }


def _frame(axes: Axes, title: str, lengths: list[int]) -> None:
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel("tokens")
    axes.set_xscale("log", base=2)
    ticks = lengths[:: -(-len(lengths) // _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{length:,}" for length in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
