"""Test vectors, for whoever implements a dialect in C or in hardware."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from samebits.analysis.probes import probes, spread
from samebits.analysis.report import Report, Table, plain
from samebits.analysis.subject import (
    Grid,
    Subject,
    dialect_names,
    differs,
    on_host,
    one_group,
    operator_of,
)
from samebits.dialects.registry import find
from samebits.files.vector_formats import write_vectors
from samebits.formula.types import Array, float_type
from samebits.operators.operator import CODES, REALS

_SEPARATORS = 32  # for each other formula
# Of each kind of probe, unless there are so few in all that every one is kept.
_MOST = {
    "tie": 512,
    "threshold": 512,
    "neighbour": 1024,
    "codes": 256,
    "saturation": 32,
    "special": 32,
}
_FEW = 256


@dataclass(frozen=True, repr=False)
class Vectors(Report):
    """Unpacks as `(inputs, expected)`. With several operands, `inputs` is a tuple of arrays."""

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

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """By the suffix: .npz, .csv, .h for C, or .mem or .hex for `$readmemh`."""
        about = [
            f"{self.op} in the dialect {self.dialect}",
            *(" ".join(repr(g).split()) for g in self.grids),
        ]
        write_vectors(Path(path), self.columns, self.kinds, about, overwrite=overwrite)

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
    """`inputs` has a grid for each operand that holds codes, or a type for one that holds floats.

    They are `params` and float32 by default. Per channel, each channel has its own vectors.
    """
    signature, grid = operator_of("vectors", op), on_host("vectors", params)
    holds = list(signature.tensors.values())
    inputs = inputs or [grid if kind is CODES else "float32" for kind in holds]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(holds):
        raise ValueError(
            f"vectors: inputs must list {len(holds)} for {signature.name}, not {inputs!r}."
        )
    operands = [
        (np.zeros(1, float_type(own)) if kind is REALS else (np.zeros(0, int), own))
        for own, kind in zip(inputs, holds, strict=True)
    ]
    blank = Subject.of("vectors", operands if len(holds) > 1 else operands[0], grid, op)
    grids = blank.grids
    channels = {np.size(operand) for own in grids for operand in own._values} - {1} or {1}
    axes = {own.axis for own in grids if own.axis is not None}
    if any(own.block_size for own in grids) or len(channels) > 1 or len(axes) > 1:
        raise ValueError(
            "vectors: the grids must be per tensor, or have one axis and one number of channels. "
            "A block is as a channel."
        )
    rows = [
        _one_channel(
            replace(blank, grids=tuple(one_group(g, c) for g in grids)), find(dialect).name
        )
        for c in range(*channels)
    ]
    *arrays, kinds = (
        [_along(min(axes), column) for column in zip(*rows, strict=True)] if axes else rows[0]
    )
    columns = dict(zip((*signature.tensors, "expected"), arrays, strict=True))
    return Vectors(dialect, signature.name, grids, columns, kinds)


def _along(axis: int, rows: Sequence[Array]) -> Array:
    length = max(map(len, rows))
    stacked = np.stack([np.resize(row, length) for row in rows])
    extra = max(axis + 1 if axis >= 0 else -axis, 2) - 2
    return np.ascontiguousarray(np.moveaxis(stacked.reshape(*stacked.shape, *[1] * extra), 0, axis))


def _one_channel(blank: Subject, dialect: str) -> list[Array]:
    others = dialect_names("vectors", None)
    subject, kinds = probes(blank, dialect, others)
    expected, kept = subject.run(dialect), np.full(len(kinds), len(kinds) <= _FEW)
    for kind, most in _MOST.items():
        kept[spread(kinds == kind, most)] = True
    for _, result in subject.outcomes(others, {}):
        chosen = spread(differs(result, expected), _SEPARATORS)
        kinds[chosen[~kept[chosen]]] = "separating"
        kept[chosen] = True
    return [array[kept] for array in (*subject.tensors, expected, kinds)]
