"""The block nest in every layout, type and tail, and what it refuses."""

import ml_dtypes
import numpy as np
import pytest

import samebits as sb
from samebits.analysis.assembly import assembly
from samebits.compiler.cpu import block_kernel
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.program import Program
from tests.support import blocks
from tests.support.bits import assert_same_bits, assert_same_results
from tests.support.guard_pages import guarded
from tests.support.interpreter import bound, running_on

W, IMPORTANCE = blocks.weights(3)["heavy tails"], blocks.importances()["usual"]


def codes_of(x, name, importance=None, axis=None, **options):
    grid = sb.Dynamic(name, axis, importance=importance)
    return sb.quantize(x, grid, "llama.cpp", **options).codes


def restored(codes, name, dtype="float32", axis=None, **options):
    return sb.dequantize(sb.Quantized(codes, sb.Dynamic(name, axis)), "llama.cpp", dtype, **options)


def test_the_result():
    q = sb.quantize(W, sb.Dynamic("q4_k"), "llama.cpp")
    assert (q.codes.dtype, q.codes.shape) == (np.uint8, (24, 288))
    assert (q.params.scale, str(q.params.dtype)) == (None, "Q4_K")
    assert codes_of(W[:0], "Q4_K").shape == (0, 288)
    assert restored(q.codes[:, :0], "Q4_K").shape == (24, 0)


@pytest.mark.parametrize("real", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_every_type(real):
    x = (W * np.float64(1 + 2**-30)).astype(real)
    assert_same_bits(codes := codes_of(x, "Q5_1"), codes_of(x.astype(np.float32), "Q5_1"))
    assert_same_bits(restored(codes, "Q5_1", real), restored(codes, "Q5_1").astype(real))
    grid = sb.Dynamic("Q5_1")
    assert_same_bits(sb.fake_quantize(x, grid, "llama.cpp"), restored(codes, "Q5_1", real))
    assert_same_bits(sb.fake_quantize_grad(x[::-1], x, grid, "llama.cpp")[0], x[::-1])


@pytest.mark.parametrize(("name", "importance"), [("Q6_K", None), ("Q4_0", IMPORTANCE)])
def test_views_and_axes(name, importance):
    codes = codes_of(W, name, importance)
    spaced = np.repeat(W, 2, 1)[:, ::2]
    for x in (np.asfortranarray(W), spaced, W[:, ::-1].copy()[:, ::-1]):
        assert_same_bits(codes_of(x, name, importance), codes)
    assert_same_bits(codes_of(W[::-3], name, importance), codes[::-3])
    assert_same_bits(down := codes_of(W.T.copy(), name, importance, axis=0), codes.T)
    assert_same_bits(restored(down, name, axis=0), restored(codes, name).T)


def test_each_expert_has_its_own_importance():
    stack, each = W.reshape(3, 8, -1), np.stack([np.roll(IMPORTANCE, n) for n in range(3)])
    wanted = np.stack([codes_of(x, "Q4_0", own) for x, own in zip(stack, each, strict=True)])
    for importance in (each, each[:, None]):
        assert_same_bits(codes_of(stack, "Q4_0", importance), wanted)
    q = sb.quantize(stack, sb.Dynamic("Q4_0", importance=each), "llama.cpp")
    assert_same_bits(
        sb.dequantize((q.codes[0], q.params), "llama.cpp"), restored(wanted[0], "Q4_0")
    )


@pytest.mark.parametrize("name", ["Q5_1", "Q6_K"])
def test_every_tail_stays_within_its_arrays(name):
    x = blocks.all_weights().reshape(-1, sb.Dynamic(name).block_size)[:70]
    y = restored(codes := codes_of(x, name), name)
    for count in range(1, len(x)):
        for at_end in (False, True):
            given, out = guarded(x[:count], at_end), guarded(0 * codes[:count], at_end)
            assert_same_bits(codes_of(given, name, out=out), codes[:count])
            assert_same_bits(restored(out, name, out=given), y[:count])


def test_threads_and_sizes_change_nothing(threads):
    x = np.tile(W, (520, 1))
    for count in (1, 3):
        threads(count)
        codes = codes_of(x, "Q4_0", IMPORTANCE)
        assert_same_bits(codes, np.tile(small := codes_of(W, "Q4_0", IMPORTANCE), (520, 1)))
        assert np.array_equal(restored(codes, "Q4_0"), np.tile(restored(small, "Q4_0"), (520, 1)))


@pytest.mark.parametrize("isa", [Isa("x86_64", "", "+avx512bw"), Isa("aarch64", "", "")])
def test_the_lanes_of_other_processors(isa, monkeypatch):
    """The code names no instruction, so this processor can run it as well."""
    calls = list(blocks.some_calls(["Q5_0", "Q3_K"]))
    wanted = [function(*arguments) for function, *arguments in calls]
    target = block_kernel.target_for
    monkeypatch.setattr(block_kernel, "target_for", lambda _, *others: target(isa, *others))
    with running_on(lambda request, operands, out: _uncached(*bound(request, operands))):
        assert_same_results([function(*arguments) for function, *arguments in calls], wanted)


def _uncached(binding, operands):
    program = Program(binding.problem)
    results = [np.empty(spec.shape, spec.type) for spec in binding.problem.results]
    assert not program.launch(program.address, 0, *operands, *results)
    return results


def test_in_place():
    x = W.copy()
    sb.fake_quantize(x, sb.Dynamic("Q5_1"), "llama.cpp", out=x)
    assert_same_bits(x, restored(codes_of(W, "Q5_1"), "Q5_1"))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite(bad):
    x, importance = W.copy(), IMPORTANCE.copy()
    x[-1, -1] = importance[7] = bad
    with pytest.raises(ValueError, match="x must be finite"):
        codes_of(x, "Q6_K")
    with pytest.raises(ValueError, match="importance must be finite"):
        codes_of(W, "Q4_0", importance)
    y = sb.fake_quantize(x, sb.Dynamic("Q5_1"), "llama.cpp")
    assert np.isnan(y[-1, -32:]).all()
    assert np.isnan(y).sum() == 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: codes_of(W[:, :288], "Q4_K"), r"shape \(24, 288\).*multiple of 256"),
        (lambda: codes_of(np.float32(1), "Q4_0"), "out of range"),
        (lambda: codes_of(W, "Q4_0", IMPORTANCE[1:]), r"importance has shape \(511,\)"),
        (lambda: codes_of(W, "Q4_0", 1.0), r"importance has shape \(\)"),
        (lambda: codes_of(W, "Q4_0", out=np.empty((24, 512), "u1")), r"shape \(24, 288\)"),
        (lambda: restored(np.zeros(145, "u1"), "Q4_K"), "multiple of 144"),
        (lambda: restored(np.zeros(144, "i2"), "Q4_K"), "must be uint8"),
        (lambda: sb.Dynamic("int8", importance=IMPORTANCE), "for GGUF's formats"),
        (lambda: sb.Dynamic("Q4_K", -1, 32), "blocks of 256"),
        (lambda: sb.quantize(W, sb.Dynamic("Q4_K", symmetric=True), "llama.cpp"), "an offset"),
        (lambda: sb.quantize(W, sb.Affine(1.0, 0, "Q4_K"), "llama.cpp"), "are in its blocks"),
        (lambda: sb.quantize(W, sb.Dynamic("Q4_K"), "pytorch"), "These do: llama.cpp"),
        (lambda: sb.quantize(W, sb.Dynamic("int8"), "llama.cpp"), "has no integers"),
        (lambda: sb.calibrate(W, sb.Dynamic("Q4_K"), "llama.cpp"), "no calibrate of Q4_K"),
        (lambda: sb.unpack(np.zeros(128, "u1"), "Q4_K", 256), "which dequantize reads"),
        (lambda: sb.compare(W, sb.Dynamic("Q4_K")), "the tools do not take Q4_K"),
        (lambda: sb.vectors(sb.Dynamic("Q4_K"), "llama.cpp"), "the tools do not take Q4_K"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_code_can_be_read_and_fuses_nothing():
    text = assembly("quantize", "llama.cpp", "cpu", "Q4_K", "bfloat16", None, True)
    assert "sqrt" in text
    assert not any(fused in text for fused in ("fmadd", "fnmadd", "fmsub", "fmla", "fmls"))
    assert ".entry" in assembly("dequantize", "llama.cpp", "sm_90", "Q6_K", "float16", 0)
