"""Carries a writer's plans out, into a file or into a folder. Every format shares this."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from samebits.arrays.buffers import kept_bytes, release_memory
from samebits.checkpoint.error import check_limit
from samebits.checkpoint.plans import Conversion, Plan
from samebits.checkpoint.summary import Summary, TensorError
from samebits.files.atomic import check_apart, filling, mode_of, new_file, replacing
from samebits.files.folder import Folder, Index, is_index, is_shard
from samebits.files.stored import Entry, about

# Called with the bytes read so far, and the bytes to read in all.
Progress = Callable[[int, int], None]
_MOST_KEPT = 80 << 20  # bytes of buffers


def write_checkpoint(
    conversion: Conversion,
    target: Path,
    *,
    overwrite: bool,
    max_error: float | None,
    progress: Progress | None,
) -> Summary:
    source, writer = conversion.source, conversion.writer
    if isinstance(source, Folder):
        check_apart(target, source.path, *source.subfolders, *source.files)
        run = _Run(writer.plan(source.shards), source.path, max_error, progress)
        removed = _write_folder(source, target, conversion, run, overwrite)
        left_out = sorted(path.relative_to(source.path).as_posix() for path in source.left_out)
        return run.summary()._replace(left_out=left_out, removed=removed)
    check_apart(target, source.path)
    run = _Run(writer.plan([source]), source.path.parent, max_error, progress)
    with replacing(target, overwrite=overwrite, mode=mode_of(source.path)) as file:
        run.write(run.plans[0], file)
    return run.summary()


class _Run:
    """Runs the jobs, and keeps account of them."""

    def __init__(
        self, plans: Sequence[Plan], root: Path, max_error: float | None, progress: Progress | None
    ) -> None:
        self.plans, self.root, self.max_error, self.progress = plans, root, max_error, progress
        self.jobs = [job for plan in plans for job in plan.jobs]
        self.done, self.total = 0, sum(job.bytes_read for job in self.jobs)
        self.sizes: dict[Path, dict[str, int]] = {}  # of the tensors written for each shard
        self.errors: list[TensorError] = []
        self.coded_weights = self.coded_bytes = 0

    def write(self, plan: Plan, file: BinaryIO) -> None:
        path = plan.source.path
        sizes = self.sizes[path] = {}

        def counting(name: str, entry: Entry, piece: NDArray[Any]) -> None:
            sizes[name] = entry.nbytes
            write(name, entry, piece)

        with plan.writing(file) as write:
            for job in plan.jobs:
                with about(f"{path}: tensor {job.name!r}"):
                    if loss := job.run(counting):
                        check_limit(job.name, loss, self.max_error)
                        shown = path.relative_to(self.root).as_posix()
                        self.errors.append(TensorError(shown, job.name, loss.error))
                        self.coded_weights += prod(plan.source.tensors[job.name].shape)
                        self.coded_bytes += sum(sizes[name] for name in job.entries)
                # Tensors of other sizes cannot use the buffers, but making them again takes time.
                if kept_bytes() > _MOST_KEPT:
                    release_memory()
                self.done += job.bytes_read
                if self.progress:
                    self.progress(self.done, self.total)

    def summary(self) -> Summary:
        converted, weights = sum(job.converts for job in self.jobs), self.coded_weights
        return Summary(
            converted=converted,
            copied=len(self.jobs) - converted,
            bytes_read=self.total,
            bytes_written=sum(sum(sizes.values()) for sizes in self.sizes.values()),
            bits_per_weight=8 * self.coded_bytes / weights if weights else None,
            errors=sorted(self.errors, key=lambda own: -own.error),
        )


def _write_folder(
    source: Folder, target: Path, conversion: Conversion, run: _Run, overwrite: bool
) -> list[str]:
    """Gives the names of the files that it removes."""
    writer, rewritten = conversion.writer, conversion.rewritten
    converted = [*(plan.source.path for plan in run.plans), *(own.path for own in source.indexes)]
    names = {path: path.relative_to(source.path) for path in source.files}
    names |= {path: names[path].with_name(writer.file_name(path.name)) for path in converted}
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise ValueError(f"{source.path}: two of its files would both become {name}.")
    folders = {
        path.relative_to(source.path): mode_of(path) for path in (source.path, *source.subfolders)
    }
    stale = _stale(target, {names[path].parent for path in converted}, set(names.values()))

    with filling(target, folders, names.values(), overwrite=overwrite, stale=stale) as folder:
        # These come first, so that one which cannot be read costs no wait.
        for path in source.others:
            with path.open("rb") as other, new_file(folder / names[path], mode_of(path)) as file:
                shutil.copyfileobj(BytesIO(rewritten[path]) if path in rewritten else other, file)
        for plan in run.plans:
            with new_file(folder / names[plan.source.path], mode_of(plan.source.path)) as file:
                run.write(plan, file)
        for index in source.indexes:
            with new_file(folder / names[index.path], mode_of(index.path)) as file:
                file.write(_rewritten(index, names, run.sizes))
    return [name.as_posix() for name in stale]


def _stale(target: Path, folders: set[Path], written: set[Path]) -> list[Path]:
    """An older checkpoint's shards and indexes, which a loader would mix with the new ones."""
    present = (path for folder in folders for path in (target / folder).glob("*"))
    older = {path.relative_to(target) for path in present if is_shard(path) or is_index(path)}
    return sorted(older - written)


def _rewritten(
    index: Index, names: Mapping[Path, Path], sizes: Mapping[Path, Mapping[str, int]]
) -> bytes:
    content, folder = dict(index.content), names[index.path].parent
    content["weight_map"] = {
        tensor: names[shard].relative_to(folder).as_posix()
        for shard in index.shards
        for tensor in sizes[shard]
    }
    if isinstance(content.get("metadata"), dict):
        total = sum(sum(sizes[shard].values()) for shard in index.shards)
        content["metadata"] = content["metadata"] | {"total_size": total}
    return (json.dumps(content, indent=2) + "\n").encode()
