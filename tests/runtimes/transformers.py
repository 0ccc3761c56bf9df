"""Small models, as compressed-tensors writes them and transformers loads them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.runtimes.weights import compressed_state

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


def save_model(folder, kind="llama", dtype=torch.bfloat16, **settings):
    """In shards so small that siblings are parted. Each matrix has another size of weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
    for weight in model.parameters():
        weight.data *= 0.5 + 3 * torch.rand(())
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")


def load_model(folder, **options):
    """Having checked that nothing is missing or unexpected, and run it."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    with torch.no_grad():
        assert model(torch.arange(8)[None]).logits.isfinite().all()
    return model


def tensors_in(folder):
    shards = sorted(Path(folder).glob("*.safetensors"))
    return {name: own for shard in shards for name, own in load_file(shard).items()}


def compressed(tensors, scheme_of):
    """The library's tensors. `scheme_of` gives a module's scheme, or None."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format

    result = dict(tensors)
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if weight.ndim != 2 or not (scheme := scheme_of(module)):
            continue
        parent, _, leaf = module.rpartition(".")
        sets = ("q_proj k_proj v_proj", "gate_proj up_proj", "w1 w3")
        fused = next((own.split() for own in sets if leaf in own.split()), [])
        siblings = [tensors[f"{parent}.{own}.weight"] for own in fused]
        scheme.format = infer_module_format(torch.nn.Linear, scheme).value
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        state = compressed_state(result.pop(name), scheme.weights, siblings)
        result |= {f"{module}.{k}": v for k, v in compressor.compress(state, scheme).items()}
    return result


def save_compressed(source, folder, schemes, **changes):
    """The scales get a shard of their own. `schemes` go by the ends of modules' names."""
    from compressed_tensors.quantization import QuantizationConfig

    def scheme_of(module):
        return next((own for end, own in schemes.items() if module.endswith(end)), None)

    tensors = compressed(tensors_in(source), scheme_of) | changes
    Path(folder).mkdir()
    places = {name: f"model-{'scale' in name:d}.safetensors" for name in tensors}
    for shard in set(places.values()):
        own = {name: tensors[name].contiguous() for name in tensors if places[name] == shard}
        save_file(own, Path(folder, shard), {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes.values())}
    settings = QuantizationConfig(
        config_groups=groups,
        format="mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    config = json.loads(Path(source, "config.json").read_text())
    config["quantization_config"] = settings.model_dump(mode="json")
    Path(folder, "config.json").write_text(json.dumps(config))
