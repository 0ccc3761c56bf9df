"""Compiled layers equal the interpreter, whatever the method, the layout and the processor."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits as sb
from samebits.arrays import repeating
from samebits.compiler import llvm
from samebits.compiler.cpu.chain import Place
from samebits.compiler.cpu.contract.layer import Layer
from samebits.compiler.cpu.contract.plan import link
from samebits.compiler.cpu.isa import Isa, host
from tests.engine import contraction_checks as checks
from tests.support.bits import assert_same_bits
from tests.support.contractions import Case, Shapes, case
from tests.support.guard_pages import guarded
from tests.support.interpreter import assert_equals_interpreter, bound, interpreted, running_on


def test_every_method():
    checks.main()


@pytest.mark.skipif(not host().has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("features", ["+avxvnni", "+avx512bw", "+avx512bw,+avx512vnni"])
def test_instructions_that_this_processor_may_lack(features, run_python):
    run_python(f"""
        from tests.engine import contraction_checks
        from tests.support.emulated_x86 import emulate

        emulate({features!r})
        contraction_checks.main(most=3)
    """)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64", "alderlake", "+avx2,+fma,+avxvnni", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("x86_64", "cascadelake", "+avx2,+fma,+avx512bw,+avx512vnni", "vpdpbusd.*zmm"),
        ("x86_64", "skylake-avx512", "+avx2,+fma,+avx512bw", "vpmadd.*zmm"),
        ("aarch64", "generic", "+neon,+dotprod", "sdot"),
    ],
)
def test_the_dot_product_is_one_instruction(triple, cpu, features, instruction):
    isa, layers = Isa(f"{triple}-unknown-linux-gnu", cpu, features), []

    def note(request, operands, out=None):
        binding, operands = bound(request, operands)
        layers.append(Layer(binding.problem, operands))
        return [None]

    layer = case(Shapes((84, 256), (128, 256)), "litert")
    with running_on(note):
        layer.run("litert")
    kernel = link(layers[0], Place(0), Place(1), isa, 1).step.kernel
    with llvm.LOCK:
        machine = llvm.machine(isa.triple, isa.model, isa.features)
        text = machine.emit_assembly(llvm.optimised(kernel.ir("kernel", isa), machine))
    assert len(re.findall(instruction, text)) >= kernel.shape.pixels * kernel.shape.vectors


def test_every_tail():
    for n in range(1, 35):
        for shapes in (Shapes((n, n), (35 - n, n)), Shapes((1, 2, n, n), (n, 2, 2, 1), padding=1)):
            checks.check(case(shapes, "litert-xnnpack", seed=n), "litert-xnnpack", n % 2)


@pytest.mark.parametrize("w", [127, -127, 60])
def test_winograd_at_its_limits(w):
    """Its sums have 26 bits, so the largest of these must take another method."""
    layer = case(Shapes((1, 8, 8, 128), (16, 3, 3, 128)), "onnxruntime", "uint8", "uint8")
    layer.w.codes[...] = 131 + min(w, 124)
    for x in (
        255,
        np.resize([0, 255, 255], (8, 1)),
        np.indices((8, 8)).sum(0)[..., None] % 2 * 255,
    ):
        layer.x.codes[...] = x
        checks.by_every_method(layer._replace(params=None), "onnxruntime", np.random.default_rng(0))


@pytest.mark.parametrize("dialect", ["litert", "litert-optimized", "onnxruntime"])
def test_extreme_ratios_and_biases(dialect):
    """The cheaper formulas must give way wherever they would overflow."""
    layer = case(Shapes((64, 3), (16, 3)), dialect, seed=1)
    for ratio in (2.0**-40, 2.0**-31, 0.9 * 2**-23, 0.6, 1.0, 77.0, 2.0**20, 2.0**40):
        w = layer.w._replace(params=sb.Affine(ratio * layer.params.scale / layer.x.params.scale))
        for bias in (0, 2**24, 2**31 - 9, -(2**31)):
            for clamp in (None, (layer.params.zero_point, 127)):
                own = layer._replace(w=w, bias=np.full(16, bias, np.int32))
                assert_equals_interpreter(own.run, dialect, clamp)


@pytest.mark.parametrize("shape", [(2, 3, 9, 11), (1, 19, 5, 7), (2, 33, 2, 3), (1, 3, 2, 2)])
@pytest.mark.parametrize(("x_type", "gives_codes"), [("int8", True), ("int16", False)])
def test_channels_first_and_any_strides(shape, x_type, gives_codes):
    n, c, h, w = shape
    layer = case(Shapes((n, h, w, c), (c + 2, 3, 3, c), padding=1), "litert", x_type)
    layer = layer if gives_codes else layer._replace(params=None)
    x, filters = (q.codes.transpose(0, 3, 1, 2) for q in layer[1:3])
    first, expected = np.ascontiguousarray(x), interpreted(layer.run, "litert")
    gaps = np.repeat(first, 2, 3)[:, :, ::-1].copy()[:, :, ::-1, ::2]
    for codes in (guarded(first, True), guarded(first, False), x, gaps):
        operands = (codes, layer.x.params), (filters, layer.w.params), layer.bias, layer.params
        y = sb.conv2d(*operands, "litert", padding=1)
        y = y.codes if gives_codes else y
        assert_same_bits(y.transpose(0, 2, 3, 1), expected)
        assert y.flags.c_contiguous == (codes is not x)


@pytest.mark.parametrize(
    "shapes",
    [
        Shapes((0, 5), (3, 5)),
        Shapes((4, 0), (3, 0)),
        Shapes((4, 5), (0, 5)),
        Shapes((5,), (3, 5)),
        Shapes((0, 4, 4, 2), (3, 3, 3, 2)),
        Shapes((1, 0, 4, 2), (3, 3, 3, 2), padding=2),
        Shapes((1, 3, 3, 2), (3, 2, 2, 2), (2**30, 7), (2**30, 9)),
    ],
)
def test_empty_and_odd_shapes(shapes):
    x, w = (sb.Quantized(np.full(own, 3, np.int8), sb.Affine(0.5, 1)) for own in shapes[:2])
    layer = Case(shapes, x, w, np.arange(shapes.w[0]), None)
    assert_equals_interpreter(layer.run, "litert")


@pytest.mark.parametrize(("channels", "depth"), [(3, 7), (35, 70), (517, 515)])
def test_weights_that_change_in_place_are_packed_again(channels, depth):
    repeating.start()
    layer = case(Shapes((3, depth), (channels, depth)), "litert")._replace(params=None)
    w, x = layer.w.codes, layer.x.codes
    for changed in (w[-1, -1:], w[channels // 2, :1], layer.bias[-1:], x[-1, -1:]):
        before = layer.run("litert")
        changed ^= 1
        assert (layer.run("litert") != before).any()
        assert_equals_interpreter(layer.run, "litert")


@pytest.mark.parametrize("count", [1, 3, 7])
def test_any_threads_and_several_callers(count, threads):
    threads(count)
    shapes = [Shapes((2, 23, 21, 32), (48, 3, 3, 32)), Shapes((5, 900), (700, 900))]
    layers = [case(own, "litert") for own in shapes]
    expected = [interpreted(layer.run, "litert") for layer in layers]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda layer: layer.run("litert"), layers * 30)
    for result, wanted in zip(results, expected * 30, strict=True):
        assert_same_bits(result, wanted)
