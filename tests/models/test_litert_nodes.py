"""Nodes whose bits depend on an element's position, on their options, or on the delegate."""

import numpy as np
import pytest

import samebits as sb
from samebits.analysis.audit.child import RESOLVERS
from tests.models import real
from tests.models.by_hand import feed_of, one_node, options, packed, tflite, unpacked
from tests.runtimes.litert import Tensor

RNG = np.random.default_rng(0)
WITH_TAILS = ["litert-optimized", "litert-xnnpack"]


def codes(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def constant(values, dtype=np.int32):
    return Tensor(np.array(values, dtype), constant=True)


@pytest.fixture
def check(tmp_path):
    """Gives the result in each dialect."""

    def run(kind, *tensors, dialects=RESOLVERS, settings=None):
        path = one_node(tmp_path / "m.tflite", kind, *tensors, settings=settings)
        feed = feed_of(*tensors[:-1])
        return [np.ravel(*real.check(path, feed, dialect).values()) for dialect in dialects]

    return run


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(("value", "scale"), [(2.5, 1.0), (0.35, 0.1), (2.35, 0.1)])
def test_the_tails_of_quantize_and_dequantize(value, scale, dtype, check):
    for length in range(1, 18, 1 if dtype == "int8" else 7):
        x = Tensor(np.full((1, length), value, np.float32))
        check("QUANTIZE", x, Tensor(x.like.astype(dtype), scale), dialects=WITH_TAILS)
        check(
            "DEQUANTIZE",
            Tensor(codes(dtype, 1, length), 0.37, 5 * (dtype != "int16")),
            x,
            dialects=WITH_TAILS,
        )


@pytest.mark.parametrize(
    ("source", "target", "ratio"),
    [
        ("int8", "int8", 0.25),
        ("int8", "uint8", 0.25),
        ("uint8", "uint8", 0.25),
        ("int8", "int8", 0.002),
    ],
)
def test_the_tail_of_requantize(source, target, ratio, check):
    zero_point, code = (127, 127 - 250) if ratio < 0.01 else (9, 7)
    for length in (1, 15, 16, 17, 31):
        x = np.full(length, code, source)
        tensors = Tensor(x, ratio, zero_point), Tensor(x.astype(target), 1.0, 3)
        (y, _) = check("QUANTIZE", *tensors, dialects=WITH_TAILS)
        assert len(set(y)) == 1 + (length > 16)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(15,), (15,)],
        [(3, 21), (3, 21)],
        [(5, 3, 9), (3, 9)],
        [(2, 1, 25), (2, 7, 25)],
        [(6, 1), (6, 13)],
        [(4, 3, 7), (1,)],
        [(3, 1, 1), (1, 5, 7)],
        [(2, 1, 2, 1, 19), (1, 3, 1, 3, 19)],
    ],
    ids=str,
)
def test_the_tails_of_add(shapes, dtype, check):
    """On this pair the vector code and the scalar code differ. XNNPACK declines the second grid."""
    zero = 100 * (dtype == "uint8")
    for pair, scales in (
        ((5, -2), (0.1, 0.7, 0.2)),
        ((5, 0), (0.1, 1e-5, 0.2)),
        ((-2, 5), (0.7, 0.1, 0.2)),
    ):
        arrays = [
            np.full(shape, code + zero, dtype) for shape, code in zip(shapes, pair, strict=True)
        ]
        tensors = (
            Tensor(*own, zero) for own in zip([*arrays, np.add(*arrays)], scales, strict=True)
        )
        check("ADD", *tensors, dialects=WITH_TAILS, settings=options("Add"))


def test_a_tail_follows_the_order_of_the_axes_after_a_transpose(tmp_path):
    x = np.full((3, 7), 2.5, np.float32)
    tensors = [Tensor(x), constant([1, 0]), Tensor(x.T), Tensor(np.int8(x.T), 1.0)]
    nodes = ("TRANSPOSE", [0, 1], 2, None), ("QUANTIZE", [2], 3, None)
    got = real.check(tflite(tmp_path / "m.tflite", tensors, *nodes), {"t1": x}, "litert-optimized")
    assert got["t4"].ravel().tolist() == [2] * 16 + [3] * 5


@pytest.mark.parametrize(
    ("activation", "scale"), [(3, 6 / 22.5), (3, 4.0), (2, 0.4), (2, 2.0), (1, 0.3)]
)
@pytest.mark.parametrize("zero_point", [-3, 4])
def test_a_fused_limit_on_a_tie(activation, scale, zero_point, check):
    a = Tensor(np.int8(np.arange(-128, 128)), 0.5)
    settings = options("Add", fusedActivationFunction=activation)
    check("ADD", a, a, Tensor(a.like, scale, zero_point), settings=settings)
    x = Tensor(a.like.reshape(1, 16, 16, 1), scale, zero_point)
    window = {"strideW": 1, "strideH": 1, "filterWidth": 2, "filterHeight": 1}
    for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        check(kind, x, x, settings=options("Pool2D", fusedActivationFunction=activation, **window))


@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize(
    "case",
    [
        "uint8",
        "uint8 with an axis",
        "computed weights",
        "computed bias",
        "no bias",
        "int4",
        "int4 by channel",
    ],
)
def test_layers_that_the_delegate_may_decline(kind, case, tmp_path):
    dtype, zero = ("uint8", 120) if "uint8" in case else ("int8", 0)
    shape = {
        "CONV_2D": (10, 1, 1, 10),
        "DEPTHWISE_CONV_2D": (1, 1, 1, 10),
        "FULLY_CONNECTED": (10, 10),
    }[kind]
    w = np.array(RNG.integers(-3, 4, shape) + zero, dtype)
    axis = 3 * (kind == "DEPTHWISE_CONV_2D" and case != "uint8")
    x = Tensor(np.array(RNG.integers(-20, 20, (1, 5, 4, 10)) + zero, dtype), 0.5, zero)
    scale = np.full(10, 0.5) if "channel" in case else 0.5
    tensors = [
        x,
        Tensor(w, scale, zero, axis, constant=case != "computed weights"),
        Tensor(np.int32(np.arange(10)), scale / 2, constant=case != "computed bias"),
        x._replace(scale=1.0),
    ]
    settings = options("FullyConnected", keepNumDims=True)
    if kind != "FULLY_CONNECTED":
        name = "Conv2D" if kind == "CONV_2D" else "DepthwiseConv2D"
        settings = options(name, strideW=1, strideH=1, depthMultiplier=1)
    if case == "no bias":
        tensors[2] = tensors[2]._replace(like=np.zeros(10, np.int32))
    inputs = [0, 1, -1 if case == "no bias" and kind == "FULLY_CONNECTED" else 2]
    path = tflite(tmp_path / "m.tflite", tensors, (kind, inputs, 3, settings))
    if "int4" in case:
        model = unpacked(path.read_bytes())
        model.subgraphs[0].tensors[1].type, model.buffers[2].data = 17, sb.pack(w, 4)
        path.write_bytes(packed(model))
    for dialect in RESOLVERS:
        real.check(path, feed_of(*tensors[:-1]), dialect)


@pytest.mark.parametrize("bias_type", [0, 2, 4], ids=["unset", "int32", "int64"])
def test_the_type_of_an_absent_bias_picks_the_16x8_kernel(bias_type, check):
    x, y = Tensor(codes("int16", 100, 15), 3e-5), Tensor(codes("int16", 100, 6), 1.1e-6)
    w = Tensor(codes("int8", 6, 15) // 40, RNG.uniform(0.003, 0.005, 6), constant=True)
    settings = options("FullyConnected", quantizedBiasType=bias_type)
    check("FULLY_CONNECTED", x, w, y, dialects=real.LITERT, settings=settings)


X = Tensor(codes("int8", 2, 4, 6), 0.1, 3)


@pytest.mark.parametrize(
    ("key", "rows", "masks"),
    [
        (np.s_[1:, ::-2, -5:5:3], [(1, 0, -5), (0, 0, 5), (1, -2, 3)], (2, 3, 0, 0, 0)),
        (np.s_[-1, 1:3], [(-1, 1), (0, 3), (1, 1)], (0, 0, 0, 0, 1)),
        (np.s_[..., None, 2], [(0, 0, 2), (0, 0, 3), (1, 1, 1)], (0, 0, 1, 2, 4)),
        (np.s_[None, :1, ..., 1:99], [(0, 0, 0, 1), (0, 1, 0, 99), (1, 1, 1, 1)], (0, 0, 4, 1, 0)),
    ],
)
def test_a_strided_slice(key, rows, masks, check):
    names = ("beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask")
    settings = options("StridedSlice", **dict(zip(names, masks, strict=True)))
    result = X._replace(like=X.like[key])
    (y,) = check(
        "STRIDED_SLICE", X, *map(constant, rows), result, dialects=["litert"], settings=settings
    )
    assert y.tolist() == result.like.ravel().tolist()


@pytest.mark.parametrize(
    ("kind", "others", "shape", "settings"),
    [
        ("SLICE", [constant([0, 1, 2]), constant([-1, 2, 3])], (2, 2, 3), None),
        ("REDUCE_MAX", [constant([-2, 0])], (6,), options("Reducer")),
        ("TILE", [constant([2, 1, 3])], (4, 4, 18), None),
        ("RESHAPE", [], (8, 6), options("Reshape", newShape=[-1, 6])),
        ("GATHER", [constant([[3, 0]])], (2, 1, 2, 6), options("Gather", axis=1)),
        ("PACK", [X], (2, 4, 2, 6), options("Pack", valuesCount=2, axis=-2)),
        ("PAD", [constant([(1, 0), (0, 0), (2, 1)])], (3, 4, 9), None),
        (
            "PADV2",
            [constant([(0, 1)] * 3), Tensor(np.int8([9]), 0.1, 3, constant=True)],
            (3, 5, 7),
            None,
        ),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_moves(kind, others, shape, settings, check):
    check(kind, X, *others, X._replace(like=np.zeros(shape, np.int8)), settings=settings)


@pytest.mark.parametrize(
    ("space", "block", "ends", "batches"),
    [
        ((2, 5, 7, 3), [2, 3], [(1, 0), (2, 3)], (12, 3, 4, 3)),
        ((2, 7, 3), [4], [(4, 1)], (8, 3, 3)),
    ],
)
def test_the_moves_around_a_dilated_convolution(space, block, ends, batches, check, tmp_path):
    x, y = (X._replace(like=codes("int8", *shape)) for shape in (space, batches))
    check("SPACE_TO_BATCH_ND", x, constant(block), constant(ends), y, dialects=real.LITERT)
    report = sb.compare_model(tmp_path / "m.tflite", ["litert", "tflite-micro"])
    assert "pads it with the code 0" in report.differences["tflite-micro"].first.reason
    model = unpacked((path := tmp_path / "m.tflite").read_bytes())
    model.subgraphs[0].tensors[3].shapeSignature = [-1, *batches[1:]]
    path.write_bytes(packed(model))
    with pytest.raises(ValueError, match="batch size is open"):
        sb.load_model(path).run(x.like, "tflite-micro")
    check("BATCH_TO_SPACE_ND", y, constant(block), constant(ends), x, dialects=real.LITERT)


@pytest.mark.parametrize(
    ("kind", "block", "ends", "cause"),
    [
        ("SPACE_TO_BATCH_ND", [0], [(0, 0)], "no blocks of"),
        ("SPACE_TO_BATCH_ND", [3], [(0, 0)], "cannot become"),
        ("BATCH_TO_SPACE_ND", [3], [(0, 0)], "cannot become"),
        ("BATCH_TO_SPACE_ND", [2], [(-1, 0)], "cannot be cropped"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(kind, block, ends, cause, tmp_path):
    path = one_node(tmp_path / "m.tflite", kind, X, constant(block), constant(ends), X)
    with pytest.raises(ValueError, match=cause):
        sb.load_model(path).run(X.like, "litert")


@pytest.mark.parametrize("centred", [False, True])
def test_a_resize_by_whole_factors(centred, check):
    x, y = (X._replace(like=codes("int8", 2, *sides, 3)) for sides in [(5, 7), (15, 14)])
    settings = options("ResizeNearestNeighbor", halfPixelCenters=centred)
    check("RESIZE_NEAREST_NEIGHBOR", x, constant([15, 14]), y, settings=settings)


def test_a_resize_that_float32_steps_through_unevenly_is_refused(tmp_path):
    x, y = (X._replace(like=codes("int8", 1, 1, width, 1)) for width in (2, 82))
    path = one_node(tmp_path / "m.tflite", "RESIZE_NEAREST_NEIGHBOR", x, constant([1, 82]), y)
    with pytest.raises(ValueError, match="rounding matters"):
        sb.load_model(path).run(x.like, "litert")


@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL", "DIV"])
@pytest.mark.parametrize("activation", [0, 3])
def test_arithmetic_on_floats(kind, activation, check):
    values = np.float32(
        [0, -0.0, 1e-40, -3e-39, 1e-20, 0.1, -0.7, 5.9, 3e38, np.inf, -np.inf, np.nan]
    )
    a, b = map(Tensor, np.meshgrid(values, values))
    check(kind, a, b, a, settings=options(kind.title(), fusedActivationFunction=activation))


def test_an_int16_add_that_would_take_another_route_is_refused(tmp_path):
    a = Tensor(np.int16([-1, 1, 3]), 1.0)
    tensors = a._replace(scale=0.5), a, a
    path = one_node(tmp_path / "m.tflite", "ADD", *tensors, settings=options("Add"))
    real.check(path, {"t1": a.like, "t2": -np.sign(a.like)}, "litert")
    one_node(path, "ADD", *tensors, settings=options("Add", potScaleInt16=False))
    with pytest.raises(ValueError, match="ADD 't3': its scales are powers of two"):
        sb.load_model(path)
