"""The `samebits` command."""

import runpy
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from samebits.cli import checkpoints, models, tools
from samebits.cli.output import reporting_errors

app = typer.Typer(
    help="Quantize with a runtime's exact arithmetic, and find out why two runtimes differ.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("samebits"))
        raise typer.Exit


@app.callback()
@reporting_errors
def _options(
    plugin: Annotated[
        list[Path] | None,
        typer.Option(help="A Python file to run first, which registers dialects."),
    ] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    for path in plugin or ():
        runpy.run_path(str(path))


_COMMANDS: tuple[Callable[..., None], ...] = (
    models.run,
    tools.compare,
    checkpoints.quantize,
    checkpoints.dequantize,
    tools.explain,
    tools.identify,
    tools.vectors,
    models.audit,
    tools.dialects,
    tools.inspect,
)
for command in _COMMANDS:
    # So that a value such as -2.5 is not taken for an option.
    app.command(context_settings={"ignore_unknown_options": command is tools.explain})(
        reporting_errors(command)
    )


def _clean_up_on_signals() -> None:
    """Whatever asks the process to end is taken as Ctrl-C, so that partial outputs are removed."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1", "SIGUSR2", "SIGALRM")
    known = [getattr(signal, name) for name in names if hasattr(signal, name)]
    # What is ignored stays so, as under nohup.
    caught = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]

    def interrupt(number: int, frame: object) -> None:
        # A closing terminal sends SIGHUP twice, and the second must not stop the cleaning.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    for number in caught:
        signal.signal(number, interrupt)


def main() -> None:
    _clean_up_on_signals()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app()
