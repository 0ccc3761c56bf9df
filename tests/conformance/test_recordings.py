"""Dialects against what other releases gave. `tests/recordings/record.py` made the files."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import samebits as sb
from samebits.compat import mxnet, pytorch, tensorflow
from samebits.torch import swap
from tests.runtimes.pytorch import learned_terms, observed_states, observing_modules
from tests.support.bits import assert_same_bits

CUDA = "torch-cuda-2.11.0"


def recorded(name):
    cases = defaultdict(SimpleNamespace)
    with np.load(Path(__file__).parents[1] / "recordings" / f"{name}.npz") as arrays:
        for key in arrays:
            number, field = key.split(".")
            setattr(cases[number], field, arrays[key])
    return list(cases.values())


def having(field, name):
    return [case for case in recorded(name) if hasattr(case, field)]


@pytest.mark.parametrize(
    ("dialect", "case"),
    [("pytorch", case) for case in having("x", "torch-2.14.1")]
    + [("pytorch-cuda", case) for case in having("x", CUDA)],
)
def test_torch_quantize(dialect, case):
    axis = 0 if case.scale.ndim else None
    q = sb.quantize(case.x, sb.Affine(case.scale, case.zero_point, case.codes.dtype, axis), dialect)
    assert_same_bits(q.codes, case.codes, case.x)
    assert_same_bits(sb.dequantize(q, dialect), case.y)
    if axis is None:
        params = sb.Affine(case.scale, case.zero_point, sb.Int(*case.ends))
        assert_same_bits(sb.fake_quantize(case.x, params, dialect), case.fake, case.x)


def assert_as_recorded(results, case):
    for field, expected in vars(case).items():
        assert_same_bits(results[field], expected)


def test_torch_cuda_learnable():
    function = partial(pytorch.fake_quantize_learnable_per_channel_affine, dialect="pytorch-cuda")
    assert_as_recorded(learned_terms(function, "cpu"), *having("learned", CUDA))


@pytest.mark.parametrize(
    ("module", "case"), list(zip(observing_modules(), having("low", CUDA), strict=True))
)
def test_torch_cuda_observers(module, case):
    assert_as_recorded(observed_states(swap(module, "pytorch-cuda"), "cpu"), case)


@pytest.mark.parametrize("case", having("sum", "torch-2.14.1"))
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
