"""One-operator models in LiteRT and TensorFlow Lite Micro."""

from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro import runtime as micro

RESOLVERS = {
    "litert": OpResolverType.BUILTIN_REF,
    "litert-optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "litert-xnnpack": OpResolverType.AUTO,
}


class Tensor(NamedTuple):
    like: np.ndarray
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    constant: bool = False


def _tensor(spec, buffer):
    tensor = schema.TensorT()
    tensor.shape, tensor.buffer, tensor.name = list(spec.like.shape), buffer, f"t{buffer}"
    tensor.type = getattr(schema.TensorType, spec.like.dtype.name.upper())
    if spec.scale is not None:
        tensor.quantization = grid = schema.QuantizationParametersT()
        grid.scale = np.atleast_1d(np.float32(spec.scale))
        grid.zeroPoint = np.broadcast_to(np.int64(spec.zero_point), grid.scale.shape).copy()
        grid.quantizedDimension = spec.axis
    return tensor


def model(name, tensors, options):
    code, operator, graph, model = (
        schema.OperatorCodeT(),
        schema.OperatorT(),
        schema.SubGraphT(),
        schema.ModelT(),
    )
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operator.inputs, operator.outputs = list(range(len(tensors) - 1)), [len(tensors) - 1]
    if options:
        kind = type(options).__name__.removesuffix("T")
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
    graph.tensors = [_tensor(spec, index + 1) for index, spec in enumerate(tensors)]
    graph.inputs = [index for index in operator.inputs if not tensors[index].constant]
    graph.outputs, graph.operators = operator.outputs, [operator]
    model.buffers = [schema.BufferT() for _ in range(len(tensors) + 1)]
    for buffer, spec in zip(model.buffers[1:], tensors, strict=True):
        buffer.data = spec.like.ravel().view(np.uint8) if spec.constant else None
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def interpreter(dialect, name, *tensors, options=None, threads=1):
    runner = Interpreter(
        model_content=model(name, tensors, options),
        experimental_op_resolver_type=RESOLVERS[dialect],
        num_threads=threads,
    )
    runner.allocate_tensors()
    return runner


def in_micro(content):
    runner = micro.Interpreter.from_bytes(content, arena_size=1 << 24)

    def run(*arrays):
        for index, array in enumerate(arrays):
            runner.set_input(array, index)
        runner.invoke()
        return runner.get_output(0)

    return run


def operator(dialect, name, *tensors, **settings):
    """A function of the tensors that are not constant. The last tensor is the result."""
    if dialect == "tflite-micro":
        return in_micro(model(name, tensors, settings.get("options")))
    runner = interpreter(dialect, name, *tensors, **settings)
    fed = [index for index, spec in enumerate(tensors[:-1]) if not spec.constant]

    def run(*arrays):
        for index, array in zip(fed, arrays, strict=True):
            runner.set_tensor(index, array)
        runner.invoke()
        return runner.get_tensor(len(tensors) - 1)

    return run


def run(dialect, name, *tensors, **settings):
    fed = [spec.like for spec in tensors[:-1] if not spec.constant]
    return operator(dialect, name, *tensors, **settings)(*fed)


def add_options(activation="NONE"):
    options = schema.AddOptionsT()
    options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
    return options


def rescale(dialect, acc, input_scale, weight_scale, output_scale):
    """With zero weights, a convolution only rescales its bias."""
    options = schema.Conv2DOptionsT()
    options.strideW = options.strideH = 1
    weights = np.zeros((len(acc), 1, 1, 1), np.int8)
    tensors = (
        Tensor(np.zeros((1, 1, 1, 1), np.int8), input_scale),
        Tensor(weights, weight_scale, constant=True),
        Tensor(acc, np.float32(input_scale) * np.float32(weight_scale), constant=True),
        Tensor(np.zeros((1, 1, 1, len(acc)), np.int8), output_scale),
    )
    return run(dialect, "CONV_2D", *tensors, options=options).ravel()
