"""The code that is generated for an operator, as text."""

import numpy as np

from samebits.analysis.subject import OPERAND_GRIDS
from samebits.arrays.numpy import spec_of
from samebits.dialects.registry import find
from samebits.formula import AffineGrid, Int
from samebits.formula.types import float_type
from samebits.operations.binding import bind
from samebits.operations.operation import LEARNABLE, Operation
from samebits.params import Affine, Dynamic, Params, Range
from samebits.targets.cpu import program as cpu
from samebits.targets.cpu.isa import host
from samebits.targets.cuda import program as cuda
from samebits.targets.problem import Spec

OPERATORS = (
    "quantize",
    "dequantize",
    "fake_quantize",
    "fake_quantize_grad",
    "calibrate",
    "add",
    "requantize",
)
_SHAPE = (64, 1024)


def assembly(op: str, dialect: str, target: str, dtype: str, real: str, axis: int | None) -> str:
    """For a matrix, with the dialect's own kind of grid. The gradient is the learnable one."""
    name = op.replace("-", "_")
    if name not in OPERATORS:
        raise ValueError(f"op must be one of {', '.join(OPERATORS)}, not {op!r}.")
    codes, floats = Int.of(dtype), float_type(real)
    one = 1.0 if axis is None else np.ones(_SHAPE[axis % 2], np.float32)
    grid: Params = Dynamic(codes, axis)
    if name != "calibrate":
        is_affine = find(dialect).grid is AffineGrid
        grid = Affine(one, codes.min, codes, axis) if is_affine else Range(-one, one, codes, axis)
    grids = [grid] * (OPERAND_GRIDS.get(name, 0) + 1)
    option = {"dequantize": floats.name, "fake_quantize_grad": LEARNABLE}.get(name, "")
    operation = Operation(name, dialect, tuple(own._form for own in grids), option)
    specs = [
        Spec.dense(codes.storage if holds == "codes" else floats, _SHAPE)
        for holds in operation.tensors.values()
    ]
    specs += [spec_of(operand) for own in grids for operand in own._operands]
    problem = bind(operation, specs + [spec_of(1.0)] * (option == LEARNABLE)).problem
    return cpu.assembly(problem, host()) if target == "cpu" else cuda.assembly(problem, target)
