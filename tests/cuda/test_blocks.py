"""The block nest on the simulated GPU, and through the assembler."""

import numpy as np
import pytest

import samebits as sb
from samebits.compiler.cuda.ptx import ptx
from tests.cuda import test_ptx
from tests.cuda.simulator import on_simulated_gpu
from tests.support import blocks
from tests.support.bits import assert_same_results
from tests.support.guard_pages import guarded

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", blocks.TYPES)
def test_every_format_equals_the_cpu(name):
    for function, *arguments in blocks.some_calls([name]):
        assert_same_results(on_simulated_gpu(function, *arguments), function(*arguments))


def test_views_and_misaligned_arrays():
    x, grid = np.float16(blocks.weights(rows=5)["usual"]), sb.Dynamic("Q5_1")
    for view in (guarded(x, True), x.ravel()[1:-31], np.asfortranarray(x)):
        for function in (sb.quantize, sb.fake_quantize):
            call = (function, view, grid, "llama.cpp")
            assert_same_results(on_simulated_gpu(*call), function(*call[1:]))


def test_a_block_that_is_not_finite_gets_a_nan_scale():
    x = np.float32([[1] * 32, [np.inf] + [1] * 31])
    q = on_simulated_gpu(sb.quantize, x, sb.Dynamic("Q8_0"), "llama.cpp")
    assert np.isnan(sb.dequantize(q, "llama.cpp")).all(1).tolist() == [False, True]


def test_the_assembler_may_not_contract_and_does_not(tmp_path):
    specs = test_ptx.kernels_of(blocks.some_calls(["Q4_1", "Q8_0", "Q3_K", "Q4_K", "Q6_K"]))
    modules = [ptx(spec, "sm_100") for spec in specs]
    assert not test_ptx.LOOSE.findall("".join(modules))
    assert not test_ptx.NARROWING.findall("".join(modules))
    test_ptx.assembled(modules, "sm_100", tmp_path / "blocks.cubin")
    assert not test_ptx.contractions(modules, "sm_100", tmp_path / "blocks.cubin")
