"""QDQ groups, what ONNX Runtime makes of them, and the nodes around them."""

import inspect

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import samebits as sb
from samebits.models.model import RuntimeDiffersWarning
from samebits.models.onnx import operators
from tests.models import networks, real
from tests.models.by_hand import dq, grids, node, onnx_model, q, save_onnx

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 6, 5), np.float32)
BIAS = RNG.standard_normal(5, np.float32)
NUMBERS = {
    "rows": [2, -1],
    "pads": [0, 0, 1, 2, 0, 0, 0, 1],
    "last": [-1],
    "first": [1],
    "far": [-99],
    "times": [2, 1, 3, 2],
}


def constants(dtype):
    low = np.iinfo(dtype).min
    return {
        **grids(dtype, x=(0.02, low + 131), y=(0.06, low + 100), r=(0.02, low), u=(1 / 256, low)),
        **grids("int8", w=(0.01, 0), c=([0.01, 0.02, 0.013, 0.007, 0.01], [0] * 5)),
        **grids("int32", b=(0.02 * 0.01, 0), o=(0.001, 0)),
        **{name: np.int64(own) for name, own in NUMBERS.items()},
        "w": np.int8(RNG.integers(-127, 128, (5, 3, 3, 3))),
        "m": np.int8(RNG.integers(-127, 128, (5, 5))),
        "n": np.int8(RNG.integers(-127, 128, (90, 5))),
        "fw": RNG.standard_normal((5, 3, 3, 3), np.float32) / 3,
        "fb": BIAS,
        "ib": np.int32(BIAS * 1000),
        "factors": np.float32([1, 1, 3, 2]),
        "low": np.float32(0),
        "high": np.float32(6),
    }


def conv(inputs="x1 w1", output="t"):
    return [dq("w", "w", "w1"), node("Conv", inputs, output)]


def pair(x, grid, y):
    return [q(x, grid, f"{y} codes".replace(" ", "_")), dq(f"{y}_codes", grid, y)]


END, END_AT_ZERO = pair("t", "y", "y"), pair("t", "r", "y")
MATRIX, FLAT = (
    dq("m", "c", "m1"),
    [node("Flatten", "x1", "f"), *pair("f", "x", "f1"), dq("n", "w", "n1")],
)
# The nodes between x1, which is quantized, and y; and a word of the note, if there is to be one.
GROUPS = {
    "float bias": ([*conv("x1 w1 fb"), *END], ""),
    "integer bias": ([dq("ib", "b", "b1"), *conv("x1 w1 b1"), *END], ""),
    "bias on another scale": ([dq("ib", "o", "b1"), *conv("x1 w1 b1"), *END], "bias"),
    "float weights": (
        [q("fw", "c", "wq", axis=0), dq("wq", "c", "w1", axis=0), conv()[1], *END],
        "",
    ),
    "implied relu": ([*conv(output="c"), node("Relu", "c", "t"), *END_AT_ZERO], ""),
    "implied clip": ([*conv(output="c"), node("Clip", "c low high", "t"), *END_AT_ZERO], ""),
    "relu": ([*conv(output="c"), node("Relu", "c", "t"), *END], "clamp"),
    "moves after": (
        [
            *conv(output="c"),
            node("Relu", "c", "r"),
            node("MaxPool", "r", "p", kernel_shape=[2, 2]),
            node("Reshape", "p rows", "t"),
            *END_AT_ZERO,
        ],
        "",
    ),
    "flatten after": ([*conv(output="c"), node("Flatten", "c", "t"), *END], "Flatten"),
    "moves before": ([node("Transpose", "x1", "s", perm=[0, 1, 3, 2]), *conv("s w1"), *END], ""),
    "pad before": ([node("Pad", "x1 pads", "s"), *conv("s w1"), *END], ""),
    "flatten before": ([FLAT[0], FLAT[-1], node("Gemm", "f n1", "t"), *END], "Flatten"),
    "matmul to floats": ([MATRIX, node("MatMul", "x1 m1", "y")], ""),
    "matmul and bias": ([MATRIX, node("MatMul", "x1 m1", "p"), node("Add", "p fb", "t"), *END], ""),
    "transposed weights": (
        [
            dq("m", "c", "m0", axis=0),
            node("Transpose", "m0", "m1", perm=[1, 0]),
            node("MatMul", "x1 m1", "t"),
            *END,
        ],
        "",
    ),
    "gemm with alpha": ([*FLAT, node("Gemm", "f1 n1", "t", alpha=0.3), *END], ""),
    "gemm with beta": (
        [*FLAT, dq("ib", "b", "b1"), node("Gemm", "f1 n1 b1", "t", beta=0.5), *END],
        "bias",
    ),
    "gemm to floats": ([*FLAT, dq("ib", "b", "b1"), node("Gemm", "f1 n1 b1", "y")], ""),
    "float gemm": ([*FLAT, node("Gemm", "f1 n1 fb", "y")], "float bias"),
    "add": ([*pair("x", "y", "x2"), node("Add", "x1 x2", "t"), *END_AT_ZERO], ""),
    "mean": ([node("ReduceMean", "x1 last", "t"), *END], "no integer ReduceMean"),
    "pool": (
        [
            node(
                "AveragePool",
                "x1",
                "t",
                kernel_shape=[3, 2],
                strides=[2, 2],
                pads=[1, 0, 1, 0],
                ceil_mode=1,
            ),
            *END,
        ],
        "",
    ),
    "softmax": ([node("Softmax", "x1", "t", axis=1), *pair("t", "u", "y")], ""),
    "tanh": ([node("Tanh", "x1", "t"), *END], ""),
    "hard swish": ([node("HardSwish", "x1", "t"), *END], ""),
    "hard sigmoid": ([node("HardSigmoid", "x1", "y", alpha=1 / 3)], ""),
    "subtract": ([*pair("x", "y", "x2"), node("Sub", "x1 x2", "t"), *END_AT_ZERO], ""),
    "slice": ([node("Slice", "x1 last far first last", "t"), *END], ""),
    "resize": ([node("Resize", "x1 _ factors", "t"), *END], ""),
    "resize as exported": (
        [
            node(
                "Resize",
                "x1 _ factors",
                "t",
                coordinate_transformation_mode="asymmetric",
                nearest_mode="floor",
                exclude_outside=0,
            ),
            *END,
        ],
        "",
    ),
    "tile": ([node("Tile", "x1 times", "t"), *END], ""),
    "measured": ([node("DynamicQuantizeMatMul", "x1 m sc zc fb", "y")], ""),
    "max pool": ([node("GlobalMaxPool", "x1", "t"), *END], ""),
    "two pairs": (pair("x1", "y", "y"), "merges"),
}
FLOAT_LAYERS = {
    "Conv",
    "FusedConv",
    "Gemm",
    "FusedGemm",
    "MatMul",
    "Add",
    "ReduceMean",
    "AveragePool",
}


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, f"{path}.optimised.onnx"
    onnxruntime.InferenceSession(path, options)
    return [own.op_type for own in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("name", GROUPS)
def test_a_group_has_the_runtimes_bits_or_a_note(name, dtype, tmp_path):
    nodes, word = GROUPS[name]
    path = save_onnx(
        tmp_path / "m.onnx", [*pair("x", "x", "x1"), *nodes], {"x": X}, constants(dtype), opset=19
    )
    model, made = sb.load_model(path), optimised(path)
    assert (not FLOAT_LAYERS.isdisjoint(made)) == (word not in ("", "merges"))
    if not word:
        assert not model.notes
        real.check(model, {"x": X}, real.onnxruntime_here())
        return
    with pytest.warns(RuntimeDiffersWarning, match=word):
        y = model.run(X, "onnxruntime")["y"]
    unfused = real.child.onnxruntime(str(path), False, ["y"])({"x": X})["y"]
    assert (
        abs(y - unfused).max() <= 0.06 * 1.001
    )  # One step: the runtime's floats are not integers.


def test_the_notes_name_what_the_quantizers_defaults_leave_in_float():
    model = sb.load_model(path := networks.onnx("residual", "QDQ", "int8", "int8", False))
    kinds = [own.kind.split(",")[0] for own in model.graph.nodes if own.note]
    left = [kind for kind in optimised(path) if kind in {*FLOAT_LAYERS, "Mul", "Sigmoid", "Concat"}]
    assert sorted(kinds) == sorted(left) != []
    feed = {"x": networks.samples(5, 3, 11, 13)}
    real.check(model, feed, "onnxruntime", {"session.qdqisint8allowed": "1"})


@pytest.mark.parametrize("dialect", ["onnxruntime", "onnxruntime-opset23"])
@pytest.mark.parametrize(
    ("opset", "real_type", "scale_type", "precision"),
    [
        (21, "f2", "f2", 0),
        (23, "f2", "f2", 0),
        (23, "f2", "f2", 1),
        (23, "f4", "f2", 0),
        (23, "f4", "f4", 10),
    ],
)
def test_the_opset_and_the_precision_decide_a_division(
    opset, real_type, scale_type, precision, dialect, tmp_path
):
    feed = {"x": (RNG.standard_normal(999) * 300).astype(real_type)}
    nodes = [q("x", "x", "y", **({"precision": precision} if precision else {}))]
    path = save_onnx(
        tmp_path / "m.onnx", nodes, feed, grids("int16", scale_type, x=(0.3, 5)), "y", opset
    )
    real.check(path, feed, dialect)


@pytest.mark.parametrize(("dtype", "real_type"), [("uint8", "f2"), ("int16", "f4")])
def test_an_add_that_has_no_integer_form_runs_in_floats(dtype, real_type, tmp_path):
    feed = dict(zip("ab", np.array(np.meshgrid(range(256), range(256)), dtype), strict=True))
    nodes = [dq("a", "a", "a1"), dq("b", "b", "b1"), node("Add", "a1 b1", "t"), q("t", "y", "y")]
    stored = grids(dtype, real_type, a=(0.04, 128), b=(0.12, 128), y=(0.16, 128))
    real.check(save_onnx(tmp_path / "m.onnx", nodes, feed, stored), feed, "onnxruntime")


def test_blocks_of_int4_and_a_grid_that_is_an_input(tmp_path):
    feed = {"x": X, "sx": np.array(0.02, np.float32), "zx": np.array(7, np.uint8)}
    stored = {
        "w": RNG.integers(-8, 8, (6, 5)).astype(ml_dtypes.int4),
        "s": RNG.random((3, 5), np.float32),
    }
    nodes = [
        *pair("x", "x", "x1"),
        node("DequantizeLinear", "w s", "w1", axis=0, block_size=2),
        node("Mul", "x1 w1", "y"),
    ]
    real.check(save_onnx(tmp_path / "m.onnx", nodes, feed, stored), feed, "onnxruntime")


def test_preprocessing_and_shape_arithmetic_in_any_order(tmp_path):
    feed = {"x": np.uint8(RNG.integers(0, 256, (4, 6, 5, 3)))}
    nodes = [
        node("Cast", "x", "floats", to=1),
        node("Sub", "floats mean", "centred"),
        node("Div", "centred spread", "scaled"),
        node("Clip", "scaled _ one", "clipped"),
        node("Relu", "clipped", "raised"),
        node("Shape", "x", "sides", start=1, end=3),
        node("ReduceProd", "sides", "area"),
        node("Constant", "", "two", value_ints=[2]),
        node("Div", "area two", "half"),
        node("Concat", "last half three", "shape", axis=0),
        node("Reshape", "raised shape", "lines"),
        node("ConstantOfShape", "three", "zeros"),
        node("Add", "lines zeros", "sum"),
        node("Expand", "sum twice", "both"),
        node("Pad", "both pads one", "padded"),
        q("padded", "x", "y"),
    ]
    stored = constants("int8") | {"three": np.int64([3]), "twice": np.int64([2, 1, 1, 1])}
    stored |= {
        "mean": np.float32([124, 116, 104]),
        "spread": np.float32(58.4),
        "one": np.float32(1),
    }
    path = save_onnx(tmp_path / "m.onnx", nodes[::-1], feed, stored, any_batch=True)
    real.check(path, feed, "onnxruntime")


@pytest.mark.parametrize("shape", [(5,), (3, 5, 4), (2, 1, 5, 4)])
def test_matmul_broadcasts(shape, tmp_path):
    feed = {
        "a": np.uint8(RNG.integers(0, 256, X.shape)),
        "b": np.uint8(RNG.integers(0, 256, shape)),
    }
    nodes = [node("MatMulInteger", "a b zx zy", "y")]
    real.check(save_onnx(tmp_path / "m.onnx", nodes, feed, constants("uint8")), feed, "onnxruntime")


def test_every_attribute_is_taken_as_the_runtime_writes_out_the_defaults():
    rules = operators.ON_CODES | operators.MOVES | operators.ON_NUMBERS
    for op in rules.keys() - {"Gemm", "Cast"}:  # The reader sees to theirs.
        attributes = dict.fromkeys(onnx.defs.get_schema(op).attributes)
        inspect.signature(rules[op].lower).bind_partial(**attributes)


def test_an_unknown_attribute_is_refused_with_its_node(tmp_path):
    nodes = [node("Flatten", "x", "y", name="flat", sideways=1)]
    with pytest.raises(ValueError, match="Flatten 'flat': its inputs or attributes"):
        sb.load_model(save_onnx(tmp_path / "m.onnx", nodes, {"x": X}, {}))


def test_softmax_before_opset_13_takes_whole_rows(tmp_path):
    nodes = [*pair("x", "x", "x1"), node("Softmax", "x1", "t"), *pair("t", "u", "y")]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": X}, constants("uint8"), opset=12)
    real.check(path, {"x": X}, "onnxruntime")


def test_a_local_functions_attributes_and_their_defaults(tmp_path):
    body = [node("Transpose", "a", "b")]
    body[0].attribute.add(name="perm", ref_attr_name="order", type=onnx.AttributeProto.INTS)
    calls = [
        node("Turn", "c", "d", domain="local"),
        node("Turn", "d", "y", domain="local", order=[0, 2, 1, 3]),
    ]
    model = onnx_model([q("x", "x", "c"), *calls], {"x": X}, constants("uint8"))
    usual = [onnx.helper.make_attribute("order", [1, 0, 2, 3])]
    model.functions.append(
        onnx.helper.make_function(
            "local", "Turn", "a", "b", body, model.opset_import[:1], attribute_protos=usual
        )
    )
    onnx.save(model, tmp_path / "m.onnx")
    assert real.check(tmp_path / "m.onnx", {"x": X}, "onnxruntime")["y"].shape == (3, 6, 2, 5)
