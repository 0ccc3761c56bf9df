"""Runs an ONNX model in ONNX Runtime, and watches its quantizing nodes.

Graph optimisations are off, so that every node exists. An Add between DequantizeLinear and
QuantizeLinear is also run as the QLinearAdd that those optimisations make of it.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from samebits.analysis.audit.nodes import Input, Node, Uncovered, feeds
from samebits.formula.types import Array
from samebits.params import Affine, Dynamic

_COVERED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearAdd")
_NARROW = {"INT4": "INT8", "UINT4": "UINT8", "INT2": "INT8", "UINT2": "UINT8"}


def watch(path: Path, given: Mapping[str, Array] | None) -> tuple[str, Iterator[Node | Uncovered]]:
    """The dialect that the model's opset calls for, and its nodes."""
    model = onnx.load(path, format="protobuf")
    if not model.graph.node:
        raise ValueError("it is not an ONNX model with any nodes.")
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    uncovered = list(_uncovered(model.graph, fused := _fused_adds(model)))
    nodes = [node for node in model.graph.node if node.op_type in _COVERED]
    values, types = _run(model, nodes, given)
    watched = (_watched(node, values, types, node.output[0] in fused.values()) for node in nodes)
    return "onnxruntime-opset23" if opset >= 23 else "onnxruntime", iter([*watched, *uncovered])


def _name(node: Any) -> str:
    return str(node.name or node.output[0])


def _uncovered(graph: Any, fused: Mapping[str, str], inner: bool = False) -> Iterator[Uncovered]:
    for node in graph.node:
        if inner:
            yield Uncovered(_name(node), node.op_type, "inside a subgraph")
        elif node.op_type not in _COVERED and node.output[0] not in fused:
            yield Uncovered(_name(node), node.op_type)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _uncovered(attribute.g, fused, inner=True)


def _fused_adds(model: Any) -> dict[str, str]:
    """Appends a QLinearAdd for each such Add. Gives its output's name by the Add's."""
    graph, fused = model.graph, {}
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for last in [node for node in graph.node if node.op_type == "QuantizeLinear"]:
        add = makers.get(last.input[0])
        if add is None or add.op_type != "Add" or add.output[0] in fused:
            continue
        a, b = (makers.get(name) for name in add.input)
        if a is None or b is None or {a.op_type, b.op_type} != {"DequantizeLinear"}:
            continue
        zeros = [
            constants.get(node.input[2]) if len(node.input) > 2 else None for node in (a, b, last)
        ]
        kinds = {None if z is None or np.prod(z.dims) != 1 else z.data_type for z in zeros}
        if kinds in ({onnx.TensorProto.INT8}, {onnx.TensorProto.UINT8}):
            fused[add.output[0]] = output = f"{add.output[0]} as QLinearAdd"
            operands = [*a.input, *b.input, *last.input[1:]]
            graph.node.append(
                helper.make_node(
                    "QLinearAdd", operands, [output], _name(add) + " ", domain="com.microsoft"
                )
            )
    if fused and all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return fused


def _session(model: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _run(
    model: Any, nodes: list[Any], given: Mapping[str, Array] | None
) -> tuple[dict[str, Array], dict[str, str]]:
    """The value and the element type of everything that the nodes read or write."""
    graph = model.graph
    wanted = {name for node in nodes for name in (*node.input, *node.output) if name}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    values = {name: numpy_helper.to_array(stored[name]) for name in wanted & stored.keys()}
    types = {name: onnx.TensorProto.DataType.Name(stored[name].data_type) for name in values}
    inputs = {
        item.name: _input(item.type.tensor_type) for item in graph.input if item.name not in stored
    }
    fed = feeds(inputs, given)
    computed = sorted(wanted - values.keys())
    if not computed:
        return values, types

    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, computed))
    types |= {
        item.name: item.type.removeprefix("tensor(")[:-1].upper()
        for item in _session(model).get_outputs()
    }
    # NumPy cannot be handed 4-bit or 8-bit float tensors, so those are widened or left out.
    readable = {}
    for name in computed:
        if types[name] in _NARROW:
            readable[name] = f"{name} widened"
            wide = getattr(onnx.TensorProto, _NARROW[types[name]])
            graph.node.append(helper.make_node("Cast", [name], [readable[name]], to=wide))
            graph.output.append(helper.make_empty_tensor_value_info(readable[name]))
        elif not types[name].startswith(("FLOAT8", "FLOAT4", "BFLOAT")):
            readable[name] = name
    results = _session(model).run(list(readable.values()), fed)
    return values | dict(zip(readable, results, strict=True)), types


def _input(tensor: Any) -> Input:
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    return Input(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _watched(
    node: Any, values: dict[str, Array], types: dict[str, str], is_fused: bool
) -> Node | Uncovered:
    name, kind = (
        (_name(node)[:-1], "Add, as QLinearAdd") if is_fused else (_name(node), node.op_type)
    )
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    names, result = [*node.input, ""], node.output[0]

    def codes(tensor: str) -> Array:
        return values[tensor].astype(_NARROW.get(types[tensor], types[tensor]).lower())

    def grid(tensor: str, at: int) -> Affine:
        scale, block_size = values[names[at]], attributes.get("block_size") or None
        zero_point = codes(names[at + 1]) if names[at + 1] else np.zeros(scale.shape, np.int8)
        if scale.size == 1 and not block_size:
            return Affine(scale.reshape(()), zero_point.reshape(()), types[tensor].lower())
        return Affine(
            scale, zero_point, types[tensor].lower(), attributes.get("axis", 1), block_size
        )

    coded = names[0] if node.op_type == "DequantizeLinear" else result
    if "INT" not in types[coded] or any(n and n not in values for n in (*names, result)):
        return Uncovered(name, kind, "its types are not integers and float32 or float16")
    try:
        if node.op_type == "DynamicQuantizeLinear":
            return Node(
                name, kind, "quantize", (values[names[0]],), (Dynamic("uint8"),), values[result]
            )
        if node.op_type == "QuantizeLinear":
            return Node(
                name, kind, "quantize", (values[names[0]],), (grid(result, 1),), codes(result)
            )
        if node.op_type == "DequantizeLinear":
            return Node(
                name, kind, "dequantize", (codes(names[0]),), (grid(names[0], 1),), values[result]
            )
        grids = (grid(names[0], 1), grid(names[3], 4), grid(result, 6))
        return Node(name, kind, "add", (codes(names[0]), codes(names[3])), grids, codes(result))
    except ValueError as error:
        return Uncovered(name, kind, str(error))
