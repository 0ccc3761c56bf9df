"""Quantized checkpoints, converted a piece of a tensor at a time."""

from samebits.checkpoint.convert import MAX_ERROR, dequantize_checkpoint, quantize_checkpoint
from samebits.checkpoint.summary import Summary, TensorError

__all__ = ["MAX_ERROR", "Summary", "TensorError", "dequantize_checkpoint", "quantize_checkpoint"]
