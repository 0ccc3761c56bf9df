"""What a conversion did."""

from collections.abc import Sequence
from typing import NamedTuple


class TensorError(NamedTuple):
    file: str  # relative to the input, if that is a folder
    tensor: str
    error: float  # the RMS of what dequantizing gets wrong, over the RMS of the tensor


class Summary(NamedTuple):
    converted: int
    copied: int
    bytes_read: int
    bytes_written: int
    left_out: Sequence[str] = ()  # files and folders of the input that the output lacks
    removed: Sequence[str] = ()  # the files of an older checkpoint that were not written again
    bits_per_weight: float | None = None  # of the coded tensors, with their grids
    errors: Sequence[TensorError] = ()  # of every coded tensor, the largest first
    ignored: Sequence[str] = ()
    kept_grids: Sequence[str] = ()  # the scales of weights that were already quantized
    unmatched: Sequence[str] = ()  # the patterns that ignored nothing
    fell_back: Sequence[str] = ()  # to another GGUF type, as their rows are not whole blocks
    without_importance: Sequence[str] = ()  # though an importance matrix was given
    left_alone: Sequence[str] = ()  # by a scheme: embeddings, heads, routers and the like
    ignored_siblings: Sequence[str] = ()  # which a runtime joins with an ignored tensor
    caveats: Sequence[str] = ()  # a sentence for each thing to know before loading the output
