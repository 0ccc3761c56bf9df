"""explain's reasons are true: making the change that one names removes the difference."""

import json
import re
from collections import Counter
from itertools import combinations, permutations

import ml_dtypes
import numpy as np
import pytest

import samebits as sb
from samebits.analysis.arrays import differs
from samebits.analysis.causes import Side, causes
from samebits.analysis.probes import probes
from samebits.analysis.roundings import RULES
from samebits.analysis.steps import Route, does
from samebits.analysis.subject import Subject
from samebits.dialects.registry import REGISTRY
from samebits.formula import cast, f64, i64, rint
from samebits.formula.graph import Graph, substitute
from tests.support import calls, inputs

f32 = np.float32
GRID = sb.Affine(0.1, 3, "int8")


@pytest.mark.parametrize(
    ("value", "grid", "dialects", "op", "sentence"),
    [
        (
            2.35,
            sb.Affine(0.1),
            ["pytorch", "onnxruntime"],
            "quantize",
            "multiplies by 1 / scale, where onnxruntime divides by scale",
        ),
        (
            0.5,
            sb.Affine(1.0, 1),
            ["pytorch", "pytorch-legacy"],
            "quantize",
            "rounds ties to even before it adds zero_point",
        ),
        (
            2.5,
            sb.Affine(1.0),
            ["onnxruntime", "litert"],
            "fake_quantize",
            "to even, where litert rounds ties away from zero",
        ),
        (
            0.5,
            sb.Affine(1 / 255, 0, "uint8"),
            ["onnxruntime", "pytorch-cuda"],
            "quantize",
            "in float32, where pytorch-cuda divides by scale in float64",
        ),
        (
            np.float16(1000),
            sb.Affine(0.3, 0, "int16"),
            ["onnxruntime", "onnxruntime-opset23"],
            "quantize",
            "rounds to float16",
        ),
        (
            (-2, sb.Affine(1.0)),
            sb.Affine(4.0),
            ["litert", "litert-optimized"],
            "requantize",
            "litert rounds ties away from zero, where litert-optimized rounds ties up",
        ),
        (
            ((1, sb.Affine(1.0)), (0, sb.Affine(1.0))),
            sb.Affine(2.0, 1),
            ["executorch", "onnxruntime"],
            "add",
            "executorch rounds ties to even before it adds zero_point, where onnxruntime rounds "
            "after: they round 0.5 and 1.5.",
        ),
        (
            0.011764706,
            sb.Affine(2 / 255, -1),
            ["pytorch", "onnxruntime"],
            "quantize",
            "pytorch multiplies by 1 / scale, where onnxruntime divides by scale: 1.4999999 "
            "against 1.5.",
        ),
        (
            ((-8, sb.Affine(0.008010663, 7)), (-64, sb.Affine(0.0062271305, -128))),
            sb.Affine(0.0068734908, -128),
            ["executorch", "onnxruntime"],
            "add",
            "against -87.5. That decides the tie at -87.5.",
        ),
        (
            0.01,
            GRID,
            ["pytorch-legacy", "tensorflow-qdq"],
            "quantize",
            "has zero on the code 3, where tensorflow-qdq has it on 0",
        ),
        (np.nan, GRID, ["pytorch", "onnxruntime"], "quantize", "clamps to at least -inf"),
    ],
)
def test_explain_says_why(value, grid, dialects, op, sentence):
    report = json.loads(json.dumps(sb.explain(value, grid, dialects, op).to_dict()))
    (parting,) = report["partings"]
    assert sentence in parting["reason"]
    assert len(set(report["results"].values())) == 2
    marked = report["steps"][dialects[1]][parting["own_step"]]
    assert f"> {marked['name']} = " in str(sb.explain(value, grid, dialects, op))


def test_an_add_is_explained_as_an_element_of_a_tensor():
    """Alone, these two would be exchanged, and give another code."""
    grids = [sb.Affine(scale, 0, "uint8") for scale in (0.1, 0.5, 0.6)]
    report = sb.explain(((2, grids[0]), (11, grids[1])), grids[2], ["onnxruntime"], "add")
    pair = ((np.uint8([2, 0]), grids[0]), (np.uint8([11, 0]), grids[1]))
    assert report.results["onnxruntime"] == sb.add(*pair, grids[2], "onnxruntime").codes[0]
    assert report.steps["onnxruntime"][0].expression.startswith("scale of a")


@pytest.mark.parametrize("op", ["quantize", "fake_quantize"])
@pytest.mark.parametrize("value", [0.25, -0.0, 1e9, np.nan, -np.inf])
def test_the_steps_end_on_each_dialects_result(value, op):
    report = sb.explain(value, GRID, calls.DIALECTS, op)
    parted = {parting.dialect for parting in report.partings}
    for name, result in report.results.items():
        expected = getattr(sb, op)(f32(value), GRID, name)
        assert not differs(result, np.asarray(expected[0] if op == "quantize" else expected))
        assert np.array_equal(report.steps[name][-1].value, result, equal_nan=True)
        assert (name in parted) == differs(result, report.results["pytorch"])


# Quantizing, restated in NumPy. The keys are the words that a reason has for each choice.
SCALINGS = {
    "multiplies by 1 / scale": lambda x, scale: x * (1 / f32(scale)),
    "divides by scale": lambda x, scale: x / f32(scale),
    "divides by scale in float64": lambda x, scale: np.float64(x) / scale,
}
TIES = {
    "rounds ties to even": np.rint,
    "rounds ties away from zero": lambda v: np.trunc(np.float64(v) + np.copysign(0.5, v)),
}
RECIPROCAL, DIVISION, WIDE_DIVISION = SCALINGS
EVEN, AWAY = TIES
RESTATED = {
    "pytorch": (RECIPROCAL, EVEN),
    "litert-xnnpack": (RECIPROCAL, EVEN),
    "onnxruntime": (DIVISION, EVEN),
    "litert": (DIVISION, AWAY),
    "pytorch-cuda": (WIDE_DIVISION, EVEN),
}


@pytest.mark.parametrize(("scale", "zero_point"), [(2 / 255, -1), (0.1, 3), (0.0473, -128)])
def test_doing_what_the_words_say_gives_the_other_result(scale, zero_point):
    """The words alone are read. Odd zero points make one step's value equal another's."""
    grid, count = sb.Affine(scale, zero_point), 0
    x = inputs.near_ties(scale, zero_point, zero_point, zero_point + 12)
    for first, other in permutations(RESTATED, 2):
        mine, theirs = (sb.quantize(x, grid, name).codes for name in (first, other))
        for value, wanted in zip(x[mine != theirs], theirs[mine != theirs], strict=True):
            reason = sb.explain(value, grid, [first, other]).partings[0].reason
            choices = RESTATED[first]
            for old, new in re.findall(rf"{first} (.*?), where {other} (.*?):", reason):
                old, new = (re.sub(r" in float32| \(.*\)", "", words) for words in (old, new))
                assert old in choices, reason
                assert new in RESTATED[other], reason
                choices = [new if choice == old else choice for choice in choices]
            code = TIES[choices[1]](SCALINGS[choices[0]](value, scale)) + zero_point
            assert max(code, -128) == wanted, reason
            count += 1
    assert count > 50


def test_the_sample_of_compare_differs_by_the_scaling():
    pixels, grid = f32(np.arange(256)) / 255, sb.Affine(2 / 255, -1)
    for other, words in [
        ("onnxruntime", "where onnxruntime divides by scale"),
        ("pytorch-decomposed", "where pytorch-decomposed multiplies by 1 / scale"),
        ("pytorch-cuda", "where pytorch-cuda divides by scale in float64"),
    ]:
        mine, theirs = (sb.quantize(pixels, grid, name).codes for name in ("pytorch", other))
        reasons = [
            sb.explain(x, grid, ["pytorch", other]).partings[0].reason
            for x in pixels[mine != theirs]
        ]
        assert reasons
        assert all(words in reason and "zero_point" not in reason for reason in reasons)


def with_the_change(element, own, other, found, side):
    """The result of a graph that is `own`'s, but has what the causes name from `other`'s."""
    graft = next((found[part].steps for part in ("whole", "before") if part in found), None)
    mine, theirs = graft[:: -1 if side else 1] if graft else (None, None)
    if "whole" in found:
        change = {own.result: other.result} if mine is own.end else {mine: theirs}
        outputs = substitute([own.result], change)
        return element.interpret(own.dialect, Graph(outputs))[0, ...]

    def zero_of(route):
        return Side.of(element, route, route.rounding).zero

    def moved(value, by):
        return f64(value) + by if by else value

    position, zero, rule = own.rounding.position, zero_of(own), own.rounding.rule
    if mine is own.same[own.rounding.operand]:
        position, zero = other.rounding.position, zero_of(other)
    elif graft:
        (position,) = substitute([position], {mine: theirs})
    if "zero" in found:
        position, zero = moved(position, zero_of(other) - zero), zero_of(other)
    if "rule" in found:
        told = found["rule"].sentence
        (rule,) = (name for name in RULES if re.search(f"{other.dialect} {does(name)}[,:]", told))
    last = other if "after" in found else own
    if (other if "rule" in found else own).rounding.position.type != f32:
        position = f64(position)
    rounded = cast(moved(RULES[rule](position), zero_of(last) - zero), last.rounding.step.type)
    outputs = substitute([last.result], {last.rounding.step: rounded})
    return element.interpret(own.dialect, Graph(outputs))[0, ...]


def on_codes(op, result, *grids):
    operands = [(np.int32([grid.dtype.max]), grid) for grid in grids]
    return Subject.of("explain", operands if grids[1:] else operands[0], result, op)


SUBJECTS = {
    f"{op} {np.dtype(real)}": Subject.of("explain", np.zeros(1, real), grid, op)
    for op, real, grid in [
        ("quantize", f32, sb.Affine(2 / 255, -1)),
        ("quantize", np.float16, sb.Affine(0.3, 1, "int16")),
        ("quantize", ml_dtypes.bfloat16, sb.Affine(-0.25, 5, "uint4")),
        ("fake_quantize", f32, sb.Range(-1.0, 1.3, "uint8", 0)),
        ("fake_quantize", np.float64, sb.Affine(f32(0.0473), 0, "-127..127")),
    ]
} | {
    "dequantize": on_codes("dequantize", None, GRID),
    "dequantize int32": on_codes("dequantize", None, sb.Affine(0.0473, 7, "int32", 0)),
    "requantize": on_codes("requantize", sb.Affine(0.173, 5), GRID),
    "requantize on ties": on_codes("requantize", sb.Affine(0.4, 5), GRID),
    "add": on_codes("add", sb.Affine(0.2, 5), GRID, sb.Affine(0.7, -2)),
    "add uint8": on_codes("add", *(sb.Affine(s, 121, "uint8") for s in (0.16, 0.04, 0.12))),
    "add int16": on_codes("add", *(sb.Affine(s, 0, "int16") for s in (0.02, 0.01, 0.03))),
}


def check_every_pair(blank, rng, each):
    """Tries `each` input on which two dialects differ, for every two. Counts the parts named."""
    able = [names[0] for names, _ in blank.outcomes(calls.DIALECTS, {})]
    subject, _ = probes(blank, able[0], able)
    results = {name: subject.run(name) for name in able}
    named = Counter()
    for pair in combinations(able, 2):
        where = np.flatnonzero(differs(*map(results.get, pair)))
        for index in rng.permutation(where)[:each]:
            element = subject.element((index,))
            routes = [Route.of(element, name) for name in pair]
            found = causes(element, *routes)
            for side, (own, other) in enumerate(permutations(routes)):
                got = with_the_change(element, own, other, found, side)
                assert not differs(got, results[other.dialect][index, ...]), (element, found)
            for cause in found.values():
                # The two sides of a reason say different things, and quote different numbers.
                words = re.fullmatch(
                    r"\S+ (.*), where \S+ (.*): (?:they round )?(\S+) a\w+ (\S+)\.", cause.sentence
                )
                assert words[1] != words[2], (element, cause)
                assert words[3] != words[4], (element, cause)
            named.update(found.keys())
    return named


@pytest.mark.parametrize("name", SUBJECTS)
def test_exchanging_the_named_steps_exchanges_the_results(name):
    named = check_every_pair(SUBJECTS[name], np.random.default_rng(0), each=3)
    assert named


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_half_that_a_user_adds_before_a_shift_is_a_rounding(is_constant):
    """43/87 is below the tie, but a multiplier of 8 bits takes it past."""

    def accumulator(acc, layer):
        multiplier, bits = i64(rint(256 / f64(layer.y.scale))), 8 + i64(layer.x.zero_point)
        if is_constant:
            return (i64(acc) * multiplier + 128) >> 8
        return ((i64(1) << (bits - 1)) + i64(acc) * multiplier) >> bits

    name = f"adds-a-half-{is_constant}"
    sb.register_dialect(name, lambda x, grid: x, accumulator=accumulator)
    x, w = (sb.Quantized(np.int8([[code]]), sb.Affine(1.0)) for code in (43, 1))
    try:
        report = sb.explain((x, w, None), sb.Affine(87.0), ["litert", name], "linear")
    finally:
        del REGISTRY[name]
    assert [int(code) for code in report.results.values()] == [0, 1]
    assert "0.4942528735632184 against 0.50390625" in report.partings[0].reason
    assert "rounds down" not in report.partings[0].reason
