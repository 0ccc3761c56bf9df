"""Arithmetic against each runtime that has it, on all 65,536 pairs of 8-bit codes."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import samebits as sb
from tests.runtimes import litert, onnxruntime
from tests.runtimes.pytorch import call, engine, quantized
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits

# Round ratios put many products on ties. XNNPACK declines the last.
PRODUCTS = [(a, b, 8 * c) for a, b, c in inputs.scale_triples(12)] + [(0.5, 0.5, 1), (1, 1, 2)]
PRODUCTS += [(0.1, 0.1, 0.04), (1e-3, 1e-3, 0.1)]
SHAPES = [((256, 1), (1, 256)), ((256, 256), (256,)), ((1,), (256,)), ((256, 256), (256, 1))]
OPTIONS = {"SUB": schema.SubOptionsT, "MUL": schema.MulOptionsT}
every_path = pytest.mark.parametrize("dialect", litert.RESOLVERS)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ours(function, dialect, a, b, scales, zeros, clamp=None):
    grids = [sb.Affine(scale, zero, a.dtype) for scale, zero in zip(scales, zeros, strict=True)]
    return function((a, grids[0]), (b, grids[1]), grids[2], dialect, clamp).codes


def cases(dtype, triples):
    for index, scales in enumerate(triples):
        zeros = (0, 0, 0) if dtype == "int16" else (5 * index, 3, 2 * index + 1)
        yield *inputs.code_pairs(dtype), scales, zeros
    for shapes in SHAPES:
        a, b = (calls.codes(shape, dtype, seed) // 3 for seed, shape in enumerate(shapes))
        yield a, b, triples[2], (0, 0, 0) if dtype == "int16" else (0, 1, 5)


def in_litert(name, dialect, a, b, scales, zeros, activation="NONE"):
    arrays, options = (
        (a, b, np.empty(np.broadcast_shapes(a.shape, b.shape), a.dtype)),
        OPTIONS[name](),
    )
    options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
    return litert.run(dialect, name, *map(litert.Tensor, arrays, scales, zeros), options=options)


@every_path
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_litert_subtract(dtype, dialect):
    powers = [(0.5, 1, 1), (0.25, 2**-6, 0.25), (1, 1, 1)]
    for case in cases(dtype, [*inputs.scale_triples(12)[1:], (1e-4, 0.3, 0.2), *powers]):
        assert_same_bits(ours(sb.subtract, dialect, *case), in_litert("SUB", dialect, *case))


@every_path
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_litert_multiply(dtype, dialect):
    large = (*(q % 9 for q in inputs.code_pairs(dtype)), (20, 20, 1.3), (0, 0, 0))
    for case in [*cases(dtype, PRODUCTS), large]:
        a, b, scales, zeros = case
        # The optimized kernel for uint8 wraps what is past int16, where codes should saturate.
        steps = (a - np.float64(zeros[0])) * (b - np.float64(zeros[1])) * scales[0] * scales[1]
        fits = (abs(steps / scales[2]) < 32500) | (
            (dtype, dialect) != ("uint8", "litert-optimized")
        )
        real = in_litert("MUL", dialect, *case)
        assert_same_bits(ours(sb.multiply, dialect, *case)[fits], real[fits])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_tflite_micro(dtype):
    test_litert_subtract(dtype, "tflite-micro")
    test_litert_multiply(dtype, "tflite-micro")


@pytest.mark.parametrize("dialect", ["litert", "litert-optimized"])
def test_litert_multiply_with_signed_scales(dialect):
    for case in cases("int8", [(-0.5, 0.5, 1), (0.1, 0.3, -2), (0.0, 1, 1)]):
        assert_same_bits(ours(sb.multiply, dialect, *case), in_litert("MUL", dialect, *case))


@every_path
@pytest.mark.parametrize(("name", "function"), [("SUB", sb.subtract), ("MUL", sb.multiply)])
def test_a_fused_activation(name, function, dialect):
    case = (*inputs.code_pairs("int8"), (0.1, 0.07, 0.05), (3, -4, -20))
    assert_same_bits(
        ours(function, dialect, *case, (-20, 100)), in_litert(name, dialect, *case, "RELU6")
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_onnxruntime_multiply(dtype):
    for case in cases(dtype, [*PRODUCTS, (-0.1, 0.3, 2)]):
        real = onnxruntime.adder(*case, "QLinearMul")(*case[:2])
        assert_same_bits(ours(sb.multiply, "onnxruntime", *case), real)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_pytorch_multiply(dtype):
    for a, b, scales, zeros in cases(dtype, [*PRODUCTS[:-1], (-0.1, 0.3, 2)]):
        if dtype == "int32":
            a, b = a >> 17, b >> 17
        # Broadcasting sends every element through the loop for a row's last few.
        a, b = (np.resize(q, max(q.size, 65536)) for q in np.broadcast_arrays(a, b))
        pair = quantized(a, scales[0], zeros[0]), quantized(b, scales[1], zeros[1])
        real = call(torch.ops.quantized.mul, *pair, scales[2], zeros[2])
        for dialect in ("pytorch", "pytorch-2.13"):
            assert_same_bits(ours(sb.multiply, dialect, a, b, scales, zeros), real)


@pytest.mark.parametrize("dialect", ["pytorch-qnnpack", "pytorch-onednn"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_add_in_the_other_engines_of_pytorch(dtype, dialect):
    a, b = inputs.code_pairs(dtype)
    on_ties = [(0.5 + k * 2**-22, 1, 1) for k in (-1, 1)]  # of the multipliers themselves
    on_ties += [(b, a, c) for a, b, c in on_ties]
    zeros, by_division = (127, 100, 5), [(0.59, 0.53, 0.06), (0.32, 0.13, 0.38), (0.21, 0.2, 0.3)]
    for scales in [*on_ties, *by_division, *inputs.scale_triples()]:
        pair = quantized(a, scales[0], zeros[0]), quantized(b, scales[1], zeros[1])
        with engine(dialect):
            real = call(torch.ops.quantized.add, *pair, scales[2], zeros[2])
        assert_same_bits(ours(sb.add, dialect, a, b, scales, zeros), real)


def test_a_sum_that_qnnpack_rounds_otherwise():
    """pytorch#37343"""
    case = np.uint8([158]), np.uint8([136]), (0.040562574, 0.088816032, 0.090296358)
    assert ours(sb.add, "pytorch-qnnpack", *case, (112, 126, 124)) == 155
