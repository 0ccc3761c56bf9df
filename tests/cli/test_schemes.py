"""Checkpoints that transformers and vLLM load: their bytes, their defaults, and reading them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from samebits.checkpoint import quantize_checkpoint
from samebits.checkpoint.compressed_writer import COMPRESSED_SCHEMES
from tests.cli.support import normal, present
from tests.runtimes.transformers import (
    SIZES,
    compressed,
    load_model,
    save_compressed,
    save_model,
    tensors_in,
)
from tests.runtimes.weights import to_numpy
from tests.support.bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")
LAYER = "model.layers.0"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
    return folder


def preset(name, targets=("Linear",), **changes):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, list(targets))
    scheme.weights = scheme.weights.model_copy(update=changes)
    return scheme


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_same_bits(to_numpy(got[name]), to_numpy(wanted[name]))


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def fake_model(shapes, folder="model", dtype=torch.bfloat16, **config):
    Path(folder).mkdir()
    tensors = {name: normal(*own, seed=len(name)).to(dtype) for name, own in shapes.items()}
    save_file(tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(config))
    return tensors


@pytest.mark.parametrize("scheme", COMPRESSED_SCHEMES)
def test_transformers_loads_the_librarys_own_bytes(scheme, llama, cli):
    from compressed_tensors.quantization import QuantizationConfig

    summary = cli("quantize", llama, "out", "--scheme", scheme, "--json")
    assert (summary["converted"], summary["left_alone"]) == (7, ["model.embed_tokens.weight"])
    wanted = compressed(tensors_in(llama), lambda name: "proj" in name and preset(scheme))
    assert_same_tensors(tensors_in("out"), wanted)
    (group,) = QuantizationConfig.model_validate(settings("out")).config_groups.values()
    for part in ("weights", "input_activations"):
        ours, theirs = (own.model_dump()[part] for own in (group, preset(scheme)))
        assert ours == theirs

    cli("dequantize", "out", "back")
    loaded, restored = load_model("out").state_dict(), tensors_in("back")
    assert_same_tensors(restored, {name: loaded[name] for name in tensors_in(llama)})
    assert json.loads(Path("back/config.json").read_text()) == json.loads(
        (llama / "config.json").read_text()
    )
    for _, name, error in map(dict.values, summary["errors"]):
        weight = tensors_in(llama)[name].double()
        assert error == pytest.approx(float((restored[name] - weight).norm() / weight.norm()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"])
def test_other_types_in_many_pieces_with_ragged_rows(scheme, dtype, cli, monkeypatch):
    monkeypatch.setattr("samebits.checkpoint.rows.PIECE_BYTES", 3000)
    shapes = {f"{LAYER}.experts.0.{w}.weight": (n, 128) for w, n in (("w1", 133), ("w3", 7))}
    tensors = fake_model(shapes, dtype=dtype)
    quantize_checkpoint("model", "out", scheme=scheme.lower())
    assert_same_tensors(tensors_in("out"), compressed(tensors, lambda name: preset(scheme)))
    cli("dequantize", "out", "back")
    for name, restored in tensors_in("back").items():
        assert (restored - tensors[name]).float().norm() < 0.15 * tensors[name].float().norm()


@pytest.mark.parametrize(
    ("kind", "scheme", "left", "config"),
    [
        ("mixtral", "W4A16", "gate", {"num_local_experts": 2}),
        ("gpt_neox", "W8A8", "embed_in", {"tie_word_embeddings": True}),
        ("starcoder2", "FP8_DYNAMIC", "embed_tokens", {}),
    ],
)
def test_other_architectures(kind, scheme, left, config, cli):
    save_model("model", kind, **config)
    summary = cli("quantize", "model", "out", "--scheme", scheme, "--json")
    assert any(name.endswith(f".{left}.weight") for name in summary["left_alone"])
    load_model("out")


def outputs(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model(torch.arange(8)[None]).logits


def test_experts_in_transformers(cli):
    from transformers import AutoModelForCausalLM as Causal

    save_model("model", "mixtral", num_local_experts=2)
    command = ("quantize", "model", "out", "--overwrite", "--json", "--scheme")
    assert "for vLLM alone, say --linear experts" in cli.error(*command, "NVFP4A16")
    for options, is_read in (["MXFP4A16"], True), (["NVFP4A16", "--linear", "experts"], False):
        assert bool(cli(*command, *options)["caveats"]) != is_read
        cli("dequantize", "out", "back", "--overwrite")
        assert outputs(Causal, "out").equal(outputs(Causal, "back")) == is_read

    summary = cli(*command, "W4A16", "--ignore", "experts.1.w2")
    assert len(summary["ignored_siblings"]) == 5
    assert "ignored experts" in summary["caveats"][0]


@pytest.mark.parametrize(
    ("kind", "task", "ignore"),
    [
        ("modernbert", "MaskedLM", []),  # whose tied head is called "decoder"
        ("modernbert", "MaskedLM", ["head.dense"]),
        ("distilbert", "MaskedLM", []),
        ("vit", "ImageClassification", ["layer.0"]),  # whose layers are renamed
    ],
)
def test_the_loader_leaves_what_we_left(kind, task, ignore, cli):
    import transformers

    sizes = SIZES | {"num_hidden_layers": 2, "hidden_dim": 8, "pad_token_id": 0}
    auto = getattr(transformers, f"AutoModelFor{task}")
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained("model")
    quantize_checkpoint("model", "out", scheme="FP8_DYNAMIC", ignore=ignore)
    _, report = auto.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()), report


def test_a_shard_is_not_read_without_its_folder(cli):
    fake_model(PLAIN)
    cli("quantize", "model", "out", "--scheme", "W8A8")
    assert "name its folder" in cli.error("dequantize", "out/model.safetensors", "a.safetensors")


def test_the_report_says_how_to_load_an_encoder_decoder(cli):
    fake_model(PLAIN, is_encoder_decoder=True)
    assert "(dequantize=True)" in cli("quantize", "model", "out", "--scheme", "W8A8")


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_BLOCK"])
def test_a_width_that_does_not_fit(scheme, cli):
    save_model("model", hidden_size=192)
    message = cli.error("quantize", "model", "out", "--scheme", scheme)
    assert "is 192 wide" in message
    assert "--block-size 64" in message
    assert present() == ["model"]
    cli("quantize", "model", "out", "--scheme", scheme, "--block-size", 64)
    load_model("out")


def test_a_fused_set_is_ignored_as_a_whole(llama, cli):
    report = cli("quantize", llama, "out", "--scheme", "NVFP4A16", "--ignore", "k_proj")
    assert f"as vLLM joins them with those: {LAYER}.self_attn.q_proj.weight" in report
    assert {f"{LAYER}.self_attn.{own}_proj" for own in "qkv"} < set(settings("out")["ignore"])
    load_model("out")


def test_a_module_is_ignored_under_the_name_that_a_loader_gives_it(llama, cli):
    """transformers puts "model." before the names of a bare decoder."""
    Path("model").mkdir()
    bare = {name.removeprefix("model."): own for name, own in tensors_in(llama).items()}
    save_file(bare, "model/model.safetensors")
    shutil.copy(llama / "config.json", "model")
    cli("quantize", "model", "out", "--scheme", "W4A16", "--ignore", "down_proj")
    load_model("out")


def test_what_is_left_alone(cli):
    names = [
        *("lm_head", "output", "tok_embeddings", "layers.0.q_norm", "layers.0.mlp.gate"),
        *("layers.0.mlp.router.layer", "layers.0.mlp.shared_expert_gate"),
        *("vision_tower.layers.0.q_proj", "multi_modal_projector.linear_1"),
    ]
    left = {f"{name}.weight": (50, 128) for name in names}
    left |= {"layers.0.conv1d.weight": (4, 1, 4), "layers.0.A_log": (8, 16)}
    tensors = fake_model(left | {"layers.0.o_proj.weight": (8, 128)}, vocab_size=50)
    save_file(tensors, "model/consolidated.safetensors")
    summary = quantize_checkpoint("model", "out", scheme="W8A16")
    assert sorted(summary.left_alone) == sorted(left)
    assert summary.left_out == ["consolidated.safetensors"]
    assert set(names) < set(settings("out")["ignore"])
    assert_same_tensors(
        *({name: own[name] for name in left} for own in (tensors_in("out"), tensors))
    )


def test_an_unknown_name_needs_an_answer(cli):
    fake_model({f"{LAYER}.{name}.weight": (8, 128) for name in ("o_proj", "mix.table")})
    command = ("quantize", "model", "out", "--scheme", "W8A8", "--overwrite", "--json")
    assert "--ignore mix.table or, if" in cli.error(*command)
    assert cli(*command, "--ignore", "mix.table")["converted"] == 1
    assert cli(*command, "--linear", "mix.table")["converted"] == 2


PLAIN = {f"{LAYER}.o_proj.weight": (8, 128)}


@pytest.mark.parametrize(
    ("shapes", "config", "options", "message"),
    [
        (
            {"h.0.attn.c_attn.weight": (128, 384)},
            {"model_type": "gpt2"},
            "W8A8",
            "nothing would be left to quantize, so write our own format with --dialect",
        ),
        (
            PLAIN | {f"h.{i}.{own}.weight": (8, 8) for i in "01" for own in ("c_attn", "c_fc")},
            {},
            "W8A8",
            "with --ignore c_attn --ignore c_fc, or",
        ),
        (
            PLAIN | {f"{LAYER}.experts.down_proj": (2, 8, 128)},
            {"model_type": "llama4"},
            "W8A8 --ignore experts",
            "even with --ignore",
        ),
        (PLAIN, {"model_type": "ibert"}, "W8A8", "say --linear o_proj."),
        ({f"{LAYER}.mlp.fc1.weight": (8, 24)}, {}, "W4A16", "with --ignore mlp.fc1."),
        ({"h.0.mlp.c_proj.weight": (128, 128)}, {}, "W8A8 --linear c_proj", "a Conv1D's"),
        ({f"{LAYER}.experts.down_proj": (2, 8, 128)}, {}, "W8A8", "several experts"),
        ({f"{LAYER}.o_proj.weight": (8, 24)}, {}, "NVFP4A16", "group of 16. Copy it as it is with"),
        (PLAIN | {f"{LAYER}.o_proj.weight_scale": (8,)}, {}, "W8A8", "already quantized"),
        (PLAIN, {"quantization_config": {"quant_method": "awq"}}, "W8A8", "already quantized"),
        (PLAIN, {}, "W8A8 --ignore o_proj", "no linear layer is left"),
        (PLAIN, {}, "W8A8 --block-size 64", "takes no --block-size"),
        (PLAIN, {}, "MXFP4A16 --block-size 64", "has groups of 32"),
        (PLAIN, {}, "W4A16 --block-size 4", "positive multiple of 8"),
        (PLAIN, {}, "W4A16 --max-error 0.01", "above --max-error 0.01"),
        (PLAIN, {}, "W3A3", "must be one of W8A8, "),
    ],
)
def test_what_is_refused(shapes, config, options, message, cli):
    fake_model(shapes, **config)
    assert message in cli.error("quantize", "model", "out", "--scheme", *options.split())
    assert present() == ["model"]


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_named(value, scheme, cli):
    tensors = fake_model({f"{LAYER}.{own}_proj.weight": (8, 128) for own in ("gate", "up")})
    tensors[f"{LAYER}.up_proj.weight"][3, 5] = value
    save_file(tensors, "model/model.safetensors")
    message = cli.error("quantize", "model", "out", "--scheme", scheme)
    assert f"holds {value}. Copy it as it is with --ignore {LAYER}.up_proj.weight" in message


def test_a_scheme_needs_a_models_folder_and_no_grid(llama, cli):
    shard = next(llama.glob("*.safetensors"))
    assert "folder with a config.json" in cli.error("quantize", shard, "out", "--scheme", "W8A8")
    assert cli.invoke("quantize", llama, "out", "--scheme", "W8A8", "--axis", 0).exit_code == 2
    with pytest.raises(ValueError, match="implies its grid"):
        quantize_checkpoint(llama, "out", dialect="torchao", scheme="W8A8")


def test_pytorch_is_never_imported(llama, tmp_path, run_python):
    program = f"""
        import sys
        from samebits.checkpoint import dequantize_checkpoint, quantize_checkpoint
        quantize_checkpoint({str(llama)!r}, {str(tmp_path / "out")!r}, scheme="NVFP4A16")
        dequantize_checkpoint({str(tmp_path / "out")!r}, {str(tmp_path / "back")!r})
        print(*sys.modules)
    """
    assert not {"torch", "safetensors", "compressed_tensors"} & set(run_python(program).split())


def test_a_folder_that_the_library_wrote_in_several_schemes(llama, cli):
    def one(name, end, **changes):
        return end, preset(name, [f"re:.*{end}"], **changes)

    schemes = dict(
        [
            one("FP8", "q_proj"),
            one("W4A16_ASYM", "k_proj", num_bits=3, group_size=32),
            one("W8A16", "v_proj", strategy="channel", group_size=None),
            one("MXFP8A16", "o_proj"),
            one("W8A8", "gate_proj", symmetric=False),
            one("W4A16", "up_proj", num_bits=2),
            ("down_proj", preset("NVFP4A16")),
        ]
    )
    changes = {
        f"{LAYER}.self_attn.q_proj.input_scale": torch.ones(1, dtype=torch.bfloat16),
        f"{LAYER}.mlp.up_proj.weight_shape": torch.tensor([256, 128], dtype=torch.int32),
    }
    save_compressed(llama, "theirs", schemes, **changes)
    cli("dequantize", "theirs", "back")
    loaded = load_model("theirs").state_dict()
    assert_same_tensors(tensors_in("back"), {name: loaded[name] for name in tensors_in(llama)})
    load_model("back")


@pytest.mark.parametrize("how", ["--scheme W4A16_ASYM", "--scheme NVFP4A16", "--dialect pytorch"])
def test_compare_takes_the_weights_and_not_their_scales(how, llama, cli):
    cli("quantize", llama, "out", *how.split())
    cli("dequantize", "out", "back")
    options = ("--dialect", "pytorch", "--dialect", "litert", "--json")
    assert cli("compare", "out", *options) == cli("compare", "back", *options)


@pytest.mark.parametrize("siblings", ["query key value", "in_proj_qkv in_proj_z", "wq wk wv"])
def test_what_vllm_joins_shares_a_scale(siblings, cli):
    shapes = {f"{LAYER}.{own}.weight": (8**i, 16) for i, own in enumerate(siblings.split())}
    fake_model(shapes)
    cli("quantize", "model", "out", "--scheme", "NVFP4A16")
    assert len({float(tensors_in("out")[f"{name}_global_scale"]) for name in shapes}) == 1


def test_columns_that_gptq_grouped_by_their_activations(llama, cli):
    schemes, name = {"proj": preset("W4A16", group_size=32)}, f"{LAYER}.mlp.up_proj.weight"
    groups = torch.randperm(128, generator=torch.Generator().manual_seed(0)).int() // 32
    save_compressed(llama, "theirs", schemes, **{f"{name}_g_idx": groups})
    cli("dequantize", "theirs", "back")
    stored = tensors_in("theirs")
    codes = (stored[f"{name}_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    wanted = codes.bfloat16() * stored[f"{name}_scale"][:, groups.long()]
    assert torch.equal(tensors_in("back")[name], wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda own: own["config_groups"]["group_0"]["weights"].update(group_size=64),
            "do not fit",
        ),
        (lambda own: own["config_groups"]["group_0"].update(format="marlin-24"), "is not read"),
        (lambda own: own.update(config_groups=3), "is damaged"),
        (lambda own: own.update(sparsity_config={"format": "sparse-bitmask"}), "sparse"),
        (lambda own: own.update(transform_config={"config_groups": {"R1": {}}}), "rotated"),
    ],
)
def test_what_cannot_be_read(change, message, llama, cli):
    cli("quantize", llama, "out", "--scheme", "W4A16")
    change(own := settings("out"))
    Path("out/config.json").write_text(json.dumps({"quantization_config": own}))
    assert message in cli.error("dequantize", "out", "back")
