"""What commands print: reports, progress, and errors of one line."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec

import typer
from rich.console import Console

from samebits.analysis.report import Report, printable

P = ParamSpec("P")
INTERRUPTED = 130


def show_json(content: object) -> None:
    typer.echo(json.dumps(content, indent=2))


def show_error(message: str) -> None:
    typer.echo(f"Error: {printable(message)}", err=True)


def show(report: Report, as_json: bool) -> None:
    if as_json:
        show_json(report.to_dict())
    else:
        console = Console()
        console.width = console.width if console.is_terminal else max(console.width, 100)
        console.print(report)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shown only on a terminal, and gone when the work is."""
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        status = 1
        try:
            return command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer ends quietly.
        except KeyboardInterrupt:
            status, message = INTERRUPTED, "interrupted. No output was left half written."
        except MemoryError as error:
            message = f"not enough memory. {error}"
        except OSError as error:
            message = (
                f"{error.filename}: {error.strerror}."
                if error.filename and error.strerror
                else str(error)
            )
        except (TypeError, ValueError) as error:
            message = str(error)
        show_error(message)
        raise typer.Exit(status)

    return run
