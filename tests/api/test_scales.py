"""Negative and zero scales: valid where the runtime takes them, and else refused by the call."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import samebits as sb
from tests.support import calls, inputs
from tests.support.interpreter import assert_equals_interpreter

X, Q = np.float32([[1, 2], [3, 4]]), np.int8([[1, 2], [3, 4]])
UNSIGNED = [d for d in calls.DIALECTS if d.startswith(("tensorflow", "mxnet", "litert-xnnpack"))]
SIGNED = [d for d in calls.DIALECTS if d.startswith(("pytorch", "exec", "onnxruntime"))]
SIGNED += ["litert", "litert-optimized"]
holders = pytest.mark.parametrize("hold", [np.asarray, torch.tensor, jnp.asarray])


def test_a_negative_scale_dequantizes():
    y = sb.dequantize((np.int8([-8, 3]), sb.Affine(-0.25, 0, "int4")), "onnxruntime")
    assert y.tolist() == [2, -0.75]


@pytest.mark.parametrize("dialect", UNSIGNED)
@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_refused_where_the_runtime_takes_none(scale, dialect):
    for grid in (sb.Affine(scale), pickle.loads(pickle.dumps(copy.copy(sb.Affine(scale))))):
        for call in ((sb.quantize, X, grid), (sb.dequantize, (Q, grid))):
            with pytest.raises(ValueError, match=f"scale must be finite and positive.*{dialect}"):
                call[0](*call[1:], dialect)


@holders
def test_each_value_is_checked_wherever_it_is_held(hold):
    def grid(*scales):
        return sb.Affine(hold(np.float32(scales)), axis=0)

    assert sb.quantize(hold(X), grid(1, -1), "pytorch").codes.tolist() == [[1, 2], [-3, -4]]
    assert sb.dequantize((hold(Q), grid(0, -1)), "pytorch").tolist() == [[0, 0], [-3, -4]]
    with pytest.raises(ValueError, match="scale must be finite and positive"):
        sb.quantize(hold(X), grid(1, -1), "litert-xnnpack")
    for divides in (sb.quantize, sb.fake_quantize):
        with pytest.raises(ValueError, match="scale must be finite and nonzero"):
            divides(hold(X), grid(-1, 0), "pytorch")


def test_only_an_operands_scale_may_be_zero():
    zero, one = sb.Affine(0.0), sb.Affine(1.0)
    assert sb.add((Q, zero), (Q, one), one, "executorch").codes.tolist() == Q.tolist()
    with pytest.raises(ValueError, match="nonzero"):
        sb.add((Q, one), (Q, one), sb.Affine(1e-50), "executorch")
    with pytest.raises(ValueError, match="positive"):
        sb.add((Q, sb.Affine(-1.0)), (Q, one), one, "litert")


@pytest.mark.parametrize("dialect", SIGNED)
def test_kernels_equal_the_interpreter(dialect):
    x = inputs.with_extremes(inputs.near_ties(0.1, 3, -128, 127))
    for data, grid in (
        (x, sb.Affine(-0.1, 3)),
        (np.stack([x, x]), sb.Affine([0.1, -0.1], 3, axis=0)),
    ):
        assert_equals_interpreter(sb.quantize, data, grid, dialect)
        assert_equals_interpreter(sb.fake_quantize, data, grid, dialect)


def test_a_learned_zero_point_may_leave_the_codes():
    def fake(zero_point):
        grid = sb.Affine(torch.tensor([0.5]), torch.tensor([zero_point]), "uint8")
        return sb.fake_quantize(torch.tensor([-1.0, 1.0]), grid, "pytorch", learnable=True)

    assert fake(-3.2).tolist() == [0, 1]
    with pytest.raises(ValueError, match="zero_point"):
        fake(np.nan)
