"""The layers without weights against each runtime that has them."""

import itertools

import numpy as np
import pytest

import samebits as sb
from tests.runtimes import layers
from tests.support import inputs
from tests.support.bits import assert_same_bits
from tests.support.layers import drawn, fractions, grid

LITERT = ["litert", "litert-optimized", "litert-xnnpack"]
TYPES = dict.fromkeys(LITERT, ("int8", "uint8", "int16"))
TYPES |= {"tflite-micro": ("int8", "int16"), "onnxruntime": ("int8", "uint8")}
CASES = [(dialect, dtype) for dialect, types in TYPES.items() for dtype in types]
everywhere = pytest.mark.parametrize(("dialect", "dtype"), CASES)
RATIOS = [(0.1, 0.1), (0.5, 1), (0.1, 0.2), (0.03, 0.02), (0.02, 0.03), (0.0473, 0.0219), (1, 4)]


def check(name, x, params, dialect, activation=None, clamp=None, **options):
    xs = x if name == "concatenate" else [x]
    grids = () if name in ("max_pool2d", "pad") else (params,)
    ours = getattr(sb, name)(x, *grids, dialect, **options, **{"clamp": clamp} if clamp else {})
    options |= {"activation": activation} if activation else {}
    real = layers.runner(name, xs, ours, dialect, **options)(*(own.codes for own in xs))
    assert_same_bits(ours.codes, real)


def every_code(scale, dtype, offset=0):
    span = sb.Int.of(dtype)
    return sb.Quantized(np.arange(span.min, span.max + 1).astype(dtype), grid(scale, dtype, offset))


@everywhere
@pytest.mark.parametrize("name", ["logistic", "tanh"])
def test_logistic_and_tanh(name, dialect, dtype):
    if dtype == "int16":
        # Some powers of two have kernels of their own, and 32767 is where the multiplier carries.
        powers = [2**-13, 2**-12, 2**-11, 2**-10, 1.0005 * 2**-12, 1.001 * 2**-12, 0.9995 * 2**-11]
        carrying = inputs.neighbours(np.float32([32767 / 12288 / 2**13]))
        scales, params = [*powers, *carrying, 1e-9, 3e-5, 0.00037, 0.004, 0.9], fractions(dtype)
    else:
        # Each of these puts one code within a few float32 steps of a tie.
        ties = (np.arange(128, 255, 5) + 0.5) / 256
        reals = np.log(ties / (1 - ties)) / (2 if name == "tanh" else 1)
        scales = [*inputs.neighbours(np.float32(reals / 37), 1), 1e-4, 0.125, 1, 9]
        params = fractions(dtype) if name == "logistic" else grid(1 / 128, dtype)
    for index, scale in enumerate(scales):
        check(name, every_code(scale, dtype, index % 41 - 20), params, dialect)
    if dtype != "int16" and (dialect, name) in [("onnxruntime", "logistic"), (dialect, "tanh")]:
        check(name, every_code(0.03, dtype, 3), grid(0.0051, dtype, -7), dialect)


@pytest.mark.parametrize(("dialect", "dtype"), [case for case in CASES if "int16" not in case])
def test_hard_swish(dialect, dtype):
    extreme = [
        (0.003, 0.002),
        (0.001, 0.01),
        (3 / 256, 0.01),
        (0.02, 0.0004),
        (0.25, 0.125),
        (9, 5),
    ]
    for index, (scale, new) in enumerate(
        [*RATIOS, *extreme, *np.float32(inputs.scale_triples(30))[:, :2]]
    ):
        x = every_code(scale, dtype, index * 23 % 255 - 128)
        check("hard_swish", x, grid(new, dtype, -5 - index), dialect)


@everywhere
def test_relus(dialect, dtype):
    has_all = dialect != "tflite-micro" and dtype != "int16"
    for low, high in list(layers.RELUS)[: 4 if has_all else 2]:
        for index, (scale, new) in enumerate(
            [*RATIOS, (0.3, 0.4), (0.16, 0.16), (0.7, 2), (2, 0.11)]
        ):
            x, params = every_code(scale, dtype, 3 * index - 9), grid(new, dtype, 1 - 7 * index)
            check("relu", x, params, dialect, low=low, high=high)


@everywhere
def test_softmax(dialect, dtype):
    scales = (2e-5, 0.0003, 0.002, 0.05) if dtype == "int16" else (0.004, 0.0473, 0.1, 0.25, 2, 40)
    shapes = [(3, 1), (1, 12), (3000, 2), (3000, 3), (1000, 10), (300, 37), (8, 5, 300), (9, 500)]
    for scale, shape in itertools.product(scales, shapes):
        check("softmax", drawn(shape, scale, dtype, 5), fractions(dtype), dialect)
    x = drawn((9, 7, 3, 11), scales[2], dtype)
    if dialect == "onnxruntime":
        # A few of these rows tell whether its powers are raised, and by which logarithm.
        rows = np.stack(np.broadcast_arrays(255, *np.ogrid[:256, :256]), axis=-1)
        rows = sb.Quantized((rows + sb.Int.of(dtype).min).astype(dtype), grid(0.05, dtype))
        check("softmax", rows, fractions(dtype), dialect)
        for axis, scale in itertools.product(range(4), (1 / 255, 0.0021)):
            check("softmax", x, grid(scale, dtype, -125), dialect, axis=axis)
        return
    for beta in (0.3, 1.7):
        check("softmax", x, fractions(dtype), dialect, beta=beta)
    if dtype != "int16":
        check("softmax", x, sb.Affine(2**-16, -32768, "int16"), dialect)
    if dtype == "uint8":
        check("softmax", x, sb.Affine(0.003, 9, dtype), dialect)


# (shape as NHWC, size, stride)
WINDOWS = [
    ((2, 9, 11, 19), (2, 2), (2, 2)),
    ((1, 12, 13, 33), (3, 3), (2, 2)),
    ((1, 8, 37, 3), (3, 2), (1, 1)),
    ((2, 7, 41, 1), (2, 5), (3, 2)),
    ((1, 25, 5, 64), (25, 5), (25, 5)),
    ((1, 20, 18, 9), (17, 16), (1, 1)),
]


@everywhere
@pytest.mark.parametrize("name", ["max_pool2d", "average_pool2d"])
def test_pooling(name, dialect, dtype):
    for (shape, size, stride), padding in itertools.product(WINDOWS, ("same", "valid")):
        x, params = drawn(shape, 0.1, dtype, 3), grid(0.1, dtype, 3)
        options = {"size": size, "stride": stride, "padding": padding}
        if dialect == "onnxruntime":
            planes = x._replace(codes=x.codes.transpose(0, 3, 1, 2).copy())
            check(name, planes, params, dialect, **options)
        if (dialect, name) != ("onnxruntime", "max_pool2d"):
            check(name, x, params, dialect, layout="NHWC", **options)
    if dialect != "onnxruntime":
        ends = params.zero_point, params.zero_point + 10
        check(
            name,
            x,
            params,
            dialect,
            "RELU_N1_TO_1",
            (ends[0] - 10, ends[1]),
            layout="NHWC",
            **options,
        )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_pooling_with_the_options_of_onnx(dtype):
    paddings = [((0, 0), (0, 0)), ((1, 1), (1, 1)), ((0, 2), (1, 0))]
    shapes = [(2, 5, 10, 13), (1, 3, 3, 3), (1, 2, 4, 36)]
    choices = itertools.product(shapes, paddings, [(2, 2), (3, 1), (1, 4)], (False, True))
    for index, (shape, padding, stride, ceil_mode) in list(enumerate(choices))[len(dtype) % 5 :: 5]:
        scale, new = RATIOS[index % len(RATIOS)]
        x, params = drawn(shape, scale, dtype, 3), grid(new, dtype, -5)
        options = {"size": (3, 3), "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        for includes in (False, True):
            check("average_pool2d", x, params, "onnxruntime", count_include_pad=includes, **options)
        check("max_pool2d", x, None, "onnxruntime", dilation=(1, 1 + (shape[3] > 4)), **options)


@everywhere
def test_mean(dialect, dtype):
    shapes = [(9, 2, 2, 35), (4, 7, 7, 48), (50, 1, 3, 7), (2, 20, 19, 17), (40, 1, 1, 21)]
    for index, (shape, (scale, new)) in enumerate(itertools.product(shapes, RATIOS)):
        x, params = drawn(shape, scale, dtype, index % 9 - 3), grid(new, dtype, 1 - index % 4)
        check("mean", x, params, dialect, axis=(1, 2), keepdims=True)
        if dialect == "onnxruntime":
            check("mean", x, params, dialect, axis=(2, 3), keepdims=True)
        else:
            axis = [(1, 2), (3,), (0, 2), (-3, -2), (2, 1), (0, 1, 2, 3)][index % 6]
            check("mean", x, params, dialect, axis=axis, keepdims=index % 4 > 1)


@everywhere
def test_concatenate(dialect, dtype):
    rescales = dtype == "uint8" or dialect == "onnxruntime"
    for index, (scale, new) in enumerate(RATIOS):
        axis, params = index % 4 - 1, grid(new, dtype, 3)
        shapes = [[length if i == axis % 3 else 13 for i in range(3)] for length in (40, 1, 7)]
        xs = [drawn(shape, new, dtype, 3) for shape in shapes]
        xs[0] = drawn(shapes[0], scale, dtype, -index) if rescales else xs[0]
        check("concatenate", xs, params, dialect, axis=axis)


@everywhere
@pytest.mark.parametrize("value", [None, 7])
def test_pad(value, dialect, dtype):
    for widths in (
        [(0, 0), (1, 1), (0, 1), (0, 0)],
        [(1, 0), (0, 2), (3, 1), (2, 70)],
        [(2, 3)] * 2,
    ):
        x = drawn((2, 5, 9, 3)[: len(widths)], 0.1, dtype, -3)
        check("pad", x, None, dialect, widths=widths, value=value)
