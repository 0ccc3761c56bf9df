"""The commands that report."""

import re
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import samebits as sb
from tests.support import calls, inputs

GRID = ("--scale", "0.1", "--zero-point", "-3")


def test_compare_on_the_sample(cli):
    assert "they fall into" in cli("compare")
    report = cli("compare", "--json", "--dialect", "onnxruntime", "--dialect", "litert")
    assert [group["differing"] for group in report["groups"]] == [0, 33]


def test_compare_on_a_file(cli):
    x, name = inputs.near_ties(0.5, 0, -128, 127).clip(-64, 63.5)[:1000], "[bold]\x1b[31m$x$"
    save_file({name: x.reshape(10, 100), "plain": x.reshape(4, 250), "bias": x}, "m.safetensors")
    options = ("--dialect", "pytorch", "--dialect", "litert")
    count = sb.compare(x, sb.Dynamic(), ["pytorch", "litert"]).differences["litert"].count
    assert cli("compare", "m.safetensors", "--json", *options)["groups"][1]["by_tensor"] == {
        name: count,
        "plain": count,
    }
    assert cli("compare", "m.safetensors:bias", "--json", *options)["elements"] == 1000
    assert r"[bold]\x1b[31m" in cli("compare", f"m.safetensors:{name}", *options)


@pytest.mark.parametrize(("name", "start"), [("p.png", b"\x89PNG"), ("p.svg", b"<?xml")])
def test_a_plot(name, start, cli):
    cli("compare", "--plot", name)
    assert Path(name).read_bytes().startswith(start)
    assert "must end in" in cli.error("compare", "--plot", "p.npy")


def test_a_plot_has_labels_and_values(cli):
    """Matplotlib writes each text of an SVG as a comment too."""
    cli("compare", "--plot", "p.svg", "--dialect", "pytorch", "--dialect", "litert")
    texts = re.findall(r"<!-- (.*) -->", Path("p.svg").read_text(encoding="utf-8"))
    assert {"code in pytorch", "elements", "0", "50", "100", "2"} <= set(texts)


@pytest.mark.parametrize(
    "command", ["compare --plot out.svg", "vectors out.csv --dialect litert --scale 1"]
)
def test_nothing_is_replaced_unasked(command, cli):
    path = Path(re.search(r"out\.\w+", command)[0])
    path.write_text("mine")
    assert "--overwrite" in cli.error(*command.split())
    assert path.read_text() == "mine"
    cli(*command.split(), "--overwrite")
    assert path.stat().st_size > 1000


@pytest.mark.parametrize(
    ("real", "options"),
    [
        (None, ""),
        (np.float32, "--axis 1 --block-size 32 --dtype -127..127"),
        (np.float16, "--axis 0 --dtype uint4"),
        (ml_dtypes.bfloat16, "--op fake-quantize --symmetric"),
    ],
)
def test_the_commands_that_compare_prints_explain_its_examples(real, options, cli):
    arguments = options.split()
    if real:
        weights = np.random.default_rng(0).integers(-300, 300, (64, 512)) / 100
        save_file({"w": weights.astype(real)}, "m.safetensors")
        arguments.append("m.safetensors")
    groups = cli("compare", *arguments, "--json")["groups"][1:]
    commands = re.findall(r"^samebits (explain .*)", cli("compare", *arguments), re.M)
    assert len(groups) >= 3
    for group, command in zip(groups, commands, strict=True):
        report, example = cli(*shlex.split(command), "--json"), group["examples"][0]
        assert list(report["results"].values()) == [example["baseline"], example["result"]]
        assert report["inputs"] == example["inputs"]
        assert {"scale", "zero_point", "dtype"} <= example["params"].keys()


def test_the_type_of_float_inputs(cli):
    options = ("--scale", 0.3, "--dtype", "int16", "--input-dtype", "float16")
    cli("vectors", "v.csv", "--dialect", "onnxruntime-opset23", *options)
    report = cli("identify", "v.csv:x", "v.csv:expected", *options, "--json")
    assert report["matches"] == ["onnxruntime-opset23"]


def test_identify_a_dump_outside_the_given_codes(cli):
    np.savetxt("x.csv", [-20.0, 0.1, 20.0])
    np.savetxt("q.csv", [-128, 1, 127], "%d")
    report = cli("identify", "x.csv", "q.csv", "--scale", 0.1, "--dtype", "-127..127", "--json")
    assert report["change"]["description"] == "use the codes -128..127"


def test_explain(cli):
    assert cli("explain", "-2.5", "--scale", "2/2", "--json")["results"]["litert"] == -3
    options = ("--op", "add", "--scale", 0.2, "--input-scale", 0.1, "--input-scale", 0.7)
    results = cli("explain", 5, -2, *options, "--json")["results"]
    assert (results["litert"], results["litert-optimized"]) == (-4, -5)
    assert "nudged_min" in cli("explain", 2, "--min", -6, "--max", 6, "--dialect", "tensorflow")


@pytest.mark.parametrize("name", ["v.csv", "v.npz"])
def test_vectors_identify_their_dialect(name, cli):
    cli("vectors", name, "--dialect", "litert", *GRID)
    assert cli("identify", f"{name}:x", f"{name}:expected", *GRID, "--json")["matches"] == [
        "litert",
        "tflite-micro",
    ]


def test_identify_per_channel_from_a_flat_dump(cli):
    x, grid = calls.tensor((4, 500), finite=True), calls.affine((4, 500), axis=0)
    np.savez("in.npz", x=x, scale=grid.scale, zero=grid.zero_point)
    np.savetxt("out.csv", sb.quantize(x, grid, "pytorch-2.13").codes.ravel(), "%d")
    options = ("--scale", "in.npz:scale", "--zero-point", "in.npz:zero", "--axis", 0)
    assert "pytorch-2.13" in cli("identify", "in.npz:x", "out.csv", *options, "--json")["matches"]
    assert "FILE:NAME" in cli.error("identify", "in.npz", "out.csv", *options)
    assert "overwrite the input" in cli.error("vectors", "in.npz", "--dialect", "litert", *options)


def test_dialects(cli):
    assert cli("dialects", "--json")["mxnet-onednn"]["verified"] == [
        {"runtime": "mxnet 1.9.1", "how": "recording"}
    ]
    assert all(name in cli("dialects") for name in calls.DIALECTS)


@pytest.mark.parametrize(
    "op",
    [
        "quantize",
        "dequantize",
        "fake-quantize",
        "fake_quantize_grad",
        "calibrate",
        "add",
        "requantize",
    ],
)
def test_inspect(op, cli):
    assert "stage0" in cli("inspect", op, "--dialect", "litert")
    assert ".target sm_90" in cli(
        "inspect", op, "--dialect", "litert", "--target", "sm_90", "--axis", 1
    )


def test_a_plugin_adds_a_dialect(run_python, tmp_path):
    (tmp_path / "npu.py").write_text(
        "import samebits as sb\nfrom samebits.formula import f32\n"
        "sb.register_dialect('npu', lambda x, grid: x / f32(grid.scale) + f32(grid.zero_point))"
    )
    arguments = [
        "--plugin",
        str(tmp_path / "npu.py"),
        "explain",
        "0.19",
        "--scale",
        "0.1",
        "--dialect",
        "npu",
    ]
    assert "result = 1" in run_python(f"from samebits.cli import app; app({arguments})")
    arguments[2:] = ["compare", "--dialect", "pytorch", "--dialect", "npu"]
    printed = run_python(f"from samebits.cli import app; app({arguments})")
    assert f"samebits --plugin={arguments[1]} explain" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --dialect torch", "dialect 'torch' is unknown"),
        ("compare --dtype float8", "dtype"),
        ("explain 1", "--scale"),
        ("explain one --scale 1", "'one'"),
        ("explain 1 --scale 1/0", "--scale"),
        ("explain 1 2 --op add --scale 1", "--input-scale"),
        ("explain 1 2 --scale 1", "takes x, but 2"),
        ("explain 1 --scale 1 --input-dtype int8", "must be float16"),
        ("compare --op add --scale 1", "--input-scale"),
        ("compare --scale 1", "--scale does not go with floats"),
        ("vectors v.exe --dialect litert --scale 1", "must end in"),
        ("inspect quantize --dialect pytorch --target sm_1", "target"),
        ("inspect add --dialect mxnet", "has no add"),
        ("audit m.pt --against litert", ".onnx or .tflite"),
    ],
)
def test_bad_arguments(arguments, message, cli):
    assert message in cli.error(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ("x.npy --scale 2/255 --zero-point 128 --dtype uint8", 256),
        ("x.npy --scale 2/255 --input-dtype float64 --op fake-quantize", 256),
        ("--op multiply --input-scale 0.02 --input-scale 0.05 --scale 0.04", 65536),
    ],
)
def test_compare_on_a_given_grid(arguments, size, cli):
    np.save("x.npy", np.float32(np.arange(256) / 255))
    arguments = ("compare", *arguments.split(), "-d", "pytorch", "-d", "litert")
    report = cli(*arguments, "--json")
    example = report["groups"][1]["examples"][0]
    (command,) = re.findall(r"^samebits (explain .*)", cli(*arguments), re.M)
    results = cli(*shlex.split(command), "--json")["results"]
    assert list(results.values()) == [example["baseline"], example["result"]]
    assert report["elements"] == size


def test_a_tensor_is_picked_from_a_folder_or_a_quantized_file(cli):
    Path("m").mkdir()
    ones = np.ones((2, 3), np.float32)
    save_file({f"layer{i}.bias": ones for i in range(30)}, "m/a.safetensors")
    save_file({"fc.weight": ones, "layer0.bias": ones}, "m/b.safetensors")
    cli("quantize", "m/b.safetensors", "q.safetensors", "-d", "litert")
    for source in ("m:fc.weight", "q.safetensors:fc.weight"):
        assert cli("compare", source, "-d", "litert", "--json")["elements"] == 6
    assert "result = 7" in cli("explain", "m:fc.weight", *GRID, "-d", "litert", "--at", "0,0")
    assert "It has 32, such as ['fc.weight'" in cli.error("compare", "m:fc")
    assert "several of its files hold" in cli.error("compare", "m:layer0.bias")


def test_identify_speaks_of_channels_only_where_there_are_some():
    x = np.zeros((2, 2), np.float32)
    for grid in (sb.Affine(0.1), sb.Affine([0.1, 0.2], axis=0)):
        report = str(sb.identify(x, np.int8(x), grid))
        assert ("per channel" in report) == (grid.axis is not None)
