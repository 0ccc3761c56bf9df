"""The scales that each dialect chooses. In a float format they follow from peaks alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samebits.analysis.arrays import as_numpy, differs, small_floats
from samebits.analysis.grids import group_index, on_host, parameters
from samebits.analysis.report import listed, number
from samebits.analysis.steps import Step
from samebits.analysis.subject import Subject
from samebits.dialects.registry import find
from samebits.formats import Float, format_of
from samebits.formula.types import F32, F64, Array, Shape
from samebits.operators.quantizing import EXTREMES
from samebits.params import Dynamic, Params


class Scales(NamedTuple):
    """A grid's, in terms that all dialects share."""

    groups: Array  # flat, in float64
    of_tensor: tuple[str, float] | None = None  # named, as a multiplier is never a divisor

    @staticmethod
    def of(grid: Params) -> "Scales":
        (_, scale), _, *rest = parameters(grid).items()
        of_tensor = next(((name, float(value)) for name, value in rest), None)
        return Scales(np.asarray(scale).astype(F64).ravel(), of_tensor)

    @staticmethod
    def observed(given: object, like: Params) -> "Scales":
        """From a grid, or from an array of the groups' scales."""
        name, own = "identify: the observed scales", like._values[0]
        if isinstance(given, Params):
            given = on_host("identify", given)
        array = as_numpy(given._values[0] if isinstance(given, Params) else given, name)
        if array.size != own.size:
            raise ValueError(f"{name} have shape {array.shape}, but should have {own.shape}.")
        if like.dtype.block_size:
            array = small_floats(array, own.dtype, name)
        elif array.dtype == F64:  # as Python's numbers are
            array = array.astype(F32)
        of_tensor = Scales.of(given).of_tensor if isinstance(given, Params) else None
        return Scales(array.astype(F64).ravel(), of_tensor)

    @property
    def size(self) -> int:
        return self.groups.size + bool(self.of_tensor)

    def tensor_differs(self, other: "Scales") -> bool:
        return bool(self.of_tensor) and repr(self.of_tensor) != repr(other.of_tensor)

    def distance(self, other: "Scales") -> int:
        """How many of these the other does not have."""
        return int(differs(self.groups, other.groups).sum()) + self.tensor_differs(other)


class Peaks(NamedTuple):
    """The greatest sizes that one element's scales come from."""

    peak: Array
    tensor_peak: Array | None

    @staticmethod
    def of(subject: Subject, at: Shape) -> "Peaks":
        (x,), grid = subject.tensors, subject.grid
        low, high = replace(subject, op=EXTREMES, attributes=None).results("")
        peaks = np.maximum(abs(low), abs(high))
        has_own = isinstance(grid.dtype, Float) and grid.dtype.has_tensor_scale
        peak = peaks.flat[group_index(grid, peaks.shape, at)].astype(x.dtype)
        return Peaks(peak, peaks.max().astype(x.dtype) if has_own else None)

    def around(self, value: Array, dtype: object) -> tuple[Array, Dynamic]:
        """A small tensor and its grid, whose first element has the same fate as the value."""
        other = self.peak if self.tensor_peak is None else self.tensor_peak
        if abs(value) > self.peak or self.peak > other:
            raise ValueError("The value must be within its peak, and that within the tensor's.")
        grid = Dynamic(dtype) if format_of(dtype).block_size else Dynamic(dtype, axis=0)
        return np.array([[value, self.peak], [other, 0]], value.dtype), grid


def scale_steps(peaks: Peaks, grid: Params) -> list[Step]:
    """For one group's grid. Its own scale is the last."""
    kept = parameters(grid)
    if isinstance(grid.dtype, Float):
        del kept["zero_point"]
    given = [(name, "the greatest size", own) for name, own in peaks._asdict().items()]
    chosen = [(name, "as chosen", own) for name, own in reversed(kept.items())]
    return [
        Step.of(name, meaning, np.asarray(own), on_value=False)
        for name, meaning, own in (*given, *chosen)
        if own is not None
    ]


def choice(names: Sequence[str], grids: Sequence[Params], peaks: Peaks) -> str:
    """How two dialects came to give one element different scales. Empty if they did not."""
    if not isinstance(grids[0].dtype, Float):
        first, other = (
            listed([f"the {name} {float(own):.9g}" for name, own in parameters(grid).items()])
            for grid in grids
        )
        sentence = f"For the value's group, {names[0]} chooses {first}, where {names[1]} chooses"
        return f"{sentence} {other}." * (first != other)
    a, b = map(Scales.of, grids)
    if differs(a.groups, b.groups).any():
        first, other = (f"{name} {rule_of(name, grids[0])}" for name in names)
        return (
            f"To choose a scale, {first}, where {other}: the peak {number(peaks.peak)} gets "
            f"{a.groups[0]:.9g} against {b.groups[0]:.9g}."
        )
    if a.tensor_differs(b):
        first, other = ("the {} {:.9g}".format(*own.of_tensor or ()) for own in (a, b))
        return (
            f"For the tensor's peak {number(peaks.tensor_peak)}, {names[0]} chooses {first}, "
            f"where {names[1]} chooses {other}."
        )
    return ""


def rule_of(dialect: str, grid: Params) -> str:
    return find(dialect, grid.dtype).scale_rule.format(max=f"{grid.dtype.max:g}")
