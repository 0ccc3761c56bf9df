"""Quantization kernels that give the same bits as the runtime a model ships on."""

from samebits.arrays.buffers import release_memory
from samebits.dialects.registry import dialects
from samebits.fixed_point import quantize_multiplier, rescale
from samebits.formula import Int
from samebits.ops import (
    add,
    calibrate,
    dequantize,
    fake_quantize,
    fake_quantize_grad,
    quantize,
    requantize,
)
from samebits.packing import pack, unpack
from samebits.params import Affine, Dynamic, Quantized, Range
from samebits.targets.cpu.threads import get_num_threads, set_num_threads

__all__ = [
    "Affine",
    "Dynamic",
    "Int",
    "Quantized",
    "Range",
    "add",
    "calibrate",
    "dequantize",
    "dialects",
    "fake_quantize",
    "fake_quantize_grad",
    "get_num_threads",
    "pack",
    "quantize",
    "quantize_multiplier",
    "release_memory",
    "requantize",
    "rescale",
    "set_num_threads",
    "unpack",
]
