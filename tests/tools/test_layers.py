"""explain, compare, identify and vectors on whole layers."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import samebits as sb
from samebits.analysis.steps import Route
from samebits.analysis.subject import Subject
from tests.runtimes import litert
from tests.support.bits import assert_same_bits
from tests.support.layers import drawn, fractions, grid

BYTES, WEIGHTS = sb.Affine(0.02, 120, "uint8"), sb.Affine([0.001, 0.0023, 0.0007], axis=0)
RESULT = sb.Affine(0.1, 3, "uint8")
STRIDED = {"stride": 2, "padding": "same", "layout": "NHWC"}


def operands(vectors):
    (x, w, bias), grids = vectors.inputs, vectors.grids
    return sb.Quantized(x, grids[0]), sb.Quantized(w, grids[1]), bias


@pytest.fixture(scope="module")
def saturating():
    return sb.vectors(RESULT, "onnxruntime-avx2", "conv2d", [BYTES, WEIGHTS], **STRIDED)


@pytest.mark.parametrize(
    ("acc", "dialects", "reason"),
    [
        (-2, ("tflite-micro", "litert-optimized"), "away from zero, where .* rounds ties up"),
        (10, ("litert", "litert-xnnpack"), "away from zero, where .* to even: 3.0 against 2.0"),
        (
            5,
            ("tflite-micro", "litert"),
            r"shifts right by 31 \(rounds ties up\).*: 1.5 against 1.25",
        ),
    ],
)
def test_the_reason_for_an_accumulator(acc, dialects, reason):
    x, w = (sb.Quantized(np.int8([[code]]), sb.Affine(0.5)) for code in (acc - 1, 1))
    explanation = sb.explain((x, w, np.int32([1])), sb.Affine(1.0), dialects, op="linear")
    assert re.search(reason, explanation.partings[0].reason)
    steps = {step.name: step.value for step in explanation.steps[dialects[0]]}
    assert (steps["products"], steps["acc"]) == (acc - 1, acc)


def test_saturation_is_the_reason_exactly_where_it_matters(saturating):
    given, names = operands(saturating), ["onnxruntime", "onnxruntime-avx2"]
    codes = [sb.conv2d(*given, RESULT, name, **STRIDED).codes for name in names]
    # Bare accumulators of a convolution are ConvInteger's, whose pairs differ.
    exact = sb.conv2d(*given, None, names[0], **STRIDED)
    for at in np.argwhere(codes[0] != codes[1])[::50].tolist():
        explanation = sb.explain(given, RESULT, names, "conv2d", at=at, **STRIDED)
        ((*_, reason),) = explanation.partings
        a, b, c, d, total, kept, _, _, own, wanted = map(int, re.findall(r"-?\d+", reason)[2:])
        assert (a * b + c * d, np.clip(total, -32768, 32767)) == (total, kept)
        assert own != wanted == exact[*at]
        assert list(explanation.results.values()) == [each[*at] for each in codes]


def test_saturation_is_no_reason_where_both_saturate():
    x = sb.Quantized(np.uint8([255, 255, 1]), sb.Affine(1.0, 0, "uint8"))
    given = (x, sb.Quantized([[127, 127, 1]], sb.Affine(1.0)), None)
    names = ["onnxruntime-avx2", "pytorch-onednn"]
    (parting,) = sb.explain(given, sb.Affine(65536.0, 1, "uint8"), names, "linear").partings
    assert parting.reason.startswith("onnxruntime-avx2 rounds ties to even before it adds")


X = drawn((3, 5, 6, 19), 0.05, "uint8", 3)


@pytest.mark.parametrize(
    ("op", "x", "params", "options"),
    [
        ("conv2d", (X, drawn((19, 3, 3, 1), 0.01, "int8"), np.arange(19)), RESULT, STRIDED),
        ("conv2d", (X, drawn((4, 5, 2, 3), 0.01, "int8"), None), None, {"dilation": 2}),
        ("linear", (X, drawn((7, 19), 0.01, "int8"), None), RESULT, {"clamp": (3, 90)}),
        ("average_pool2d", X, X.params, {"size": 3, "padding": 1}),
        ("mean", X, RESULT, {"axis": (1, 2), "keepdims": True}),
        ("softmax", X, fractions("uint8"), {"axis": 1}),
        ("concatenate", (X, X._replace(params=BYTES)), RESULT, {"axis": 2}),
        ("pad", X, X.params, {"widths": [(1, 1)] * 4}),
    ],
)
def test_a_route_ends_in_the_result(op, x, params, options):
    subject, rng = Subject.of("explain", x, params, op, **options), np.random.default_rng(0)
    for dialect in ("litert-optimized", "onnxruntime-avx2"):
        result = subject.run(dialect)
        for at in map(tuple, rng.integers(0, result.shape, (6, result.ndim)).tolist()):
            assert Route.of(subject, dialect, at).outcome == result[at]


def test_vectors_are_on_ties_and_tell_every_kernel_set_apart():
    params = grid(0.1, "int8", 3)
    vectors = sb.vectors(params, "litert", "linear")
    x, w, bias = given = operands(vectors)
    tensors = (
        litert.Tensor(x.codes, 0.1, 3),
        litert.Tensor(w.codes, w.params.scale, constant=True),
        litert.Tensor(bias, 0.1 * w.params.scale, constant=True),
        litert.Tensor(vectors.expected, 0.1, 3),
    )
    options = litert.schema.FullyConnectedOptionsT()
    assert_same_bits(
        vectors.expected, litert.run("litert", "FULLY_CONNECTED", *tensors, options=options)
    )
    ties = vectors.kinds == "tie"
    assert (sb.linear(*given, None, "litert")[ties] % 256 == 128).all()
    assert len(np.unique(vectors.expected[ties])) > 240
    assert len(sb.compare(given, params, op="linear").groups) == 4
    assert sb.identify(given, vectors.expected, params, op="linear").matches == ["litert"]


def test_vectors_saturate_pairs_and_reach_every_code(saturating):
    assert Counter(saturating.kinds.ravel())["pair"] > 20
    assert (
        len(np.unique(saturating.expected[np.isin(saturating.kinds, ("tie", "threshold"))])) > 240
    )
    given = operands(saturating)
    found = sb.identify(given, saturating.expected, RESULT, "conv2d", **STRIDED)
    assert found.matches == ["onnxruntime-avx2"]
    clamped = sb.identify(given, saturating.expected.clip(3, 63), RESULT, "conv2d", **STRIDED)
    assert clamped.change == ("onnxruntime-avx2", "range of codes", "use the codes 3..63")


def test_identify_offers_inputs_that_do_separate(saturating):
    x, w, bias = operands(saturating)
    x = x._replace(codes=np.full((1, 3, 3, 16), 120, np.uint8))
    observed = sb.conv2d(x, w, bias, RESULT, "litert", **STRIDED)
    found = sb.identify((x, w, bias), observed, RESULT, "conv2d", **STRIDED)
    json.dumps(found.to_dict())
    assert len(found.probes) >= 3
    for (codes,), results, at, _ in found.probes:
        assert len(set(results.values())) > 1
        for name, result in results.items():
            assert sb.conv2d((codes, BYTES), w, bias, RESULT, name, **STRIDED).codes[at] == result


def test_identify_finds_a_mean_that_rounds_down():
    observed = X.codes.sum((1, 2)) // 30
    change = sb.identify(X, observed, X.params, "mean", axis=(1, 2)).change
    assert change.description in ("round down", "truncate")


def test_vectors_of_a_layer_in_each_kind_of_file(saturating, tmp_path):
    arrays = [array.ravel() for array in saturating.columns.values()]
    for suffix in ("h", "csv", "mem"):
        saturating.save(tmp_path / f"v.{suffix}")
    bodies = re.findall(r"= \{(.*?)\}", (tmp_path / "v.h").read_text(), re.S)
    assert [list(map(int, re.findall(r"-?\d+", body))) for body in bodies] == list(
        map(list, arrays)
    )
    values = np.loadtxt(tmp_path / "v.csv", int, delimiter=",", skiprows=1, usecols=2)
    assert_same_bits(values, np.concatenate(arrays).astype(int))
    words = re.findall(r"^[0-9a-f]+$", (tmp_path / "v.mem").read_text(), re.M)
    assert [int(word, 16) for word in words] == [
        n for a in arrays for n in a.view(f"u{a.itemsize}")
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 3}, "conv2d has no option 'size'. It has stride"),
        ({"stride": 0}, "stride must be from 1"),
        ({"at": (0, 0)}, "the result has shape"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.explain((X, drawn((2, 5, 1, 1), 0.1, "int8"), None), RESULT, op="conv2d", **options)
