"""The dialects by name."""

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
from samebits.dialects.dialect import Dialect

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
REGISTRY: dict[str, Dialect] = {
    dialect.name: dialect for runtime in _RUNTIMES for dialect in runtime.DIALECTS
}


def find(name: str) -> Dialect:
    if not isinstance(name, str):
        raise TypeError(f'dialect must be a name such as "pytorch", not {name!r}.')
    if name not in REGISTRY:
        raise ValueError(f"dialect {name!r} is unknown. Choose from: {', '.join(REGISTRY)}.")
    return REGISTRY[name]
