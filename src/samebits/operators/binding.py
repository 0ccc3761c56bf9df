"""The rules for the types and shapes of operands. Whatever passes them is safe to run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NoReturn, cast

import numpy as np

from samebits.compiler import reference
from samebits.compiler.problem import Grouping, Problem, Spec, is_packed, result_spec
from samebits.dialects.grid import Broadcast, Grid, RangeGrid
from samebits.formats import Float, Int
from samebits.formula.graph import Graph
from samebits.formula.types import INTEGERS, SMALL_FLOATS, U8, Shape, Type, is_real
from samebits.formula.value import Level, Value, argument
from samebits.operators.blocks import block_problem
from samebits.operators.request import Form, Request
from samebits.operators.shapes import Lengths
from samebits.operators.trace import traced


@dataclass(frozen=True)
class Binding:
    problem: Problem
    call: str
    messages: tuple[str, ...]

    def fail(self, checks: int) -> NoReturn:
        """Raise for a kernel's result, which has a bit set for each check that failed."""
        if checks < 0:
            raise MemoryError(f"{self.call}: no memory is left for intermediate results.")
        raise ValueError(f"{self.call}: {self.messages[(checks & -checks).bit_length() - 1]}.")

    def checked(self, operands: Sequence[object]) -> Problem:
        """A kernel would check its parameters as it runs. This checks those that are known now."""
        known = {
            value: np.asarray(own)
            for value, own in zip(self.problem.arguments, operands, strict=True)
            if value.level < Level.ELEMENT and isinstance(own, np.ndarray | float | int)
        }
        for index, check in enumerate(self.problem.graph.checks):
            is_known = known.keys() >= set(Graph((check,)).inputs)
            if is_known and not reference.evaluate((check,), known)[check].all():
                self.fail(1 << index)
        return self.problem


def bind(request: Request, specs: Sequence[Spec], out: Spec | None = None) -> Binding:
    try:
        return _bind(request, tuple(specs), out)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{request.call}: {error}").with_traceback(error.__traceback__) from None


def _bind(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    operator = request.operator
    tensors = dict(zip(operator.tensors, specs, strict=False))
    arguments = []
    for (name, spec), holds in zip(tensors.items(), operator.tensors.values(), strict=True):
        if not holds.accepts(spec.type):
            raise TypeError(f"{name} must {holds.demand}, not {spec.type}.")
        arguments.append(argument(name, holds.packed_as or spec.type, Level.ELEMENT))
    if operator.binder:
        return operator.binder(request, specs, out)
    shape = cast(Shape, _result_shape(request, [spec.shape for spec in specs]))
    if format := request.blocks:
        problem, messages = block_problem(request, format, specs, out)
        if out is not None:
            check_out(out, problem.graph.outputs[0], replace(problem, out=None).results[0].shape)
        return Binding(problem, request.call, messages)
    for value, (name, spec) in zip(arguments, tensors.items(), strict=True):
        if is_packed(value):
            _check_packed(name, spec, result_spec(value, shape), shape)

    rest = iter(specs[len(tensors) :])
    grouping, parameters = _grids(request, tensors, shape, rest)
    numbers = (argument(f"number {i}", spec.type, Level.UNIFORM) for i, spec in enumerate(rest))
    operands = (*arguments, *parameters, *numbers)
    coded = [tensors[name].shape for name in operator.coded]
    graph, messages = traced(request, operands, Broadcast.of(*coded) if coded[1:] else Broadcast())
    if out is not None:
        check_out(out, graph.outputs[0], shape)
    given = [spec.shape for spec in specs[len(tensors) :][: len(parameters)]]
    groups = grouping.shape(shape) if grouping.axes else operator.single(given)
    return Binding(
        Problem(graph, operands, specs, shape, grouping, groups, out), request.call, messages
    )


def outline(
    request: Request, types: Sequence[Type], shapes: Sequence[Lengths]
) -> list[tuple[Type, Lengths]]:
    """Each result's type and shape, where some of the operands' lengths may be None."""
    if not any(None in shape for shape in shapes):
        specs = list(map(Spec.dense, types, cast(list[Shape], shapes)))
        return [(spec.type, spec.shape) for spec in bind(request, specs).problem.results]
    if format := request.blocks:
        # An unknown length stands for one that suits weights and bytes alike, and any importance.
        count, lead = len(request.operator.tensors), shapes[0]
        whole = tuple(format.block_size * format.nbytes if n is None else n for n in lead)
        plain = request._replace(forms=(request.forms[0]._replace(kind=Grid),))
        ((type, lengths),) = outline(plain, types[:count], [whole] * count)
        return [(type, tuple(own and n for own, n in zip(lead, lengths, strict=True)))]
    # With every length 1 the types and ranks come out right. The real call checks the lengths.
    shape = _result_shape(request, shapes)
    small = [Spec.dense(type, (1,) * len(own)) for type, own in zip(types, shapes, strict=True)]
    for index, holds in enumerate(request.operator.tensors.values()):
        if holds.packed_as and None not in shape:
            small[index] = result_spec(
                argument("", holds.packed_as, Level.ELEMENT), cast(Shape, shape)
            )
    problem = bind(request, small).problem
    return [
        (
            spec.type,
            shape
            if value.level == Level.ELEMENT and not is_packed(value)
            else (None,) * len(spec.shape),
        )
        for value, spec in zip(problem.graph.outputs, problem.results, strict=True)
    ]


def _result_shape(request: Request, shapes: Sequence[Lengths]) -> Lengths:
    pairs = zip(request.operator.tensors.items(), shapes, strict=False)
    plain = {name: shape for (name, holds), shape in pairs if not holds.packed_as}
    return request.operator.shape(plain, request.attributes)


def _grids(
    request: Request, tensors: Mapping[str, Spec], shape: Shape, specs: Iterator[Spec]
) -> tuple[Grouping, list[Value]]:
    """The one way in which the grids group the result's elements, and their parameters."""
    coded = request.operator.coded
    last = "the result" if coded else list(tensors)[-1]
    groupings, parameters = {Grouping()}, list[Value]()
    for index, form in enumerate(request.forms):
        owner, own_shape = last, shape
        if index < len(coded):
            owner, own_shape = coded[index], tensors[coded[index]].shape
            _check_codes(form, owner, tensors[owner])
        groupings.add(grouping := _grouping(form.grouping, owner, own_shape, shape))
        suffix = f" of {owner}" if coded and len(request.forms) > 1 else ""
        wanted = grouping.shape(shape) if grouping.axes else None
        parameters += grid_parameters(form, suffix, specs, wanted, f"{owner} has shape {own_shape}")
    if len(groupings) > 2:
        raise ValueError("the grids must share one axis and block_size, or be per tensor.")
    return max(groupings), parameters


def _check_packed(name: str, spec: Spec, wanted: Spec, shape: Shape) -> None:
    if spec.shape != wanted.shape:
        raise ValueError(
            f"{name} has shape {spec.shape}, but shape {shape} packs into {wanted.nbytes} bytes."
        )
    if wanted.nbytes > 1 and spec.strides != wanted.strides:
        raise ValueError(f"{name} must be contiguous, as it is packed.")


def _check_codes(form: Form, name: str, spec: Spec) -> None:
    codes = form.codes
    if isinstance(codes, Float) or spec.type in SMALL_FLOATS:
        if not isinstance(codes, Float) or spec.type not in (codes.storage, U8):
            raise TypeError(
                f"{name} is an array of {spec.type}, but its grid has the dtype {codes}."
            )
    elif form.kind is RangeGrid:
        # A range is read through its codes, so the wrong ones would silently shift every value.
        own = Int.of(spec.type)
        if not own.min <= codes.min <= codes.max <= own.max:
            raise TypeError(
                f"{name} is an array of {spec.type}, but its Range has the dtype {codes}."
            )


def _grouping(given: Grouping, owner: str, own_shape: Shape, shape: Shape) -> Grouping:
    """With the axes as the result's."""
    if not all(-len(own_shape) <= axis < len(own_shape) for axis in given.axes):
        raise ValueError(f"axis={given.axis} is out of range, as {owner} has shape {own_shape}.")
    axes = [axis % len(own_shape) - len(own_shape) for axis in given.axes]
    if len(set(axes)) < len(axes):
        raise ValueError(
            f"axis={given.axis} names one axis twice, as {owner} has shape {own_shape}."
        )
    if any(own_shape[axis] != shape[axis] for axis in axes) or (
        given.blocks and own_shape != shape
    ):
        raise ValueError(
            f"{owner} cannot be broadcast to {shape}, as its grid has axis={given.axis}."
        )
    return given._replace(axes=tuple(axis + len(shape) for axis in axes))


def grid_parameters(
    form: Form, suffix: str, specs: Iterator[Spec], wanted: Shape | None, context: str
) -> Iterator[Value]:
    for parameter, spec in zip(form.kind.parameters, specs, strict=False):
        name, own = parameter.name + suffix, None if parameter.per_tensor else wanted
        if not is_real(spec.type):
            raise TypeError(f"{name} must hold real numbers, not {spec.type}.")
        may_be_bits = parameter.name == "scale" and spec.type == U8 and form.codes.block_size
        if parameter.must_be_float and spec.type in INTEGERS and not may_be_bits:
            raise TypeError(f"{name} must hold floats, not {spec.type}.")
        if spec.shape == () or (own is None and prod(spec.shape) == 1):
            yield argument(name, spec.type, Level.UNIFORM)
        elif spec.shape == own:
            yield argument(name, spec.type, Level.GROUP)
        else:
            raise ValueError(_wrong_shape(form.grouping, name, spec.shape, own, context))


def _wrong_shape(
    given: Grouping, name: str, shape: Shape, wanted: Shape | None, context: str
) -> str:
    has = f"{name} has {shape[0]} values" if len(shape) == 1 else f"{name} has shape {shape}"
    if wanted is None:
        return f"{has}, but no axis was given. Pass the axis that they belong to."
    if given.block_size:
        grouping = f"axis={given.axis} with block_size={given.block_size}"
        return f"{has}, but {context}, so {grouping} needs shape {wanted}."
    return (
        f"{has}, but {context}, so axis={given.axis} needs {wanted[0]}. "
        "Pass one value per channel, or the axis that these belong to."
    )


def check_out(out: Spec, value: Value, shape: Shape) -> None:
    wanted = result_spec(value, shape)
    if is_packed(value):
        _check_packed("out", out, wanted, shape)
    if out.type != wanted.type and not (out.type == U8 and wanted.type in SMALL_FLOATS):
        raise TypeError(f"out must be {wanted.type}, not {out.type}.")
    if out.shape != wanted.shape:
        raise ValueError(f"out must have shape {wanted.shape}, not {out.shape}.")
    steps = zip(out.shape, out.strides or (), strict=True)
    if prod(out.shape) and any(length > 1 and stride == 0 for length, stride in steps):
        raise ValueError("out is a broadcast view, so its elements share memory.")
