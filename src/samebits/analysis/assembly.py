"""The code that is generated for an operator, as text."""

import numpy as np

from samebits.analysis.subject import operator_of
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.cpu import program as cpu
from samebits.compiler.cpu.contract.plan import contraction_work
from samebits.compiler.cpu.isa import host
from samebits.compiler.cuda import program as cuda
from samebits.compiler.problem import Spec
from samebits.dialects.registry import find
from samebits.formats import format_of
from samebits.formula.types import FLOATS, Array, float_type
from samebits.operators.catalogue import example, public_operators


def assembly(
    op: str,
    dialect: str,
    target: str,
    dtype: str,
    real: str,
    axis: int | None,
    weighted: bool = False,
) -> str:
    operator = operator_of("inspect", op, public_operators().values())
    problem = example(
        operator, find(dialect), format_of(dtype), float_type(real), axis, weighted
    ).problem
    if target != "cpu" and (operator.is_cpu_only or operator.weights):
        raise ValueError(f"inspect: {operator.name} runs on the CPU only, so target must be cpu.")
    if isinstance(problem, Contraction):
        operands = list(map(_typical, problem.specs))
        return cpu.assembly(contraction_work(problem, operands, host(), threads=1), host())
    return cpu.assembly(problem, host()) if target == "cpu" else cuda.assembly(problem, target)


def _typical(spec: Spec) -> Array:
    """A layer's code depends on its weights and its parameters, so it needs some."""
    if spec.type in FLOATS:
        return np.full(spec.shape, 0.003, spec.type)
    codes = np.random.default_rng(0).integers(0, 256, spec.shape) * bool(spec.shape)
    return np.asarray(codes).astype(spec.type)
