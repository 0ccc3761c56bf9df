"""GGUF files: against digests of `llama-quantize`'s, and whatever may be wrong with one."""

import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from samebits.checkpoint import gguf_coder, quantize_checkpoint
from tests.cli.support import contents, present
from tests.support import blocks
from tests.support.bits import assert_same_bits
from tests.support.gguf_models import MODELS, Model, finish, write_imatrix

QUANTIZE = ("quantize", "in.gguf", "out.gguf", "--scheme", "Q4_K_M")
DOWN = "blk.1.ffn_down.weight"


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def floats(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def with_down(change):
    return lambda name, values: change(values) if f"{name}.weight" == DOWN else values


@pytest.mark.parametrize("name", MODELS)
def test_the_file_is_llama_quantizes(name, cli):
    source, imatrix = MODELS[name].write(".")
    for scheme in MODELS[name].schemes:
        quantize_checkpoint(source, "out.gguf", scheme=scheme, imatrix=imatrix, overwrite=True)
        assert blocks.digest(Path("out.gguf").read_bytes()) == blocks.recorded(f"{name}, {scheme}")


def test_the_command_and_its_report(cli, monkeypatch):
    monkeypatch.setattr(gguf_coder, "PIECE_BYTES", 600)
    MODELS["importance for experts"].write(".")
    report = cli(*QUANTIZE[:-1], "q4_k_m", "--imatrix", "./imatrix", "--json")
    wanted = blocks.recorded("importance for experts, Q4_K_M")
    assert blocks.digest(Path("out.gguf").read_bytes()) == wanted
    before, after = tensors("in.gguf"), tensors("out.gguf")
    assert len(report["errors"]) == report["converted"] == 23
    for own in report["errors"]:
        x, y = (np.float64(floats(file[own["tensor"]])) for file in (before, after))
        assert own["error"] == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x), 1e-5)
    assert report["fell_back"] == [f"blk.{layer}.ffn_down_exps.weight" for layer in range(3)]
    assert "token_embd.weight" in report["without_importance"]
    assert "Not in --imatrix: " in cli(*QUANTIZE, "--imatrix", "imatrix", "--overwrite")


@pytest.mark.parametrize("alias", ["Q3_K", "Q4_K", "Q5_K"])
def test_llama_quantizes_short_names(alias, cli):
    MODELS["tied"].write(".")
    cli(*QUANTIZE[:-1], alias.lower())
    assert blocks.digest(Path("out.gguf").read_bytes()) == blocks.recorded(f"tied, {alias}_M")


def test_a_file_is_gguf_whatever_its_name(cli):
    Model(layers=1).write(".")
    cli(*QUANTIZE)
    cli("dequantize", "out.gguf", "wanted.gguf")
    for name in ("sha256-ab", "qwen2.5-q4"):
        cli("quantize", "in.gguf", name, *QUANTIZE[3:])
        cli("dequantize", name, "back.gguf", "--overwrite")
        assert Path("back.gguf").read_bytes() == Path("wanted.gguf").read_bytes()


def test_ignoring_a_tensor_changes_no_other(cli):
    Model().write(".")
    cli(*QUANTIZE)
    cli(
        "quantize", "in.gguf", "some.gguf", *QUANTIZE[3:], "--ignore", "blk.0", "--ignore", "output"
    )
    for name, tensor in tensors("some.gguf").items():
        like = "in.gguf" if name.startswith(("blk.0", "output")) else "out.gguf"
        assert_same_bits(tensor.data, tensors(like)[name].data)


def test_an_alignment_is_kept(cli):
    writer = gguf.GGUFWriter("in.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_block_count(1)
    for name in "ab":
        writer.add_tensor(f"{name}.weight", x := blocks.weights()["usual"][:2, :32].copy())
    finish(writer)
    cli(*QUANTIZE[:-1], "Q8_0")
    type = gguf.GGMLQuantizationType.Q8_0
    assert_same_bits(tensors("out.gguf")["b.weight"].data, gguf.quantize(x, type))


def test_dequantize(cli):
    Model(hidden=288).write(".")
    cli(*QUANTIZE)
    for target in ("back.safetensors", "back.gguf"):
        cli("dequantize", "out.gguf", target)
    plain, again = load_file("back.safetensors"), tensors("back.gguf")
    assert plain.keys() == again.keys() == tensors("in.gguf").keys()
    for name, tensor in tensors("out.gguf").items():
        assert_same_bits(np.float32(plain[name]), floats(tensor))
        assert_same_bits(again[name].data, plain[name])
    assert "no quantized tensor" in cli.error("dequantize", "back.gguf", "more.gguf")
    assert ".safetensors or .gguf" in cli.error("dequantize", "out.gguf", "out.npy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: np.where(x > 0.05, np.nan, x), "is not finite: it holds nan"),
        (lambda x: np.where(x > 0.05, np.inf, x), "is not finite: it holds inf"),
        (lambda x: x * 1e12, "would not all be finite"),
        (lambda x: x * 1e-9, "error is 1, above --max-error 0.5"),
        (lambda x: x * 1e-30, "error is 1, above --max-error 0.5"),
    ],
)
def test_a_tensor_that_would_be_lost(change, message, cli):
    Model(type="F32").write(".", change=with_down(change))
    error = cli.error(*QUANTIZE)
    assert all(part in error for part in (message, f"--ignore {DOWN}"))
    assert present() == ["in.gguf"]
    cli(*QUANTIZE, "--ignore", DOWN)


def test_a_copied_tensor_must_be_finite_too(cli):
    Model().write(".", change=lambda name, x: x * np.inf if name == "blk.2.attn_norm" else x)
    assert "'blk.2.attn_norm.weight': it is not finite" in cli.error(*QUANTIZE)


def test_only_a_limit_that_is_given_holds_with_importance(cli):
    Model().write(".")
    write_imatrix("imatrix", {DOWN: (np.zeros((1, 512), "f"), np.ones((1, 1), "f"))})
    assert "above --max-error 0.5" in cli.error(*QUANTIZE, "--imatrix=imatrix", "--max-error=0.5")
    worst = cli(*QUANTIZE, "--imatrix=imatrix", "--json")["errors"][0]
    assert (worst["tensor"], worst["error"]) == (DOWN, 1)


def test_what_is_refused_by_name(cli):
    Model("falcon").write(".")
    assert "architecture is 'falcon'" in cli.error(*QUANTIZE)
    Model().write(".")
    cli(*QUANTIZE)
    before = contents()
    for arguments, message in [
        (QUANTIZE[1:], "exists"),
        (("in.gguf", "in.gguf", *QUANTIZE[3:], "--overwrite"), "would overwrite the input"),
        (("out.gguf", "new.gguf", *QUANTIZE[3:]), "already quantized"),
        (("out.gguf", "new.gguf", "--scheme", "Q8_0"), "already quantized, as Q6_K"),
        (("in.gguf", "new.safetensors", *QUANTIZE[3:]), "written as a .gguf file"),
        ((".", "new.gguf", *QUANTIZE[3:]), "Name the model's file, such as in.gguf"),
        (("in.npy", "new.gguf", *QUANTIZE[3:]), "made from a GGUF file"),
        (("in.gguf", "new.gguf", *QUANTIZE[3:], "--block-size", 32), "blocks are fixed"),
        (("in.gguf", "new.gguf", "--scheme", "IQ4_XS"), "must be one of"),
        (("in.gguf", "new.gguf", "--dialect", "llama.cpp", "--dtype", "Q4_K"), "need a --scheme"),
        (("in.gguf", "new.gguf", "--dialect", "pytorch", "--imatrix", "x"), "--imatrix goes with"),
    ]:
        assert message in cli.error("quantize", *arguments)
    assert contents() == before


def test_the_parts_of_a_split_model(cli):
    Model(parts=3).write(".")
    first, second, third = sorted(Path().glob("in-*"))
    assert "it is part 2 of 3" in cli.error("quantize", second, *QUANTIZE[2:])
    assert "overwrite the input" in cli.error(
        "quantize", first, third, *QUANTIZE[3:], "--overwrite"
    )
    third.write_bytes(second.read_bytes())
    assert "is not part 3" in cli.error("quantize", first, *QUANTIZE[2:])
    third.unlink()
    assert f"{third}: No such file" in cli.error("quantize", first, *QUANTIZE[2:])


def test_importance_that_does_not_fit(cli):
    Model().write(".")
    one, with_imatrix = np.ones((1, 1), np.float32), (*QUANTIZE, "--imatrix", "imatrix")
    for sums, counts, message in [
        (one.repeat(256, 1), one, "needs 512 values of importance, but --imatrix has 256"),
        (one.repeat(512, 1) * np.nan, one, "is not finite"),
        (one.repeat(512, 1), one.repeat(2, 0), "with a count for each row"),
    ]:
        write_imatrix("imatrix", {DOWN: (sums, counts)})
        assert message in cli.error(*with_imatrix)
    assert "not an importance matrix" in cli.error(*QUANTIZE, "--imatrix", "in.gguf")
    assert "Give it to --imatrix" in cli.error("quantize", "imatrix", *QUANTIZE[2:])
    with pytest.raises(TypeError, match="imatrix must be the path of a file, not ndarray"):
        quantize_checkpoint("in.gguf", "out.gguf", scheme="Q4_0", imatrix=one)
    for data in (b"", b"some text", struct.pack("<ii1sii", 1, 1, b"a", 1, 2**31 - 1)):
        Path("imatrix").write_bytes(data)
        assert "not an importance matrix" in cli.error(*with_imatrix)
    assert present() == ["imatrix", "in.gguf"]


def test_a_cut_or_lying_file_is_refused_in_little_memory(cli):
    Model(layers=1).write(".")
    whole = Path("in.gguf").read_bytes()
    header = gguf.GGUFReader("in.gguf").data_offset
    after = [whole.index(text) + len(text) for text in (b"ggml.tokens", b"ggml.scores", b"q.bias")]
    # The counts of tensors and keys, a key's length, two arrays', a text's, an axis and an offset.
    counts = [8, 16, 24, after[0] + 8, after[1] + 8, after[0] + 16, after[2] + 4, after[2] + 24]
    damaged = [whole[:end] for end in (*range(0, header, 29), header, len(whole) - 40)]
    for at in counts:
        for lie in (10**5, 2**31, 2**40, 2**64 - 1):
            damaged.append(whole[:at] + struct.pack("<Q", lie) + whole[at + 8 :])
    tracemalloc.start()
    try:
        for data in damaged:
            Path("in.gguf").write_bytes(data)
            with pytest.raises(ValueError, match="damaged, truncated or not a GGUF file"):
                quantize_checkpoint("in.gguf", "out.gguf", scheme="Q4_K_M")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert present() == ["in.gguf"]
