"""Which operators each dialect has, and the dialects that users add."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from samebits.compiler.problem import Grouping, Spec
from samebits.dialects.common import dequantize_in_float32
from samebits.dialects.dialect import Dialect, Formula, Verified
from samebits.dialects.grid import AffineGrid, Grid, Weighted
from samebits.dialects.measuring import observer_rule
from samebits.dialects.registry import REGISTRY, find, runtime_of
from samebits.formats import Block, Float, Format, Int
from samebits.formula import F32, F64, FLOATS, Value, f32, trunc, widen
from samebits.formula.types import I64, Type, named_type
from samebits.operators.binding import Binding, bind
from samebits.operators.operator import CODES, OPERATORS, Gives, Operator
from samebits.operators.request import Form, Request
from samebits.operators.trace import forget_traces


@dataclass(frozen=True)
class DialectInfo:
    description: str
    operators: tuple[str, ...]
    derived: tuple[str, ...]  # the operators that the runtime itself lacks
    verified: tuple[Verified, ...]
    formats: tuple[str, ...]  # "integers" stands for every range of them
    runtime: str


def public_operators() -> dict[str, Operator]:
    return {
        name: operator
        for name, operator in OPERATORS.items()
        if operator.formula and ":" not in name
    }


def dialects() -> Mapping[str, DialectInfo]:
    """Each dialect's description, operators, and the runtime versions it was checked against."""
    return {name: _describe(dialect) for name, dialect in REGISTRY.items()}


def _describe(dialect: Dialect) -> DialectInfo:
    operators, derived = [], list(dialect.derived)
    for name, operator in public_operators().items():
        is_own = any(operator.formula in own.formulas for own in dialect.by_format.values())
        operators += [name] * (is_own or operator.is_derivable)
        derived += [name] * (operator.is_derivable and not is_own)
    formats = tuple(dialect.by_format)
    return DialectInfo(
        dialect.description,
        tuple(operators),
        tuple(derived),
        dialect.verified,
        formats,
        runtime_of(dialect.name),
    )


def example(
    operator: Operator,
    dialect: Dialect,
    codes: Format,
    real: Type,
    axis: int | None = None,
    weighted: bool = False,
) -> Binding:
    """With the dialect's own kind of grid. Of a layer's grids, only the weights' has the axis."""
    if isinstance(codes, Block):
        return _on_blocks(operator, dialect, codes, real, axis, weighted)
    if weighted:
        raise ValueError(f"importance is for GGUF's formats, not {codes}.")
    kind = Grid if operator.gives is Gives.GRID else find(dialect.name, codes).grid
    shapes = dict(zip(operator.tensors, operator.example_shapes(), strict=True))
    owners = [*operator.coded, *["result"] * (operator.gives is Gives.CODES)] or ["result"]
    formats = {owner: Int.of("int8") if owner == operator.weights else codes for owner in owners}
    specs = [
        holds.absent or Spec.dense(formats[name].storage if holds is CODES else real, shapes[name])
        for name, holds in operator.tensors.items()
    ]
    forms = []
    for owner in owners:
        axes = () if axis is None or operator.weights not in (None, owner) else (axis,)
        grouping, shape = Grouping(axes), shapes.get(owner) or specs[0].shape
        if size := formats[owner].block_size:
            grouping = Grouping(axes or (-1,), (size,))
        forms.append(Form(kind, formats[owner].spelling, grouping))
        for parameter in kind.parameters:
            is_grouped = parameter.must_be_float and not parameter.per_tensor
            if is_grouped and size and isinstance(codes, Float):
                blocks = list(shape)
                blocks[grouping.axes[0] % len(shape)] //= size
                specs.append(Spec.dense(named_type(str(codes.scale_type)), tuple(blocks)))
            elif is_grouped and axes:
                specs.append(Spec.dense(F32, (shape[axes[0] % len(shape)],)))
            else:
                specs.append(Spec(F64 if parameter.must_be_float else I64, (), None))
    attributes: Any = operator.giving(real)
    if operator.gives is Gives.GRADIENTS and codes.block_size:  # whose scales cannot be learned
        attributes = attributes._replace(learnable=False)
    elif operator.gives is Gives.GRADIENTS:
        specs.append(Spec(F64, (), None))
    return bind(Request(operator, dialect.name, tuple(forms), attributes), specs)


def _on_blocks(
    operator: Operator, dialect: Dialect, codes: Block, real: Type, axis: int | None, weighted: bool
) -> Binding:
    length = codes.block_size * codes.nbytes  # which suits weights and bytes alike
    grouping = Grouping((-1 if axis is None else axis,), (codes.block_size,))
    form = Form(Weighted if weighted else Grid, codes.spelling, grouping)
    types = [codes.storage if holds is CODES else real for holds in operator.tensors.values()]
    specs = [Spec.dense(type, (length, length)) for type in types]
    request = Request(operator, dialect.name, (form,), operator.giving(real))
    return bind(request, specs + [Spec.dense(F32, (length,))] * weighted)


def register_dialect(
    name: str,
    quantize: Callable[[Value, AffineGrid], Value],
    *,
    description: str = "A user's dialect",
    like: str | None = None,
    **formulas: Formula | None,
) -> None:
    """Add a dialect, written with `samebits.formula`.

    `quantize(x, grid)` takes a float32 and gives its code before saturation. Further formulas, such
    as `dequantize`, `measure` and `add`, are keywords. The rest is derived. The dialect that `like`
    names lends its pooling, activations and arithmetic on codes, where there is no formula.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII):
        raise ValueError(
            f"register_dialect: name must be letters, digits, '.', '_' and '-', not {name!r}."
        )
    if name in REGISTRY:
        raise ValueError(f"register_dialect: name {name!r} is taken, and a dialect never changes.")
    operators = reversed(public_operators().values())  # the first to use a formula tries it out
    users = {str(op.formula): op for op in operators if not op.is_derivable}
    for unknown in sorted(formulas.keys() - users):
        raise TypeError(
            f"register_dialect: {unknown!r} is none of the formulas {', '.join(sorted(users))}."
        )

    def whole_code(x: Value, grid: AffineGrid) -> Value:
        code: Value = _checked(quantize, Value)(f32(x), grid)
        return trunc(widen(code)) if code.type in FLOATS else code

    own: dict[str, Formula] = {"dequantize": dequantize_in_float32, "measure": observer_rule}
    for key, formula in formulas.items():
        if formula is not None:
            own[key] = _checked(formula, AffineGrid if users[key].gives is Gives.GRID else Value)
    own["quantize"] = whole_code
    lent = {} if like is None else _lent(find(like), users.keys() - {"accumulator"} - own.keys())
    dialect = Dialect(name=name, description=str(description), formulas=lent | own)
    REGISTRY[name] = dialect
    for key in own:
        try:
            example(users[key], dialect, Int(0, 255), F32)
        except BaseException as error:
            del REGISTRY[name]
            forget_traces()
            if isinstance(error, AttributeError | TypeError):
                cause = str(error).removeprefix(f"{users[key].call}: ")
                raise TypeError(f"register_dialect: {key} cannot be traced: {cause}") from error
            raise


def _lent(lender: Dialect, wanted: set[str]) -> dict[str, Formula]:
    lent = {key: formula for key, formula in lender.formulas.items() if key in wanted}
    if not lent or lender.grid is not AffineGrid:
        raise ValueError(f"register_dialect: like={lender.name!r} has no layers to lend.")
    return lent


def _checked(formula: Formula, gives: type) -> Formula:
    def call(*operands: object) -> object:
        if not isinstance(result := formula(*operands), gives):
            raise TypeError(f"it must give a {gives.__name__}, not {result!r}.")
        return result

    return call
