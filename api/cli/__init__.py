"""The `startile` command. A user's mistake gives one line on standard error, and exit status 2."""

import io
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import typer

from startile import StartileError, TaskError, __version__
from startile.cli import calibrate, demo, machine, models, run
from startile.cli.output import printable
from startile.cli.photonic import app as photonic_app
from startile.cli.trace import app as trace_app

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo.demo, run.run, machine.machine, models.models, calibrate.calibrate):
    app.command()(command)
app.add_typer(trace_app, name="trace")
app.add_typer(photonic_app, name="photonic")


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Print it.")
) -> None:
    """Tiled attention on a task-graph runtime."""
    if version or context.invoked_subcommand is None:
        print(f"startile {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of a user's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), _terminating_like_ctrl_c():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            return app(arguments, prog_name="startile", standalone_mode=False) or 0
        except (KeyboardInterrupt, typer.Abort):
            return 130
        except (TaskError, MemoryError) as error:
            _say("error", error)
            return 1
        except StartileError as error:
            _say("error", error)
            return 2
        except Exception as error:
            if not hasattr(error, "format_message"):  # Typer does not export its usage errors.
                raise
            _say("error", error.format_message())
            return 2


@contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    """Treat `kill` and a closed terminal as Ctrl-C, so that the run removes its unfinished output.
    A signal that is ignored, as under `nohup`, stays ignored."""
    with ExitStack() as restoring:
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
            if number is not None and signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, signal.default_int_handler)
                restoring.callback(signal.signal, number, previous)
        yield


def _say(level: str, message: Any) -> None:
    print(f"startile: {level}: {printable(str(message))}", file=sys.stderr)
