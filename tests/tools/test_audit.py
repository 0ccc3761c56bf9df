"""Audits, which run a model's real runtime in a child process."""

import numpy as np
import onnx
import pytest
from onnx import helper

import samebits as sb
from samebits.analysis.audit import child
from tests.models import by_hand, networks, real
from tests.models.by_hand import dq, grids, node, one_node, options, q, save_onnx
from tests.runtimes.litert import Tensor
from tests.support import inputs

EVERY_PAIR = dict(zip("ab", np.uint8(np.meshgrid(range(256), range(256))), strict=True))
ADD = [dq("a", "a", "af"), dq("b", "b", "bf"), node("Add", "af bf", "sum"), q("sum", "y", "y")]
ADD_GRIDS = {"a": (0.04, 128), "b": (0.12, 128), "y": (0.16, 128)}


def text_of(report):
    return " ".join(str(report).split())


def assert_reproduced(report, *kinds):
    assert set(kinds) <= {own.kind for own in report.nodes}
    assert [own for own in report.nodes if own.not_reproduced] == []
    assert not report.disturbed


def test_it_leads_with_how_the_kernel_sets_differ_and_where():
    path, x = networks.tflite("sequence"), networks.samples(50, 15, 5)
    report = sb.audit(path, "litert", x)
    assert_reproduced(report, "CONV_2D", "FULLY_CONNECTED", "ADD", "QUANTIZE", "RESHAPE")
    assert (report.uncovered, report.dialects["litert-xnnpack"].outputs.differing) == ([], 0)
    ours = sb.compare_model(path, ["litert-xnnpack", "litert"], x).differences["litert"]
    theirs = report.settings["LiteRT (litert)"]
    assert theirs.outputs == ours.outputs == report.dialects["litert"].outputs
    assert theirs.outputs.differing
    assert ours.first.node in theirs.first_node
    assert theirs.tensors.items() <= ours.tensors.items()
    assert f"inner tensors, {theirs.tensors.differing:,} of" in text_of(report)
    assert f"{ours.outputs.differing} of 250 outputs differ" in text_of(report).split("Under")[0]
    assert sum(own.would_change for own in report.nodes)


def test_what_fusing_changes_is_counted_and_a_missing_operator_comes_first(tmp_path):
    path = save_onnx(tmp_path / "m.onnx", ADD, EVERY_PAIR, grids("uint8", **ADD_GRIDS))
    report = sb.audit(path, "tensorflow", EVERY_PAIR)
    assert_reproduced(report, "Add, as QLinearAdd")
    assert report.settings["ONNX Runtime, unoptimised"].outputs.differing == 2802
    first, rest = text_of(report).split(". ", 1)
    assert first.startswith("tensorflow cannot run 1 of") and first.endswith("it has no add")  # noqa: PT018
    assert "2,802 of 65,536" in rest
    assert "would change," not in rest
    assert report.to_dict()["nodes"][0]["why_not"] == "it has no add"


@pytest.mark.parametrize("recipe", [("chain", "QDQ", "int8"), ("dense", "dynamic")])
def test_a_model_from_the_quantizer_is_checked_as_this_processor_runs_it(recipe):
    report = sb.audit(networks.onnx(*recipe), "litert")
    assert_reproduced(report, "MatMulInteger" if "dynamic" in recipe else "Conv, as QLinearConv")
    assert report.runtime == real.onnxruntime_here()
    assert (report.dialects[report.runtime].outputs.differing, report.uncovered) == (0, [])


def test_known_nodes_are_checked_in_a_partly_float_model():
    report = sb.audit(networks.onnx("attention", "dynamic"))
    assert_reproduced(report, "MatMulInteger", "DynamicQuantizeLinear")
    assert ("scores", "MatMul", "it works on floats") in report.uncovered
    assert "did not run the whole model: MatMul 'scores'" in text_of(report)
    assert f"and {len(report.uncovered)} more were not checked" in text_of(report)
    report.settings["ONNX Runtime, unoptimised"].first_node = "Add 'late'"
    assert "may part sooner" in text_of(report)


def test_a_group_that_is_left_in_float_is_marked(tmp_path):
    feed = {name: own.view(np.int8) for name, own in EVERY_PAIR.items()}
    nodes = [*ADD[:-1], node("Relu", "sum", "raised"), q("raised", "y", "y")]
    constants = grids("int8", a=(0.04, 0), b=(0.12, 0), y=(0.16, 0))
    report = sb.audit(save_onnx(tmp_path / "m.onnx", nodes, feed, constants), None, feed)
    assert report.nodes[0].not_reproduced == report.dialects["onnxruntime"].outputs.differing > 0
    assert "leaves it in float, as its grid does not imply its clamp" in text_of(report)


def test_it_counts_what_would_change_and_keeps_names_as_text(tmp_path):
    """The input is an output too, which some releases answer with the feed's own memory."""
    x, name = inputs.near_ties(0.1, 0, -8, 7), "<b>[red]\x1b[2J"
    nodes = [
        node("QuantizeLinear", "x s", "q", name=name, output_dtype=onnx.TensorProto.INT4),
        node("DequantizeLinear", "q s", "y"),
    ]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": x}, {"s": np.float32(0.1)}, "y x", 23)
    report = sb.audit(path, "litert", {"x": x})
    comparison = sb.compare(x, sb.Affine(0.1, 0, "int4"), ["onnxruntime", "litert"])
    expected = comparison.differences["litert"].count
    assert [own.would_change for own in report.nodes] == [expected, 0] != [0, 0]
    assert (report.runtime, report.dialects[report.runtime].outputs.differing) == (
        "onnxruntime-opset23",
        0,
    )
    assert r"<b>[red]\x1b[2J" in str(report)
    assert "&lt;b&gt;[red]" in report._repr_html_()


def test_nodes_in_local_functions_are_checked_and_those_in_subgraphs_named(tmp_path):
    constants = grids("uint8", **ADD_GRIDS)
    names = " ".join(["a", "b", *constants])
    branch = helper.make_graph(
        [node("Identity", "t", "same")], "branch", [], [helper.make_empty_tensor_value_info("same")]
    )
    nodes = [
        node("Sum8", names, "t", domain="local"),
        node("If", "yes", "y", then_branch=branch, else_branch=branch),
    ]
    model = by_hand.onnx_model(nodes, EVERY_PAIR, constants | {"yes": np.True_})
    model.functions.append(
        helper.make_function("local", "Sum8", names.split(), ["y"], ADD, model.opset_import[:1])
    )
    onnx.save(model, tmp_path / "m.onnx")
    report = sb.audit(tmp_path / "m.onnx", None, EVERY_PAIR)
    assert_reproduced(report, "Add, as QLinearAdd")
    assert [own.kind for own in report.uncovered] == ["If", "Identity", "Identity"]


def test_an_onnx_model_over_2_gb(tmp_path):
    nodes = [node("Gather", "table at", "x"), q("x", "x", "y")]
    model = by_hand.onnx_model(nodes, {"at": np.int64([0, 1])}, grids("int8", x=(0.5, 1)))
    table = model.graph.initializer.add(name="table", data_type=1, dims=[2**20, 520])
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("wb") as file:
        file.write(np.arange(1040, dtype=np.float32).tobytes())
        file.truncate(2**20 * 520 * 4)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert_reproduced(sb.audit(tmp_path / "m.onnx", "litert"), "QuantizeLinear")


def test_weights_that_xnnpack_dequantizes_for_itself_and_that_follow_the_flatbuffer(tmp_path):
    codes, x = np.int8(np.arange(-128, 125)), np.zeros(253, np.float32)
    tensors = [Tensor(x), Tensor(codes, 0.1, 3, constant=True), Tensor(x), Tensor(x)]
    nodes = ("DEQUANTIZE", [1], 2, None), ("ADD", [0, 2], 3, options("Add"))
    path = by_hand.tflite(tmp_path / "m.tflite", tensors, *nodes)
    model = by_hand.unpacked(path.read_bytes())
    model.buffers[2].data, model.buffers[2].offset, model.buffers[2].size = None, 4096, codes.size
    path.write_bytes(by_hand.packed(model).ljust(4096, b"\0") + codes.tobytes())
    report = sb.audit(path, "litert", x)
    assert_reproduced(report, "DEQUANTIZE")
    assert report.dialects["litert-xnnpack"].outputs.differing == 0
    assert report.nodes[0].would_change == report.dialects["litert"].outputs.differing > 0


def test_a_crash_is_a_one_line_error(tmp_path):
    """LiteRT aborts on an add whose last multiplier is 1 or more."""
    a = Tensor(np.zeros(4, np.int8), 1.0)
    path = one_node(
        tmp_path / "m.tflite", "ADD", a, a, a._replace(scale=1e-7), settings=options("Add")
    )
    with pytest.raises(ValueError, match=r"^.*cannot be run: LiteRT \(litert\) crashed .*Abort.*$"):
        sb.audit(path, "litert", runtime="litert")


@pytest.mark.parametrize("runtime", [name for name in child.RESOLVERS if "xnnpack" not in name])
def test_each_kernel_set_with_its_scalar_tail(runtime, tmp_path):
    x = np.full(9, 2.5, np.float32)
    path = one_node(tmp_path / "m.tflite", "QUANTIZE", Tensor(x), Tensor(np.int8(x), 1.0))
    report = sb.audit(path, "litert-xnnpack", {"any": x}, runtime)
    assert_reproduced(report, "QUANTIZE")
    assert report.nodes[0].would_change == (9 if runtime == "litert" else 1)


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
@pytest.mark.parametrize("content", [b"", b"not a model at all", b"\x1c\0\0\0TFL3" + b"\xff" * 40])
def test_a_damaged_model_is_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="cannot be run"):
        sb.audit(tmp_path / name, "pytorch")
