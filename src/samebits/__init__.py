"""Quantization kernels that give the same bits as the runtime a model ships on."""

from importlib import import_module
from typing import TYPE_CHECKING

from samebits.arrays.buffers import release_memory
from samebits.compiler.cpu.threads import get_num_threads, set_num_threads
from samebits.contractions import conv2d, linear
from samebits.formats import Int
from samebits.functions import (
    add,
    calibrate,
    dequantize,
    fake_quantize,
    fake_quantize_grad,
    multiply,
    pack,
    quantize,
    quantize_multiplier,
    requantize,
    rescale,
    subtract,
    unpack,
)
from samebits.layers import (
    average_pool2d,
    concatenate,
    hard_swish,
    logistic,
    max_pool2d,
    mean,
    pad,
    relu,
    softmax,
    tanh,
)
from samebits.operators.catalogue import dialects, register_dialect
from samebits.params import Affine, Dynamic, Quantized, Range

if TYPE_CHECKING:
    from samebits.analysis.audit import audit
    from samebits.analysis.compare import compare
    from samebits.analysis.explain import explain
    from samebits.analysis.identify import identify
    from samebits.analysis.models.compare import compare_model
    from samebits.analysis.models.identify import identify_model
    from samebits.analysis.vectors import vectors
    from samebits.models.model import load_model
else:
    _TOOLS = ("audit", "compare", "explain", "identify", "vectors")
    _HOMES = {name: f"analysis.{name}" for name in _TOOLS} | {
        "compare_model": "analysis.models.compare",
        "identify_model": "analysis.models.identify",
        "load_model": "models.model",
    }

    def __getattr__(name):
        """Models and the tools load when they are first used, which keeps the import quick."""
        if name in _HOMES:
            return getattr(import_module(f"samebits.{_HOMES[name]}"), name)
        if name == "torch":
            return import_module("samebits.torch")
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")


__all__ = [
    "Affine",
    "Dynamic",
    "Int",
    "Quantized",
    "Range",
    "add",
    "audit",
    "average_pool2d",
    "calibrate",
    "compare",
    "compare_model",
    "concatenate",
    "conv2d",
    "dequantize",
    "dialects",
    "explain",
    "fake_quantize",
    "fake_quantize_grad",
    "get_num_threads",
    "hard_swish",
    "identify",
    "identify_model",
    "linear",
    "load_model",
    "logistic",
    "max_pool2d",
    "mean",
    "multiply",
    "pack",
    "pad",
    "quantize",
    "quantize_multiplier",
    "register_dialect",
    "release_memory",
    "relu",
    "requantize",
    "rescale",
    "set_num_threads",
    "softmax",
    "subtract",
    "tanh",
    "unpack",
    "vectors",
]
