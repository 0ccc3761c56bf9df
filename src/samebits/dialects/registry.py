"""The dialects by name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from samebits.dialects import (
    executorch,
    litert,
    mxnet,
    onnxruntime,
    pytorch,
    pytorch_cuda,
    pytorch_decomposed,
    tensorflow,
    tensorflow_qdq,
    xnnpack,
)
from samebits.dialects.common import dequantize_in_float32
from samebits.dialects.dialect import Dialect, Verified
from samebits.dialects.measuring import observer_rule
from samebits.formula import F32, F64, FLOATS, AffineGrid, Grid, Int, Value, f32, trunc, widen
from samebits.formula.types import I64, U8
from samebits.formula.value import Level, argument

_RUNTIMES = (
    pytorch,
    pytorch_decomposed,
    pytorch_cuda,
    executorch,
    tensorflow,
    tensorflow_qdq,
    mxnet,
    onnxruntime,
    litert,
    xnnpack,
)
REGISTRY: dict[str, Dialect[Any]] = {
    dialect.name: dialect for runtime in _RUNTIMES for dialect in runtime.DIALECTS
}


@dataclass(frozen=True)
class DialectInfo:
    description: str
    operators: tuple[str, ...]
    derived: tuple[str, ...]  # the operators that the runtime itself lacks
    verified: tuple[Verified, ...]


def find(name: str) -> Dialect[Any]:
    if not isinstance(name, str):
        raise TypeError(f'dialect must be a name such as "pytorch", not {name!r}.')
    if name not in REGISTRY:
        raise ValueError(f"dialect {name!r} is unknown. Choose from: {', '.join(REGISTRY)}.")
    return REGISTRY[name]


def dialects() -> Mapping[str, DialectInfo]:
    """Each dialect's description, operators, and the runtime versions it was checked against."""
    return {name: _describe(dialect) for name, dialect in REGISTRY.items()}


def register_dialect(
    name: str,
    quantize: Callable[[Value, AffineGrid], Value],
    *,
    dequantize: Callable[[Value, AffineGrid], Value] = dequantize_in_float32,
    measure: Callable[[Value, Value, Grid], AffineGrid] = observer_rule,
    add: Callable[[Value, AffineGrid, Value, AffineGrid, AffineGrid], Value] | None = None,
    requantize: Callable[[Value, AffineGrid, AffineGrid], Value] | None = None,
    description: str = "A user's dialect",
) -> None:
    """Add a dialect, written with `samebits.formula`.

    `quantize(x, grid)` takes a float32 and gives its code before saturation. The rest is derived.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII):
        raise ValueError(
            f"register_dialect: name must be letters, digits, '.', '_' and '-', not {name!r}."
        )
    if name in REGISTRY:
        raise ValueError(f"register_dialect: name {name!r} is taken, and a dialect never changes.")

    x, q = argument("x", F32, Level.ELEMENT), argument("q", U8, Level.ELEMENT)
    blank = Grid(codes=Int(0, 255), real=F32)
    grid = blank.affine(
        argument("scale", F64, Level.UNIFORM), argument("zero_point", I64, Level.UNIFORM)
    )
    _try("quantize", quantize, Value, x, grid)
    _try("dequantize", dequantize, Value, q, grid)
    _try("measure", measure, AffineGrid, x, x, blank)
    if add is not None:
        _try("add", add, Value, q, grid, q, grid, grid)
    if requantize is not None:
        _try("requantize", requantize, Value, q, grid, grid)

    def whole_code(x: Value, grid: AffineGrid) -> Value:
        code = quantize(f32(x), grid)
        return trunc(widen(code)) if code.type in FLOATS else code

    REGISTRY[name] = Dialect(
        name=name,
        description=str(description),
        grid=AffineGrid,
        quantize=whole_code,
        dequantize=dequantize,
        measure=measure,
        add=add,
        requantize=requantize,
    )


def _try(name: str, formula: Callable[..., object], gives: type, *arguments: object) -> None:
    try:
        result = formula(*arguments)
    except (AttributeError, TypeError) as error:
        raise TypeError(f"register_dialect: {name} cannot be traced: {error}") from error
    if not isinstance(result, gives):
        raise TypeError(f"register_dialect: {name} must give a {gives.__name__}, not {result!r}.")


def _describe(dialect: Dialect[Any]) -> DialectInfo:
    operators = ["quantize", "dequantize", "fake_quantize", "fake_quantize_grad", "calibrate"]
    operators += [name for name in ("add", "requantize") if getattr(dialect, name)]
    derived = list(dialect.derived)
    if not dialect.fake_quantize:
        derived.append("fake_quantize")
    if not dialect.inside:
        derived.append("fake_quantize_grad")
    return DialectInfo(dialect.description, tuple(operators), tuple(derived), dialect.verified)
