"""Small float networks, quantized by TensorFlow's converter and by ONNX Runtime's quantizer."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.models.by_hand import node, onnx_model
from tests.runtimes.converters import quantize_onnx, to_tflite

FOLDER = tempfile.TemporaryDirectory()
RNG = np.random.default_rng(0)


def weights(*shape, fan_in=None):
    return np.float32(RNG.standard_normal(shape) / np.sqrt(fan_in or np.prod(shape[:-1])))


def samples(count, *shape, seed=1):
    return np.random.default_rng(seed).standard_normal((count, *shape), np.float32)


def _classifier(x):
    import tensorflow as tf

    def convolve(x, size, count, stride=1, groups=1, **more):
        w = weights(size, size, x.shape[-1] // groups, count)
        return tf.nn.conv2d(x, w, stride, "SAME", **more) + weights(count, fan_in=9)

    def depthwise(x, multiplier, stride):
        w = weights(3, 3, x.shape[-1], multiplier, fan_in=4)
        y = tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], "VALID")
        return y + weights(y.shape[-1], fan_in=9)

    x = tf.nn.relu6(3 * convolve(x, 3, 11))
    x = tf.nn.relu(x + convolve(x, 3, 11, dilations=2))
    x = depthwise(tf.pad(x, [(0, 0), (0, 1), (1, 2), (0, 0)]), 1, 1)
    x = tf.nn.max_pool2d(depthwise(x, 2, 1), 2, 1, "SAME")
    x = tf.nn.avg_pool2d(convolve(x, 1, 19, stride=2), 3, 1, "SAME")
    return tf.nn.softmax(4 * tf.reduce_mean(x, (1, 2)) @ weights(19, 7) + weights(7, fan_in=9))


def _gated(image, extra):
    """Two inputs and two outputs, with broadcasts, table activations, and pieces."""
    import tensorflow as tf

    x = tf.nn.conv2d(image, weights(3, 3, 3, 21), 1, "VALID") + weights(21, fan_in=9)
    x = x * tf.nn.relu6(x + 3) * (1 / 6)
    gate = tf.sigmoid(tf.reduce_mean(x, (1, 2), keepdims=True) * 8)
    x = x * gate + extra[:, None, None, :]
    left, right = tf.split(x, [8, 13], -1)
    x = tf.concat([tf.tanh(left), tf.nn.relu(right)], -1) - x
    return tf.transpose(x[:, 1:, ::2], (0, 3, 1, 2)), tf.clip_by_value(extra + gate[:, 0, 0], -1, 1)


def _sequence(x):
    """One axis of positions, and shapes that are worked out from the batch."""
    import tensorflow as tf

    x = tf.nn.relu(tf.nn.conv1d(x, weights(3, 5, 9), 2, "SAME") + weights(9, fan_in=9))
    x = tf.nn.conv1d(x, weights(1, 9, 9), 1, "VALID") + x + weights(9, fan_in=1)
    x = tf.reshape(tf.transpose(x, (0, 2, 1)), [tf.shape(x)[0], 9 * x.shape[1]])
    return x @ weights(x.shape[-1], 5) + weights(5, fan_in=9)


_IMAGE = (11, 13, 3)
TFLITE = {
    "classifier": (_classifier, [_IMAGE], {}),
    "uint8_ends": (
        _classifier,
        [_IMAGE],
        {"ends": "uint8", "_experimental_disable_per_channel": True},
    ),
    "16x8": (_classifier, [_IMAGE], {"activations": "int16"}),
    "gated": (_gated, [(7, 6, 3), (21,)], {"ends": "int8"}),
    "sequence": (_sequence, [(15, 5)], {}),
}


@cache
def tflite(name):
    network, shapes, settings = TFLITE[name]
    global RNG
    RNG = np.random.default_rng(0)
    path = Path(FOLDER.name, f"{name}.tflite")
    path.write_bytes(to_tflite(network, [samples(8, *shape) for shape in shapes], **settings))
    return path


def _onnx_constants(**shapes):
    return {name: weights(*shape, fan_in=np.prod(shape[1:]) + 2) for name, shape in shapes.items()}


def _residual():
    nodes = [
        node("Conv", "x w0 b0", "c0", pads=[1, 1, 1, 1]),
        node("Relu", "c0", "r0"),
        node("MaxPool", "r0", "p0", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        node("Conv", "p0 w1", "c1", group=11, auto_pad="SAME_LOWER"),
        node("Conv", "c1 w2 b2", "c2", dilations=[2, 2], pads=[2, 2, 2, 2]),
        node("Add", "c2 p0", "sum"),
        node("Sigmoid", "sum", "gate"),
        node("Mul", "sum gate", "swish"),
        node("Concat", "swish c1", "joined", axis=1),
        node("Conv", "joined w3", "c3", group=2),
        node("AveragePool", "c3", "p1", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "p1", "p2"),
        node("Flatten", "p2", "flat"),
        node("Gemm", "flat w4 b4", "scores", transB=1),
        node("Softmax", "scores", "y"),
    ]
    shapes = {"w0": (11, 3, 3, 3), "b0": (11,), "w1": (11, 1, 2, 2), "w2": (11, 11, 3, 3)}
    more = {"b2": (11,), "w3": (18, 11, 1, 1), "w4": (7, 18), "b4": (7,)}
    return nodes, _onnx_constants(**shapes, **more), (3, 11, 13), "y"


def _chain():
    """No tensor has two uses, so even int8 is fused. Its windows have one axis."""
    nodes = [
        node("Conv", "x w0 b0", "c0", strides=[2], pads=[0, 1]),
        node("Clip", "c0 low high", "r0"),
        node("MaxPool", "r0", "p0", kernel_shape=[2]),
        node("Transpose", "p0", "t0", perm=[0, 2, 1]),
        node("MatMul", "t0 w1", "a0"),
        node("Reshape", "a0 rows", "flat"),
        node("Gemm", "flat w2 b2", "y"),
    ]
    constants = _onnx_constants(w0=(9, 5, 3), b0=(9,), w1=(9, 7), w2=(42, 5), b2=(5,))
    ends = {"low": np.float32(0), "high": np.float32(6), "rows": np.int64([0, -1])}
    return nodes, constants | ends, (5, 15), "y"


def _attention():
    """A product of two activations, two outputs, and shapes that are worked out."""
    nodes = [
        node("MatMul", "x w0", "both"),
        node("Split", "both sizes", "queries keys", axis=2),
        node("Transpose", "keys", "columns", perm=[0, 2, 1]),
        node("MatMul", "queries columns", "scores"),
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "batch"),
        node("Unsqueeze", "batch zeros", "one"),
        node("Concat", "one rest", "rows", axis=0),
        node("Reshape", "scores rows", "flat"),
        node("MatMul", "flat w1", "y"),
    ]
    numbers = {"sizes": [7, 7], "zero": 0, "zeros": [0], "rest": [-1]}
    constants = _onnx_constants(w0=(9, 14), w1=(25, 3)) | {
        k: np.int64(v) for k, v in numbers.items()
    }
    return nodes, constants, (5, 9), "y scores"


def _dense():
    nodes = [
        node("Conv", "x w0 b0", "c0"),
        node("MatMul", "c0 w1", "m1"),
        node("Add", "m1 b1", "a1"),
        node("Relu", "a1", "r1"),
        node("MatMul", "r1 w2", "y"),
    ]
    return (
        nodes,
        _onnx_constants(w0=(3, 5, 1), b0=(3,), w1=(33, 9), b1=(9,), w2=(9, 4)),
        (5, 33),
        "y",
    )


ONNX = {"dense": _dense, "residual": _residual, "chain": _chain, "attention": _attention}


@cache
def onnx(name, form="QDQ", activations="uint8", weights="int8", per_channel=True):
    """`form` may also be "dynamic" or "float"."""
    import onnx
    from onnxruntime import quantization

    global RNG
    RNG = np.random.default_rng(0)
    nodes, constants, shape, outputs = ONNX[name]()
    model = onnx_model(nodes, {"x": samples(1, *shape)}, constants, outputs, 19, any_batch=True)
    path = Path(FOLDER.name, f"{name}-{form}-{activations}-{weights}-{per_channel}.onnx")
    onnx.save(model := onnx.shape_inference.infer_shapes(model), path)
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, per_channel=per_channel)
    elif form != "float":
        settings = {"activations": activations, "weights": weights, "per_channel": per_channel}
        quantize_onnx(model, path, [{"x": samples(8, *shape)}], form=form, **settings)
    return path
