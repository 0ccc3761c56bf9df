"""The dialects by name."""

import reprlib

from samebits.dialects import (
    compressed_tensors,
    executorch,
    litert,
    litert_tails,
    llama_cpp,
    microscaling,
    modelopt,
    mxnet,
    onnxruntime,
    onnxruntime_nbits,
    pytorch,
    pytorch_cuda,
    pytorch_decomposed,
    pytorch_engines,
    tensorflow,
    tensorflow_qdq,
    torchao,
    torchao_qat,
    xnnpack,
)
from samebits.dialects.dialect import Dialect
from samebits.formats import Format, format_of
from samebits.libraries import constant_when_traced

_RUNTIMES = {
    "PyTorch": (pytorch, pytorch_engines, pytorch_decomposed, pytorch_cuda),
    "ExecuTorch": (executorch,),
    "TensorFlow": (tensorflow, tensorflow_qdq),
    "MXNet": (mxnet,),
    "ONNX Runtime": (onnxruntime, onnxruntime_nbits),
    "LiteRT": (litert, xnnpack),
    "torchao": (torchao, torchao_qat),
    "llm-compressor": (compressed_tensors,),
    "Model Optimizer": (modelopt,),
    "OCP": (microscaling,),
    "llama.cpp": (llama_cpp,),
}
_ALL = [(name, own) for name, files in _RUNTIMES.items() for file in files for own in file.DIALECTS]
REGISTRY: dict[str, Dialect] = {dialect.name: dialect for _, dialect in _ALL}
_RUNTIME_OF = {dialect.name: runtime for runtime, dialect in _ALL}
# By the name of the dialect whose loops leave them. Only models use them.
TAILS = litert_tails.TAILS
_UNLISTED = {tail.dialect.name: tail.dialect for tail in TAILS.values()}


def find(name: str, codes: Format | None = None) -> Dialect:
    """With `codes`, it has the formulas and the kind of grid of that format."""
    if not isinstance(name, str):
        raise TypeError(f'dialect must be a name such as "pytorch", not {reprlib.repr(name)}.')
    if name in _UNLISTED:
        return _UNLISTED[name]
    if name not in REGISTRY:
        raise ValueError(f"dialect {name!r} is unknown. Choose from: {', '.join(REGISTRY)}.")
    if codes is None:
        return REGISTRY[name]
    if name not in (able := having(codes)):
        lack = f"the dialect {name!r} has no {codes.family}"
        raise ValueError(f"{lack}. These do: {', '.join(able)}.")
    return able[name]


def runtime_of(name: str) -> str:
    return _RUNTIME_OF.get(name, "yours")


def having(codes: Format) -> dict[str, Dialect]:
    """The dialects that have a format, as `find` gives them for it."""
    found = {name: dialect.by_format.get(codes.family) for name, dialect in REGISTRY.items()}
    return {name: dialect for name, dialect in found.items() if dialect}


@constant_when_traced
def measured_kind(name: str, dtype: str) -> str:
    """By name, as `torch.compile` cannot take a class for a constant."""
    return find(name, format_of(dtype)).grid.__name__
