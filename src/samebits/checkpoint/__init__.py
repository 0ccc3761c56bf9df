"""Quantized checkpoints, converted a piece of a tensor at a time."""

from samebits.checkpoint.convert import dequantize_checkpoint, quantize_checkpoint
from samebits.checkpoint.error import MAX_ERROR
from samebits.checkpoint.summary import Summary, TensorError

__all__ = ["MAX_ERROR", "Summary", "TensorError", "dequantize_checkpoint", "quantize_checkpoint"]
