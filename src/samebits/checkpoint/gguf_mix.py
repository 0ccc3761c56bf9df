"""Which type each tensor of a GGUF file gets, as `llama-quantize` chooses in release b9222."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from samebits.formats import format_of

GGUF_SCHEMES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"),
)
GGUF_ALIASES = {name: f"{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")}
ARCHITECTURES = (
    *("llama", "llama4", "llama-embed", "qwen", "qwen2", "qwen2moe", "qwen2vl", "qwen3"),
    *("qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
    *("gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "gemma-embedding"),
)
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
# Matrices that are small, or too sensitive: norms, routers, convolutions and a vision tower's.
_SPARED = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|altup|laurel|per_layer_model_proj|ssm_conv1d"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|^(position_embd|token_types)\.weight$"
)
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
# For rows that are not whole blocks. F16 is the last resort.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class Model(NamedTuple):
    architecture: str
    layers: int
    heads: int
    value_heads: int
    experts: int
    has_importance: bool

    @property
    def is_70b(self) -> bool:
        is_grouped_llama = self.architecture in ("llama", "llama-embed") and self.group > 1
        return self.layers == 80 and (is_grouped_llama or self.architecture == "qwen2")

    @property
    def group(self) -> float:
        """The heads that share their keys and values."""
        return self.heads / self.value_heads if self.value_heads else 0


def layer_of(name: str) -> int:
    found = re.match(r"blk\.(\d{1,9})", name, re.ASCII)
    return int(found[1]) if found else -1


def mix(scheme: str, model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The type wanted for each tensor that is quantized. `shapes` are in the file's order."""
    names = [name for name, shape in shapes.items() if len(shape) > 1 and name.endswith("weight")]
    names = [name for name in names if not _SPARED.search(name)]
    values, downs = list(filter(_VALUES.search, names)), [n for n in names if "ffn_down" in n]
    outputs = ("output.weight",) if "output.weight" in shapes else EMBEDDINGS
    better: dict[str, str | None] = {}
    for place, name in enumerate(values):
        better[name] = _for_values(scheme, model, place, len(values))
    for place, name in enumerate(downs):
        # With experts a layer may have several.
        better[name] = _for_down(scheme, model, layer_of(name) if model.experts > 1 else place)
    for name in names:
        if name in outputs and scheme != "Q8_0":
            better[name] = "Q6_K"
        elif "attn_k.weight" in name and model.experts == 8:
            better[name] = "Q8_0"
        elif "attn_output.weight" in name:
            better[name] = _for_attention_output(scheme, model)
    return {name: better.get(name) or scheme[:4] for name in names}


def fitting(wanted: str, row_length: int) -> str:
    for type in (wanted, _FALLBACKS.get(wanted, wanted)):
        if row_length % (format_of(type).block_size or 1) == 0:
            return type
    return "F16"


def _is_favoured(place: int, count: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2


def _for_values(scheme: str, model: Model, place: int, count: int) -> str:
    own = {
        "Q2_K": "Q4_K" if model.group >= 4 else "Q3_K",
        "Q3_K_M": "Q5_K" if place < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if place < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(place, count) else None),
    }.get(scheme) or scheme[:4]
    if model.experts == 8:
        return "Q8_0"
    return "Q5_K" if model.is_70b and own in ("Q3_K", "Q4_K") else own


def _for_down(scheme: str, model: Model, layer: int) -> str | None:
    is_early, is_favoured = layer < model.layers // 8, _is_favoured(layer, model.layers)
    return {
        "Q4_0": "Q4_1" if is_early and model.has_importance else None,
        "Q5_0": "Q5_1" if is_early and model.has_importance else None,
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if layer < model.layers // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if is_early else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if is_favoured else None),
    }.get(scheme)


def _for_attention_output(scheme: str, model: Model) -> str | None:
    if model.experts == 8:
        return "Q5_K" if scheme in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M") else None
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(scheme)
