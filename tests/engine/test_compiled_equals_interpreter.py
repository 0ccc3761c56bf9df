"""Generated code against the NumPy interpreter, which specifies it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits, assert_same_results
from tests.support.interpreter import assert_equals_interpreter, interpreted, through_a_mask


def check(dialect, shape, *options):
    for call in calls.every_operator(dialect, shape, *options):
        assert_equals_interpreter(*call)


@pytest.mark.parametrize(("axis", "block_size"), [(None, None), (0, None), (1, None), (1, 32)])
@pytest.mark.parametrize("real", calls.FLOAT_TYPES)
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_dialect_operator_type_and_layout(dialect, real, axis, block_size):
    check(dialect, (37, 83), real, "int8", axis, block_size)


@pytest.mark.parametrize("grid", calls.WEIGHT_GRIDS, ids=str)
def test_the_libraries_of_weights(grid):
    for shape in ((37, 96), (130, 1100), *((3, length) for length in range(1, 70, 3))):
        for call in calls.on_weights(*grid, shape):
            assert_equals_interpreter(*call)


@pytest.mark.parametrize("dtype", ["uint2", "uint8", "int16", "uint16", "int32"])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_code_type(dialect, dtype):
    check(dialect, (37, 83), np.float32, dtype)


@pytest.mark.parametrize(
    "dtype", ["uint32", "int64", "uint64", sb.Int(3, 200, "int32"), sb.Int(-(2**40), 5)]
)
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_unusual_code_ranges(real, dtype):
    check("executorch", (5, 83), real, dtype, 0)


@pytest.mark.parametrize("real", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_every_tail_length(axis, real):
    for length in range(130 if real == np.float32 else 66):
        check("pytorch", (3, length), real, "int8", axis)


@pytest.mark.parametrize("length", [2, 3, 4, 9, 16, 27, 32])
def test_short_rows_in_bundles(length):
    """The last tile's rows do not fill a bundle."""
    shape = (525, length)
    x, finite = calls.tensor(shape), calls.tensor(shape, finite=True)
    finite[::7], finite[1::7, -1] = np.nan, 90
    assert_equals_interpreter(sb.quantize, x, calls.affine(shape, "uint8", 0), "litert")
    assert_equals_interpreter(sb.quantize, finite, sb.Dynamic("int8", 0), "pytorch")


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize(("shape", "axis", "block_size"), calls.LARGE_LAYOUTS)
def test_large_layouts_on_every_thread_count(shape, axis, block_size, count, threads):
    threads(count)
    check("pytorch", shape, np.float32, "int8", axis, block_size)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((6_400_003,), None), ((2500, 2561), 0), ((2500, 2560), 1), ((200_003, 16), 0)],
)
def test_results_too_large_for_the_cache(shape, axis):
    x, params = calls.tensor(shape, finite=True), calls.affine(shape, axis=axis)
    assert_equals_interpreter(sb.quantize, x, params, "pytorch")
    assert_equals_interpreter(sb.fake_quantize_grad, x, x, params, "onnxruntime", True)
    expected = interpreted(sb.fake_quantize, x, params, "pytorch")
    for offset in (0, 4, 1):
        out = np.empty(x.nbytes + 4, np.uint8)[offset:][: x.nbytes].view(np.float32).reshape(shape)
        assert_same_bits(sb.fake_quantize(x, params, "pytorch", out=out), expected)


@st.composite
def views(draw):
    """A shape, a grouping, and a function that gives an array's values other strides."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 9, 17, 40]), min_size=1, max_size=4)))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3])) for _ in shape]
    margin = draw(st.integers(0, 2))

    def restride(array):
        outer = [abs(steps[axis]) * shape[axis] + margin for axis in order]
        room = np.zeros(outer, array.dtype).transpose(np.argsort(order))
        view = room[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]
        view[...] = array
        return view

    axis = draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    block_size = None if axis is None else draw(st.sampled_from([None, None, 1, 4, 16, 100]))
    return shape, axis, block_size, restride


@settings(max_examples=150)
@given(views())
def test_any_strides(view):
    shape, axis, block_size, restride = view
    x, params = calls.tensor(shape, finite=True), calls.affine(shape, "int8", axis, block_size)
    dynamic = sb.Dynamic("int8", axis, block_size)
    for grid in (params, dynamic):
        expected = interpreted(sb.quantize, x, grid, "pytorch")
        got = sb.quantize(restride(x), grid, "pytorch")
        assert_same_results(got, expected)
        assert_same_results(sb.quantize(x, grid, "pytorch", out=restride(0 * got.codes)), expected)
        assert_same_bits(
            sb.dequantize((expected.codes, got.params), "pytorch"),
            interpreted(sb.dequantize, expected, "pytorch"),
        )
        in_place = restride(x)
        sb.fake_quantize(in_place, grid, "pytorch", out=in_place)
        assert_same_bits(in_place, interpreted(sb.fake_quantize, x, grid, "pytorch"))
    assert_equals_interpreter(sb.fake_quantize_grad, x, restride(x), params, "pytorch", True)


@settings(max_examples=200)
@given(
    st.floats(2.0**-149, 2.0**127),
    st.integers(-128, 127),
    st.sampled_from(calls.DIALECTS),
    st.lists(st.floats(width=32), max_size=40),
)
def test_any_parameters(scale, zero_point, dialect, values):
    x, params = np.float32([*values, scale / 2, -scale]), sb.Affine(scale, zero_point)
    try:
        expected = interpreted(sb.quantize, x, params, dialect)
    except ValueError:
        with pytest.raises(ValueError, match="no finite, positive step"):
            sb.quantize(x, params, dialect)
    else:
        assert_same_results(sb.quantize(x, params, dialect), expected)
        assert_equals_interpreter(sb.fake_quantize, x, params, dialect)


@pytest.mark.parametrize(
    ("shape", "axis", "block_size"),
    [*calls.LARGE_LAYOUTS, *(((3, n), 0, None) for n in range(1, 35))],
)
def test_masks(shape, axis, block_size):
    x, params = calls.tensor(shape), calls.affine(shape, "int8", axis, block_size)
    y, mask, dx = through_a_mask(np.ones_like(x), x, params)
    inside = interpreted(sb.fake_quantize_grad, np.ones_like(x), x, params, "pytorch")[0]
    assert_same_bits(y, interpreted(sb.fake_quantize, x, params, "pytorch"))
    assert_same_bits(mask, np.packbits(inside != 0, bitorder="little"))
    assert_same_bits(dx, inside)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
def test_packing_at_every_length(dtype):
    for shape in [*range(70), (301, 457)]:
        q = calls.codes(shape, dtype).T
        assert_equals_interpreter(sb.pack, q, int(dtype[-1]))
        data = sb.pack(q, int(dtype[-1]))
        assert_same_bits(sb.unpack(data, dtype, q.shape), q)
        assert_equals_interpreter(sb.unpack, data, dtype, q.shape)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_converts_both_ways(half):
    x = np.arange(65536, dtype=np.uint16).view(half)
    for scale in (2.0**-30, 0.3, 7.0):
        assert_equals_interpreter(sb.quantize, x, sb.Affine(scale, 0, "int32"), "pytorch")
    q = np.arange(-70_000, 70_000, dtype=np.int32)
    for scale in (2.0**-26, 2.0**-136, 1.0, 0.37, 2.0**111):
        assert_equals_interpreter(sb.dequantize, (q, sb.Affine(scale, 0, "int32")), "pytorch", half)


@pytest.mark.parametrize(("shape", "axis", "block_size"), calls.LARGE_LAYOUTS)
def test_sums_are_as_accurate_as_float32_allows(shape, axis, block_size):
    """The interpreter follows the kernels' order, so it is checked here against a plain sum."""
    dy = np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)
    params = sb.Range(-1.0, 1.0, "uint8", axis, block_size)
    got = sb.fake_quantize_grad(dy, dy + 1, params, "tensorflow-vars")[2]
    if block_size:
        expected = np.add.reduceat(np.float64(dy), np.arange(0, shape[axis], block_size), axis)
    else:
        expected = np.float64(dy).sum(tuple(a for a in range(dy.ndim) if a != axis))
    assert_same_bits(got, np.float32(expected))


@pytest.mark.parametrize("dialect", ["onnxruntime", "pytorch-cuda", "litert"])
def test_dividing_without_a_division(dialect):
    """Scales of every 61st mantissa and of all magnitudes, each on and beside some ties."""
    bits = np.arange(0, 1 << 23, 61, dtype=np.uint32)
    for exponents in (100 + bits % 50, 1 + bits // 34000):
        scales = (bits | exponents << 23).view(np.float32)
        steps = np.random.default_rng(0).integers(-128, 128, (len(scales), 4)) + np.float32(0.5)
        x = inputs.neighbours(np.float32(steps * scales[:, None]).T).T.copy()
        assert_equals_interpreter(sb.quantize, x, sb.Affine(scales, 1, axis=0), dialect)


@settings(max_examples=400)
@given(
    st.sampled_from([sb.add, sb.subtract, sb.multiply]),
    st.sampled_from(["litert", "litert-optimized", "litert-xnnpack"]),
    st.sampled_from(["int8", "uint8"]),
    st.data(),
)
def test_fixed_point_estimated_in_floats(operator, dialect, dtype, data):
    span, scales = sb.Int.of(dtype), st.floats(1e-5, 10) | st.integers(1, 20).map(lambda n: n / 100)
    grids = [
        sb.Affine(data.draw(scales), data.draw(st.integers(span.min, span.max)), dtype)
        for _ in range(3)
    ]
    assert_equals_interpreter(
        operator, *zip(inputs.code_pairs(dtype), grids, strict=False), grids[2], dialect
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", sb.Int(-7, 7)])
@pytest.mark.parametrize("dialect", ["pytorch", "executorch", "onnxruntime"])
def test_adding_without_clamping_floats(dialect, dtype):
    """The sums run from ordinary, past what one addition can round, to infinite and NaN."""
    pairs = inputs.code_pairs(sb.Int.of(dtype).storage)
    for scale in (*np.geomspace(0.01, 1e6, 25), 1e30, 3e38):
        a, b = ((codes[::5], sb.Affine(scale, 3, codes.dtype)) for codes in pairs)
        assert_equals_interpreter(sb.add, a, b, sb.Affine(0.5, 1, dtype), dialect)


@pytest.mark.parametrize(
    ("dialect", "dtype"),
    [("compressed-tensors", "int8"), ("compressed-tensors", "float8_e4m3fn"), ("torchao", "uint8")],
)
def test_the_shortcuts_for_bfloat16(dialect, dtype):
    """Every pair of mantissas, at sizes that give every code; and NaN, infinities and denormals."""
    ordinary, ends = np.arange(0x3B00, 0x4480), np.r_[0:0x100:7, 0x7E80:0x8000:5, 0x7F80, 0x7FFF]
    bits = np.r_[ordinary, ends, ordinary[::3] | 0x8000, ends | 0x8000]
    scales = np.uint16(np.r_[0x3F80:0x4000, 0x2190, 0x5D10, 3, 0x7F00]).view(ml_dtypes.bfloat16)
    x = np.tile(np.uint16(bits).view(scales.dtype), (len(scales), 1))
    zero_points = np.resize([0, 0, 3, 126], len(scales)) * ("int" in dtype)
    for function in (sb.quantize, sb.fake_quantize):
        assert_equals_interpreter(function, x, sb.Affine(scales, zero_points, dtype, 0), dialect)
