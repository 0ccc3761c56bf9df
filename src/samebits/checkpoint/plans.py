"""What each stored tensor turns into. All is worked out and checked before anything is written."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from samebits.checkpoint.format import KEYS, Record, metadata_for, packing_of, read_metadata
from samebits.dialects.registry import find
from samebits.files.reading import about
from samebits.files.safetensors_file import TYPE_NAMES, Entry
from samebits.files.stored import Stored, TensorFile
from samebits.formula import AffineGrid
from samebits.formula.types import U8, float_type
from samebits.operations.binding import bind
from samebits.operations.operation import Operation
from samebits.ops import dequantize, quantize
from samebits.packing import pack, unpack
from samebits.params import Affine, Dynamic, Quantized, Range
from samebits.targets.problem import Spec


class Job(NamedTuple):
    name: str
    bytes_read: int
    entries: dict[str, Entry]
    run: Callable[[], Sequence[NDArray[Any]]]
    converts: bool = True


class Plan(NamedTuple):
    source: TensorFile
    jobs: list[Job]
    metadata: dict[str, str]

    @property
    def entries(self) -> dict[str, Entry]:
        return {name: entry for job in self.jobs for name, entry in job.entries.items()}


def plan_quantize(source: TensorFile, dynamic: Dynamic, dialect: str, taken: set[str]) -> Plan:
    """`taken` has the names of every tensor of the checkpoint."""
    if any(key in source.metadata for key in KEYS):
        raise ValueError("it is already quantized. Dequantize it first.")
    grid, codes = "affine" if find(dialect).grid is AffineGrid else "range", dynamic.dtype
    jobs, records = [], {}
    for name, stored in source.tensors.items():
        if stored.type is None or not stored.is_weight:
            jobs.append(_copy(name, stored))
            continue
        facts = (
            dynamic.axis,
            dynamic.block_size,
            packing_of(codes),
            stored.shape,
            stored.type.name,
        )
        records[name] = record = Record(grid, codes.min, codes.max, codes.storage.name, *facts)
        for clash in taken.intersection(record.parameter_names(name)):
            raise ValueError(
                f"the grid of {name!r} needs the name {clash!r}, which a tensor already has."
            )
        with about(f"tensor {name!r}"):
            operation = Operation("quantize", dialect, (dynamic._form,))
            _, *grid_specs = bind(
                operation, [Spec.dense(stored.type, stored.shape)]
            ).problem.results
        specs = map(_entry, (_stored_codes(record), *grid_specs))
        entries = dict(zip((name, *record.parameter_names(name)), specs, strict=True))
        jobs.append(
            Job(name, stored.nbytes, entries, partial(_quantized, stored, record, dynamic, dialect))
        )
    return Plan(source, jobs, source.metadata | metadata_for(dialect, records))


def plan_dequantize(source: TensorFile) -> Plan:
    dialect, records = read_metadata(source.metadata)
    grid_names = {own for name, record in records.items() for own in record.parameter_names(name)}
    for missing in sorted((records.keys() | grid_names) - source.tensors.keys()):
        raise ValueError(f"its metadata needs the tensor {missing!r}, which is missing.")
    jobs = []
    for name, stored in source.tensors.items():
        if name in records:
            record, wanted = records[name], _stored_codes(records[name])
            if (stored.type_name, stored.shape, stored.nbytes) != _entry(wanted):
                raise ValueError(
                    f"tensor {name!r} is {stored.type_name} {stored.shape}, but its "
                    f"metadata needs {wanted.type} {wanted.shape}."
                )
            parts = [stored, *(source.tensors[own] for own in record.parameter_names(name))]
            entries = {name: _entry(Spec.dense(float_type(record.dtype), record.shape))}
            jobs.append(
                Job(
                    name,
                    sum(p.nbytes for p in parts),
                    entries,
                    partial(_restored, parts, record, dialect),
                )
            )
        elif name not in grid_names:
            jobs.append(_copy(name, stored))
    return Plan(
        source, jobs, {key: value for key, value in source.metadata.items() if key not in KEYS}
    )


def _entry(spec: Spec) -> Entry:
    return TYPE_NAMES[spec.type.name], spec.shape, spec.nbytes


def _stored_codes(record: Record) -> Spec:
    if record.packed_bits:
        return Spec.dense(U8, (-(-prod(record.shape) * record.packed_bits // 8),))
    return Spec.dense(record.codes.storage, record.shape)


def _copy(name: str, stored: Stored) -> Job:
    if stored.type is not None and stored.type.name not in TYPE_NAMES:
        raise ValueError(f"tensor {name!r} is {stored.type}, which safetensors cannot hold.")
    entry = (stored.type_name, stored.shape, stored.nbytes)
    return Job(name, stored.nbytes, {name: entry}, lambda: [stored.read()], converts=False)


def _quantized(
    stored: Stored, record: Record, dynamic: Dynamic, dialect: str
) -> list[NDArray[Any]]:
    codes, params = quantize(stored.read(), dynamic, dialect)
    return [pack(codes, record.packed_bits) if record.packed_bits else codes, *params._operands]


def _restored(parts: list[Stored], record: Record, dialect: str) -> list[NDArray[Any]]:
    codes, first, second = (part.read() for part in parts)
    if record.packed_bits:
        codes = unpack(codes, record.codes, record.shape)
    kind = Affine if record.grid == "affine" else Range
    params = kind(first, second, record.codes, record.axis, record.block_size)
    return [dequantize(Quantized(codes, params), dialect, record.dtype)]
