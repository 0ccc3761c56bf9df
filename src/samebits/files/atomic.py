"""Outputs that appear whole or not at all, and never in an input's place."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_apart(output: Path, *inputs: Path) -> None:
    """Links are followed, so another name for an input is refused too."""
    for source in inputs:
        same = output.exists() and source.exists() and output.samefile(source)
        if same or output.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"{output} would overwrite the input {source}. Name another output.")


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    target = path.resolve()
    staging = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        yield staging
        if target.exists():
            shutil.copymode(target, staging)
            if target.is_dir():
                target.rmdir()
        staging.replace(target)
    except BaseException as error:
        shutil.rmtree(staging) if staging.is_dir() else staging.unlink(missing_ok=True)
        if isinstance(error, OSError) and (
            not error.filename or staging.name in str(error.filename)
        ):
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists and is not a file.")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists. Name another output, or replace it with --overwrite.")
    with _staged(path) as staging, staging.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} exists and is not an empty folder.")
    with _staged(path) as staging:
        staging.mkdir()
        yield staging
