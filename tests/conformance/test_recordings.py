"""Dialects against what other releases gave. `tests/recordings/record.py` made the files."""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import samebits as sb
from samebits.compat import mxnet, tensorflow
from tests.support.bits import assert_same_bits


def recorded(name):
    cases = defaultdict(SimpleNamespace)
    with np.load(Path(__file__).parents[1] / "recordings" / f"{name}.npz") as arrays:
        for key in arrays:
            number, field = key.split(".")
            setattr(cases[number], field, arrays[key])
    return list(cases.values())


@pytest.mark.parametrize("case", [case for case in recorded("torch-2.14.1") if hasattr(case, "x")])
def test_torch_quantize(case):
    axis = 0 if case.scale.ndim else None
    q = sb.quantize(
        case.x, sb.Affine(case.scale, case.zero_point, case.codes.dtype, axis), "pytorch"
    )
    assert_same_bits(q.codes, case.codes, case.x)
    assert_same_bits(sb.dequantize(q, "pytorch"), case.y)
    if axis is None:
        params = sb.Affine(case.scale, case.zero_point, sb.Int(*case.ends))
        assert_same_bits(sb.fake_quantize(case.x, params, "pytorch"), case.fake, case.x)


@pytest.mark.parametrize(
    "case", [case for case in recorded("torch-2.14.1") if hasattr(case, "sum")]
)
def test_torch_add(case):
    first, second, result = (sb.Affine(scale, 5, case.a.dtype) for scale in case.scales)
    assert_same_bits(sb.add((case.a, first), (case.b, second), result, "pytorch").codes, case.sum)


@pytest.mark.parametrize("case", recorded("tensorflow-2.8.4"))
def test_tensorflow(case):
    settings = (int(case.num_bits), bool(case.narrow_range))
    for x, ends, args, variables in zip(case.x.T, case.ranges, case.args, case.vars, strict=True):
        got = tensorflow.fake_quant_with_min_max_args(
            x, *ends, *settings, dialect="tensorflow-patch"
        )
        assert_same_bits(got, args, x)
        assert_same_bits(tensorflow.fake_quant_with_min_max_vars(x, *ends, *settings), variables, x)
    got = tensorflow.fake_quant_with_min_max_vars_per_channel(
        case.x, *case.ranges.T, *settings, dialect="tensorflow-patch"
    )
    assert_same_bits(got, case.per_channel, case.x)


@pytest.mark.parametrize("case", recorded("mxnet-1.9.1"))
def test_mxnet(case):
    got = mxnet.quantize_asym(case.x, *case.bounds, dialect="mxnet-onednn")
    for actual, wanted in zip(got, (case.codes, case.scale, case.shift), strict=True):
        assert_same_bits(actual, wanted)
