"""`startile run`."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from startile import ArgumentError, Runtime, Trace
from startile._attention import Call
from startile._files import out_file, read_qkv, writing_out
from startile.cli.output import JsonFlag, duration, print_json, printable
from startile.runtime.atomic import check_writable

_QUIET_SECONDS = 1.0
"""A run shorter than this shows no progress bar."""


def run(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="Holds the arrays q, k and v.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Gets the array out.")],
    causal: Annotated[bool, typer.Option("--causal", help="Hide later keys.")] = False,
    scale: Annotated[float | None, typer.Option(help="Default: 1/sqrt(head size).")] = None,
    q_offset: Annotated[
        str | None, typer.Option(help="top_left, bottom_right, N, or N,N,... for each sequence.")
    ] = None,
    layout: Annotated[str, typer.Option(help="bhld or blhd.")] = "bhld",
    tile: Annotated[str | None, typer.Option(metavar="QUERIES,KEYS", help="Tile size.")] = None,
    fuse: Annotated[bool, typer.Option(help="One flash task a tile, or three stages.")] = True,
    cpu: Annotated[int | None, typer.Option(help="CPU workers. Default: every core.")] = None,
    policy: Annotated[str, typer.Option(help="dmdas, dmda or eager.")] = "dmdas",
    trace: Annotated[Path | None, typer.Option(help="Save the trace here.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run attention on arrays from a file.

    INPUT and OUTPUT are each a .npz file, a .safetensors file, or a folder of .npy files.
    """
    q, k, v = read_qkv(source)
    _check_destinations(source, output, trace)
    if q_offset is not None and not causal:
        raise ArgumentError(
            "--q-offset has no effect without --causal: add that, or leave this out"
        )
    options = {
        "causal": causal,
        "scale": scale,
        "q_offset": _q_offset(q_offset),
        "layout": layout,
        "tile": None if tile is None else _integers("--tile", tile),
        "fuse": fuse,
    }
    with Runtime(cpu=cpu, policy=policy) as runtime:
        call = Call(q, k, v, runtime, **options)
        tasks = call.plan.count_tasks()
        with writing_out(output, call.shape, call.dtype) as out, _progress(runtime.trace, tasks):
            start = time.perf_counter()
            call.run(out)
            seconds = time.perf_counter() - start
    if trace is not None:
        runtime.trace.save(trace)

    written = out_file(output)
    if as_json:
        array = {"output": str(written), "shape": out.shape, "dtype": str(out.dtype)}
        print_json(array | {"tasks": tasks, "measured_seconds": seconds})
    else:
        took = f"{tasks} task(s) in {duration(seconds)}, measured with any compiling"
        print(f"Wrote out, {out.dtype} {out.shape}, to {printable(str(written))}: {took}.")


def _check_destinations(source: Path, output: Path, trace: Path | None) -> None:
    arrays = [f for f in source.glob("*") if f.suffix.lower() == ".npy" and f.name != "out.npy"]
    taken = {*map(os.path.realpath, (source, *arrays))}
    for option, path in (("--output", out_file(output)), ("--trace", trace)):
        if path is not None and os.path.realpath(path) in taken:
            raise ArgumentError(f"{option} {path} would overwrite a file that this run uses")
        taken |= {os.path.realpath(output), os.path.realpath(out_file(output))}
    if trace is not None and trace.parent != output:  # That folder may be yet to come.
        check_writable(trace)


def _q_offset(text: str | None) -> str | int | list[int] | None:
    if text is None or text[:1].isalpha():
        return text
    offsets = _integers("--q-offset", text)
    return offsets[0] if len(offsets) == 1 else offsets


def _integers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentError(
            f"{option} takes integers with commas between them, not {text!r}"
        ) from None


@contextmanager
def _progress(trace: Trace, tasks: int) -> Iterator[None]:
    """A bar on a terminal's standard error, drawn by a thread that counts finished tasks."""
    finished = threading.Event()

    def draw() -> None:
        if finished.wait(_QUIET_SECONDS) or not sys.stderr.isatty():
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as progress:
            bar = progress.add_task("attention", total=tasks, completed=trace.recorded)
            while not finished.wait(0.1):
                progress.update(bar, completed=trace.recorded)

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
