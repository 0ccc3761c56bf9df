"""The `samebits` command."""

import gc
import runpy
import signal
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Annotated, cast

import typer

from samebits.cli.output import reporting_errors, show_error

# Each command's module. Loading them all takes longer than many a command.
_COMMANDS = {
    "run": "models",
    "compare": "tools",
    "quantize": "checkpoints",
    "dequantize": "checkpoints",
    "explain": "tools",
    "identify": "tools",
    "vectors": "tools",
    "audit": "models",
    "dialects": "tools",
    "inspect": "tools",
}
# Click's UsageError, which Typer does not export, and has from Click or from its own copy of it.
_UsageError = cast(type[typer.BadParameter], typer.BadParameter.__base__)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("samebits"))
        raise typer.Exit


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


def _application(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        help="Quantize with a runtime's exact arithmetic, and find out why two runtimes differ.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in commands:
        command = getattr(import_module(f"samebits.cli.{_COMMANDS[name]}"), name)
        # So that a value such as -2.5 is not taken for an option.
        settings = {"ignore_unknown_options": name == "explain"}
        app.command(context_settings=settings)(reporting_errors(command))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _application(_COMMANDS)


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
    gc.freeze()  # What is loaded stays, so no collection need look through it.
    app = _application(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)
    # Only with no arguments is Typer left to report the error, as it then shows the help.
    try:
        sys.exit(app(standalone_mode=not sys.argv[1:]))
    except _UsageError as error:
        show_error(error.format_message())
        sys.exit(error.exit_code)
