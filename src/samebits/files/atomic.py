"""Outputs that appear whole or not at all, and replace nothing unasked."""

import os
import secrets
import shutil
import stat
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_SECONDS_BETWEEN_SYNCS = 0.05


def check_apart(output: Path, *inputs: Path) -> None:
    """Links are followed, so another name for an input is refused too."""
    place = _real(output)
    for source in inputs:
        same = output.exists() and source.exists() and output.samefile(source)
        if same or _real(source).is_relative_to(place):
            raise ValueError(f"{output} would overwrite the input {source}. Name another output.")
        if place.is_relative_to(_real(source)):
            raise ValueError(
                f"{output} is inside {source}, where it could overwrite the input. Name an output "
                "outside it."
            )


def mode_of(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def replacing(path: Path, *, overwrite: bool = False, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file to write, which takes the name `path` when it is whole. It is no wider than `mode`."""
    check_file(path, overwrite)
    target = _real(path)
    with _staged(target.parent, path) as staging:
        if target.exists():
            mode &= mode_of(target)
        with new_file(staging, mode) as file:
            yield file
        check_file(path, overwrite)  # Another program may have made it meanwhile.
        staging.replace(target)


@contextmanager
def new_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A file that did not exist, and that is on the disk when the block ends."""

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, mode & 0o666)

    with open(path, "xb", opener=create) as file:
        with _syncing(file.fileno()):
            yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def filling(
    path: Path,
    folders: Mapping[Path, int],
    files: Collection[Path],
    *,
    overwrite: bool = False,
    stale: Collection[Path] = (),
) -> Iterator[Path]:
    """A hidden folder to write `files` into, which appear in `path` when all are whole.

    `folders` are made in it with their modes, parents first, from "." on. If `path` exists it
    stays, as it may be a mount point or a shell's current folder. It then loses only the `stale`
    files and those that are written again. All these names are relative to `path`.
    """
    exists = os.path.lexists(path)
    if exists:
        _check_folder(path, folders, [*files, *stale], overwrite)
    with _staged(path if exists else path.parent, path) as staging:
        staging.mkdir(0o700)
        new = staging / "new"
        for folder, mode in folders.items():
            (new / folder).mkdir(mode & 0o777 | 0o700)
        yield new
        if not os.path.lexists(path):
            new.rename(path)
            return
        arrivals = list(_arrivals(new, path))
        replaced = [(source, target) for source, target in arrivals if os.path.lexists(target)]
        for source, target in replaced:
            check_file(target, overwrite)
            if target.exists():
                source.chmod(mode_of(source) & mode_of(target))
        leaving = [target for _, target in replaced] + [path / name for name in stale]
        _rename_all([(old, staging / str(index)) for index, old in enumerate(leaving)] + arrivals)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve may raise for a loop of links.


def check_file(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists and is not a file.")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists. Name another output, or replace it with --overwrite.")
    if path.exists() and not mode_of(path) & 0o222:
        raise ValueError(f"{path} is read-only. Name another output, or make it writable.")


def _check_folder(
    path: Path, folders: Collection[Path], files: Collection[Path], overwrite: bool
) -> None:
    if not path.is_dir():
        raise ValueError(f"{path} exists and is not a folder.")
    # A fresh file system has a lost+found.
    present = sorted(child.name for child in path.iterdir() if child.name != "lost+found")
    if present and not overwrite:
        raise ValueError(
            f"{path} is not an empty folder: it holds {present[0]}. Name another output, or "
            "replace the checkpoint in it with --overwrite."
        )
    for inner in (path / folder for folder in folders if folder.parts):
        if inner.is_symlink() or inner.is_file():
            raise ValueError(f"{inner} is a link or a file, where a folder must go.")
    for name in files:
        check_file(path / name, overwrite)


@contextmanager
def _staged(parent: Path, output: Path) -> Iterator[Path]:
    """A hidden name that is gone afterwards. Errors about it name the output instead."""
    staging = parent / f".samebits.{secrets.token_hex(4)}.partial"
    try:
        yield staging
    except OSError as error:
        if error.strerror and (not error.filename or staging.name in str(error.filename)):
            error.filename = str(output)
        raise
    finally:
        if os.path.lexists(staging):
            shutil.rmtree(staging) if staging.is_dir() else staging.unlink()


@contextmanager
def _syncing(descriptor: int) -> Iterator[None]:
    """Keeps the disk busy during the work, which would else be followed by as long a wait."""
    done = threading.Event()
    errors: list[OSError] = []

    def sync() -> None:
        try:
            while not done.wait(_SECONDS_BETWEEN_SYNCS):
                os.fsync(descriptor)
        except OSError as error:
            errors.append(error)  # The system reports a failed write only once.

    thread = threading.Thread(target=sync, daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
    thread.join()
    if errors:
        raise errors[0]


def _arrivals(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that merge one folder into another."""
    for child in sorted(source.iterdir()):
        if child.is_dir() and (target / child.name).is_dir():
            yield from _arrivals(child, target / child.name)
        else:
            yield child, target / child.name


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    """All of them or, after a failure or an interruption, none."""
    begun = []
    try:
        for source, target in renames:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source) and os.path.lexists(target):
                target.rename(source)
        raise
