"""`startile photonic sweep`: its options and tables. `sweep_costs.py` finds the figures."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from startile import ArgumentError
from startile.cli import sweep_costs as _sweep
from startile.cli import values
from startile.cli.output import (
    CHIP_HELP,
    JsonFlag,
    duration,
    energy,
    print_json,
    print_table,
    printable,
    progress,
)
from startile.cli.sweep_costs import Comparison, Laser, Point, Sweep
from startile.kernels.cuda.dispatch import MAX_HEAD_SIZE
from startile.runtime.base import checks
from startile.runtime.base.atomic import check_writable
from startile.runtime.devices.machine import TASK_OVERHEAD_SECONDS

_DEFAULT_PLOT = Path("startile-sweep.png")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_GET_MATPLOTLIB = "pip install 'startile[plot]'"

_MOST_LENGTHS, _LONGEST, _MOST_HEADS = 32, 65_536, 128
_MOST_ELEMENTS = 1 << 26
"""The most elements that each of q, k and v may have."""
_MOST_SCORES, _MOST_SIMULATED_SCORES = 1 << 34, 1 << 32
"""Over all the lengths: those of the CPU's call, and of the calls that are simulated whole."""


def _list(meaning: str) -> Any:
    return typer.Option(metavar="A,B,...", help=meaning)


def sweep(
    chip: Annotated[str, typer.Option("--chip", metavar="CHIP", help=CHIP_HELP)] = "crossbar-8bit",
    lengths: Annotated[str, _list(f"Tokens, up to {_LONGEST:,}.")] = "512,1024,2048,4096,8192",
    bits: Annotated[str, _list("The converters' widths. Or own, for the chip's.")] = "4,6,8",
    links: Annotated[str, _list("The ways to the host.")] = "pcie,co-packaged",
    head_size: Annotated[int, typer.Option(help=f"Up to {MAX_HEAD_SIZE}.")] = 64,
    heads: Annotated[int, typer.Option(help=f"Up to {_MOST_HEADS}.")] = 1,
    causal: Annotated[bool, typer.Option("--causal", help="Hide later keys.")] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative L2 error to keep within. Slower. Default: one pass."),
    ] = None,
    seed: Annotated[int, typer.Option(help="For the inputs, the chip's flaws and its noise.")] = 0,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="PLOT", help=f".png, .svg or .pdf. Default: {_DEFAULT_PLOT}."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare a chip's latency, energy and error with this CPU and a modelled GPU."""
    asked = Sweep(
        chip,
        tuple(sorted(_integers("--lengths", lengths, 1, _LONGEST))),
        (None,) if bits == "own" else _integers("--bits", bits, 2, 16),
        tuple(dict.fromkeys(link.strip() for link in links.split(","))),
        checks.integer("--heads", heads, 1, _MOST_HEADS),
        checks.integer("--head-size", head_size, 1, MAX_HEAD_SIZE),
        causal,
        None if tolerance is None else checks.amount("--tolerance", tolerance, positive=True),
        checks.integer("--seed", seed, 0, (1 << 63) - 1),
    )
    _check_size(asked)
    plot = _plot_path(output, chip)
    chips = _sweep.build_chips(asked)

    points: list[Point] = []
    with progress(
        "sweep", len(asked.lengths) * (1 + len(asked.links) + len(chips)), points.__len__
    ):
        for point in _sweep.points(asked, chips):
            points.append(point)
    comparisons = [*_sweep.comparisons(points)]
    lasers = [*dict.fromkeys(map(_sweep.laser_of, chips.values()))]
    title = _title(asked, next(iter(chips.values())).name)

    if as_json:
        print_json(_document(asked, points, comparisons, lasers, plot))
    else:
        print(
            f"{title}.\nLatency and energy are of the whole call, from host arrays to host result."
        )
        _print_tables(asked, points, comparisons, lasers)
    if plot is None:
        print(f"For a plot, install matplotlib: {_GET_MATPLOTLIB}", file=sys.stderr)
        return
    from startile.cli import sweep_plot

    sweep_plot.save(plot, title, points, asked.tolerance)
    if not as_json:
        print(f"\nSaved the plot to {printable(str(plot))}.")


def _integers(option: str, text: str, least: int, most: int) -> tuple[int, ...]:
    given = dict.fromkeys(values.numbers(option, text, int))
    return tuple(checks.integer(f"each of {option}", number, least, most) for number in given)


def _check_size(asked: Sweep) -> None:
    scores = asked.heads * sum(length**2 for length in asked.lengths)
    simulated = 0 if asked.tolerance is None else scores * len(asked.bits) * len(asked.links)
    elements = asked.heads * asked.lengths[-1] * asked.head_size
    for count, most, what, options in (
        (len(asked.lengths), _MOST_LENGTHS, "lengths", "--lengths"),
        (elements, _MOST_ELEMENTS, "elements in q", "--lengths, --heads or --head-size"),
        (scores, _MOST_SCORES, "scores", "--lengths or --heads"),
        (simulated, _MOST_SIMULATED_SCORES, "scores to simulate", "--lengths, --heads or --bits"),
    ):
        if count > most:
            raise ArgumentError(f"that is {count:,} {what}, over {most:,}: cut {options}")


def _plot_path(output: Path | None, chip: str) -> Path | None:
    """Where to save the plot. None if no plot was asked for and none can be drawn."""
    if output is not None and output.suffix.lower() not in _PLOT_SUFFIXES:
        raise ArgumentError(f"--output {output} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        if output is None:
            return None
        raise ArgumentError(f"--output needs matplotlib: {_GET_MATPLOTLIB}")
    path = output or _DEFAULT_PLOT
    if os.path.realpath(path) == os.path.realpath(chip):
        raise ArgumentError(f"--output {path} would overwrite the chip's file")
    check_writable(path)
    return path


def _title(asked: Sweep, name: str) -> str:
    how = "one pass" if asked.tolerance is None else f"tolerance {asked.tolerance:g}"
    call = f"{'causal ' * asked.causal}attention, {asked.heads} head(s) of size {asked.head_size}"
    return f"{printable(name)}, {how}: {call}, Gaussian float16"


def _print_tables(
    asked: Sweep,
    points: Sequence[Point],
    comparisons: Sequence[Comparison],
    lasers: Sequence[Laser],
) -> None:
    header = ["tokens", "device", "link", "bits", "latency", "energy (modelled)"]
    header += ["error (measured)", "optical flops"][: 1 if asked.tolerance is None else 2]
    print()
    print_table(header, (_row(point)[: len(header)] for point in points))

    print("\nCrossover: the swept length from which the chip always takes less, at that error.")
    verdicts: dict[tuple[Any, ...], list[str]] = {}
    for comparison in comparisons:
        row = verdicts.setdefault((comparison.chip.link, comparison.chip.bits), [])
        row.append(_verdict(comparison, asked.lengths[0]))
    columns = dict.fromkeys(f"{c.quantity}, against {c.rival.device}" for c in comparisons)
    print_table(("link", "bits", *columns), ([*setup, *row] for setup, row in verdicts.items()))

    print()
    print_table(
        ("bits", "optical loss (modelled)", "laser power (modelled)"),
        [(bits, f"{loss_db:.2f} dB", f"{watts:.3g} W") for bits, loss_db, watts in lasers],
    )
    print("", *(f"{subject}: {note}" for subject, note in _notes(asked).items()), sep="\n")


def _row(point: Point) -> list[str]:
    device, link, bits = point.setup
    return [
        f"{point.length:,}", device, link or "-", bits or "-",
        f"{duration(point.seconds):>8} {_basis(point)}", energy(point.joules),
        _percent(point.error), _percent(point.optical_share),
    ]  # fmt: skip


def _basis(point: Point) -> str:
    return "measured" if point.setup.device == "cpu" else "modelled"


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _verdict(comparison: Comparison, shortest: int) -> str:
    if comparison.crossover is not None:
        return f"{comparison.crossover:,}{' or less' * (comparison.crossover == shortest)}"
    wins = ", ".join(f"{length:,}" for length in comparison.wins)
    return f"none (wins at {wins})" if wins else "none"


def _notes(asked: Sweep) -> dict[str, str]:
    """The notes under the tables, which say where each figure comes from."""
    cpu, sample = _sweep.host(), f"up to {_sweep.SAMPLED_QUERIES} queries of one head"
    notes = {
        "cpu": f"{cpu.model}, the median of {_sweep.CPU_RUNS} warm runs on {cpu.workers} core(s). "
        f"Assumed: {cpu.watts:g} W a core, {cpu.idle_watts:g} W idle.",
        "gpu": f"an H100 at the {_sweep.GPU_FLOPS_PER_SECOND[asked.causal] / 1e12:g} TFLOP/s "
        "reported for FlashAttention-2 at 16k tokens and head size 128. "
        f"Assumed: that rate at every size, {_sweep.GPU_BYTES_PER_SECOND / 1e12:g} TB/s, "
        f"{_sweep.GPU_WATTS:g} W, {_sweep.GPU_IDLE_WATTS:g} W idle, and the chip's link. "
        "At short lengths most of its energy is that idle power.",
        "models": f"they include {duration(TASK_OVERHEAD_SECONDS)} a task, the link, the host's "
        "work and idle power. `startile photonic show` has the chip's sources.",
        "error": "relative L2 against the CPU's result, measured on the simulator "
        f"for {sample if asked.tolerance is None else 'the whole call'}.",
    }
    if asked.tolerance is not None:
        notes["optical flops"] = "their share of the products, less the tiles that the CPU redid."
    return notes


def _document(
    asked: Sweep,
    points: Sequence[Point],
    comparisons: Sequence[Comparison],
    lasers: Sequence[Laser],
    plot: Path | None,
) -> dict[str, Any]:
    return {
        "sweep": asdict(asked),
        "points": [
            point.setup._asdict()
            | {"length": point.length, f"{_basis(point)}_seconds": point.seconds}
            | {"modelled_joules": point.joules, "measured_error": point.error}
            | {"optical_share": point.optical_share}
            for point in points
        ],
        "crossovers": [
            {"link": chip.link, "bits": chip.bits, "rival": rival.device, "quantity": quantity}
            | {"wins": wins, "modelled_length": crossover}
            for chip, rival, quantity, wins, crossover in comparisons
        ],
        "lasers": [
            {"bits": bits, "modelled_loss_db": loss_db, "modelled_watts": watts}
            for bits, loss_db, watts in lasers
        ],
        "notes": _notes(asked),
        "plot": plot and str(plot),
    }
