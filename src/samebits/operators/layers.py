"""What the operators of the layers without weights share."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import samebits.compiler.layers.interpreter  # noqa: F401
from samebits.compiler.problem import Grouping, Problem, Spec
from samebits.dialects.grid import AffineGrid, Broadcast
from samebits.dialects.restricted import Restricted
from samebits.formula import F32, Value
from samebits.formula.types import Shape
from samebits.formula.value import Level, argument
from samebits.operators.binding import Binding, check_out, grid_parameters
from samebits.operators.operator import CODES, Gives, Operator
from samebits.operators.request import Request
from samebits.operators.trace import Trace, traced


def code_of(
    trace: Trace, q: Value, index: int, *more: object
) -> tuple[Value, AffineGrid, AffineGrid]:
    """What the dialect's formula gives for one tensor, with that tensor's grid and the result's."""
    source, grid = (cast(AffineGrid, trace.grid(F32, i)) for i in (index, len(trace.values) - 1))
    formula = trace.dialect.formulas[trace.request.call]
    if isinstance(formula, Restricted):
        name, dialect = list(trace.request.operator.tensors)[index], trace.dialect.name
        formula.check_types(dialect, name, q.type, source, grid)
        for condition, demand in formula.demands(source, grid).items():
            trace.checks[condition] = f"in the dialect {dialect!r}, {demand}"
    return formula(q, source, grid, *more), source, grid


def axis_of(axis: int, shape: Shape, name: str = "x") -> int:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis={axis} is out of range, as {name} has shape {shape}.")
    return axis % len(shape)


def bound(
    request: Request,
    specs: tuple[Spec, ...],
    out: Spec | None,
    shape: Shape,
    nest: Callable[..., Problem],
    *facts: object,
) -> Binding:
    """`facts` go to the graph builder, after the tensors."""
    names = list(request.operator.tensors)
    arguments = [argument(n, own.type, Level.ELEMENT) for n, own in zip(names, specs, strict=False)]
    rest = iter(specs[len(names) :])
    for form, owner in zip(request.forms, (*names, "the result"), strict=True):
        if form.grouping.axes:
            raise ValueError(f"the grid of {owner} must be per tensor, but it has an axis.")
        arguments += grid_parameters(form, f" of {owner}", rest, None, "")
    arguments += (argument(f"number {i}", own.type, Level.UNIFORM) for i, own in enumerate(rest))
    graph, messages = traced(request, tuple(arguments), Broadcast(), *facts)
    if out is not None:
        check_out(out, graph.outputs[0], shape)
    problem = nest(graph, tuple(arguments), specs, shape, Grouping(), (), out)
    return Binding(problem, request.call, messages)


def layer(
    name: str,
    graph: Callable[..., Sequence[Value]],
    binder: Callable[[Request, tuple[Spec, ...], Spec | None], Binding] | None = None,
    attributes: tuple[Any, ...] = (),
    tensors: Sequence[str] = ("x",),
    example: Callable[[Any], Sequence[Shape]] | None = None,
) -> Operator:
    call = name.rpartition(":")[2].split()[0]
    return Operator(
        name=name,
        tensors=dict.fromkeys(tensors, CODES),
        gives=Gives.CODES,
        graph=graph,
        binder=binder,
        is_cpu_only=binder is not None,
        attributes=attributes,
        example=example,
        formula=call,
        called=call,
    )
