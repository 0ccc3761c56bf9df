"""Models' folders: what is converted, copied and left out, and what loads."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import samebits as sb
from tests.cli.support import QUANTIZE_FOLDER, contents, make_model, normal, on_linux, present


def test_a_sharded_folder(cli):
    places = make_model(3)
    Path("model/pytorch_model.bin").write_text("the same weights")
    Path("model/.git").mkdir()
    assert "Left out: .git, pytorch_model.bin." in cli(*QUANTIZE_FOLDER, "--symmetric", "--axis", 0)
    cli("dequantize", "small", "back")
    index = json.loads(Path("small/samebits-model.safetensors.index.json").read_text())
    stored = [load_file(f"small/{shard}")[name] for name, shard in index["weight_map"].items()]
    assert (len(stored), index["metadata"]["total_size"]) == (9, sum(t.nbytes for t in stored))
    assert json.loads(Path("back/model.safetensors.index.json").read_text())["weight_map"] == places
    assert set(present("back")) == set(present("model")) - {".git", "pytorch_model.bin"}
    assert Path("back/config.json").read_text() == "{}"
    assert cli("compare", "model", "--json")["tensors"] == 3

    Path("model/model-1-of-3.safetensors").unlink()
    assert "model-1-of-3" in cli.error("quantize", "model", "other", "--dialect", "pytorch")


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
def test_transformers_loads_it_only_once_it_is_dequantized(shard_size, cli):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained("model", max_shard_size=shard_size)
    cli(*QUANTIZE_FOLDER, "--axis", 0)
    for load in (AutoModelForCausalLM.from_pretrained, LlamaForCausalLM.from_pretrained):
        for options in ({}, {"config": config}, {"ignore_mismatched_sizes": True}):
            with pytest.raises(OSError, match="no file named"):
                load("./small", **options)

    cli("dequantize", "small", "back")
    back, problems = AutoModelForCausalLM.from_pretrained("./back", output_loading_info=True)
    assert not any(problems.values())
    for name, weight in model.state_dict().items():
        if weight.ndim == 2:
            q = sb.quantize(weight, sb.Dynamic("int8", 0), "pytorch")
            weight = sb.dequantize(q, "pytorch")
        assert torch.equal(back.state_dict()[name], weight)


def test_a_lone_file_is_not_put_where_a_loader_looks(cli):
    make_model()
    save_file({"w": normal(2, 2)}, "in.safetensors")
    start, end = ("quantize", "in.safetensors"), ("--dialect", "pytorch")
    assert "from_pretrained would" in cli.error(*start, "model/model.safetensors", *end)
    cli(*start, "model/int8.safetensors", *end)
    cli(*start, "model.safetensors", *end)


@pytest.mark.parametrize("top", ["model", "model/text_encoder"])
def test_subfolders(top, cli):
    make_model(folder=top)
    make_model(folder="model/2_Dense")
    Path("model/3_Normalize").mkdir()
    Path("model/2_Dense/model.onnx").write_text("the same weights")
    printed = cli(*QUANTIZE_FOLDER, "--ignore", "2_Dense/layers.1")
    assert "Quantized 3 tensors" in printed
    assert "Subfolders quantized: 2_Dense" in printed
    assert "Ignored: 2_Dense/layers.1.weight.\nLeft out: 2_Dense/model.onnx." in printed
    stored = load_file("small/2_Dense/samebits-model-0-of-2.safetensors")
    assert stored["layers.0.weight"].dtype == torch.int8

    cli("dequantize", "small", "back")
    assert contents("back").keys() == contents("model").keys() - {"2_Dense/model.onnx"}
    assert load_file("back/2_Dense/model-0-of-2.safetensors").keys() == {"layers.0.weight"}


def test_a_folder_of_links_as_in_the_hugging_face_cache(cli):
    make_model(folder="blobs")
    make_model(folder="elsewhere")
    Path("snapshot").mkdir()
    for name in present("blobs"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    Path("snapshot/2_Dense").symlink_to("../elsewhere")
    Path("model").symlink_to("snapshot")
    assert "Quantized 4 tensors" in cli(*QUANTIZE_FOLDER)
    assert not any(path.is_symlink() for path in Path("small").rglob("*"))
    assert Path("small/2_Dense/config.json").read_text() == "{}"
    for target in ("blobs", "elsewhere", "elsewhere/inner"):
        assert "overwrite the input" in cli.error(
            "quantize", "model", target, "--dialect", "pytorch", "--overwrite"
        )


@pytest.mark.parametrize(
    ("link", "destination", "message"),
    [
        ("vocab.txt", "../blobs/1", "model/vocab.txt is a broken link: ../blobs/1 does not exist."),
        ("more.safetensors", "gone", "model/more.safetensors is a broken link: gone"),
        ("sub/config.json", "gone", "model/sub/config.json is a broken link: gone"),
        ("self", "self", "model/self is a broken link"),
        ("sub/up", "..", "model/sub/up is a link to a folder that holds it."),
    ],
)
def test_a_bad_link_is_named(link, destination, message, cli):
    make_model()
    Path("model/sub").mkdir()
    Path("model", link).symlink_to(destination)
    assert message in cli.error(*QUANTIZE_FOLDER)
    assert present() == ["model"]


@on_linux
def test_a_pipe_is_left_out(cli):
    make_model()
    os.mkfifo("model/log")
    assert "Left out: log." in cli(*QUANTIZE_FOLDER)


def test_two_files_never_get_one_name(cli):
    make_model()
    cli(*QUANTIZE_FOLDER)
    shard = Path("small/samebits-model-0-of-2.safetensors")
    Path("small/model-0-of-2.safetensors").write_bytes(shard.read_bytes())
    assert "would both become" in cli.error("dequantize", "small", "back")
