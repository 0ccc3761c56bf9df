"""The measuring rules of ONNX Runtime's quantizer and LiteRT's converter, against those tools."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto
from onnxruntime.quantization.quant_utils import quantize_data

import samebits as sb
from tests.support import inputs
from tests.support.bits import assert_same_bits


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("real", [np.float32, np.float16])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int4", "uint4"])
def test_onnxruntime_quantizer(dtype, real, symmetric):
    rows = np.vstack([inputs.samples(600).clip(-6e4, 6e4), inputs.samples(20) * 1e-34]).astype(real)
    kind = getattr(TensorProto, dtype.upper())
    zeros, scales, codes = zip(*(quantize_data(row, kind, symmetric) for row in rows), strict=True)
    for dialect in ["onnxruntime-quantizer"] + ["onnxruntime"] * symmetric:
        q = sb.quantize(rows, sb.Dynamic(dtype, 0, symmetric=symmetric), dialect)
        assert_same_bits(q.params.scale, np.array(scales))
        assert q.params.zero_point.tolist() == [int(zero) for zero in zeros]
        assert_same_bits(q.codes, np.array(codes).astype(q.codes.dtype), rows)


def test_a_symmetric_peak_is_127_steps_out():
    assert sb.calibrate([2.54], sb.Dynamic(symmetric=True), "onnxruntime").scale == np.float32(0.02)


def test_litert_converter():
    rows = inputs.samples(200)
    specs = [tf.TensorSpec((1, rows.shape[1]), name=f"row{i}") for i in range(len(rows))]

    @tf.function(input_signature=specs)
    def model(*xs):
        return [*map(tf.nn.relu, xs), xs[0] @ tf.constant(rows.T)]

    converter = tf.lite.TFLiteConverter.from_concrete_functions([model.get_concrete_function()])
    converter.optimizations, converter.inference_input_type = [tf.lite.Optimize.DEFAULT], tf.int8
    converter.representative_dataset = lambda: [list(rows[:, None])]
    tensors = Interpreter(model_content=converter.convert()).get_tensor_details()
    grids = {tensor["name"]: tensor["quantization_parameters"] for tensor in tensors}

    activations = sb.calibrate(rows, sb.Dynamic("int8", 0), "litert")
    theirs = [grids[spec.name] for spec in specs]
    assert_same_bits(activations.scale, np.concatenate([grid["scales"] for grid in theirs]))
    assert activations.zero_point.tolist() == [grid["zero_points"][0] for grid in theirs]
    (weights,) = (grid["scales"] for grid in grids.values() if len(grid["scales"]) > 1)
    assert_same_bits(sb.calibrate(rows, sb.Dynamic("int8", 0, None, True), "litert").scale, weights)
