"""Runs a .tflite model in LiteRT, and watches its quantizing nodes.

Their tensors are made outputs of the model. Asking the interpreter to keep them instead would
turn the default delegate off.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from samebits.analysis.audit.nodes import Input, Node, Uncovered, feeds
from samebits.formula.types import Array
from samebits.functions import quantize
from samebits.params import Affine

RESOLVERS = {
    "litert-xnnpack": OpResolverType.AUTO,
    "litert-optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "litert": OpResolverType.BUILTIN_REF,
}
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_CODE_TYPES = {
    getattr(schema.TensorType, name.upper()): name for name in ("int8", "uint8", "int16")
}
_ACTIVATIONS = {
    schema.ActivationFunctionType.RELU: (0, np.inf),
    schema.ActivationFunctionType.RELU6: (0, 6),
    schema.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


def watch(
    path: Path, given: Mapping[str, Array] | None, dialect: str
) -> Iterator[Node | Uncovered]:
    content = path.read_bytes()
    if not schema.Model.ModelBufferHasIdentifier(content, 0):
        raise ValueError("it is not a LiteRT model.")
    model = schema.ModelT.InitFromPackedBuf(content)
    if any(buffer.offset for buffer in model.buffers):
        raise ValueError("it keeps its weights outside the flatbuffer, which is not supported.")
    main, covered, uncovered = model.subgraphs[0], [], []
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            kind = _OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
            name = _name(graph.tensors[operator.outputs[0]]) if len(operator.outputs) else kind
            if graph is not main:
                uncovered.append(Uncovered(name, kind, "inside a subgraph"))
            elif op := _op(kind, [graph.tensors[i] for i in (*operator.inputs, *operator.outputs)]):
                covered.append((name, kind, op, operator))
            else:
                uncovered.append(Uncovered(name, kind))

    computed = {int(index) for operator in main.operators for index in operator.outputs}
    watched = {int(i) for *_, operator in covered for i in (*operator.inputs, *operator.outputs)}
    main.outputs = sorted(watched & computed | set(map(int, main.outputs)))
    values = _run(model, watched, given, dialect)
    nodes = (_node(*item, main.tensors, values) for item in covered)
    return iter([*nodes, *uncovered])


def _name(tensor: Any) -> str:
    return bytes(tensor.name or b"").decode(errors="replace")


def _op(kind: str, tensors: list[Any]) -> str | None:
    coded = [
        t.type in _CODE_TYPES and t.quantization is not None and t.quantization.scale is not None
        for t in tensors
    ]
    patterns = {
        ("QUANTIZE", False, True): "quantize",
        ("QUANTIZE", True, True): "requantize",
        ("DEQUANTIZE", True, False): "dequantize",
        ("ADD", True, True, True): "add",
    }
    known = all(
        is_coded or t.type == schema.TensorType.FLOAT32
        for is_coded, t in zip(coded, tensors, strict=True)
    )
    return patterns.get((kind, *coded)) if known else None


def _run(
    model: Any, watched: set[int], given: Mapping[str, Array] | None, dialect: str
) -> dict[int, Array]:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    runner = Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=RESOLVERS[dialect]
    )
    details = {item["name"]: item for item in runner.get_input_details()}
    wanted = {
        name: Input(
            np.dtype(item["dtype"]), [int(n) if n >= 0 else None for n in item["shape_signature"]]
        )
        for name, item in details.items()
    }
    fed = {int(details[name]["index"]): array for name, array in feeds(wanted, given).items()}
    for index, array in fed.items():
        runner.resize_tensor_input(index, array.shape)
    runner.allocate_tensors()
    for index, array in fed.items():
        runner.set_tensor(index, array)
    runner.invoke()
    return {index: fed[index] if index in fed else runner.get_tensor(index) for index in watched}


def _node(
    name: str, kind: str, op: str, operator: Any, tensors: list[Any], values: dict[int, Array]
) -> Node | Uncovered:
    ends = [tensors[index] for index in (*operator.inputs, *operator.outputs)]
    try:
        grids = tuple(_grid(tensor) for tensor in ends if tensor.type in _CODE_TYPES)
    except ValueError as error:
        return Uncovered(name, kind, str(error))
    clamp = None
    if bounds := _ACTIVATIONS.get(
        getattr(operator.builtinOptions, "fusedActivationFunction", None)
    ):
        low, high = quantize(np.array(bounds, np.float32), grids[-1], "litert").codes.tolist()
        clamp = (low, high)
    inputs = tuple(values[index] for index in operator.inputs)
    return Node(name, kind, op, inputs, grids, values[operator.outputs[0]], clamp)


def _grid(tensor: Any) -> Affine:
    grid = tensor.quantization
    axis = grid.quantizedDimension if len(grid.scale) > 1 else None
    return Affine(grid.scale, grid.zeroPoint, _CODE_TYPES[tensor.type], axis)
