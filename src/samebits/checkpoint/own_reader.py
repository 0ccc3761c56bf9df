"""Our own format back to floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

from samebits.checkpoint.own_format import FILE_PREFIX, KEYS, VERSION_KEY, Record, read_metadata
from samebits.checkpoint.plans import Job, Plan, copy_job, entries_of, safetensors_plan
from samebits.files.folder import is_shard
from samebits.files.numpy_file import writing_npy
from samebits.files.reading import open_file
from samebits.files.safetensors_file import entry_for
from samebits.files.stored import Entry, Stored, TensorFile, Write, about
from samebits.formula.types import float_type
from samebits.functions import dequantize, unpack
from samebits.params import Quantized


def own_version(folder: Path) -> str | None:
    """Version 1 has its shards under their first names, and its subfolders as they were."""
    shards = (path for path in folder.iterdir() if is_shard(path) and path.is_file())
    return next(filter(None, (open_file(own).metadata.get(VERSION_KEY) for own in shards)), None)


@dataclass(frozen=True)
class Dequantizer:
    prefixed: bool = True
    to_npy: bool = False

    def file_name(self, name: str) -> str:
        return name.removeprefix(FILE_PREFIX) if self.prefixed else name

    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        plans = []
        for shard in shards:
            with about(shard.path):
                plans.append(self._plan(shard))
        return plans

    def _plan(self, shard: TensorFile) -> Plan:
        jobs = _jobs(shard)
        entries = entries_of(jobs)
        if not self.to_npy:
            metadata = {key: own for key, own in shard.metadata.items() if key not in KEYS}
            return safetensors_plan(shard, jobs, metadata)
        if len(jobs) != 1 or not jobs[0].converts or entries[jobs[0].name].type_name == "BF16":
            raise ValueError(".npy holds one tensor, and no bfloat16. Name a .safetensors file.")
        return Plan(shard, jobs, partial(writing_npy, entry=entries[jobs[0].name]))


def _jobs(shard: TensorFile) -> list[Job]:
    dialect, records = read_metadata(shard.metadata)
    grid_names = {own for name, record in records.items() for own in record.grid_names(name)}
    for missing in sorted((records.keys() | grid_names) - shard.tensors.keys()):
        raise ValueError(f"its metadata needs the tensor {missing!r}, which is missing.")
    jobs = []
    for name, stored in shard.tensors.items():
        if name in records:
            record = records[name]
            grid = [shard.tensors[own] for own in record.grid_names(name)]
            with about(f"tensor {name!r}"):
                _check(record, stored, grid)
            entry = entry_for(float_type(record.dtype), record.shape)
            run = partial(_restore, name, entry, record, stored, grid, dialect)
            jobs.append(Job(name, sum(own.nbytes for own in (stored, *grid)), {name: entry}, run))
        elif name not in grid_names:
            jobs.append(copy_job(name, stored))
    return jobs


def _check(record: Record, codes: Stored, grid: list[Stored]) -> None:
    wanted = record.codes_entry
    if (codes.type_name, codes.shape, codes.nbytes) != wanted:
        raise ValueError(
            f"it is {codes.type_name} {codes.shape}, but its metadata needs "
            f"{wanted.type_name} {wanted.shape}."
        )
    for part in grid:
        if part.shape not in (record.grid_shape, ()) or part.type is None:
            raise ValueError(
                f"its grid is {part.type_name} {part.shape}, but its metadata needs numbers of "
                f"shape {record.grid_shape}."
            )


def _restore(
    name: str,
    entry: Entry,
    record: Record,
    stored: Stored,
    grid: list[Stored],
    dialect: str,
    write: Write,
) -> None:
    parts = [part.read() for part in grid]
    cut, row_shape, storage = record.rows, record.shape[1:], record.codes.storage
    runs = cut.runs()
    bits = len(runs[0]) * prod(row_shape) * (record.packed_bits or 8 * storage.itemsize)
    for rows, data in zip(runs, stored.pieces(-(-bits // 8)), strict=True):
        shape = (len(rows), *row_shape)
        if record.packed_bits:
            codes = unpack(data, record.codes, shape)
        else:
            codes = data.view(storage).reshape(shape)
        params = record.params(*(cut.part(part, rows) for part in parts))
        write(name, entry, dequantize(Quantized(codes, params), dialect, record.dtype))
