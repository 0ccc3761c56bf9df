"""Small models that no converter would write."""

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper

from tests.runtimes import litert


def options(kind, **fields):
    made = getattr(schema, f"{kind}OptionsT")()
    vars(made).update(fields)
    return made


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(bytearray(content))


def tflite(path, tensors, *nodes):
    """A node is (kind, its inputs' indexes, its result's, options). The last gives the output."""
    model = unpacked(litert.model("ADD", tensors, None))
    graph, made = model.subgraphs[0], [node[2] for node in nodes]
    model.operatorCodes, graph.operators = [], []
    for index, (kind, inputs, output, settings) in enumerate(nodes):
        one = unpacked(litert.model(kind, tensors[:1], settings))
        model.operatorCodes += one.operatorCodes
        graph.operators.append(operator := one.subgraphs[0].operators[0])
        operator.opcodeIndex, operator.inputs, operator.outputs = index, inputs, [output]
    graph.inputs = [i for i, own in enumerate(tensors) if not own.constant and i not in made]
    graph.outputs = made[-1:]
    path.write_bytes(packed(model))
    return path


def one_node(path, kind, *tensors, settings=None):
    return tflite(path, tensors, (kind, list(range(len(tensors) - 1)), len(tensors) - 1, settings))


def feed_of(*tensors):
    return {f"t{index + 1}": own.like for index, own in enumerate(tensors) if not own.constant}


def node(op, inputs, outputs, **attributes):
    is_microsoft = not onnx.defs.has(op) and "domain" not in attributes
    domain = {"domain": "com.microsoft"} if is_microsoft else {}
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op, names, outputs.split(), **domain, **attributes)


def q(x, grid, y, **attributes):
    return node("QuantizeLinear", f"{x} s{grid} z{grid}", y, **attributes)


def dq(x, grid, y, **attributes):
    return node("DequantizeLinear", f"{x} s{grid} z{grid}", y, **attributes)


def grids(dtype, real=np.float32, **pairs):
    """The constants that `q` and `dq` name."""
    scales = {f"s{name}": np.array(scale, real) for name, (scale, _) in pairs.items()}
    return scales | {f"z{name}": np.array(zero, dtype) for name, (_, zero) in pairs.items()}


def onnx_model(nodes, feed, constants, outputs="y", opset=21, *, any_batch=False):
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            ["n", *array.shape[1:]] if any_batch else array.shape,
        )
        for name, array in feed.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(own), name) for name, own in constants.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs.split()))
    versions = {"": opset, "com.microsoft": 1, "local": 1}
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, results, stored),
        opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()],
        ir_version=11,
    )


def save_onnx(path, *arguments, **settings):
    onnx.save(onnx_model(*arguments, **settings), path)
    return path
