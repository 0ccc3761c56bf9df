"""`linear` and `conv2d` against each runtime, with accumulators on ties."""

from itertools import product

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import samebits as sb
from tests.conformance.test_recordings import recorded
from tests.runtimes import litert
from tests.runtimes.contractions import in_runtime, litert_node, saturates
from tests.support.bits import assert_same_bits
from tests.support.contractions import Case, Shapes, case

LINEAR = [Shapes((5, 37), (203, 37)), Shapes((1, 64), (131, 64))]
CONVOLUTIONS = [
    Shapes((2, 5, 6, 7), (67, 3, 3, 7), padding="same"),
    Shapes((1, 9, 9, 3), (64, 3, 3, 3), (2, 2), "same"),
    Shapes((1, 5, 6, 16), (131, 1, 1, 16)),
    Shapes((1, 9, 9, 1), (35, 3, 2, 1), dilation=(2, 3)),
    Shapes((1, 5, 6, 9), (69, 3, 3, 3), padding="same"),
    Shapes((1, 5, 5, 16), (72, 3, 3, 8), padding="same"),
]
DEPTHWISE = [
    Shapes((1, 5, 6, 131), (131, 3, 3, 1), padding="same"),
    Shapes((1, 7, 7, 64), (64, 5, 5, 1), (2, 2), "same"),
    Shapes((1, 9, 9, 7), (7, 2, 3, 1), dilation=(2, 2)),
    Shapes((1, 5, 6, 35), (105, 3, 3, 1), padding="same"),
]
SHAPES = LINEAR + CONVOLUTIONS + DEPTHWISE
LITERT = [*litert.RESOLVERS, "tflite-micro"]
SATURATING = ["onnxruntime-avx2", "pytorch", "pytorch-onednn"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def check(dialect, layer):
    if dialect in SATURATING and not saturates(dialect):
        # With such weights no pair can saturate. The recording covers the others.
        layer = layer._replace(w=layer.w._replace(codes=layer.w.codes // 2))
    assert_same_bits(layer.run(dialect), in_runtime(layer, dialect))


def check_all(dialect, *types, shapes=SHAPES, **settings):
    for (index, own), seed in product(enumerate(shapes), range(4)):
        check(dialect, case(own, dialect, *types, 4 * index + seed, **settings))


@pytest.mark.parametrize("dialect", LITERT)
@pytest.mark.parametrize("per_channel", [True, False])
def test_litert_int8(dialect, per_channel):
    check_all(dialect, "int8", "int8", per_channel=per_channel)


@pytest.mark.parametrize("dialect", litert.RESOLVERS)
def test_litert_uint8(dialect):
    check_all(dialect, "uint8", "uint8", per_channel=False)


@pytest.mark.parametrize("dialect", LITERT)
def test_litert_16x8(dialect):
    check_all(dialect, "int16", "int8", bias="int64")
    check_all(dialect, "int16", "int8", bias="int32", shapes=LINEAR + CONVOLUTIONS)
    check(dialect, case(Shapes((99, 8), (67, 8)), dialect, "int16", seed=3, bias=None))


@pytest.mark.parametrize("dialect", LITERT)
def test_litert_16x8_past_int32(dialect):
    layer = case(Shapes((1, 3, 3, 200), (9, 3, 3, 200)), dialect, "int16", bias="int64")
    layer.x.codes[...], layer.w.codes[:5] = 32767, 127
    check(dialect, layer._replace(params=sb.Affine(8 * layer.params.scale * 1e3, 0, "int16")))


@pytest.mark.parametrize("dialect", LITERT)
def test_litert_linear_with_a_zero_point_for_signed_weights(dialect):
    check_all(dialect, "int8", "int8", w_zero=3, per_channel=False, shapes=LINEAR)


@pytest.mark.parametrize("dialect", ["litert", "litert-optimized"])
def test_litert_depthwise_with_every_tail(dialect):
    for channels in range(2, 18):
        shapes = Shapes((1, 6, 6, channels), (channels, 1, 2, 1))
        layer = case(shapes, dialect, seed=1, bias=None)
        w = layer.w._replace(params=sb.Affine(0.25 * layer.params.scale / layer.x.params.scale))
        check(dialect, layer._replace(w=w, bias=np.full(channels, -2, np.int32)))


@pytest.mark.parametrize("dialect", LITERT)
def test_litert_fused_activation(dialect):
    for shapes, seed in product([LINEAR[0], CONVOLUTIONS[0], DEPTHWISE[0]], range(4)):
        layer = case(shapes, dialect, seed=seed)
        name, tensors, options = litert_node(layer)
        options.fusedActivationFunction = schema.ActivationFunctionType.RELU
        real = litert.run(dialect, name, *tensors, options=options)
        assert_same_bits(layer.run(dialect, (layer.params.zero_point, 127)), real)


@pytest.mark.parametrize("dialect", [*LITERT, "onnxruntime", "onnxruntime-avx2"])
def test_accumulators_wrap(dialect):
    """As with the bias that a quantizer gives a dead channel."""
    for shapes in (LINEAR[0], CONVOLUTIONS[0], DEPTHWISE[0]):
        layer = case(shapes, dialect, "uint8" if "onnx" in dialect else "int8")
        w = layer.w._replace(params=sb.Affine(3e-8 * layer.params.scale / layer.x.params.scale))
        bias = np.resize(np.int32([2**31 - 99, 99 - 2**31]), shapes.w[0])
        check(dialect, layer._replace(w=w, bias=bias))


def test_the_accumulator_585():
    """tensorflow#103028"""
    x = sb.Quantized(np.int8([[45]]), sb.Affine(0.052961245))
    w = sb.Quantized(np.int8([[13]]), sb.Affine(0.024093779))
    layer = Case(Shapes((1, 1), (1, 1)), x, w, None, sb.Affine(0.11484328))
    for dialect, code in (("litert-xnnpack", 6), ("litert", 7)):
        assert layer.run(dialect) == in_runtime(layer, dialect) == code


@pytest.mark.parametrize("dialect", ["onnxruntime", "onnxruntime-avx2"])
@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")])
def test_onnxruntime(dialect, types):
    check_all(dialect, *types)


@pytest.mark.parametrize("dialect", ["onnxruntime", "onnxruntime-avx2"])
def test_onnxruntime_with_a_zero_point_for_signed_weights(dialect):
    check_all(dialect, "uint8", "int8", w_zero=3, per_channel=False, bias=None)


@pytest.mark.parametrize("dialect", ["onnxruntime", "onnxruntime-avx2"])
@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8")])
def test_onnxruntime_accumulators(dialect, types):
    for shapes in SHAPES:
        layer = case(shapes, dialect, *types, per_channel=False, bias=None)
        check(dialect, layer._replace(params=None))


def test_onnxruntime_with_signed_scales():
    layer = case(CONVOLUTIONS[0], "onnxruntime")
    scales = layer.w.params.scale * np.resize(np.float32([1, -1, 0]), 67)
    check("onnxruntime", layer._replace(w=layer.w._replace(params=sb.Affine(scales, axis=0))))


@pytest.mark.parametrize("dialect", ["pytorch", "pytorch-qnnpack", "pytorch-onednn"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_pytorch(dialect, per_channel):
    check_all(dialect, "uint8", "int8", per_channel=per_channel)


@pytest.mark.parametrize("dialect", ["pytorch", "pytorch-qnnpack"])
def test_pytorch_with_a_zero_point_for_the_weights(dialect):
    check_all(dialect, "uint8", "int8", w_zero=3, shapes=SHAPES[::2])


def saturating_cases():
    shapes = [
        Shapes((3, 9), (11, 9)),
        Shapes((1, 5, 5, 3), (11, 3, 3, 3), (2, 2), "same"),
        Shapes((1, 3, 3, 8), (8, 3, 3, 4), padding="same"),
        Shapes((1, 3, 3, 16), (16, 3, 3, 1), padding="same"),
        Shapes((1, 3, 3, 3), (6, 3, 3, 1), padding="same"),
    ]
    for own, dialect in product(shapes, SATURATING):
        yield dialect, case(own, dialect, "uint8")
    for own, types in product(shapes, [("uint8", "int8"), ("int8", "uint8")]):
        layer = case(own, "onnxruntime", *types, per_channel=False)
        yield "onnxruntime-avx2", layer._replace(bias=0 * layer.bias, params=None)


def test_saturation_as_recorded():
    for (dialect, layer), arrays in zip(
        saturating_cases(), recorded("saturating-avx2"), strict=True
    ):
        assert_same_bits(layer.with_arrays(vars(arrays)).run(dialect), arrays.y)
