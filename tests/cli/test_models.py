"""`run`, `compare` and `identify` on models."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from tests.models import networks, real
from tests.models.by_hand import dq, grids, node, one_node, options, q, save_onnx
from tests.runtimes.litert import Tensor

X = networks.samples(40, 15, 5)


@pytest.fixture
def model(cli):
    shutil.copy(networks.tflite("sequence"), "m.tflite")
    np.save("x.npy", X)
    return sb.load_model("m.tflite")


def in_runtime(model, dialect, names=("Identity",)):
    return real.tensors(model, {"x0": X}, dialect, list(names))


def words(text):
    return " ".join(text.split())


def test_run_writes_the_outputs_or_every_tensor(cli, model):
    command = ("run", "m.tflite", "--dialect", "litert", "--input", "x.npy", "--output", "y.npz")
    wanted = in_runtime(model, "litert", model.graph.computed)
    assert cli(*command, "--json")["outputs"] == {"Identity": wanted["Identity"].tolist()}
    assert list(np.load("y.npz")) == ["Identity"]
    assert "exists" in cli.error(*command)
    cli(*command, "--all-tensors", "--overwrite")
    np.testing.assert_equal(dict(np.load("y.npz")), wanted)
    assert list(np.load("y.npz")) == list(wanted)


def test_inputs_may_be_stacked_flat_or_text(cli):
    x = np.float32(np.arange(24).reshape(4, 2, 3) / 2)
    save_onnx("m.onnx", [q("x", "x", "file")], {"x": x[:1]}, grids("int8", x=(1, 0)), "file")
    np.savez("named.npz", x=x)
    np.save("flat.npy", x.ravel())
    np.savetxt("rows.csv", x.reshape(4, 6), delimiter=",")
    for source in ("named.npz", "named.npz:x", "flat.npy", "rows.csv"):
        command = f"run m.onnx --dialect onnxruntime --input {source} --output y.npz --overwrite"
        cli(*command.split())
        assert np.load("y.npz")["file"].tolist() == np.rint(x).tolist()
    np.save("turned.npy", x.transpose(0, 2, 1))
    assert "takes (1, 2, 3)" in cli.error("run", "m.onnx", "--dialect=litert", "--input=turned.npy")


def test_compare_leads_with_the_outputs_and_gives_the_first_node_and_why(cli, model):
    command = ("compare", "m.tflite", "--input=x.npy")
    command += ("--dialect=litert", "--dialect=litert-xnnpack")
    a, b = (in_runtime(model, own, model.graph.computed) for own in ("litert", "litert-xnnpack"))
    mine, theirs = a["Identity"], b["Identity"]
    count, top = (mine != theirs).sum(), (mine.argmax(1) != theirs.argmax(1)).sum()
    largest, first = abs(mine - theirs).max(), next(n for n in a if (a[n] != b[n]).any())
    assert words(cli(*command, "--plot=d.png")).startswith(
        f"litert-xnnpack against litert: {count} of 200 outputs differ, by up to {largest:.6g}, "
        f"and the top class changes in {top} of 40 samples."
    )
    assert Path("d.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in cli.error(*command, "--plot=d.png")
    difference = cli(*command, "--json")["differences"]["litert-xnnpack"]
    assert {n: own["differing"] for n, own in difference["tensors"].items()} == {
        n: (a[n] != b[n]).sum() for n in a
    }
    assert difference["first"]["node"] == first
    assert ", where litert" in difference["first"]["reason"]


def test_compare_names_saturating_pairs_also_in_an_int8_graph(tmp_path):
    nodes = [q("x", "x", "c"), dq("c", "x", "a"), dq("w", "w", "b"), node("MatMul", "a b", "t")]
    nodes += [q("t", "y", "d"), dq("d", "y", "y")]
    stored = grids("int8", x=(1, 0), w=(1, 0), y=(512, 0)) | {"w": np.int8([[127], [127]])}
    path = save_onnx(tmp_path / "m.onnx", nodes, feed := {"x": np.float32([[127, 127]])}, stored)
    for baseline in ("onnxruntime", "litert"):
        report = sb.compare_model(path, [baseline, "onnxruntime-avx2"], feed)
        first = report.differences["onnxruntime-avx2"].first
        assert first.results == {baseline: 63, "onnxruntime-avx2": 0}
        assert "64770 becomes 32767" in first.reason


def test_compare_explains_a_scalar_tail_and_a_fused_limit(tmp_path):
    x = np.full(9, 0.35, np.float32)
    path = one_node(tmp_path / "m.tflite", "QUANTIZE", Tensor(x), Tensor(np.int8(x), 0.1))
    report = sb.compare_model(path, ["litert", "litert-optimized"], x)
    first = report.differences["litert-optimized"].first
    assert first.at == (8,)
    assert "litert-optimized/tail" in first.reason
    a = Tensor(np.int8([100]), 2.0)
    one_node(path, "ADD", a, a, a, settings=options("Add", fusedActivationFunction=2))
    report = sb.compare_model(path, ["litert", "litert-xnnpack"], {"t1": a.like, "t2": a.like})
    assert "limit of its fused activation" in report.differences["litert-xnnpack"].first.reason


def test_identify_names_the_kernel_set(cli, model):
    for dialect in ("litert-optimized", "litert-xnnpack"):
        np.savetxt("device.csv", in_runtime(model, dialect)["Identity"], delimiter=",")
        report = cli("identify", "x.npy", "device.csv", "--model=m.tflite", "--json")
        assert report["matches"] == [dialect]
    np.load("x.npy").tofile("x.bin")
    in_runtime(model, "litert-optimized")["Identity"].tofile("device.bin")
    report = cli("identify", "x.bin", "device.bin", "--model=m.tflite", "--json")
    assert report["matches"] == ["litert-optimized"]
    dump = in_runtime(model, "litert", names := model.graph.computed)
    np.savez("first.npz", **{names[0]: dump[names[0]]})
    assert "would narrow that down" in words(
        cli("identify", "x.npy", "first.npz", "--model=m.tflite")
    )
    dump[names[-2]][0, 0] ^= 64
    report = sb.identify_model(model, X, dump)
    assert (report.matches, report.first_differing["litert"]) == ([], names[-2])
    assert str(report).startswith("No dialect gives")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run m.tflite --dialect tensorflow", "CONV_2D"),
        ("run m.tflite --dialect nothing", "is unknown"),
        ("run none.tflite --dialect litert", "No such file"),
        ("run m.tflite --dialect litert --output y.txt", ".npz"),
        ("run m.tflite --dialect litert --input x.npz --output x.npz --overwrite", "the input"),
        ("run m.tflite --dialect litert --input x.npz", "those given are ['a', 'b']"),
        ("compare m.tflite --dialect litert --dialect mxnet", "it has no conv2d"),
        ("compare m.tflite --dtype int4", "--dtype does not go with a model"),
        ("compare m.tflite x.npy", "with --input"),
        ("compare x.npy --input x.npy", "--input goes with"),
        ("identify x.npy x.npy --model m.tflite", "but the model gives (40, 5)"),
        ("identify x.npy x.npz --model m.tflite", "no tensors named ['a', 'b']"),
        ("identify x.npy --model m.tflite", "an input file and an observed one"),
    ],
)
def test_bad_arguments(command, cause, cli, model):
    np.savez("x.npz", a=X, b=X)
    assert cause in cli.error(*command.split())
