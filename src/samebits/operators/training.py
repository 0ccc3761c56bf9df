"""Fake-quantizing, and its gradients."""

from dataclasses import replace
from typing import NamedTuple

from samebits.dialects import derived
from samebits.dialects.dialect import Gradient
from samebits.dialects.grid import AffineGrid, Grid
from samebits.dialects.registry import find
from samebits.formats import Int
from samebits.formula import Value, cast, f32, is_nan, where, widen
from samebits.formula.primitives import total
from samebits.formula.types import BOOL
from samebits.formula.value import Level
from samebits.operators import blocks
from samebits.operators.operator import REALS, Gives, Operator, Passes, packed
from samebits.operators.parameters import with_rounded_zero_point
from samebits.operators.request import Form, Request
from samebits.operators.trace import Trace, per_element, per_group


class Training(NamedTuple):
    learnable: bool = False  # the first further number is then the gradients' factor
    switched: bool = False  # the last further number turns the operator off if it is 0
    sums_shared: bool = False  # a parameter that all groups share gets one gradient


class Masked(NamedTuple):
    measured: bool = False  # whether the grid behind the mask was


def _grid(trace: Trace, x: Value) -> Grid:
    # In training an overflow must come through as NaN, for the loss scaler to see.
    grid = trace.grid_for(x, learns=trace.attributes.learnable, refuse_infinite=False)
    form = trace.request.forms[0]
    if trace.attributes.learnable and grid.codes.block_size:
        raise ValueError(f"the scales of {grid.codes} are codes, so they cannot be learned.")
    if form.kind is AffineGrid and form.is_checked:
        # A scale that counts as checked and is NaN can only be a module's, meant for the loss.
        # While a module is off, PyTorch may have left any bits in its scale.
        excused = _if_on(trace, is_nan(f32(trace.values[0][0])), otherwise=True)
        trace.checks = {holds | excused: message for holds, message in trace.checks.items()}
    return grid


def _if_on(trace: Trace, value: Value, otherwise: Value | float) -> Value:
    if not trace.attributes.switched:
        return value
    return where(cast(trace.numbers[-1], BOOL), value, otherwise)


def _fake_quantize(trace: Trace, x: Value, *, with_mask: bool = False) -> list[Value]:
    grid = _grid(trace, x)
    y = _if_on(trace, per_element(derived.fake_quantize(trace.dialect, x, grid), x.type), x)
    if not with_mask:
        return [y]
    # A second grid stands only for the bounds that mask the gradient.
    bounds = trace.grid(x.type, 1) if len(trace.values) > 1 else grid
    return [y, per_element(_if_on(trace, derived.inside(trace.dialect, x, bounds), True))]


def _pass_back(trace: Trace, dy: Value, mask: Value) -> list[Value]:
    grid = Grid(codes=Int(0, 1), real=dy.type, measured=trace.attributes.measured)
    return [per_element(derived.pass_back(trace.dialect, dy, mask, grid), dy.type)]


def _fake_quantize_grad(trace: Trace, dy: Value, x: Value) -> list[Value]:
    dx, *terms = _gradient(trace, dy if dy.type == x.type else cast(dy, widen(x).type), x)
    results = [_if_on(trace, per_element(dx, x.type), cast(dy, x.type))]
    shares = trace.attributes.sums_shared and trace.request.forms[0].grouping.axes
    for term, parameter in zip(terms, trace.values[0], strict=False):
        if term is not None:
            level = parameter.level if shares else Level.GROUP
            own = total(term, level) if term.level == Level.ELEMENT else term
            own = _if_on(trace, cast(own, widen(x).type), 0)
            results += per_group(own) if level == Level.GROUP else [own]
    return results


def _gradient(trace: Trace, dy: Value, x: Value) -> Gradient:
    dialect, learns = trace.dialect, trace.attributes.learnable
    given = trace.given(x.type, learns=learns) if trace.values[0] else None
    grid, own_kind = _grid(trace, x), isinstance(given, dialect.grid)
    if not learns:
        gradient = derived.straight_through(dialect, dy, x, grid)
        return gradient if own_kind else Gradient(gradient.dx)
    factor = trace.numbers[0]
    if own_kind and dialect.has("learnable_gradient"):
        return Gradient(*dialect.formulas["learnable_gradient"](dy, x, given, factor))
    if isinstance(given, AffineGrid):
        return derived.learned_step(dialect, dy, x, grid, with_rounded_zero_point(given), factor)
    return derived.learned_range(dialect, dy, x, grid, factor)


def _passes(request: Request, parameters_need_gradients: bool) -> Passes:
    last, own = request.forms[-1], request.attributes
    form = Form(last.kind, last.dtype, last.grouping, last.symmetric)  # the forward pass checked it
    learns = own.learnable or parameters_need_gradients
    attributes = Training(learnable=learns, switched=own.switched, sums_shared=True)
    backward = Request(FAKE_QUANTIZE_GRAD, request.dialect, (form,), attributes)
    if request.blocks and learns:
        raise ValueError("fake_quantize: importance has no gradient, so detach it.")
    if own.learnable or request.blocks:
        return Passes(backward)
    if not learns and find(request.dialect, form.codes).has("scaled_gradient"):
        return Passes(backward)
    if not learns:
        masking = Request(FAKE_QUANTIZE_WITH_MASK, request.dialect, request.forms, own)
        pass_back = Request(PASS_BACK, request.dialect, (), Masked(form.kind is Grid))
        return Passes(backward, masking=masking, pass_back=pass_back)
    if issubclass(form.kind, AffineGrid):
        raise ValueError(
            "fake_quantize: scale or zero_point requires gradients, but learnable is False. "
            "Pass learnable=True, or detach them."
        )
    return Passes(backward, extra=(1.0,))


FAKE_QUANTIZE = Operator(
    name="fake_quantize",
    tensors={"x": REALS},
    gives=Gives.FLOATS,
    attributes=Training(),
    graph=_fake_quantize,
    on_blocks=blocks.fake_quantize,
    gradient=_passes,
    formula="fake_quantize",
    is_derivable=True,
)
FAKE_QUANTIZE_GRAD = Operator(
    name="fake_quantize_grad",
    tensors={"dy": REALS, "x": REALS},
    gives=Gives.GRADIENTS,
    attributes=Training(learnable=True),
    single=lambda parameters: max(parameters, default=()),  # as the parameters have: () or (1,)
    graph=_fake_quantize_grad,
    on_blocks=blocks.straight_through,
    formula="inside",
    is_derivable=True,
)
FAKE_QUANTIZE_WITH_MASK = replace(
    FAKE_QUANTIZE,
    name="fake_quantize_with_mask",
    called="fake_quantize",
    graph=lambda trace, x: _fake_quantize(trace, x, with_mask=True),
    formula=None,
)
PASS_BACK = Operator(
    name="pass_back",
    called="fake_quantize",
    tensors={"dy": REALS, "mask": packed(BOOL)},
    gives=Gives.GRADIENTS,
    attributes=Masked(),
    graph=_pass_back,
    gradient=lambda request, _: Passes(request, is_linear=True),
)
