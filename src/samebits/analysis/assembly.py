"""The code that is generated for an operator, as text."""

from samebits.analysis.subject import operator_of
from samebits.compiler.cpu import program as cpu
from samebits.compiler.cpu.isa import host
from samebits.compiler.cuda import program as cuda
from samebits.dialects.registry import find
from samebits.formats import format_of
from samebits.formula.types import float_type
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
    return cpu.assembly(problem, host()) if target == "cpu" else cuda.assembly(problem, target)
