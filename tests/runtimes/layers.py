"""The layers without weights in the real runtimes, called as samebits' own are."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

from tests.runtimes import litert, onnxruntime

RELUS = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1", (0, 1): "RELU_0_TO_1"}
OPERATORS = {
    "max_pool2d": ("MAX_POOL_2D", "MaxPool"),
    "average_pool2d": ("AVERAGE_POOL_2D", "QLinearAveragePool"),
    "mean": ("MEAN", "QLinearGlobalAveragePool"),
    "concatenate": ("CONCATENATION", "QLinearConcat"),
    "pad": ("PAD", "Pad"),
    "softmax": ("SOFTMAX", "QLinearSoftmax"),
    "logistic": ("LOGISTIC", "QLinearSigmoid"),
    "tanh": ("TANH", "Tanh"),
    "hard_swish": ("HARD_SWISH", "HardSwish"),
    "relu": ("RELU", "Clip"),
}


def runner(name, xs, result, dialect, **options):
    """A function of the inputs' codes. `result` gives the grid, the type and the shape."""
    if dialect.startswith("onnxruntime"):
        return _in_onnxruntime(OPERATORS[name][1], xs, result.params, **options)
    name, tensors, own = litert_node(name, xs, result, **options)
    return litert.operator(dialect, name, *tensors, options=own)


def litert_node(name, xs, result, **options):
    tensors = [litert.Tensor(q, grid.scale, grid.zero_point) for q, grid in (*xs, result)]
    name, constants, own = _litert_options(OPERATORS[name][0], tensors[0], **options)
    tensors[-1:-1] = constants
    return name, tensors, own


def _litert_options(name, x, low=0, high=math.inf, value=None, activation="NONE", **given):
    def integers(items):
        return litert.Tensor(np.array(items, np.int32, ndmin=1), constant=True)

    if "POOL" in name:
        own = schema.Pool2DOptionsT()
        own.filterHeight, own.filterWidth = given["size"]
        own.strideH, own.strideW = given["stride"]
        own.padding = getattr(schema.Padding, given["padding"].upper())
        own.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
        return name, [], own
    if name == "MEAN":
        return name, [integers(given["axis"])], schema.ReducerOptionsT(given.get("keepdims", False))
    if name == "PAD":
        filler = (
            [] if value is None else [x._replace(like=x.like.dtype.type([value]), constant=True)]
        )
        return name + "V2" * len(filler), [integers(given["widths"]), *filler], None
    if name == "SOFTMAX":
        return name, [], schema.SoftmaxOptionsT(given.get("beta", 1.0))
    if name == "CONCATENATION":
        return name, [], schema.ConcatenationOptionsT(given["axis"])
    return RELUS[low, high] if name == "RELU" else name, [], None


def _in_onnxruntime(name, xs, params, low=0, high=math.inf, value=None, **given):
    feeds, type = {f"x{i}": x.codes for i, x in enumerate(xs)}, xs[0].codes.dtype.type
    constants = {"low": np.float32(low), "high": np.float32(high)}
    for key, grid in zip([*feeds, "y"], [*(x.params for x in xs), params], strict=True):
        constants |= {f"{key}s": np.float32(grid.scale), f"{key}z": type(grid.zero_point)}
    sources = [key + suffix for key in feeds for suffix in ("", "s", "z")]
    attributes = _onnx_attributes(name, **given)
    if name.startswith("QLinear"):
        names = ["ys", "yz", *sources] if name == "QLinearConcat" else [*sources, "ys", "yz"]
        nodes = [helper.make_node(name, names, ["y"], domain="com.microsoft", **attributes)]
    elif name == "MaxPool":
        nodes = [helper.make_node(name, ["x0"], ["y"], **attributes)]
    elif name == "Pad":
        constants["widths"] = np.int64(given["widths"]).T.ravel()
        constants["value"] = type(params.zero_point if value is None else value)
        nodes = [helper.make_node(name, ["x0", "widths", "value"], ["y"])]
    else:
        nodes = [
            helper.make_node("DequantizeLinear", sources, ["x"]),
            helper.make_node(name, ["x", *["low", "high"] * (name == "Clip")], ["real"]),
            helper.make_node("QuantizeLinear", ["real", "ys", "yz"], ["y"]),
        ]
    session = onnxruntime.session(nodes, feeds, constants, ["y"], 22)
    return lambda *arrays: session.run(None, dict(zip(feeds, arrays, strict=True)))[0]


def _onnx_attributes(name, size=None, padding=0, layout="NCHW", axis=-1, **given):
    if name == "QLinearGlobalAveragePool":
        return {"channels_last": int(axis[0] == 1)}
    if size is None:
        return {"QLinearSoftmax": {"axis": axis, "opset": 13}, "QLinearConcat": {"axis": axis}}.get(
            name, {}
        )
    own = {"kernel_shape": size, "strides": given.pop("stride")}
    own |= {"channels_last": 1} if layout == "NHWC" else {}
    own |= {"dilations": given.pop("dilation")} if "dilation" in given else {}
    if isinstance(padding, str):
        own["auto_pad"] = {"same": "SAME_UPPER", "valid": "VALID"}[padding]
    else:
        own["pads"] = np.transpose(padding).ravel().tolist()
    return own | {key: int(flag) for key, flag in given.items()}
