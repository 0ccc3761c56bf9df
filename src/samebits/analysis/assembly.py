"""The code that is generated for an operator, as text."""

import numpy as np

from samebits.analysis.subject import SIGNATURES, signature_of
from samebits.arrays.numpy import spec_of
from samebits.dialects.registry import find
from samebits.formula import AffineGrid, Int
from samebits.formula.types import float_type
from samebits.operations.binding import bind
from samebits.params import Affine, Dynamic, Params, Range
from samebits.targets.cpu import program as cpu
from samebits.targets.cpu.isa import host
from samebits.targets.cuda import program as cuda
from samebits.targets.problem import Spec

_SHAPE = (64, 1024)


def assembly(op: str, dialect: str, target: str, dtype: str, real: str, axis: int | None) -> str:
    """For a matrix, with the dialect's own kind of grid. The gradient is the learnable one."""
    signature = signature_of("inspect", op, SIGNATURES)
    codes, floats = Int.of(dtype), float_type(real)
    one = 1.0 if axis is None else np.ones(_SHAPE[axis % 2], np.float32)
    grid: Params = Dynamic(codes, axis)
    if signature.gives != "a grid":
        is_affine = find(dialect).grid is AffineGrid
        grid = Affine(one, codes.min, codes, axis) if is_affine else Range(-one, one, codes, axis)
    grids = [grid] * (signature.input_grids + 1)
    operation = signature.operation(dialect, grids, floats.name)
    specs = [
        Spec.dense(codes.storage if holds == "codes" else floats, _SHAPE)
        for holds in operation.tensors.values()
    ]
    specs += [spec_of(operand) for own in grids for operand in own._operands]
    problem = bind(operation, specs + [spec_of(1.0)] * (signature.gives == "gradients")).problem
    return cpu.assembly(problem, host()) if target == "cpu" else cuda.assembly(problem, target)
