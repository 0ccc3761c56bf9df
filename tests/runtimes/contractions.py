"""A `Case` of a linear layer or a convolution, in each runtime."""

from functools import cache

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

import samebits as sb
from samebits.compiler.window import slide
from tests.runtimes import litert, onnxruntime, pytorch
from tests.support.contractions import Case, Shapes


def _axes(case):
    x, w, stride, padding, dilation = case.shapes
    return slide(x[1:3], w[1:3], stride, dilation, padding)


def _result_shape(case):
    middle = case.shapes.x[1:-1] if case.is_linear else [axis.outputs for axis in _axes(case)]
    return (case.shapes.x[0], *middle, case.shapes.w[0])


def litert_node(case):
    """The operator's name, its tensors and its options."""
    (x, x_grid), (w, w_grid), shapes = case.x, case.w, case.shapes
    name, options, axis = "CONV_2D", schema.Conv2DOptionsT(), 0
    if case.is_linear:
        name, options = "FULLY_CONNECTED", schema.FullyConnectedOptionsT()
        options.keepNumDims = True
    else:
        if case.groups > 1 and shapes.w[-1] == 1:
            name, options = "DEPTHWISE_CONV_2D", schema.DepthwiseConv2DOptionsT()
            options.depthMultiplier = shapes.w[0] // case.groups
            w, axis = w.transpose(3, 1, 2, 0), 3 * (w_grid.axis is not None)
        options.padding = getattr(schema.Padding, shapes.padding.upper())
        options.strideH, options.strideW = shapes.stride
        options.dilationHFactor, options.dilationWFactor = shapes.dilation
    tensors = [
        litert.Tensor(x, x_grid.scale, x_grid.zero_point),
        litert.Tensor(w, w_grid.scale, w_grid.zero_point, axis, constant=True),
        litert.Tensor(case.bias, case.step, constant=True),
        litert.Tensor(np.empty(_result_shape(case), x.dtype), *case.params._values),
    ]
    return name, [tensor for tensor in tensors if tensor.like is not None], options


def in_litert(case, dialect):
    name, tensors, options = litert_node(case)
    return litert.run(dialect, name, *tensors, options=options)


def onnxruntime_layer(case, *, exact=False):
    """A function of x, and x. With `exact`, the weights take a type that never saturates."""
    (x, x_grid), (w, w_grid), grid = case.x, case.w, case.params
    w_zero = np.broadcast_to(w_grid.zero_point, np.shape(w_grid.scale)).astype(w.dtype)
    if exact and w.dtype != x.dtype:
        w, w_zero = (a.view(x.dtype) ^ np.uint8(128).view(x.dtype) for a in (w, w_zero))
    constants = {"xs": np.float32(x_grid.scale), "xz": x.dtype.type(x_grid.zero_point)}
    constants |= {"ws": np.float32(w_grid.scale), "wz": w_zero, "b": case.bias}
    if grid is not None:
        constants |= {"ys": np.float32(grid.scale), "yz": x.dtype.type(grid.zero_point)}
    if case.is_linear:
        constants["w"], attributes = w.T, {}
        name, inputs = "QLinearMatMul", "x xs xz w ws wz ys yz"
        if case.bias is not None:
            name, inputs, attributes = (
                "QGemm",
                "x xs xz w ws wz b ys yz",
                {"domain": "com.microsoft"},
            )
    else:
        x, constants["w"], axes = (
            x.transpose(0, 3, 1, 2).copy(),
            w.transpose(0, 3, 1, 2),
            _axes(case),
        )
        name, inputs = "QLinearConv", "x xs xz w ws wz ys yz" + " b" * (case.bias is not None)
        attributes = {"strides": case.shapes.stride, "dilations": case.shapes.dilation}
        attributes |= {
            "pads": [a.before for a in axes] + [a.after for a in axes],
            "group": case.groups,
        }
    if grid is None:
        name, inputs = "MatMulInteger" if case.is_linear else "ConvInteger", "x w xz wz"
        attributes.pop("domain", None)
    node = helper.make_node(name, inputs.split(), ["y"], **attributes)
    constants = {key: constants[key] for key in inputs.split()[1:]}
    runner = onnxruntime.session([node], {"x": x}, constants, ["y"])
    return lambda x: runner.run(None, {"x": x})[0], x


def in_onnxruntime(case, *, exact=False):
    run, x = onnxruntime_layer(case, exact=exact)
    return run(x) if case.is_linear else run(x).transpose(0, 2, 3, 1)


def in_runtime(case, dialect):
    if dialect.startswith("onnxruntime"):
        return in_onnxruntime(
            case, exact=dialect != "onnxruntime-avx2" and saturates("onnxruntime-avx2")
        )
    return (in_pytorch if dialect.startswith("pytorch") else in_litert)(case, dialect)


@cache
def saturates(dialect):
    """Whether the runtime takes its AVX2 path here. With VNNI it sums exactly."""
    x = sb.Quantized(np.full((4, 2), 255, np.uint8), sb.Affine(1.0, 0, "uint8"))
    w = sb.Quantized(np.full((8, 2), 127, np.int8), sb.Affine(1.0))
    case = Case(Shapes((4, 2), (8, 2)), x, w, None, sb.Affine(1024.0, 0, "uint8"))
    return {32: True, 63: False}[in_runtime(case, dialect)[0, 0]]


def in_pytorch(case, dialect):
    (x, x_grid), (w, w_grid), ops = case.x, case.w, torch.ops.quantized
    if not case.is_linear:
        x, w = (array.transpose(0, 3, 1, 2) for array in (x, w))
    x = pytorch.quantized(x, float(x_grid.scale), x_grid.zero_point)
    if w_grid.axis is None:
        w = pytorch.quantized(w, float(w_grid.scale), w_grid.zero_point)
    else:
        values = np.float64(w_grid.scale), np.int64(np.broadcast_to(w_grid.zero_point, len(w)))
        w = torch._make_per_channel_quantized_tensor(*map(pytorch.to_torch, (w, *values)), 0)
    bias = None if case.bias is None else pytorch.to_torch(case.bias)
    grid = float(case.params.scale), case.params.zero_point
    with pytorch.engine(dialect):
        if case.is_linear:
            return pytorch.to_numpy(ops.linear(x, ops.linear_prepack(w, bias), *grid))
        geometry = case.shapes.stride, [axis.before for axis in _axes(case)], case.shapes.dilation
        y = ops.conv2d(x, ops.conv2d_prepack(w, bias, *geometry, case.groups), *grid)
    return pytorch.to_numpy(y).transpose(0, 2, 3, 1)
