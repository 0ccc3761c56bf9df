"""The rules for the types and shapes of operands. Whatever passes them is safe to run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest
from math import prod
from typing import Any, NoReturn

from samebits.formula import FLOATS, Int
from samebits.formula.types import BOOL, INTEGERS, U2, U4, U8, Type, is_real
from samebits.formula.value import Level, Value, argument
from samebits.operations.graphs import trace
from samebits.operations.operation import PARAMETER_NAMES, Form, Operation
from samebits.targets.problem import Problem, Shape, Spec, is_packed, result_spec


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


def bind(operation: Operation, specs: Sequence[Spec], out: Spec | None = None) -> Binding:
    call = operation.call
    try:
        return _bind(operation, tuple(specs), out, call)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{call}: {error}").with_traceback(error.__traceback__) from None


def _bind(operation: Operation, specs: tuple[Spec, ...], out: Spec | None, call: str) -> Binding:
    holds = operation.tensors
    tensors = dict(zip(holds, specs, strict=False))
    arguments = [_tensor(operation, name, holds[name], spec) for name, spec in tensors.items()]
    shape = _common_shape(operation, dict(zip(arguments, specs, strict=False)))
    broadcast = (
        _broadcast_pattern(specs[0].shape, specs[1].shape) if operation.name == "add" else "="
    )

    # A tensor of codes has a grid of its own. Any further grid belongs to the result.
    owners = [(name, spec.shape) for name, spec in tensors.items() if holds[name] == "codes"]
    owners += [("the result" if owners else list(tensors)[-1], shape)] * len(operation.forms)
    rest = iter(specs[len(tensors) :])
    groupings = set()
    group_shape: Shape = ()
    for form, (owner, own_shape) in zip(operation.forms, owners, strict=False):
        if owner in tensors and holds[owner] == "codes":
            _check_codes(form, owner, tensors[owner])
        axis = _axis(form, owner, own_shape, shape)
        if axis is not None:
            groupings.add((axis, form.block_size))
            group_shape = _group_shape(shape, axis, form.block_size)
        suffix = f" of {owner}" if operation.name in ("add", "requantize") else ""
        wanted = None if axis is None else group_shape
        arguments += _parameters(form, suffix, rest, wanted, f"{owner} has shape {own_shape}")
    if len(groupings) > 1:
        raise ValueError("the grids must share one axis and block_size, or be per tensor.")
    arguments += (argument(f"number {i}", s.type, Level.UNIFORM) for i, s in enumerate(rest))

    axis, block_size = groupings.pop() if groupings else (None, None)
    if axis is None and operation.name in ("fake_quantize_grad", "observe"):
        # A gradient has its parameter's shape, () or (1,), and an observer's state keeps its own.
        group_shape = max((spec.shape for spec in specs[len(tensors) :][:2]), default=())
    if operation.name == "quantize_asym":
        group_shape = (1,)
    graph, messages = trace(operation.without_signatures(), tuple(arguments), broadcast)
    if out is not None:
        _check_out(out, graph.outputs[0], shape)
    problem = Problem(graph, tuple(arguments), specs, shape, axis, block_size, group_shape, out)
    return Binding(problem, call, messages)


def outline(
    operation: Operation, types: Sequence[Type], shapes: Sequence[Any]
) -> list[tuple[Type, tuple[int | None, ...]]]:
    """Each result's type and shape, where some of the operands' lengths may be None."""
    if not any(None in shape for shape in shapes):
        results = bind(operation, list(map(Spec.dense, types, shapes))).problem.results
        return [(spec.type, spec.shape) for spec in results]
    # With every length 1 the types and ranks come out right. The real call checks the lengths.
    small = [Spec.dense(type, (1,) * len(shape)) for type, shape in zip(types, shapes, strict=True)]
    problem = bind(
        operation._replace(shape=operation.shape and (1,) * len(operation.shape)), small
    ).problem
    shape = operation.shape or (
        shapes[0] if operation.name != "add" else (None,) * len(problem.shape)
    )
    return [
        (
            spec.type,
            shape
            if value.level == Level.ELEMENT and not is_packed(value)
            else (None,) * len(spec.shape),
        )
        for value, spec in zip(problem.graph.outputs, problem.results, strict=True)
    ]


def _tensor(operation: Operation, name: str, holds: str, spec: Spec) -> Value:
    if holds == "floats" and spec.type not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {spec.type}.")
    if holds == "codes" and spec.type not in INTEGERS:
        raise TypeError(f"{name} must hold integers, not {spec.type}.")
    if holds == "numbers" and not is_real(spec.type):
        raise TypeError(f"{name} must hold real numbers, not {spec.type}.")
    if holds != "packed":
        return argument(name, spec.type, Level.ELEMENT)
    if spec.type != U8:
        raise TypeError(f"{name} must be uint8, not {spec.type}.")
    item = BOOL if operation.name != "unpack" else U4 if Int.of(operation.option).bits == 4 else U2
    return argument(name, item, Level.ELEMENT)


def _broadcast_pattern(a: Shape, b: Shape) -> str:
    """See `Grid.broadcast`."""
    pairs = zip_longest(reversed(a), reversed(b), fillvalue=1)
    kinds = ("=" if m == n else "a" if m == 1 else "b" for m, n in pairs if (m, n) != (1, 1))
    return "".join(kind for kind, _ in groupby(kinds))


def _common_shape(operation: Operation, tensors: dict[Value, Spec]) -> Shape:
    shapes = {value: spec.shape for value, spec in tensors.items() if not is_packed(value)}
    listed = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
    if operation.name == "add":
        pairs = list(zip_longest(*map(reversed, shapes.values()), fillvalue=1))
        if any(m != n and m != 1 and n != 1 for m, n in pairs):
            raise ValueError(f"{listed}, which do not broadcast.")
        return tuple(n if m == 1 else m for m, n in reversed(pairs))
    if any(one != other for one, other in pairwise(shapes.values())):
        raise ValueError(f"{listed}, but they must be the same.")
    shape = next(iter(shapes.values())) if operation.shape is None else operation.shape
    for value in tensors.keys() - shapes.keys():
        _check_packed(value.label, tensors[value], result_spec(value, shape), shape)
    return shape


def _check_packed(name: str, spec: Spec, wanted: Spec, shape: Shape) -> None:
    if spec.shape != wanted.shape:
        raise ValueError(
            f"{name} has shape {spec.shape}, but shape {shape} packs into {wanted.nbytes} bytes."
        )
    if wanted.nbytes > 1 and spec.strides != wanted.strides:
        raise ValueError(f"{name} must be contiguous, as it is packed.")


def _check_codes(form: Form, name: str, spec: Spec) -> None:
    """A range is read through its codes, so the wrong ones would silently shift every value."""
    own = Int.of(spec.type)
    if form.kind == "range" and not own.min <= form.lowest <= form.highest <= own.max:
        raise TypeError(
            f"{name} is an array of {spec.type}, but its Range has the dtype {form.codes}."
        )


def _axis(form: Form, owner: str, own_shape: Shape, shape: Shape) -> int | None:
    """The form's axis, as one of the result's."""
    if form.axis is None:
        return None
    if not -len(own_shape) <= form.axis < len(own_shape):
        raise ValueError(f"axis={form.axis} is out of range, as {owner} has shape {own_shape}.")
    axis = form.axis % len(own_shape) - len(own_shape)
    if own_shape[axis] != shape[axis] or (form.block_size and own_shape != shape):
        raise ValueError(
            f"{owner} cannot be broadcast to {shape}, as its grid has axis={form.axis}."
        )
    return axis + len(shape)


def _group_shape(shape: Shape, axis: int, block_size: int | None) -> Shape:
    if block_size is None:
        return (shape[axis],)
    return (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])


def _parameters(
    form: Form, suffix: str, specs: Iterator[Spec], wanted: Shape | None, context: str
) -> Iterator[Value]:
    for bare_name, spec in zip(PARAMETER_NAMES[form.kind], specs, strict=False):
        name = bare_name + suffix
        if not is_real(spec.type):
            raise TypeError(f"{name} must hold real numbers, not {spec.type}.")
        if bare_name in ("scale", "min", "max") and spec.type not in FLOATS:
            raise TypeError(f"{name} must hold floats, not {spec.type}.")
        if spec.shape == () or (wanted is None and prod(spec.shape) == 1):
            yield argument(name, spec.type, Level.UNIFORM)
        elif spec.shape == wanted:
            yield argument(name, spec.type, Level.GROUP)
        else:
            raise ValueError(_wrong_shape(form, name, spec.shape, wanted, context))


def _wrong_shape(form: Form, name: str, shape: Shape, wanted: Shape | None, context: str) -> str:
    has = f"{name} has {shape[0]} values" if len(shape) == 1 else f"{name} has shape {shape}"
    if wanted is None:
        return f"{has}, but no axis was given. Pass the axis that they belong to."
    if form.block_size:
        grouping = f"axis={form.axis} with block_size={form.block_size}"
        return f"{has}, but {context}, so {grouping} needs shape {wanted}."
    return (
        f"{has}, but {context}, so axis={form.axis} needs {wanted[0]}. "
        "Pass one value per channel, or the axis that these belong to."
    )


def _check_out(out: Spec, value: Value, shape: Shape) -> None:
    wanted = result_spec(value, shape)
    if is_packed(value):
        _check_packed("out", out, wanted, shape)
    if out.type != wanted.type:
        raise TypeError(f"out must be {wanted.type}, not {out.type}.")
    if out.shape != wanted.shape:
        raise ValueError(f"out must have shape {wanted.shape}, not {out.shape}.")
    steps = zip(out.shape, out.strides or (), strict=True)
    if prod(out.shape) and any(length > 1 and stride == 0 for length, stride in steps):
        raise ValueError("out is a broadcast view, so its elements share memory.")
