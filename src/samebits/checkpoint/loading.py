"""Where transformers needs help with a sound compressed-tensors folder, or cannot load it."""

from collections.abc import Iterable
from typing import Any

from samebits.checkpoint.compressed_format import Layout
from samebits.checkpoint.linear_layers import expert_sets
from samebits.formats.floating import NVFP4

# Their code reads each layer's `weight` while it loads, and a packed layer has none.
_READ_THEIR_WEIGHTS = (
    *("falcon", "falcon_mamba", "gpt_bigcode", "mamba", "nanochat", "neomme"),
    *("modernbert", "modernbert-decoder", "modernvbert"),
)


def caveats(
    layout: Layout, config: dict[str, Any], quantized: Iterable[str], left: Iterable[str]
) -> list[str]:
    found, dynamic, is_packed = [], layout.dynamic, layout.codes_name != "weight"
    # Weights are expanded at the whole model's first call, and `generate` calls an encoder first.
    if config.get("is_encoder_decoder") or (
        is_packed and config.get("model_type") in _READ_THEIR_WEIGHTS
    ):
        found.append(
            "In transformers, load this model with "
            "quantization_config=CompressedTensorsConfig(dequantize=True)."
        )
    # It has a reader of its own for experts, which knows only these.
    has_fp8_rows = layout.format == "float-quantized" and dynamic.block_size is None
    has_plain_groups = is_packed and dynamic.symmetric and dynamic.dtype != NVFP4
    if expert_sets(quantized) and not (has_fp8_rows or has_plain_groups):
        found.append(
            "transformers misreads experts in this scheme. It reads them in W8A16, W4A16, "
            "FP8_DYNAMIC and MXFP4A16."
        )
    elif expert_sets(left) and layout.format != "float-quantized":
        found.append("transformers cannot load ignored experts in this scheme. Use FP8_DYNAMIC.")
    return found
