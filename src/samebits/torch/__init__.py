"""Quantization-aware training in PyTorch, with any dialect's arithmetic."""

from samebits.torch.modules import FakeQuantize, LearnableFakeQuantize
from samebits.torch.swapping import swap

__all__ = ["FakeQuantize", "LearnableFakeQuantize", "swap"]
