"""The conformance tests can fail: changing one step of a formula makes one of them do so."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf

import samebits as sb
from samebits.analysis.changes import single_changes
from samebits.compat import tensorflow
from samebits.compiler import reference
from samebits.dialects.registry import REGISTRY
from samebits.formula import FLOATS
from samebits.formula.graph import without_shortcuts
from samebits.formula.op import Op
from samebits.formula.value import node
from tests.conformance import (
    test_arithmetic,
    test_executorch,
    test_from_source,
    test_litert,
    test_measuring,
    test_onnxruntime,
    test_pytorch,
    test_recordings,
    test_tensorflow,
)
from tests.runtimes import litert
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits, differing
from tests.support.interpreter import bound, running_on

f32 = np.float32
pytestmark = pytest.mark.filterwarnings("ignore")


def each_case(test, name, field):
    return lambda: [test(case) for case in test_recordings.having(field, name)]


@pytest.fixture(autouse=True)
def zero_points_on_ties(monkeypatch):
    """Adds ranges whose zero is halfway between two codes, and data on their ties."""
    zero, step = (a.reshape(-1, 1) for a in np.meshgrid(np.arange(0.5, 255, 15), [1, 0.1, 0.03]))
    ends = f32(np.hstack([-zero, 255 - zero]) * step)
    rows = np.hstack([ends, f32(np.arange(-10.5, 11) * step).clip(ends[:, :1], ends[:, 1:])])
    samples = inputs.samples
    monkeypatch.setattr(inputs, "samples", lambda *count: np.vstack([rows, samples(*count)]))
    monkeypatch.setattr(test_tensorflow, "RANGES", [*test_tensorflow.RANGES, *ends[::3].tolist()])


LITERT = " ".join(test_litert.RESOLVERS)
GRADIENT = "fake_quantize_grad"
QDQ = {"tensorflow-qdq": "HALF_TO_EVEN", "tensorflow-qdq-half-up": "HALF_UP"}
# (dialects, operators, the conformance tests that guard each of those in each dialect)
TABLE = [
    (
        "pytorch",
        "quantize dequantize",
        lambda d: each_case(partial(test_recordings.test_torch_quantize, d), "torch-2.14.1", "x")(),
    ),
    (
        "pytorch",
        f"fake_quantize {GRADIENT}",
        lambda d: test_pytorch.test_fake_quantize_per_tensor_and_its_gradient(-128, 127, f32),
    ),
    ("pytorch", GRADIENT, lambda d: test_pytorch.test_learnable_per_channel_terms_are_exact(-8, 7)),
    ("pytorch", "add", lambda d: test_pytorch.test_add("uint8")),
    (
        "pytorch-qnnpack",
        "add",
        partial(test_arithmetic.test_add_in_the_other_engines_of_pytorch, "uint8"),
    ),
    ("pytorch", "multiply", lambda d: test_arithmetic.test_pytorch_multiply("uint8")),
    ("onnxruntime", "multiply", lambda d: test_arithmetic.test_onnxruntime_multiply("int8")),
    ("pytorch", "calibrate", lambda d: test_pytorch.test_observers(0, 255, False)),
    (
        "pytorch-fused",
        "fake_quantize calibrate",
        lambda d: test_pytorch.test_fused_observer(-128, 127, True),
    ),
    (
        "pytorch-2.13",
        "quantize",
        lambda d: test_pytorch.test_quantize_and_dequantize_per_tensor("int8"),
    ),
    (
        "pytorch-decomposed",
        "quantize dequantize",
        lambda d: test_pytorch.test_decomposed_per_tensor("int8", f32),
    ),
    (
        " ".join(test_from_source.ORDERS),
        f"quantize dequantize fake_quantize {GRADIENT}",
        test_from_source.test_cuda_forward_and_mask,
    ),
    (
        "executorch",
        "quantize dequantize",
        lambda d: test_executorch.test_quantize_and_dequantize("int8", f32),
    ),
    ("executorch", "add", lambda d: test_executorch.test_add("uint8")),
    ("executorch", "calibrate", lambda d: test_executorch.test_choice_of_parameters("int8")),
    (
        "tensorflow tensorflow-vars",
        "fake_quantize",
        lambda d: test_tensorflow.test_args_and_vars(8, False),
    ),
    (
        "tensorflow tensorflow-vars",
        GRADIENT,
        lambda d: test_tensorflow.test_args_and_vars_gradients(8, False),
    ),
    (
        "tensorflow",
        "quantize dequantize",
        lambda d: test_tensorflow.test_codes_dequantize_to_what_the_runtime_gives("int8"),
    ),
    (
        "tensorflow-patch",
        "fake_quantize",
        lambda d: each_case(test_recordings.test_tensorflow, "tensorflow-2.8.4", "x")(),
    ),
    (
        " ".join(QDQ),
        "fake_quantize",
        lambda d: test_tensorflow.test_quantize_and_dequantize(f32, True, False, QDQ[d]),
    ),
    (
        "tensorflow-qdq",
        GRADIENT,
        lambda d: test_tensorflow.test_quantize_and_dequantize_gradient(f32, 1),
    ),
    (
        "mxnet",
        "quantize_asym dequantize",
        lambda d: (
            test_from_source.test_mxnet_native(),
            test_from_source.test_mxnet_native_witnesses(),
        ),
    ),
    (
        "mxnet-onednn",
        "quantize_asym",
        lambda d: each_case(test_recordings.test_mxnet, "mxnet-1.9.1", "x")(),
    ),
    (
        " ".join(test_onnxruntime.OPSETS),
        "quantize dequantize",
        partial(test_onnxruntime.test_per_tensor, "int8"),
    ),
    ("onnxruntime", "add", lambda d: test_onnxruntime.test_add("uint8")),
    (
        "onnxruntime-quantizer",
        "quantize",
        lambda d: test_measuring.test_onnxruntime_quantizer("uint8", f32, False),
    ),
    (LITERT, "quantize dequantize", partial(test_litert.test_quantize_and_dequantize, "int8")),
    (LITERT, "requantize", partial(test_litert.test_requantize, "int8", "int8")),
    (LITERT, "add", partial(test_litert.test_add, "int8")),
]
GUARDS = [
    (dialect, op, test)
    for dialects, ops, test in TABLE
    for dialect in dialects.split()
    for op in ops.split()
]


def on_codes(dialect, op, witness):
    """Sixteen elements fill a vector."""
    names = ["a", "b"] if op == "add" else ["codes"]
    codes = [np.full(16, witness[name]) for name in names]
    scales, zeros = (
        [witness[f"{kind} of {owner}"].item() for owner in (*names, "the result")]
        for kind in ("scale", "zero_point")
    )
    if dialect == "onnxruntime":
        test_onnxruntime.check_add(*codes, scales, zeros)
    elif op == "add":
        test_litert.check_add(dialect, *codes, scales, zeros)
    else:
        source, target = map(sb.Affine, scales, zeros)
        tensors = map(litert.Tensor, codes * 2, scales, zeros)
        got = sb.requantize((*codes, source), target, dialect).codes
        assert_same_bits(got, litert.run(dialect, "QUANTIZE", *tensors))


def in_tensorflow(dialect, op, witness):
    ends = [float(witness[name]) for name in ("min", "max", "lowest", "highest") if name in witness]
    tensors = [f32([witness[name], *ends]) for name in ("dy", "x") if name in witness]
    name = f"fake_quant_with_min_max_{'vars' if dialect.endswith('vars') else 'args'}"
    name, arguments, settings = name + "_gradient" * (op == GRADIENT), [*tensors, *ends], {}
    if dialect in QDQ:
        name = "quantize_and_dequantize_v2"
        settings = {"range_given": "min" in witness, "round_mode": QDQ[dialect]}
    ours, real = (getattr(m, name)(*arguments, **settings) for m in (tensorflow, tf.quantization))
    assert_same_bits(ours[0], real[0])


# Some steps show only with rare parameters. The runtime is then asked about the very input found.
ON_A_WITNESS = dict.fromkeys(["onnxruntime", *test_litert.RESOLVERS], on_codes)
ON_A_WITNESS |= dict.fromkeys(["tensorflow", "tensorflow-vars", *QDQ], in_tensorflow)
# These have no runtime to ask. The steps that they miss are shared with a dialect that has one.
UNCAUGHT = {
    ("tensorflow-patch", "fake_quantize"): {
        f"{rule}, in a step on the parameters"
        for rule in ("round ties to even", "add a half and round down")
    },
} | {
    (name, GRADIENT): {"compute in float16", "compute in bfloat16"}
    for name in test_from_source.ORDERS
}


def other_bound(step):
    """What a gradient's mask turns on."""
    swapped = {Op.LT: Op.LE, Op.LE: Op.LT}.get(step.op)
    return node(swapped, step.type, *step.args) if swapped else None


@cache
def mutants(graph):
    """By description and occurrence, so that a name means the same in a test's every graph."""
    counts, named = Counter(), {}
    for change in single_changes(graph, [("bound", "move a bound by one", other_bound)]):
        counts[change.description] += 1
        named[change.description, counts[change.description]] = change.graph
    return named


def drawn_inputs(graph, codes, count=20_000):
    """Each element has parameters of its own, half of them round numbers, and is near a tie."""
    rng = np.random.default_rng(0)
    unit, is_round = rng.choice([1, 0.1, 0.01, 1 / 255, 1 / 256], count), rng.random(count) < 0.5

    def positive():
        multiples = np.where(is_round, rng.integers(1, 9, count), rng.uniform(1, 9, count))
        return f32(unit * multiples)

    def code():
        return rng.integers(codes.min, codes.max, count, endpoint=True)

    scale, zero_point = positive(), code() * rng.integers(2, size=count)
    zero = zero_point + rng.choice([0, 0, 0.3, 0.5], count)
    low, high = (codes.min - zero) * scale, np.maximum(codes.max - zero, 0) * scale
    ties = f32((code() + rng.integers(-4, 5, count) / 2 - zero_point) * scale)
    x = (ties.view(np.int32) + rng.integers(-1, 2, count, np.int32) * (ties != 0)).view(f32)
    if any(step.op is Op.LOWEST for step in graph.steps):
        x = x.clip(low, high)
    given = {"x": x, "data": x, "scale": scale, "zero_point": zero_point}
    given |= {"min": low, "max": high, "lowest": low, "highest": high}
    drawn = {}
    for step in graph.steps:
        if step.op in (Op.INPUT, Op.LOWEST, Op.HIGHEST):
            other = positive() if step.type in FLOATS else code()
            drawn[step] = given.get(step.label or str(step.op), other).astype(step.type)
    return drawn


def witnesses(graph, codes):
    """An input for each mutant that a seeded search can tell from the formula. Many it cannot."""
    graph, own_term = without_shortcuts(graph), lambda total, terms: terms
    drawn = drawn_inputs(graph, codes)
    known = reference.evaluate(graph.outputs, drawn, own_term)
    for name, mutant in mutants(graph).items():
        changed = reference.evaluate(mutant.outputs, known, own_term)
        for a, b in zip(graph.outputs, mutant.outputs, strict=True):
            for index in np.flatnonzero(differing(*np.broadcast_arrays(known[a], changed[b])))[:1]:
                yield (
                    name,
                    {step.label or str(step.op): values[index] for step, values in drawn.items()},
                )


def passes(dialect, op, test, mutant, seen):
    def execute(request, operands, out=None):
        binding, operands = bound(request, operands)
        problem = binding.problem
        if (request.dialect, request.call) == (dialect, op):
            seen[problem.graph] = request.forms[-1].codes
            problem = replace(problem, graph=mutants(problem.graph).get(mutant, problem.graph))
        return reference.run(problem, operands)[0]

    with running_on(execute):
        try:
            test(dialect)
        except AssertionError:
            return False
    return True


@pytest.mark.parametrize(
    ("dialect", "op", "test"), GUARDS, ids=[f"{d} {op}" for d, op, _ in GUARDS]
)
def test_every_single_change_is_caught(dialect, op, test):
    seen = {}
    assert passes(dialect, op, test, None, seen)
    found = dict(item for graph, codes in seen.items() for item in witnesses(graph, codes))
    assert len(found) >= (2 if op in ("dequantize", "calibrate", GRADIENT) else 10)
    uncaught = set()
    for name, witness in found.items():
        if not passes(dialect, op, test, name, {}):
            continue
        if dialect in ON_A_WITNESS:
            at_witness = partial(ON_A_WITNESS[dialect], op=op, witness=witness)
            assert passes(dialect, op, at_witness, None, {}), witness
            assert not passes(dialect, op, at_witness, name, {}), name
        else:
            uncaught.add(name[0])
    assert uncaught == UNCAUGHT.get((dialect, op), set())


def test_every_dialect_is_guarded():
    """By itself, or by another with the very same quantizer."""
    guarded = {REGISTRY[dialect].formulas["quantize"] for dialect, *_ in GUARDS}
    assert guarded == {REGISTRY[dialect].formulas["quantize"] for dialect in calls.DIALECTS}
