"""Test vectors, for whoever implements a dialect in C or in hardware."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from samebits.analysis.aiming import aimed, drawn
from samebits.analysis.arrays import differs
from samebits.analysis.grids import Grid, on_host, one_group, parameters
from samebits.analysis.probes import probes, spread
from samebits.analysis.report import Report, Table, plain
from samebits.analysis.scale_probes import measured_probes
from samebits.analysis.subject import Subject, dialect_names, operator_of, takes_floats
from samebits.attributes import from_options
from samebits.dialects.registry import find
from samebits.files.vector_formats import write_vectors
from samebits.formats import Float
from samebits.formula.types import BOOL, Array, Shape, float_type
from samebits.operators.operator import CODES, OPERATORS, REALS, Gives, Operator
from samebits.params import Affine, Dynamic, Quantized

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
_WEIGHTS = Affine(2.0**-8)  # beside equal grids, it puts accumulators exactly on ties


@dataclass(frozen=True, repr=False)
class Vectors(Report):
    """Unpacks as `(inputs, expected)`. With several operands, `inputs` is a tuple of arrays."""

    dialect: str
    op: str
    grids: tuple[Grid, ...]
    columns: dict[str, Array]  # the inputs by name, then "expected"
    kinds: Array
    options: dict[str, Any] = field(default_factory=dict)  # a layer's

    @property
    def inputs(self) -> Any:
        inputs = list(map(self.columns.get, OPERATORS[self.op].tensors))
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
            *(f"{name} = {value}" for name, value in self.options.items()),
        ]
        write_vectors(Path(path), self.columns, self.kinds, about, overwrite=overwrite)

    def parts(self) -> list[str | Table]:
        counts = Counter(self.kinds.ravel().tolist())
        title = f"{self.expected.size:,} test vectors for {self.op} in {self.dialect}"
        return [title, Table(("kind", "vectors"), list(counts.items()))]

    def to_dict(self) -> dict[str, Any]:
        facts = {"dialect": self.dialect, "op": self.op, "grids": list(map(repr, self.grids))}
        return dict(plain(facts | self.options | self.columns | {"kind": self.kinds}))


def vectors(
    params: Any,
    dialect: str,
    op: str = "quantize",
    inputs: Sequence[Any] | None = None,
    **options: Any,
) -> Vectors:
    """`inputs` has a grid for each operand that holds codes, or a type for one that holds floats.

    They are `params` and float32 by default. Per channel, each channel has its own vectors. A layer
    also takes `Quantized` inputs for their shapes, and keeps any weights and bias that it is given.
    A `Dynamic` float format gives a matrix, and the scales that are expected for it.
    """
    signature = operator_of("vectors", op)
    if signature.binder:
        return _of_layer(params, find(dialect).name, signature, inputs, options)
    measures = isinstance(params, Dynamic) and isinstance(params.dtype, Float)
    grid = params if measures and takes_floats(signature) else on_host("vectors", params)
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
    blank = Subject.of("vectors", operands if len(holds) > 1 else operands[0], grid, op, **options)
    if blank.measures:
        return _with_scales(blank, find(dialect, grid.dtype).name)
    grids = blank.grids
    channels = {np.size(operand) for own in grids for operand in own._values} - {1} or {1}
    # MX and NVFP4 always have blocks. With one scale for all of them, they are as one tensor.
    grouped = [own for own in grids if not own.dtype.block_size or np.ndim(own._values[0])]
    axes = {own.axis for own in grouped if own.axis is not None}
    if any(own.block_size for own in grouped) or len(channels) > 1 or len(axes) > 1:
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
    return Vectors(dialect, signature.name, grids, columns, kinds, _spelled(blank))


def _with_scales(blank: Subject, dialect: str) -> Vectors:
    subject, kinds = measured_probes(blank, dialect)
    columns = {"x": subject.tensors[0], "expected": subject.run(dialect)}
    columns |= parameters(subject.measured(dialect).grid)
    del columns["zero_point"]
    return Vectors(dialect, subject.op.name, subject.grids, columns, kinds)


def _spelled(subject: Subject) -> dict[str, Any]:
    """Its options as they were understood, and the usual values of the others."""
    attributes: Any = subject.attributes or subject.op.attributes
    own = attributes._asdict() if attributes and subject.op.gives is Gives.CODES else {}
    return {name: value for name, value in own.items() if value is not None} | (
        {"clamp": subject.numbers} if subject.numbers else {}
    )


def _of_layer(
    params: Any, dialect: str, op: Operator, inputs: Sequence[Any] | None, options: dict[str, Any]
) -> Vectors:
    usual = [_WEIGHTS if name == op.weights else params for name in op.coded]
    usual += ["float32" if find(dialect).has("bias") else "int32"] * bool(op.weights)
    inputs = [inputs] if isinstance(inputs, Quantized) else inputs or usual
    if not isinstance(inputs, list | tuple) or len(inputs) not in (len(op.coded), len(usual)):
        raise ValueError(f"vectors: inputs must list {len(usual)} for {op.name}, not {inputs!r}.")
    plain_options = {name: value for name, value in options.items() if name != "clamp"}
    shapes = op.example_shapes(from_options("vectors", op, plain_options))
    given = [
        own if isinstance(own, tuple) else _example(op, name, on_host("vectors", own), shape)
        for name, own, shape in zip(op.coded, inputs, shapes, strict=False)
    ]
    if op.weights:
        given.append(_bias(given, (*inputs, *usual[len(inputs) :])[-1]))
    blank = Subject.of("vectors", given if given[1:] else given[0], params, op.name, **options)
    subject, kinds = aimed(blank, dialect, dialect_names("vectors", None))
    columns = {n: t for n, t in zip(op.tensors, subject.tensors, strict=True) if t.dtype != BOOL}
    columns["expected"] = subject.run(dialect)
    return Vectors(dialect, op.name, subject.grids, columns, kinds, _spelled(subject))


def _example(op: Operator, name: str, grid: Grid, shape: Shape) -> Quantized:
    """Each filter starts with two pairs of extreme codes, and ends in a step either way."""
    if name != op.weights:
        return Quantized(drawn(grid, shape), grid)
    count = max(map(np.size, grid._values)) if grid.axis is not None else 1
    w = drawn(grid, (count if count > 1 else shape[0], prod(shape[1:])))
    codes, zero = grid.dtype, np.reshape(getattr(grid, "zero_point", 0), (-1, 1)).astype(int)
    w[:, :4] = codes.max, codes.max, codes.min, codes.min
    w[:, -2:] = np.clip(zero + np.array([1, -1]), codes.min, codes.max)
    return Quantized(w.reshape(-1, *shape[1:]), grid)


def _bias(given: Sequence[Any], bias: Any) -> Any:
    """For a type, one that is worth up to a few products."""
    if not isinstance(bias, str | type | np.dtype):
        return bias
    (_, x), (codes, w) = given
    steps = np.random.default_rng(0).uniform(-1e4, 1e4, np.shape(codes)[:1])
    unit = getattr(x, "scale", 1) * getattr(w, "scale", 1) if np.dtype(bias).kind == "f" else 1
    return (steps * unit).astype(bias)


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
