"""The steps of torchao's fake-quantizers that pass over a whole tensor, with a group to a row.

A measured scale passes gradients on, through sums. To keep their bits, those sums and the few steps
on the scales are left to PyTorch, and each use of a tensor keeps its own edge in autograd's graph.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.arrays.torch import execute, ops
from samebits.compiler.problem import Grouping
from samebits.dialects import torchao, torchao_qat
from samebits.dialects.dialect import Formula
from samebits.dialects.grid import AffineGrid, Extremes, Grid
from samebits.formula import Value, cast, is_nan, minimum, where, widen
from samebits.formula.primitives import peak
from samebits.operators import parameters
from samebits.operators.operator import REALS, Gives, Operator, Passes
from samebits.operators.request import Form, Request
from samebits.operators.trace import Trace, per_element, per_group
from samebits.operators.training import FAKE_QUANTIZE

ROWS = Grouping((0,))
_PASSES: dict[str, tuple[Formula, Formula]] = {
    "intx": (torchao_qat.intx, torchao_qat.intx_backward),
    "int4": (torchao_qat.int4, torchao_qat.int4_backward),
    "float8": (torchao_qat.float8, torchao_qat.float8_backward),
}


class Choice(NamedTuple):
    name: str = ""
    uses: int = 0  # how many uses of the parameters need gradients
    eps: float | None = None


def _extremes(x: Value) -> tuple[Value, Value]:
    """NaN counts as +inf, so that it spoils its whole group, as in torchao."""
    return parameters.extremes(minimum(widen(x), math.inf))


def _measure(trace: Trace, x: Value) -> list[Value]:
    grid, choice = parameters.blank(trace.request.forms[0], x.type), trace.attributes
    if choice.name == "offset":
        return per_group(*torchao_qat.measure_offset(*_extremes(x), grid, choice.eps))
    return per_group(*torchao.measure(*_extremes(x), grid, choice.eps).values)


def _reduce(trace: Trace, x: Value) -> list[Value]:
    low, high = _extremes(x)
    own = {"lowest": low, "highest": high, "peak": peak(x)}[trace.attributes.name]
    return per_group(cast(own, x.type))


def _share(trace: Trace, x: Value) -> list[Value]:
    is_peak, (gradient, found) = trace.attributes.name == "peak", trace.values[0]
    share = torchao_qat.shared_by_peaks if is_peak else torchao_qat.shared_out
    return [per_element(share(gradient, x, found), x.type)]


def _grid(trace: Trace, x: Value) -> AffineGrid:
    return parameters.blank(trace.request.forms[0], x.type).affine(*trace.values[0])


def _round(trace: Trace, x: Value) -> list[Value]:
    return [per_element(_PASSES[trace.attributes.name][0](x, _grid(trace, x)), x.type)]


def _round_back(trace: Trace, dy: Value, x: Value) -> list[Value]:
    dx, *terms = _PASSES[trace.attributes.name][1](dy, x, _grid(trace, x))
    return [per_element(dx, x.type), *map(per_element, terms[: trace.attributes.uses])]


def _operator(graph: Callable[..., list[Value]], gives: Gives, *tensors: str) -> Operator:
    return Operator(
        name=f"torch.qat_operators:{graph.__name__}",
        called="fake_quantize",
        tensors=dict.fromkeys(tensors, REALS),
        gives=gives,
        attributes=Choice(),
        graph=graph,
    )


_MEASURE, _REDUCE = (_operator(graph, Gives.GRID, "x") for graph in (_measure, _reduce))
_SHARE, _ROUND = (_operator(graph, Gives.FLOATS, "x") for graph in (_share, _round))
_ROUND_BACK = _operator(_round_back, Gives.GRADIENTS, "dy", "x")


def _run(operator: Operator, form: Form, choice: Choice, *operands: Tensor) -> list[Tensor]:
    request = Request(operator, "", (form,), choice)
    # In a backward pass `torch.compile` allows none of the questions that `execute` asks.
    return (ops.call if torch.compiler.is_compiling() else execute)(request, operands)


def measured(rows: Tensor, codes: str, mapping: str, eps: float | None) -> list[Tensor]:
    """Each row's scale and zero point. `mapping` is "symmetric", "asymmetric" or "offset"."""
    form = Form(Grid, codes, ROWS, mapping == "symmetric")
    return _run(_MEASURE, form, Choice(mapping, eps=eps), rows.detach())


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, name: str) -> Tensor:
        (found,) = _run(_REDUCE, Form(Grid, "int8", ROWS), Choice(name), rows)
        ctx.name = name
        ctx.save_for_backward(rows, found)
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows, found), form = ctx.saved_tensors, Form(Extremes, "int8", ROWS)
        return _run(_SHARE, form, Choice(ctx.name), rows, gradient, found)[0], None


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, codes: str, rows: Tensor, scale: Tensor, zero: Tensor, *uses: Tensor
    ) -> Tensor:
        ctx.form, ctx.choice = Form(AffineGrid, codes, ROWS), Choice(name, len(uses))
        ctx.save_for_backward(rows, scale, zero)
        return _run(_ROUND, ctx.form, Choice(name), rows, scale, zero)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, *terms = _run(_ROUND_BACK, ctx.form, ctx.choice, dy, *ctx.saved_tensors)
        pairs = zip(terms, ctx.needs_input_grad[5:], strict=True)
        return None, None, dx, None, None, *[t.sum(1) if needed else None for t, needed in pairs]


def extreme(rows: Tensor, name: str) -> Tensor:
    """Each row's "lowest" or "highest" value, or its "peak"."""
    result: Tensor = _Extreme.apply(rows, name)  # type: ignore[no-untyped-call]
    return result


def rounded(
    name: str, codes: str, rows: Tensor, scale: Tensor, zero: Tensor, *uses: Tensor
) -> Tensor:
    """Rows on their grids. `uses` are the tensors that the backward formula gives terms for."""
    # `torch.compile` takes no tensor twice. The view that is made last gets its gradient first.
    views = [use.view_as(use) for use in reversed(uses)] if scale.requires_grad else []
    operands = (rows, scale.detach(), zero.detach(), *reversed(views))
    result: Tensor = _Rounded.apply(name, codes, *operands)  # type: ignore[no-untyped-call]
    return result


def _keeping_nan(trace: Trace, x: Value) -> list[Value]:
    return [where(is_nan(widen(x)), x, *FAKE_QUANTIZE.graph(trace, x))]


def _without_mask(request: Request, parameters_need_gradients: bool) -> Passes:
    assert FAKE_QUANTIZE.gradient
    return Passes(FAKE_QUANTIZE.gradient(request, parameters_need_gradients).backward)


# Among integers NaN would become a code, and the loss would not show it.
FAKE_QUANTIZE_BUT_NAN = replace(
    FAKE_QUANTIZE,
    name="torch.qat_operators:fake_quantize",
    graph=_keeping_nan,
    gradient=_without_mask,
)
