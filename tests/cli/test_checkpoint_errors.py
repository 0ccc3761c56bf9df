"""The error that is reported, what stops a run, and the tensors that are left as they are."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import samebits as sb
from samebits.checkpoint import quantize_checkpoint
from tests.cli.support import QUANTIZE, QUANTIZE_FOLDER, make_model, normal, present


def with_value(value, dtype=torch.float32):
    x = normal(64, 256).to(dtype)
    x[-1, -1] = value
    return x


def same_bytes(a, b):
    return a.dtype == b.dtype and a.view(torch.uint8).equal(b.view(torch.uint8))


def assert_ignoring_helps(message, tensors, cli, *options):
    assert present() == ["in.safetensors"]
    name = shlex.split(re.search(r"--ignore (.*)\.$", message)[1])[0]
    assert cli(*QUANTIZE, *options, "--ignore", name, "--json")["ignored"] == [name]
    assert same_bytes(load_file("out.safetensors")[name], tensors[name])


def test_the_largest_errors_come_first(cli):
    tensors = {f"w{peak}": with_value(peak) for peak in (40, 10, 70, 20, 60, 30, 50)}
    save_file(tensors | {"zeros": torch.zeros(4, 4)}, "in.safetensors")
    printed = cli(*QUANTIZE)
    cli("dequantize", "out.safetensors", "back.safetensors")
    back, shown = load_file("back.safetensors"), re.findall(r"^  (\S+) +(\S+)$", printed, re.M)
    assert [name for _, name in shown] == ["w70", "w60", "w50", "w40", "w30"]
    for error, name in shown:
        assert error == f"{(back[name] - tensors[name]).norm() / tensors[name].norm():#.3g}"
    assert cli(*QUANTIZE, "--overwrite", "--json")["errors"][-1] == {
        "file": "in.safetensors",
        "tensor": "zeros",
        "error": 0,
    }


@pytest.mark.parametrize(
    ("weight", "options", "advice"),
    [
        (with_value(60), "--dtype int4", "--axis 1 --block-size 32"),
        (with_value(60), "--dtype int4 --axis 0 --max-error 0.12", "--axis 1 --block-size 32"),
        (normal(64, 256), "--dtype int4 --axis 1 --block-size 32 --max-error 0.02", "--dtype int8"),
    ],
)
def test_a_large_error_stops_the_run_with_options_that_help(weight, options, advice, cli):
    save_file({"a": torch.ones(2, 2), "b": weight}, "in.safetensors")
    message = cli.error(*QUANTIZE, *options.split())
    assert "tensor 'b': its relative RMS error is" in message
    assert f"Use {advice}, or copy it as it is with --ignore b." in message
    assert present() == ["in.safetensors"]
    cli(*QUANTIZE, *options.split(), *advice.split())
    cli(*QUANTIZE, *options.split(), "--max-error", "inf", "--overwrite")


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e-30), (torch.bfloat16, 1e-30), (torch.float64, 1e-200)]
)
def test_weights_below_the_least_scale_stop_the_run(dtype, size, cli):
    tensors = {"tiny": normal(4, 32).to(dtype) * size}
    save_file(tensors, "in.safetensors")
    message = cli.error(*QUANTIZE)
    assert "error is 1, above --max-error 0.5. Copy it" in message
    assert_ignoring_helps(message, tensors, cli)


@pytest.mark.parametrize(
    "options", ["", "--axis 0", "--dialect tensorflow --axis 1 --block-size 8"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_tensor_that_is_not_finite_stops_the_run(value, dtype, options, cli):
    tensors = {"a": normal(2, 2), "the mask[0]": with_value(value, dtype)}
    save_file(tensors, "in.safetensors")
    message = cli.error(*QUANTIZE, *options.split(), "--max-error", "inf")
    assert f"tensor 'the mask[0]': it is not finite: it holds {value}." in message
    assert_ignoring_helps(message, tensors, cli, *options.split())


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (torch.tensor([[-65504, 65504]]).half(), "would not all be finite when dequantized"),
        (torch.tensor([[-3e38, 3e38]]), "too wide for a finite scale"),
        (torch.tensor([[0, 1e300]], dtype=torch.float64), "too wide for a finite scale"),
    ],
)
def test_finite_weights_that_would_overflow_stop_the_run(weight, cause, cli):
    save_file({"w": weight}, "in.safetensors")
    message = cli.error(*QUANTIZE)
    assert cause in message
    assert_ignoring_helps(message, {"w": weight}, cli)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"w": torch.ones(2, 2), "w_scale": torch.ones(1)}, "", "needs the name 'w_scale'"),
        ({"b\x1b": torch.full((2, 2), torch.inf)}, "", r"--ignore 'b\x1b'"),
        ({"w": torch.ones(2, 2)}, "--axis 2", "tensor 'w': axis=2 is out of range"),
        ({"w": torch.ones(2, 2)}, "--max-error nan", "--max-error must be a number"),
        ({"w": torch.ones(2, 2)}, "--max-error -1", "--max-error must be a number"),
        ({"w": torch.ones(2, 2)}, "--ignore re:(", "is no regular expression"),
        ({"w": torch.ones(2, 2)}, "--dtype 7..-7", "is above max"),
    ],
)
def test_a_failure_leaves_the_old_output(tensors, options, message, cli):
    save_file(tensors, "in.safetensors")
    Path("out.safetensors").write_text("old")
    assert message in cli.error(*QUANTIZE, *options.split(), "--overwrite")
    assert present() == ["in.safetensors", "out.safetensors"]
    assert Path("out.safetensors").read_text() == "old"


@pytest.mark.parametrize(
    ("patterns", "ignored"),
    [
        (["lm_head.weight"], ["lm_head.weight"]),
        (["lm_head", "layers.1"], ["lm_head.weight", "model.layers.1.mlp.weight"]),
        (["*head*"], ["lm_head.weight"]),
        (["model.layers.1?.*"], ["model.layers.10.mlp.weight"]),
        (["re:.*mlp"], ["model.layers.1.mlp.weight", "model.layers.10.mlp.weight"]),
        (["re:mlp"], []),
        (["head"], []),
    ],
)
def test_patterns(patterns, ignored, cli):
    names = ["lm_head.weight", "model.layers.1.mlp.weight", "model.layers.10.mlp.weight"]
    save_file({name: normal(2, 2) for name in names}, "in.safetensors")
    printed = cli(*QUANTIZE, *(f"--ignore={pattern}" for pattern in patterns))
    stored = load_file("out.safetensors")
    assert [name for name in names if stored[name].is_floating_point()] == ignored
    wanted = f"Ignored: {', '.join(ignored)}" if ignored else f"matches --ignore: {patterns[0]}"
    assert wanted in printed


def test_the_same_from_python(cli):
    save_file({"mask": with_value(-torch.inf), "w": with_value(60)}, "in.safetensors")
    arguments = ("in.safetensors", "out.safetensors", sb.Dynamic("int4"), "pytorch")
    with pytest.raises(ValueError, match="tensor 'w': its relative RMS error"):
        quantize_checkpoint(*arguments, ignore="mask")
    steps = []
    summary = quantize_checkpoint(
        *arguments, lambda *step: steps.append(step), ignore=["mask"], max_error=1
    )
    assert (summary.ignored, summary.errors[0].tensor) == (["mask"], "w")
    assert steps == [(65536, 131072), (131072, 131072)]


@pytest.mark.parametrize(
    ("codes", "dtype", "grids"),
    [
        ("weight", torch.float8_e4m3fn, ["weight_scale_inv"]),
        ("weight", torch.float8_e5m2, ["scale"]),
        ("weight", torch.int8, ["weight_scale", "weight_zero_point"]),
        ("weight_packed", torch.int32, ["weight_scale"]),
        ("qweight", torch.int32, ["scales"]),
        ("weight", torch.uint32, ["scales", "biases"]),
        ("weight", torch.uint8, ["weight.absmax"]),
        ("weight._data", torch.int8, ["weight._scale", "weight._shift"]),
        ("W_q", torch.uint8, ["scale", "zero"]),
    ],
)
def test_the_grids_of_quantized_weights_are_kept(codes, dtype, grids, cli):
    """They are in another shard than their codes."""
    make_model()
    kept = {f"proj.{name}": torch.tensor([[2e-5, 1.0], [0.01, 0.3]]) for name in grids}
    save_file({f"proj.{codes}": torch.ones(4, 4).to(dtype)}, "model/codes.safetensors")
    save_file(kept | {"block.layer_scale": normal(2, 2)}, "model/grids.safetensors")
    report = cli(*QUANTIZE_FOLDER, "--json")
    assert (sorted(report["kept_grids"]), report["converted"]) == (sorted(kept), 3)
    cli("dequantize", "small", "back")
    back = load_file("back/grids.safetensors")
    assert all(same_bytes(back[name], own) for name, own in kept.items())


def test_a_lone_shard_of_scales_is_kept(cli):
    save_file({"proj.weight_scale_inv": torch.tensor([[2e-5, 1.0]])}, "in.safetensors")
    assert "already quantized: proj.weight_scale_inv." in cli(*QUANTIZE)
