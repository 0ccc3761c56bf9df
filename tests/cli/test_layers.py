"""The commands on a layer."""

import shlex

import numpy as np
import pytest

LAYER = [
    "--op",
    "conv2d",
    "--scale",
    "0.1",
    "--zero-point",
    "3",
    "--dtype",
    "uint8",
    "--input-scale",
    "0.02",
    "--input-scale",
    "w.npy",
    "--stride",
    "2,1",
    "--padding",
    "(0,1),(1,1)",
    "--dilation",
    "2",
    "--layout",
    "NHWC",
    "--option",
    "clamp=3,250",
]
INPUTS = ("v.npz:x", "v.npz:w", "v.npz:bias")


def test_from_vectors_to_the_reason(cli):
    np.save("w.npy", np.float32([0.001, 0.0023, 0.0007]))
    cli("vectors", "v.npz", "--dialect", "onnxruntime-avx2", *LAYER)
    found = cli("identify", *INPUTS, "v.npz:expected", *LAYER, "--json")
    assert found["matches"] == ["onnxruntime-avx2"]
    shown = cli("compare", *INPUTS, *LAYER, "--dialect=onnxruntime", "--dialect=onnxruntime-avx2")
    explained = cli(*shlex.split(shown.splitlines()[-1])[1:], "--json")
    assert "pairs, which saturate" in explained["partings"][0]["reason"]


def test_codes_on_the_command_line(cli):
    grids = ("--op=linear", "--dtype=uint8", "--input-scale=1", "--input-scale=1", "--json")
    results = cli("explain", "255,255,3", "-128,-128,1", *grids)["results"]
    assert (results["onnxruntime"], results["onnxruntime-avx2"]) == (-65277, -32765)
    assert cli("explain", "2,3", "4,5", "100", *grids)["results"]["litert"] == 123
    mean = ("--op=mean", "--axis=0", "--scale=1", "--input-scale=1", "--json")
    results = cli("explain", "2,3", *mean)["results"]
    assert (results["litert"], results["onnxruntime"]) == (3, 2)
    assert "takes x, w and bias" in cli.error("explain", "1", *grids)


@pytest.mark.parametrize("op", ["linear", "conv2d", "average-pool2d", "softmax", "concatenate"])
def test_inspect(op, cli):
    assert "stage0" in cli("inspect", op, "--dialect", "onnxruntime-avx2", "--dtype", "uint8")
    assert "CPU only" in cli.error("inspect", op, "--dialect", "litert", "--target", "sm_90")
