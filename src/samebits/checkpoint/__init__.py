"""Quantized checkpoints, converted a tensor at a time."""

from samebits.checkpoint.convert import Summary, dequantize_checkpoint, quantize_checkpoint

__all__ = ["Summary", "dequantize_checkpoint", "quantize_checkpoint"]
