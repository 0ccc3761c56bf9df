"""TensorFlow tensors through the `sb.` functions."""

import numpy as np
import pytest
import tensorflow as tf

import samebits as sb
from samebits.compat import tensorflow as ours
from tests.support import calls
from tests.support.bits import arrays_in, assert_close_sums, assert_same_bits
from tests.support.frameworks import assert_same_as_numpy

X = calls.tensor((50, 3), finite=True)
eager_and_graph = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function], ids=["eager", "graph"]
)


@pytest.mark.parametrize("real", [np.float32, calls.FLOAT_TYPES[3]])
@pytest.mark.parametrize(
    ("dialect", "shape", "axis"), [("pytorch-cuda", (300, 200), None), ("tensorflow", (9, 37), 1)]
)
def test_every_operator_gives_numpys_bits(dialect, shape, axis, real):
    for call in calls.every_operator(dialect, shape, real, "int8", axis):
        assert_same_as_numpy(call, tf.constant, np.asarray, tf.Tensor)


def test_a_graph_with_an_unknown_batch_size():
    @tf.function(input_signature=[tf.TensorSpec((None, 3))])
    def round_trip(x):
        q = sb.quantize(x, sb.Dynamic("int4", 1), "onnxruntime")
        assert q.codes.shape.as_list() == [None, 3]
        return sb.dequantize(q, "onnxruntime"), arrays_in(q)

    expected = sb.quantize(X, sb.Dynamic("int4", 1), "onnxruntime")
    y, parts = round_trip(X)
    for actual, wanted in zip(
        [y, *parts], [sb.dequantize(expected, "onnxruntime"), *arrays_in(expected)], strict=True
    ):
        assert_same_bits(actual, wanted)


def passes(function, *variables):
    with tf.GradientTape() as tape:
        y = function(*variables)
    return y, *tape.gradient(y, variables, tf.constant(X[::-1]), unconnected_gradients="zero")


@eager_and_graph
@pytest.mark.parametrize(
    ("name", "ends", "options"),
    [
        ("fake_quant_with_min_max_args", (), {}),
        ("fake_quant_with_min_max_vars", (-5.0, 7.0), {"num_bits": 4}),
        ("fake_quant_with_min_max_vars_per_channel", ([-5.0, 0, -1], [7.0, 3, 1]), {}),
        ("quantize_and_dequantize_v2", (-5.0, 7.0), {"range_given": True}),
        ("quantize_and_dequantize_v2", (-5.0, 7.0), {}),
    ],
)
def test_gradients_equal_the_frameworks(name, ends, options, wrap):
    variables = [tf.Variable(value) for value in (X, *ends)]
    got = passes(wrap(lambda *inputs: getattr(ours, name)(*inputs, **options)), *variables)
    expected = passes(
        lambda *inputs: getattr(tf.quantization, name)(*inputs, **options), *variables
    )
    assert_same_bits(got[0], expected[0])
    assert_same_bits(got[1], expected[1])
    assert_close_sums(got[2:], expected[2:], np.abs(X).sum())


@eager_and_graph
def test_a_learned_scale(wrap):
    def function(x, scale):
        return sb.fake_quantize(x, sb.Affine(scale, 3), "litert", learnable=True)

    _, dx, d_scale = wrap(lambda *inputs: passes(function, *inputs))(
        tf.Variable(X), tf.Variable(0.07)
    )
    expected = sb.fake_quantize_grad(X[::-1], X, sb.Affine(np.float32(0.07), 3), "litert", True)
    assert_same_bits(dx, expected[0])
    assert_same_bits(d_scale, expected[1])


def test_gradients_without_the_flag_are_an_error():
    with tf.GradientTape(), pytest.raises(ValueError, match="learnable"):
        sb.fake_quantize(tf.constant(X), sb.Affine(tf.Variable(0.1)), "pytorch")


def test_a_result_is_not_reused_while_tensorflow_holds_it():
    x = tf.ones((300, 300))
    kept = tf.reshape(sb.fake_quantize(x, sb.Affine(1.0), "pytorch"), [-1])
    for _ in range(6):
        sb.fake_quantize(x * 5, sb.Affine(1.0), "pytorch")
    assert (kept.numpy() == 1).all()
