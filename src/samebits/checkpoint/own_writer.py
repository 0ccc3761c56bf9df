"""Floats to our own format."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.checkpoint.coder import Storing, code
from samebits.checkpoint.error import coding
from samebits.checkpoint.own_format import (
    FILE_PREFIX,
    GRID_PARTS,
    KEYS,
    Record,
    metadata_for,
)
from samebits.checkpoint.plans import Job, Loss, Plan, copy_job, safetensors_plan
from samebits.checkpoint.selection import Selection, ignoring
from samebits.files.safetensors_file import entry_for
from samebits.files.stored import Entry, Stored, TensorFile, Write, about
from samebits.formats import Format
from samebits.params import Dynamic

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
        return safetensors_plan(shard, jobs, metadata)


class _Coder:
    """Codes one tensor."""

    def __init__(self, name: str, stored: Stored, dynamic: Dynamic, dialect: str) -> None:
        self.name, self.stored, self.dynamic, self.dialect = name, stored, dynamic, dialect
        self.record = Record.of(stored, dynamic, dialect)

    @property
    def entries(self) -> dict[str, Entry]:
        shape = self.record.grid_shape
        # The dialect chooses the grid's types. None has a longer name, or more bytes.
        most = Entry("F8_E8M0", shape, 8 * max(prod(shape), 1))
        grid = dict.fromkeys(self.record.grid_names(self.name), most)
        return {self.name: self.record.codes_entry} | grid

    def run(self, write: Write) -> Loss:
        name, record = self.name, self.record
        write_codes = partial(write, name, record.codes_entry)
        storing = Storing(record.packed_bits)
        grid, error = code(name, self.stored, self.dynamic, self.dialect, storing, write_codes)
        parts = [np.asarray(getattr(grid, part)) for part in GRID_PARTS[record.grid]]
        with coding(name, parts[0]):
            record.params(*parts)  # as the reader will, so that nothing it refuses is written
        if record.grid == "affine":
            parts[1] = _compact(parts[1], record.codes)
        for own, values in zip(record.grid_names(name), parts, strict=True):
            write(own, entry_for(values.dtype, values.shape), values)
        return Loss(error, self._remedy)

    def _remedy(self, max_error: float) -> str | None:
        """The first of some finer grids that is found to meet the limit."""
        own, axis = self.dynamic, self.dynamic.axis
        if not own.block_size:
            axis = 1  # the inputs of a linear layer or a convolution
        if own.dtype.block_size or isinstance(axis, tuple):
            return None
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


def _compact(zero_points: NDArray[Any], codes: Format) -> NDArray[Any]:
    """One number if all are the same; and in the codes' type, unless some are fractions."""
    if zero_points.size and zero_points.min() == zero_points.max():
        zero_points = np.asarray(zero_points.flat[0])
    narrow = zero_points.astype(codes.storage)
    return narrow if np.array_equal(narrow, zero_points) else zero_points
