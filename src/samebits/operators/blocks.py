"""The operators on GGUF's block formats, whose arrays of codes are records of bytes."""

from collections.abc import Sequence

import samebits.compiler.block.interpreter  # noqa: F401
from samebits.compiler.block.problem import BlockProblem
from samebits.compiler.problem import Grouping, Spec
from samebits.dialects.grid import Broadcast
from samebits.formats.block import Block, Parts
from samebits.formula import F32, FLOATS, Value, bitcast, cast, is_finite, maximum, where, widen
from samebits.formula.loops import at, field, folded, place, record, table
from samebits.formula.types import I32, U8, U16, U32, Shape, Type, float_type
from samebits.formula.value import Level, argument
from samebits.operators.request import Request
from samebits.operators.trace import Trace, traced


def weights(operand: Value, format: Block, type: Type = F32) -> Value:
    """uint16 stands for the bits of bfloat16."""
    if operand.type == U16:
        return bitcast(
            at(field(operand, U32, format.block_size), place(*format.indices)) << 16, F32
        )
    return at(field(operand, type, format.block_size), place(*format.indices))


def coded(trace: Trace, x: Value, *, refuses: bool = True) -> tuple[Parts, Block]:
    """A block that is not finite gets a scale of NaN, and with `refuses` it fails a check."""
    format = _format(trace)
    read = [weights(operand, format) for operand in (x, *trace.values[0])]
    parts: Parts = trace.dialect.formulas["quantize"](*[*read, None][:2], format)
    magnitudes = (bitcast(abs(own), I32) for own in read)  # in which a NaN is the greatest
    finite = [is_finite(bitcast(folded(maximum, m, 0, *format.indices), F32)) for m in magnitudes]
    for name, holds in zip(("x", "importance"), finite, strict=False):
        if refuses or name != "x":
            trace.checks[holds] = f"{name} must be finite in float32, but holds NaN or infinity"
    return parts._replace(scale=where(finite[0] & finite[-1], parts.scale, float("nan"))), format


def restored(trace: Trace, parts: Parts) -> Value:
    value: Value = trace.dialect.formulas["dequantize"](parts, _format(trace))
    return value


def quantize(trace: Trace, x: Value) -> list[Value]:
    parts, format = coded(trace, x)
    return [format.pack(parts)]


def dequantize(trace: Trace, codes: Value) -> list[Value]:
    values = restored(trace, _format(trace).unpack(codes))
    return _floats(trace, values, float_type(trace.attributes.dtype))


def fake_quantize(trace: Trace, x: Value) -> list[Value]:
    # In training an overflow must come through as NaN, for the loss scaler to see.
    return _floats(trace, restored(trace, coded(trace, x, refuses=False)[0]), x.type)


def straight_through(trace: Trace, dy: Value, x: Value) -> list[Value]:
    return _floats(trace, cast(weights(dy, _format(trace), widen(dy).type), widen(x).type), x.type)


def _format(trace: Trace) -> Block:
    format = trace.request.blocks
    assert format is not None
    return format


def _floats(trace: Trace, value: Value, type: Type) -> list[Value]:
    return [record(type, table(value, *_format(trace).indices))]


def block_problem(
    request: Request, format: Block, specs: Sequence[Spec], out: Spec | None
) -> tuple[BlockProblem, tuple[str, ...]]:
    """The problem, and what to say when each of its checks fails."""
    operator, (form,) = request.operator, request.forms
    names = [*operator.tensors, *(parameter.name for parameter in form.kind.parameters)]
    if len(specs) > len(names) or names[len(operator.tensors) :] not in ([], ["importance"]):
        raise TypeError(f'the scales of {format} are in its blocks. Give Dynamic("{format}").')
    if form.symmetric and not format.min:
        raise ValueError(f"{format} has an offset, so it cannot be symmetric.")
    count, (given,) = len(operator.tensors), form.grouping.axes
    name, (type, shape, _) = names[count - 1], specs[count - 1]
    if not -len(shape) <= given < len(shape):
        raise ValueError(f"axis={given} is out of range, as {name} has shape {shape}.")
    if operator.coded and type != U8:
        raise TypeError(f"{name} must be uint8, the bytes of {format}'s blocks, not {type}.")
    axis = given % len(shape)
    items, unit = (format.nbytes, "bytes") if operator.coded else (format.block_size, "weights")
    if shape[axis] % items:
        raise ValueError(
            f"{name} has shape {shape}, but {format} has blocks of {items} {unit}, "
            f"so axis {given} must be a multiple of {items} long."
        )
    blocks = tuple(n // items if a == axis else n for a, n in enumerate(shape))
    shape = tuple(n * format.block_size if a == axis else n for a, n in enumerate(blocks))
    own = (*specs[:count], *(_importance(spec, shape, axis) for spec in specs[count:]))
    arguments = tuple(argument(n, s.type, Level.ELEMENT) for n, s in zip(names, own, strict=True))
    graph, messages = traced(request, arguments, Broadcast())
    grouping = Grouping((axis,), (format.block_size,))
    return BlockProblem(graph, arguments, own, shape, grouping, blocks, out), messages


def _importance(spec: Spec, shape: Shape, axis: int) -> Spec:
    """With the weights' rank. It may lack the axis of a matrix's rows, or all but the blocks'."""
    if spec.type not in FLOATS:
        raise TypeError(f"importance must hold floats, not {spec.type}.")
    every = range(len(shape))
    but_rows = [a for a in every if a != len(shape) - 2 or a == axis]
    for axes in ([axis], but_rows, every):
        own = dict(zip(axes, zip(spec.shape, spec.strides or (), strict=True), strict=False))
        if len(axes) == len(spec.shape) and all(
            n == shape[a] or (n == 1 and a != axis) for a, (n, _) in own.items()
        ):
            lengths, strides = zip(*(own.get(a, (1, 0)) for a in every), strict=True)
            return Spec(spec.type, lengths, strides)
    raise ValueError(
        f"importance has shape {spec.shape}, but the weights have shape {shape}. "
        f"Give {shape[axis]} values, or that many for each matrix of a stack."
    )
