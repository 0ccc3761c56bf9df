"""Floats to our own format."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.checkpoint.error import RelativeError, coding
from samebits.checkpoint.own_format import (
    FILE_PREFIX,
    GRID_PARTS,
    KEYS,
    Record,
    metadata_for,
    packing_of,
)
from samebits.checkpoint.plans import Job, Loss, Plan, copy_job, entries_of
from samebits.checkpoint.selection import Selection, ignoring
from samebits.dialects.grid import AffineGrid
from samebits.dialects.registry import find
from samebits.files.safetensors_file import entry_for, writing_safetensors
from samebits.files.stored import Entry, Stored, TensorFile, Write, about
from samebits.formats import Int
from samebits.formula.types import float_type
from samebits.functions import pack, quantize
from samebits.params import Dynamic, Quantized

_ADVISED_BLOCK = 32


@dataclass(frozen=True)
class Quantizer:
    dynamic: Dynamic
    dialect: str
    selection: Selection

    def file_name(self, name: str) -> str:
        return FILE_PREFIX + name

    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        taken: dict[Path, set[str]] = defaultdict(set)
        for shard in shards:
            taken[shard.path.parent].update(shard.tensors)
        plans = []
        for shard in shards:
            with about(shard.path):
                plans.append(self._plan(shard, taken[shard.path.parent]))
        return plans

    def _plan(self, shard: TensorFile, taken: set[str]) -> Plan:
        if any(key in shard.metadata for key in KEYS):
            raise ValueError("it is already quantized. Dequantize it first.")
        jobs, records = [], {}
        for name, stored in shard.tensors.items():
            if not self.selection.takes(shard, name):
                jobs.append(copy_job(name, stored))
                continue
            # An empty tensor may claim any number of channels, each of which would get a scale.
            dynamic = self.dynamic if stored.nbytes else Dynamic(self.dynamic.dtype)
            coder = _Coder(name, stored, dynamic, self.dialect)
            records[name] = coder.record
            for clash in sorted(taken.intersection(coder.record.grid_names(name))):
                raise ValueError(
                    f"the grid of {name!r} needs the name {clash!r}, which a tensor already has. "
                    f"Copy it as it is with {ignoring(name)}."
                )
            with about(f"tensor {name!r}"):
                jobs.append(Job(name, stored.nbytes, coder.entries, coder.run))
        metadata = shard.metadata | metadata_for(self.dialect, records)
        writing = partial(writing_safetensors, planned=entries_of(jobs), metadata=metadata)
        return Plan(shard, jobs, writing)


class _Coder:
    """Codes one tensor."""

    def __init__(self, name: str, stored: Stored, dynamic: Dynamic, dialect: str) -> None:
        self.name, self.stored, self.dynamic, self.dialect = name, stored, dynamic, dialect
        codes = Int.of(dynamic.dtype)
        if isinstance(dynamic.axis, tuple):
            raise ValueError("a checkpoint has blocks along one axis, not two.")
        self.record = Record(
            grid="affine" if find(dialect).grid is AffineGrid else "range",
            min=codes.min,
            max=codes.max,
            storage=codes.storage.name,
            axis=dynamic.axis,
            block_size=dynamic.block_size,
            packed_bits=packing_of(codes),
            shape=stored.shape,
            dtype=float_type(stored.type).name,
        )

    @property
    def entries(self) -> dict[str, Entry]:
        shape = self.record.grid_shape
        # The dialect chooses the grid's types. None has a longer name, or more bytes.
        most = Entry("BF16", shape, 8 * prod(shape))
        grid = dict.fromkeys(self.record.grid_names(self.name), most)
        return {self.name: self.record.codes_entry} | grid

    def run(self, write: Write) -> Loss:
        record, error, grids = self.record, RelativeError(), []
        entry = record.codes_entry
        for codes, grid in self._pieces(error):
            write(
                self.name, entry, pack(codes, record.packed_bits) if record.packed_bits else codes
            )
            grids.append(grid)
        first, second = (
            np.concatenate(own) if len(own) > 1 else own[0] for own in zip(*grids, strict=True)
        )
        if record.grid == "affine":
            second = _compact(second, record.codes)
        for name, values in zip(record.grid_names(self.name), (first, second), strict=True):
            write(name, entry_for(values.dtype, values.shape), values)
        return Loss(error.value, self._remedy)

    def _pieces(self, error: RelativeError) -> Iterator[tuple[NDArray[Any], list[NDArray[Any]]]]:
        """The codes and the two parts of the grid, for each run of rows."""
        record, type = self.record, float_type(self.record.dtype)
        runs, row_shape = record.pieces(measuring=True), record.shape[1:]
        size = len(runs[0]) * prod(row_shape) * type.itemsize
        for rows, data in zip(runs, self.stored.pieces(size), strict=True):
            x = data.view(type).reshape(len(rows), *row_shape)
            with coding(self.name, x):
                codes, params = quantize(x, self.dynamic, self.dialect)
                grid = [np.asarray(getattr(params, part)) for part in GRID_PARTS[record.grid]]
                # Made as the reader makes it, so that what it would refuse is never written.
                error.include(x, Quantized(codes, record.params(*grid)), self.dialect)
            yield codes, grid

    def _remedy(self, max_error: float) -> str | None:
        """The first of some finer grids that is found to meet the limit."""
        own, axis = self.dynamic, self.dynamic.axis
        if not own.block_size:
            axis = 1  # the inputs of a linear layer or a convolution
        block_size = min(own.block_size or _ADVISED_BLOCK, _ADVISED_BLOCK)
        blocks = f"--axis {axis} --block-size {block_size}"
        trials = {blocks: Dynamic(own.dtype, axis, block_size, own.symmetric)}
        for dtype in (f"int{bits}" for bits in (4, 8, 16) if bits > own.dtype.bits):
            trials[f"--dtype {dtype}"] = Dynamic(dtype, own.axis, own.block_size, own.symmetric)
            trials[f"--dtype {dtype} {blocks}"] = Dynamic(dtype, axis, block_size, own.symmetric)
        for options, dynamic in trials.items():
            with suppress(ValueError):
                loss = _Coder(self.name, self.stored, dynamic, self.dialect).run(lambda *_: None)
                if loss.error <= max_error:
                    return options
        return None


def _compact(zero_points: NDArray[Any], codes: Int) -> NDArray[Any]:
    """One number if all are the same; and in the codes' type, unless some are fractions."""
    if zero_points.size and zero_points.min() == zero_points.max():
        zero_points = np.asarray(zero_points.flat[0])
    narrow = zero_points.astype(codes.storage)
    return narrow if np.array_equal(narrow, zero_points) else zero_points
