"""One-operator models in ONNX Runtime."""

import ctypes

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import samebits as sb

NARROW = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4}


def code_type(dtype):
    return np.dtype(NARROW.get(dtype, dtype))


def session(nodes, feeds, constants, outputs, opset=21, *, optimise=False):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = sb.get_num_threads()
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def quantizer(x, scale, zero_point, dtype, opset=21, *, widen=True, **attributes):
    """A function from arrays like x to their codes, one to a byte."""
    nodes = [helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes)]
    if dtype in NARROW and widen:
        wide = TensorProto.INT8 if dtype == "int4" else TensorProto.UINT8
        nodes.append(helper.make_node("Cast", ["q"], ["wide"], to=wide))
    constants = {"s": scale, "z": np.asarray(zero_point).astype(code_type(dtype))}
    runner = session(nodes, {"x": x}, constants, nodes[-1].output, opset)
    if not widen:
        return lambda x: runner.run_with_ort_values(
            None, {"x": ort.OrtValue.ortvalue_from_numpy(x)}
        )
    return lambda x: runner.run(None, {"x": x})[0]


def float8_codes(x, scale, dtype, opset=21, **attributes):
    zero_point = np.zeros(np.shape(scale), dtype)
    (q,) = quantizer(x, scale, zero_point, dtype, opset, widen=False, **attributes)(x)
    return np.frombuffer(ctypes.string_at(q.data_ptr(), x.size), dtype).reshape(x.shape)


def quantize(x, *arguments, **attributes):
    return quantizer(x, *arguments, **attributes)(x)


def fake_quantizer(x, scale, zero_point, dtype, opset=21, **attributes):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    constants = {"s": scale, "z": np.asarray(zero_point).astype(code_type(dtype))}
    runner = session(nodes, {"x": x}, constants, ["y"], opset)
    return lambda x: runner.run(None, {"x": x})[0]


def dequantize(q, scale, zero_point, dtype, opset=21, **attributes):
    node = helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes)
    typed = {"q": q.astype(code_type(dtype)), "z": np.asarray(zero_point).astype(code_type(dtype))}
    return session([node], {}, {"s": scale, **typed}, ["y"], opset).run(None, {})[0]


def dynamic_quantizer(x):
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"])
    runner = session([node], {"x": x}, {}, node.output)
    return lambda x: runner.run(None, {"x": x})


def adder(a, b, scales, zero_points, operator="QLinearAdd"):
    names = ["a", "s0", "z0", "b", "s1", "z1", "s2", "z2"]
    node = helper.make_node(operator, names, ["y"], domain="com.microsoft")
    constants = {f"s{i}": np.float32(scale) for i, scale in enumerate(scales)}
    constants |= {f"z{i}": a.dtype.type(zero) for i, zero in enumerate(zero_points)}
    runner = session([node], {"a": a, "b": b}, constants, ["y"])
    return lambda a, b: runner.run(None, {"a": a, "b": b})[0]
