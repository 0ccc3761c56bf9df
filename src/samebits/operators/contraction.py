"""Linear layers and convolutions: sums of products, which feed a formula of the dialect."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

import samebits.compiler.contract.interpreter  # noqa: F401
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.problem import Grouping, Spec
from samebits.compiler.window import Axis, Padding, Pair, slide
from samebits.dialects.dialect import Dialect
from samebits.dialects.grid import AffineGrid, Broadcast
from samebits.dialects.layer import Layer
from samebits.dialects.registry import find
from samebits.formats import Int
from samebits.formula import F32, FLOATS, Value, i32
from samebits.formula import cast as convert
from samebits.formula.graph import Graph
from samebits.formula.sums import Pairing, sums
from samebits.formula.types import BOOL, I32, I64, Shape, is_real
from samebits.formula.value import Level, argument
from samebits.operators.arithmetic import as_codes
from samebits.operators.binding import Binding, check_out, grid_parameters
from samebits.operators.operator import CODES, Gives, Holds, Operator
from samebits.operators.request import Request
from samebits.operators.shapes import Lengths, laid_out
from samebits.operators.trace import Trace, check_offered

NO_BIAS = np.zeros((), BOOL)
BIAS = Holds(lambda type: type == BOOL or is_real(type), "hold numbers", absent=Spec(BOOL, (), ()))
_MOST_UNDER_A_WINDOW = 1 << 28
_TYPES = {"x": ("int8", "uint8", "int16"), "w": ("int8", "uint8")}


class Convolution(NamedTuple):
    stride: Pair = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)
    layout: str = "NCHW"
    depthwise: bool | None = None  # which of LiteRT's two operators it is, if the shapes do not say


class _Geometry(NamedTuple):
    shape: Shape
    channel_axis: int
    rows: Axis
    columns: Axis
    groups: int
    kind: Any


def _of_linear(x: Shape, w: Shape) -> _Geometry:
    if len(w) != 2 or x[-1:] != w[1:]:
        raise ValueError(f"x has shape {x} and w {w}, but they must be [..., K] and [N, K].")
    return _Geometry((*x[:-1], w[0]), len(x) - 1, Axis(prod(x[:-1])), Axis(1), 1, "linear")


def _of_convolution(x: Shape, w: Shape, given: Convolution) -> _Geometry:
    filters = given.layout.replace("N", "O").replace("C", "I")
    shapes = f"x has shape {x} and w {w}, which layout={given.layout!r} reads as {filters}"
    if len(x) != 4 or len(w) != 4:
        raise ValueError(f"{shapes}. Each must have 4 axes.")
    at, (height, width) = given.layout.index("C"), map(given.layout.index, "HW")
    groups, rest = divmod(x[at], w[at]) if all(w[1:]) else (0, 0)
    if rest or not groups or w[0] % groups:
        raise ValueError(
            f"{shapes}. The {x[at]} channels of x must make whole groups of {w[at]}, "
            f"and those must share the {w[0]} filters equally."
        )
    rows, columns = slide(
        (x[height], x[width]), (w[height], w[width]), given.stride, given.dilation, given.padding
    )
    if rows.extent * columns.extent * x[at] > _MOST_UNDER_A_WINDOW:
        raise ValueError("with its dilation, a window spans more than 2**28 codes of x.")
    lengths = {"N": x[0], "C": w[0], "H": rows.outputs, "W": columns.outputs}
    depthwise = groups > 1 and w[at] == 1 if given.depthwise is None else given.depthwise
    kind = "depthwise" if depthwise else "grouped" if groups > 1 else "conv"
    return _Geometry(tuple(lengths[axis] for axis in given.layout), at, rows, columns, groups, kind)


def _geometry(x: Shape, w: Shape, attributes: object) -> _Geometry:
    if isinstance(attributes, Convolution):
        return _of_convolution(x, w, attributes)
    return _of_linear(x, w)


def _shape(shapes: Mapping[str, Lengths], attributes: object) -> Lengths:
    return _geometry(cast(Shape, shapes["x"]), cast(Shape, shapes["w"]), attributes).shape


def _bind(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    x, w, bias, *others = specs
    for form in request.forms:
        check_offered(request, form.codes)
    geometry, rest = _geometry(x.shape, w.shape, request.attributes), iter(others)
    if bias.shape != w.shape[:1] and bias != BIAS.absent:
        raise ValueError(
            f"bias has shape {bias.shape}, but w has shape {w.shape}: pass {w.shape[0]}."
        )
    arguments = [argument(name, own.type, Level.ELEMENT) for name, own in (("x", x), ("w", w))]
    arguments.append(argument("bias", bias.type, Level.GROUP if bias.shape else Level.UNIFORM))
    for form, owner in zip(request.forms, ("x", "w", "the result"), strict=False):
        grouping, allowed = form.grouping, (None, 0, -len(w.shape)) if owner == "w" else (None,)
        if grouping.block_sizes or grouping.axis not in allowed:
            also = " or have axis=0" * (owner == "w")
            raise ValueError(f"the grid of {owner} must be per tensor{also}, with no block_size.")
        wanted = w.shape[:1] if grouping.axes else None
        arguments += grid_parameters(form, f" of {owner}", rest, wanted, f"w has shape {w.shape}")
    arguments += (argument(f"number {i}", own.type, Level.UNIFORM) for i, own in enumerate(rest))
    counts = x.shape[geometry.channel_axis], w.shape[0], geometry.groups
    traced = _traced(
        find(request.dialect), cast(Any, request), tuple(arguments), geometry.kind, *counts
    )
    if out is not None:
        check_out(out, traced.graph.outputs[0], geometry.shape)
    problem = Contraction(
        traced.graph,
        tuple(arguments),
        specs,
        geometry.shape,
        Grouping((geometry.channel_axis,)),
        w.shape[:1],
        out,
        **traced.terms,
        rows=geometry.rows,
        columns=geometry.columns,
        groups=geometry.groups,
        pairing=traced.pairing,
    )
    return Binding(problem, request.call, traced.messages)


class _Traced(NamedTuple):
    graph: Graph
    messages: tuple[str, ...]
    terms: dict[str, Value]
    pairing: Pairing | None


@lru_cache(maxsize=1024)
def _traced(
    dialect: Dialect,
    request: Request,
    arguments: tuple[Value, ...],
    kind: Any,
    inputs: int,
    channels: int,
    groups: int,
) -> _Traced:
    trace = Trace(request, arguments[3:], Broadcast())
    x, w, bias = arguments[:3]
    grids = [cast(AffineGrid, trace.grid(F32, index)) for index in range(len(request.forms))]
    for index, (name, tensor) in enumerate((("x", x), ("w", w))):
        grids[index] = _stored_as(tensor, name, grids[index], trace)
    layer = Layer(
        kind=kind,
        x=grids[0],
        w=grids[1],
        y=grids[2] if grids[2:] else grids[0],
        bias=bias if bias.level == Level.GROUP else None,
        inputs=inputs,
        channels=channels,
        groups=groups,
        clamp=tuple(trace.numbers),
        gives_codes=bool(grids[2:]),
    )
    start = _start(layer, trace)
    result = acc = sums(start.type)
    if layer.gives_codes:
        result = as_codes(trace, dialect.formulas["accumulator"](acc, layer), layer.y)
    zeros = {"x_zero": i32(layer.x.zero_point), "w_zero": i32(layer.w.zero_point)}
    return _Traced(
        *trace.finished([result]),
        {"sums": acc, "start": start, **zeros},
        dialect.formulas["pairs"](layer) if dialect.has("pairs") else None,
    )


def _stored_as(tensor: Value, name: str, grid: AffineGrid, trace: Trace) -> AffineGrid:
    """A runtime chooses its kernel by the type of the array."""
    if tensor.type.name not in _TYPES[name]:
        raise TypeError(f"{name} must be {' or '.join(_TYPES[name])}, not {tensor.type}.")
    own = Int.of(tensor.type)
    trace.checks[own.contains(grid.zero_point)] = f"the zero point of {name} must fit in {own}"
    if grid.zero_point.type in FLOATS:
        raise TypeError(f"the zero points of {name} must be integers, not {grid.zero_point.type}.")
    return replace(grid, codes=own)


def _start(layer: Layer, trace: Trace) -> Value:
    """Sums of 16-bit codes are int64, unless the bias is narrower. All others are int32."""
    bias, is_wide, dialect = layer.bias, layer.x.codes.storage.itemsize > 1, trace.dialect
    if bias is not None and (bias.type in FLOATS) != dialect.has("bias"):
        wanted = "floats" if dialect.has("bias") else "integers, on the scale of x times that of w,"
        raise TypeError(
            f"bias must hold {wanted} in the dialect {dialect.name!r}, not {bias.type}."
        )
    if dialect.has("bias"):
        return i32(dialect.formulas["bias"](layer))
    if bias is None:
        return convert(0, I64 if is_wide else I32)
    type = I64 if is_wide and not np.can_cast(bias.type, I32) else I32
    if not np.can_cast(bias.type, type):
        trace.checks[Int.of(type).contains(bias)] = f"bias must fit in {type}"
    return convert(bias, type)


def _example(attributes: object) -> list[Shape]:
    if not isinstance(attributes, Convolution):
        return [(64, 128), (20, 128), (20,)]
    height, width = (2 * step + 14 for step in attributes.dilation)
    shapes = ((1, 16, height, width), (20, 16, 3, 3))
    return [*(laid_out(attributes.layout, *shape) for shape in shapes), (20,)]


def _layer(name: str, attributes: tuple[Any, ...]) -> Operator:
    return Operator(
        name=name,
        tensors={"x": CODES, "w": CODES, "bias": BIAS},
        gives=Gives.CODES,
        attributes=attributes,
        shape=_shape,
        binder=_bind,
        adapter="contraction",
        formula="accumulator",
        example=_example,
        weights="w",
    )


LINEAR = _layer("linear", ())
CONV2D = _layer("conv2d", Convolution())
