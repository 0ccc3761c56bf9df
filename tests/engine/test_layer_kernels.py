"""The kernels of the layers without weights equal the interpreter, whatever the layout."""

import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from samebits.arrays.dispatch import execute
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.program import assembly
from samebits.operators.pooling import MEAN, Mean
from samebits.operators.request import Request
from tests.support.bits import assert_same_bits, assert_same_results
from tests.support.guard_pages import guarded
from tests.support.interpreter import assert_equals_interpreter, interpreted, problem_of
from tests.support.layers import drawn, every_layer, fractions, grid


@pytest.mark.parametrize(
    ("dialect", "dtype", "shape"),
    [
        ("litert", "int16", (2, 5, 9, 11)),
        ("litert-optimized", "uint8", (2, 6, 7, 35)),
        ("litert-xnnpack", "int8", (2, 5, 21, 3)),
        ("tflite-micro", "int8", (1, 3, 2, 5)),
        ("onnxruntime", "int8", (3, 40, 37, 130)),
    ],
)
def test_within_their_arrays(dialect, dtype, shape):
    for at_end in (False, True):
        for call in every_layer(dialect, dtype, shape, partial(guarded, at_end=at_end)):
            assert_equals_interpreter(*call)


@pytest.mark.parametrize(
    "place",
    [
        np.asfortranarray,
        lambda q: q.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1),
        lambda q: q[:, ::-1, :, ::-1],
        lambda q: q.repeat(2, 2)[:, :, ::2],
        lambda q: np.broadcast_to(q[:, :1, :, :1], q.shape),
        lambda q: q[:0],
    ],
)
def test_in_any_layout(place):
    for function, *arguments in every_layer("litert-optimized", "uint8", (2, 6, 7, 35), place):
        assert_equals_interpreter(function, *arguments)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=40)
@given(
    st.tuples(
        st.integers(1, 2),
        st.integers(1, 9),
        st.integers(1, 40),
        st.sampled_from([1, 2, 3, 7, 9, 40]),
    ),
    pairs(1, 6),
    pairs(1, 5),
    pairs(1, 2),
    st.data(),
)
def test_any_window(shape, size, stride, dilation, data):
    x = drawn((shape[0], shape[1] + 10, shape[2] + 10, shape[3]), 0.1, "int8", 3)
    padding = [data.draw(pairs(0, own - 1)) for own in size]
    options = {"layout": "NHWC", "ceil_mode": data.draw(st.booleans())}
    assert_equals_interpreter(
        sb.max_pool2d, x, "litert", size, stride, padding, dilation, **options
    )
    assert_equals_interpreter(
        sb.average_pool2d, x, x.params, "onnxruntime", size, stride, padding, **options
    )


def test_every_length_of_a_run():
    for length in [*range(1, 70), 129, 8191, 20_001]:
        x = drawn((9, length), 0.05, "uint8")
        assert_equals_interpreter(sb.concatenate, [x, x], grid(0.04, "uint8"), "litert", 1)
    for length in (1, 2, 3, 15, 16, 17, 33, 200):
        x = drawn((9, length), 0.05, "uint8")
        assert_equals_interpreter(sb.mean, x, x.params, "onnxruntime", 1)


@pytest.mark.parametrize("length", [513, 600, 70_001])
def test_a_table_in_place(length):
    x, params = drawn((length,), 0.05, "int8"), fractions("int8")
    expected = interpreted(sb.logistic, x, params, "litert")
    assert_same_results(sb.logistic(x, params, "litert", out=x.codes), expected)


def test_into_part_of_an_array():
    """As the steps of a model may be."""
    x, whole = drawn((4, 9, 20), 0.05, "int8"), np.zeros((4, 50), np.int8)
    request = Request(MEAN, "litert", (x.params._form,) * 2, Mean((1,)))
    execute(request, (x.codes, *x.params._values * 2), whole[:, 7:27])
    assert_same_bits(whole, np.pad(sb.mean(x, x.params, "litert", 1).codes, ((0, 0), (7, 23))))


def test_with_avx512(run_python):
    run_python("""
        from tests.support import emulated_x86, interpreter, layers

        emulated_x86.emulate("+avx512bw,+avx512vbmi")
        for call in layers.every_layer("litert-xnnpack", "uint8", (2, 6, 7, 35)):
            interpreter.assert_equals_interpreter(*call)
    """)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64", "znver5", "+avx2,+fma,+avx512bw,+avx512vbmi", "vperm[it]2b"),
        ("x86_64", "znver3", "+avx2,+fma", "vpshufb"),
        ("aarch64", "neoverse-n1", "", "tbl"),
    ],
)
def test_a_table_is_read_by_shuffles(triple, cpu, features, instruction):
    problem = problem_of(sb.tanh, drawn((5000,), 0.05, "int8"), fractions("int8"), "litert")
    assert re.search(instruction, assembly(problem, Isa(f"{triple}-linux-gnu", cpu, features)))
