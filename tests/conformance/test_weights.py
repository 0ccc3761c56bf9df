"""The libraries that quantize weights: their scales, codes and dequantized values."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from samebits.formats import Float
from tests.runtimes.weights import LIBRARIES
from tests.support import inputs, weights
from tests.support.bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")
D = sb.Dynamic
MX = [D(name) for name in ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4")]
FLOAT8 = [D("float8_e4m3fn", *own) for own in ((), (0,), (1, 32), ((0, 1), (16, 128)))]
INT8 = [D("int8", symmetric=True), D("int8", 0, symmetric=True), D("int8", 1, 128, True)]
INTEGERS = [*INT8, D("int8", 0), D("int4", 1, 32, True), D("int4", 1, 32), D("int3", 1, 16)]
GRIDS = {
    "torchao": [
        *(*INTEGERS, *FLOAT8, *MX, D("nvfp4")),
        *(D(f"float8_{name}", 0) for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")),
    ],
    **dict.fromkeys(("torchao-floor", "torchao-ceil", "torchao-even"), MX),
    "torchao-int8": [*INT8[:2], D("int8", 0)],
    "compressed-tensors": [
        *(*INTEGERS, *FLOAT8, *MX[::2], D("nvfp4")),
        *(D(name, 1, 32) for name in ("float4_e2m1fn", "float6_e2m3fn")),
    ],
    "modelopt": [*INT8, D("int4", 1, 32, True), *FLOAT8, MX[0], MX[4], D("nvfp4")],
    "ocp": MX,
    "onnxruntime-nbits": [D(f"uint{n}", 1, 32, own) for n in (2, 4, 8) for own in (False, True)],
}
CASES = [(dialect, grid) for dialect, grids in GRIDS.items() for grid in grids]


def check(dialect, dynamic, x):
    wanted = LIBRARIES[dialect](x, dynamic)
    q = sb.quantize(x, dynamic, dialect)
    params, values = q.params, sb.dequantize(q, dialect, wanted.values.dtype)
    assert_same_bits(np.ravel(params.scale), wanted.scale.ravel())
    if wanted.zero_point is not None:
        assert_same_bits(np.ravel(params.zero_point), np.int32(wanted.zero_point).ravel())
    if wanted.of_tensor is not None:
        own = params.tensor_divisor if dialect == "compressed-tensors" else params.tensor_scale
        assert_same_bits(own, wanted.of_tensor.reshape(()))
    # What stands for NaN in codes that have none is an accident.
    lost = np.zeros(x.shape, bool)
    if isinstance(dynamic.dtype, Float) and dynamic.dtype.bits < 8:
        lost = np.isnan(x) | np.isnan(values) | np.isinf(x) & (dialect == "compressed-tensors")
    assert_same_bits(q.codes[~lost], wanted.codes[~lost], x[~lost])
    if dialect == "onnxruntime-nbits":
        values, wanted = values + 0, wanted._replace(values=wanted.values + 0)
    kept = ~lost | np.isfinite(x)
    assert_same_bits(values[kept], wanted.values[kept], x[kept])


@pytest.mark.parametrize("real", weights.TYPES)
@pytest.mark.parametrize(("dialect", "dynamic"), CASES, ids=str)
def test_ties_zeros_and_every_size(dialect, dynamic, real):
    if dialect == "ocp":  # which is slow
        check(dialect, dynamic, weights.hard_rows(dynamic.dtype, real, 96)[:, :64])
        return
    for x in weights.matrices(dynamic.dtype, real):
        if dialect == "onnxruntime-nbits":
            # Left out: inverses that overflow, and blocks of zeros, whose first gives the sign.
            x = x[abs(np.float32(x)).reshape(-1, 8, 32).max(2).min(1) > 1e-35]
            x[0] = 0
        check(dialect, dynamic, x)


@pytest.mark.parametrize(("dialect", "dynamic"), [c for c in CASES if c[1] in MX], ids=str)
@np.errstate(over="ignore")
def test_every_peak_at_which_an_mx_scale_changes(dialect, dynamic):
    """RCEIL's rounded logarithm moves its threshold by up to 40 places."""
    powers = 2.0 ** np.arange(-149, 128)[:: 23 if dialect == "ocp" else 1]
    for real in weights.TYPES:
        edges = np.outer(powers, [1, 1.5, 1.75, 1.875, 1.9375]).ravel().astype(real)
        peaks = inputs.neighbours(edges, 1)
        if real is np.float32 and dialect in ("torchao", "modelopt"):
            peaks = np.append(peaks, inputs.neighbours(real(powers * dynamic.dtype.max), 44))
        peaks = np.unique(peaks[np.isfinite(peaks)])
        check(dialect, dynamic, peaks[:, None] * np.resize(np.array([-1, 0.3], real), 32))


@pytest.mark.parametrize(
    ("dialect", "dynamic"), [c for c in CASES if isinstance(c[1].dtype, Float)], ids=str
)
def test_what_is_not_finite_comes_through(dialect, dynamic):
    for real, value in product(weights.TYPES, (np.nan, np.inf, -np.inf)):
        x = np.random.default_rng(0).standard_normal((2 if dialect == "ocp" else 16, 128))
        x[1, 40] = value
        # These cast what is not finite to an integer, or refuse it.
        undefined = dynamic in MX and np.isnan(value) and not dialect.startswith("torchao")
        if undefined or (dialect, dynamic) == ("modelopt", MX[4]):
            y = sb.dequantize(sb.quantize(x.astype(real), dynamic, dialect), dialect, real)
            assert not np.isfinite(y[1, 40])
            assert np.isfinite(y[0]).all()
        else:
            check(dialect, dynamic, x.astype(real))


@settings(max_examples=60)
@given(st.sampled_from(CASES), st.integers(0, 2**32), st.sampled_from(weights.TYPES[1:]))
def test_any_weights(case, seed, real):
    rng = np.random.default_rng(seed)
    check(*case, (rng.standard_t(3, (16, 128)) * 10 ** rng.uniform(-5, 2)).astype(real))
