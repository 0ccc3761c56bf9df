"""Test vectors, for whoever implements a dialect in C or in hardware."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samebits.analysis.probes import code_probes, float_probes
from samebits.analysis.report import Report, Table, plain
from samebits.analysis.subject import (
    OPERAND_GRIDS,
    Array,
    Grid,
    Subject,
    dialect_names,
    differs,
    on_host,
    one_group,
    operator_name,
)
from samebits.dialects.registry import find
from samebits.files.vector_formats import write_vectors

_SEPARATORS = 32  # for each other formula
_PAIRS = 512


@dataclass(frozen=True, repr=False)
class Vectors(Report):
    """Unpacks as `(inputs, expected)`. For add, `inputs` is a pair of arrays."""

    dialect: str
    op: str
    grids: tuple[Grid, ...]
    columns: dict[str, Array]  # the inputs by name, then "expected"
    kinds: Array

    @property
    def inputs(self) -> Any:
        *inputs, _ = self.columns.values()
        return inputs[0] if len(inputs) == 1 else tuple(inputs)

    @property
    def expected(self) -> Array:
        return self.columns["expected"]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.expected))

    def save(self, path: str | Path) -> None:
        """By the suffix: .npz, .csv, .h for C, or .mem or .hex for `$readmemh`."""
        about = [
            f"{self.op} in the dialect {self.dialect}",
            *(" ".join(repr(g).split()) for g in self.grids),
        ]
        write_vectors(Path(path), self.columns, self.kinds, about)

    def parts(self) -> list[str | Table]:
        counts = Counter(self.kinds.ravel().tolist())
        title = f"{self.expected.size:,} test vectors for {self.op} in {self.dialect}"
        return [title, Table(("kind", "vectors"), list(counts.items()))]

    def to_dict(self) -> dict[str, Any]:
        facts = {"dialect": self.dialect, "op": self.op, "grids": list(map(repr, self.grids))}
        return dict(plain(facts | self.columns | {"kind": self.kinds}))


def vectors(
    params: Any, dialect: str, op: str = "quantize", inputs: Sequence[Any] | None = None
) -> Vectors:
    """`inputs` has the grids of the operands of add or requantize, which are `params` by default.

    Per channel, each channel has its own vectors, along the axis of `params`.
    """
    op, grid = operator_name("vectors", op), on_host("vectors", params)
    count = OPERAND_GRIDS.get(op, 0)
    if inputs is not None and len(inputs) != count:
        raise ValueError(f"vectors: inputs must have {count} grids for {op}, not {len(inputs)}.")
    grids = (*(on_host("vectors", own) for own in inputs or [grid] * count), grid)
    if any(own.block_size for own in grids):
        raise ValueError(
            "vectors: params must be per tensor or per channel. A block is as a channel."
        )
    channels = max(np.size(operand) for own in grids for operand in own._operands)
    rows = [
        _one_channel(op, tuple(one_group(own, c) for own in grids), find(dialect).name)
        for c in range(channels)
    ]
    *arrays, kinds = (
        rows[0]
        if grid.axis is None
        else (_along(grid.axis, column) for column in zip(*rows, strict=True))
    )
    names = (*Subject(op, (), grids).operation(dialect).tensors, "expected")
    return Vectors(dialect, op, grids, dict(zip(names, arrays, strict=True)), kinds)


def _along(axis: int, rows: Sequence[Array]) -> Array:
    length = max(map(len, rows))
    stacked = np.stack([np.resize(row, length) for row in rows])
    extra = max(axis + 1 if axis >= 0 else -axis, 2) - 2
    return np.ascontiguousarray(np.moveaxis(stacked.reshape(*stacked.shape, *[1] * extra), 0, axis))


def _one_channel(op: str, grids: tuple[Grid, ...], dialect: str) -> list[Array]:
    others = dialect_names("vectors", None)
    if op in ("quantize", "fake_quantize"):
        probes = float_probes(grids[0], dialect, others)
        tensors: tuple[Array, ...] = (np.concatenate(list(probes.values())),)
        kinds = np.repeat(list(probes), [len(values) for values in probes.values()])
        kept = kinds != "rival threshold"
    else:
        tensors = code_probes(grids[: 2 if op == "add" else 1])
        kinds = np.full(len(tensors[0]), "codes", "U15")
        kept = np.zeros(len(kinds), bool)
        kept[np.random.default_rng(0).permutation(len(kinds))[:_PAIRS]] = kept[[0, -1]] = True

    subject = Subject(op, tensors, grids)
    expected = subject.run(dialect)
    for _, result in subject.outcomes(others, {}):
        where = np.flatnonzero(differs(result, expected))
        chosen = where[:: max(len(where) // _SEPARATORS, 1)]
        kinds[chosen[~kept[chosen]]] = "separating"
        kept[chosen] = True
    bits = np.stack([tensor.view(f"u{tensor.itemsize}") for tensor in tensors], axis=1)
    first_of_each = np.sort(
        np.flatnonzero(kept)[np.unique(bits[kept], axis=0, return_index=True)[1]]
    )
    return [array[first_of_each] for array in (*tensors, expected, kinds)]
