"""Audits of models that the runtimes' own tools quantized."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper
from onnxruntime import quantization

import samebits as sb
from tests.runtimes import litert
from tests.support import inputs

RNG = np.random.default_rng(0)


def save_onnx(path, nodes, constants, shape, opset=21):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", [x], [y], initializers)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10),
        path,
    )
    return path


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": RNG.standard_normal((4, 32), np.float32)}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"per_channel": True}, "Add, as QLinearAdd"),
        ({"weight_type": quantization.QuantType.QInt4}, "DequantizeLinear"),
        ({"quant_format": quantization.QuantFormat.QOperator}, "QLinearAdd"),
        (None, "DynamicQuantizeLinear"),
    ],
)
def test_onnx(options, kind, tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], "product"),
        helper.make_node("Add", ["h", "x"], ["y"], "sum"),
    ]
    source = save_onnx(
        tmp_path / "float.onnx", nodes, {"w": RNG.standard_normal((32, 32), np.float32)}, ["n", 32]
    )
    if options is None:
        quantization.quantize_dynamic(source, tmp_path / "model.onnx")
    else:
        quantization.quantize_static(source, tmp_path / "model.onnx", Calibration(), **options)
    report = sb.audit(tmp_path / "model.onnx", "litert").to_dict()
    assert kind in {node["kind"] for node in report["nodes"]}
    assert all(node["reproduced"] for node in report["nodes"])
    assert any("MatMul" in node["kind"] for node in report["not_covered"])


def test_it_counts_what_would_change_and_keeps_names_as_text(tmp_path):
    x, name = inputs.near_ties(0.1, 0, -8, 7), "<b>[red]\x1b[2J"
    nodes = [
        helper.make_node(
            "QuantizeLinear", ["x", "s"], ["q"], name, output_dtype=onnx.TensorProto.INT4
        ),
        helper.make_node("DequantizeLinear", ["q", "s"], ["y"]),
    ]
    report = sb.audit(
        save_onnx(tmp_path / "m.onnx", nodes, {"s": np.array(0.1, "f")}, x.shape, 23),
        "litert",
        {"x": x},
    )
    expected = (
        sb.compare(x, sb.Affine(0.1, 0, "int4"), ["onnxruntime", "litert"])
        .differences["litert"]
        .count
    )
    assert [node.would_change for node in report.nodes] == [expected, 0] != [0, 0]
    assert report.runtime == "onnxruntime-opset23"
    assert r"<b>[red]\x1b[2J" in str(report)
    assert "&lt;b&gt;[red]" in report._repr_html_()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    weights = tf.constant(RNG.standard_normal((64, 64), np.float32))
    function = tf.function(
        lambda x: tf.nn.relu6(x @ weights + x), input_signature=[tf.TensorSpec((8, 64))]
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function()], function
    )
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[RNG.standard_normal((8, 64), np.float32)]]
    (path := tmp_path_factory.mktemp("model") / "model.tflite").write_bytes(converter.convert())
    return path


@pytest.mark.parametrize("runtime", [None, "litert", "litert-optimized"])
def test_a_model_from_tensorflows_converter(runtime, converted):
    report = sb.audit(converted, "tensorflow", runtime=runtime)
    assert [(node.kind, node.not_reproduced) for node in report.nodes] == [
        ("QUANTIZE", 0),
        ("ADD", 0),
        ("DEQUANTIZE", 0),
    ]
    assert report.nodes[1].why_not == "it has no add"
    assert [node.kind for node in report.uncovered] == ["FULLY_CONNECTED"]


def test_a_runtimes_scalar_tail_is_reported(tmp_path):
    x = np.full(9, 2.5, np.float32)
    (tmp_path / "m.tflite").write_bytes(
        litert.model("QUANTIZE", [litert.Tensor(x), litert.Tensor(np.int8(x), 1.0)], None)
    )
    (node,) = sb.audit(tmp_path / "m.tflite", "litert", {"any": x}, "litert-optimized").nodes
    assert (node.not_reproduced, node.only_in_scalar_tail) == (1, True)


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
@pytest.mark.parametrize("content", [b"", b"not a model at all", b"\x1c\0\0\0TFL3" + b"\xff" * 40])
def test_a_damaged_model_is_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="cannot be run"):
        sb.audit(tmp_path / name, "pytorch")
