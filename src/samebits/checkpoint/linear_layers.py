"""Tells from a model's names and configuration which of its matrices are linear layers' weights.

A loader decides that from the model's code. Where the two disagree it reports no error, and the
model generates garbage. So a name counts only if it is known, and any other stops the run.
"""

import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import Any

from samebits.formula.types import Shape


class Role(Enum):
    LINEAR = auto()
    LEFT = auto()  # an embedding, a head, a router, a norm, a tower, or no layer's matrix
    TRANSPOSED = auto()
    EXPERTS = auto()  # several layers in one tensor
    UNKNOWN = auto()


# A tied head is not among the tensors, but a loader must be told to leave it.
HEADS = (
    "lm_head|embed_out|output_projection|output_layer|proj_out|vocab_projector|generator_lm_head"
    "|pred_layer|predictions|classifier|classification_head|score|qa_outputs|pooler"
    "|vocab_transform|pre_classifier"
)
_ROUTERS = r"\w*router\w*|gate|shared_expert_gate|wg"
_TOWERS = r"\w*(vision|visual|audio|image|projector|connector)\w*|vpm|resampler"
_LEFT_WITHIN = re.compile(rf"(^|\.)({HEADS}|{_ROUTERS}|{_TOWERS})(\.|$)")
_LEFT_NEAR = re.compile(r"emb\w*(\.\w+)?$|norm\w*$|(^|\.)(wte|wpe|shared|relative_attention_bias)$")
_LINEAR = re.compile(
    r"\w+_proj|\w+_proj_with_mqa|in_proj_\w+|w[1-3]|[wW](q|k|v|o|i|qkv|kv)(_[ab01])?|W_pack|[qkvo]"
    r"|query|key|value|query_key_value|dense(_h_to_4h|_4h_to_h)?|(linear_)?fc[12]|fc_(in|out)"
    r"|(q|k|v|out)_lin|lin[12]|project_(in|out)"
)
# GPT-2 and its close kin give these names to Conv1D layers. Only some models made them linear.
_CONV1D = re.compile("c_attn|c_proj|c_fc(_[01])?|q_attn")
_LINEAR_UNDER_THOSE_NAMES = ("gpt_bigcode", "gpt_neo", "starcoder2", "qwen", "exaone")
_WITH_LAYERS_OF_THEIR_OWN = ("ibert",)  # under the usual names
# transformers gives the layers of ViT and its kin new names, but not the list of ignored ones.
_RENAMED = {
    **{
        f"attention.{inner}.{old}": f"attention.{old[0]}_proj"
        for inner in ("attention", "self")
        for old in ("query", "key", "value")
    },
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
_IN_THE_STACK = r"(.*\.)?\d+\."
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")

# The siblings that vLLM joins into one layer, largest sets first. Those after "|" may be absent.
_FUSED = (
    "q_proj k_proj v_proj b_proj f_a_proj | g_proj",
    "q_proj k_proj | v_proj",
    "q_a_proj kv_a_proj_with_mqa | g_proj",
    "query key value",
    "wq wk wv",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "gate_proj up_proj",
    "w1 w3",
    "c_fc_0 c_fc_1",
    "wq_a wkv_a_with_mqa",
    "q_a_proj kv_proj",
    "wq_a wkv",
    "kv_proj gate_proj",
    "wkv wgate",
    "wk weights_proj",
)


def role_of(name: str, shape: Shape, config: dict[str, Any]) -> Role:
    """For a float tensor of two or more dimensions."""
    module, _, last = name.rpartition(".")
    leaf = module.rpartition(".")[2]
    if _LEFT_WITHIN.search(module) or _LEFT_NEAR.search(module):
        return Role.LEFT
    if last != "weight" or len(shape) != 2:
        are_experts = re.search("expert|moe", name) and "bias" not in last
        return Role.EXPERTS if are_experts else Role.LEFT
    if _CONV1D.fullmatch(leaf):
        is_linear = config.get("model_type") in _LINEAR_UNDER_THOSE_NAMES
        return Role.LINEAR if is_linear else Role.TRANSPOSED
    if _LINEAR.fullmatch(leaf) and config.get("model_type") not in _WITH_LAYERS_OF_THEIR_OWN:
        return Role.LINEAR
    return Role.LEFT if shape[0] == config.get("vocab_size") else Role.UNKNOWN


def fused_sets(modules: Collection[str]) -> list[list[str]]:
    free, found = set(modules), []
    for parent in sorted({module[: module.rfind(".") + 1] for module in modules}):
        for names in _FUSED:
            needed, _, optional = (
                [parent + leaf for leaf in part.split()] for part in names.partition("|")
            )
            if free.issuperset(needed):
                found.append(needed + [module for module in optional if module in free])
                free.difference_update(found[-1])
    return found


def expert_sets(modules: Iterable[str]) -> list[list[str]]:
    """The modules of each layer's experts, which loaders join."""
    found: dict[str, list[str]] = {}
    for module in modules:
        if match := _EXPERT.match(module):
            found.setdefault(match[1], []).append(module)
    return list(found.values())


def ignore_list(left: Iterable[str], quantized: Collection[str]) -> list[str]:
    """For config.json: the modules that are left, and the head, whether or not it is stored.

    Loaders rename the start of a name, unless it is that of a plain decoder. In any other model,
    each module is also listed by the shortest end of its name that no quantized one has, and
    whatever lies outside the numbered layers is left unless it is known to be quantized.
    """
    names = list(dict.fromkeys(["lm_head", *left]))
    routers = rf"(.*\.)?({_ROUTERS})$"  # which loaders rename from one of these to another
    patterns = [f"re:{routers}"] * any(re.match(routers, name) for name in names)
    if "model.embed_tokens" in names and all(own.startswith("model.layers.") for own in quantized):
        return names + patterns
    taken = {end for module in quantized for end in _ends(module)}
    ends = (next((end for end in _ends(name) if end not in taken), None) for name in names)
    ends_then = [*ends, *(end for end in map(_renamed_end, names) if end not in taken)]
    patterns += [rf"re:(.*\.)?{re.escape(end)}$" for end in dict.fromkeys(ends_then) if end]
    if not any(re.search(rf"(^|\.)({HEADS})(\.|$)", module) for module in quantized):
        patterns.append(rf"re:(.*\.)?({HEADS})(\.|$)")
    outside = {_ends(module)[0] for module in quantized if not re.match(_IN_THE_STACK, module)}
    known = [_IN_THE_STACK, *(rf"(.*\.)?{re.escape(leaf)}$" for leaf in sorted(outside))]
    return [*names, *patterns, f"re:(?!{'|'.join(known)}).*"]


def _renamed_end(module: str) -> str | None:
    match = re.search(r"\b(\d+(?:\.blocks\.\d+)?)\.(\D+)$", module)
    return f"{match[1]}.{_RENAMED[match[2]]}" if match and match[2] in _RENAMED else None


def _ends(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]
