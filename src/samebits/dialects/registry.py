"""The dialects by name."""

from collections.abc import Mapping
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
from samebits.dialects.dialect import Dialect, Verified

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


def _describe(dialect: Dialect[Any]) -> DialectInfo:
    operators = ["quantize", "dequantize", "fake_quantize", "fake_quantize_grad", "calibrate"]
    operators += [name for name in ("add", "requantize") if getattr(dialect, name)]
    derived = list(dialect.derived)
    if not dialect.fake_quantize:
        derived.append("fake_quantize")
    if not dialect.inside:
        derived.append("fake_quantize_grad")
    return DialectInfo(dialect.description, tuple(operators), tuple(derived), dialect.verified)
