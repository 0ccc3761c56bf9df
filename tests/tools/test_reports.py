"""compare, explain and identify."""

import json

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.dialects.registry import REGISTRY
from samebits.formula import f32, trunc
from tests.support import calls, inputs

GRID = sb.Affine(0.1, 3, "int8")
X = inputs.near_ties(0.1, 3, -128, 127)
PAIR = tuple(
    sb.Quantized(q, sb.Affine(s, 0))
    for q, s in zip(inputs.code_pairs("int8"), (0.1, 0.7), strict=True)
)


def as_json(report):
    return json.loads(json.dumps(report.to_dict(), allow_nan=False))


def test_compare_groups_the_dialects_that_agree():
    report = sb.compare(X, GRID)
    results = {name: sb.quantize(X, GRID, name).codes for name in calls.DIALECTS}
    assert sorted(name for group in report.groups for name in group) == sorted(calls.DIALECTS)
    assert len(report.groups) == len({codes.tobytes() for codes in results.values()})
    for group in as_json(report)["groups"]:
        codes = results[group["dialects"][0]]
        assert all(np.array_equal(codes, results[name]) for name in group["dialects"])
        assert (
            group["differing"] == (codes != results["pytorch"]).sum() == sum(group["along_range"])
        )
        assert group["largest_difference"] == np.abs(np.int32(codes) - results["pytorch"]).max()
        assert all(codes[tuple(e["at"])] == e["result"] != e["baseline"] for e in group["examples"])
    assert report.moved == ["tensorflow-qdq", "tensorflow-qdq-half-up"]


def test_compare_measures_one_grid_for_all():
    x = torch.from_numpy(calls.tensor((9, 50), finite=True)).requires_grad_()
    dynamic = sb.Dynamic("int4", 1, 16)
    given = sb.compare(x, sb.calibrate(x, dynamic, "pytorch"), op="fake-quantize")
    assert as_json(sb.compare(x, dynamic, op="fake_quantize")) == as_json(given)


def test_compare_names_what_it_skipped():
    report = sb.compare(PAIR, sb.Affine(0.2), op="add")
    assert report.skipped["tensorflow"] == "it has no add"
    assert "Skipped" in str(report)
    assert ["litert"] in report.groups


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
            "litert-optimized adds 1 and gets 0",
        ),
        (
            ((1, sb.Affine(1.0)), (0, sb.Affine(1.0))),
            sb.Affine(2.0, 1),
            ["executorch", "onnxruntime"],
            "add",
            "onnxruntime",
        ),
    ],
)
def test_explain_says_why(value, grid, dialects, op, sentence):
    report = sb.explain(value, grid, dialects, op)
    (parting,) = as_json(report)["partings"]
    assert sentence in parting["reason"]
    assert len(set(as_json(report)["results"].values())) == 2
    assert report.steps[dialects[1]][parting["own_step"]].hex in str(report)


@pytest.mark.parametrize("op", ["quantize", "fake_quantize"])
@pytest.mark.parametrize("value", [0.25, -0.0, 1e9, np.nan, -np.inf])
def test_explain_ends_on_each_dialects_result(value, op):
    report = sb.explain(value, GRID, calls.DIALECTS, op)
    parted = {parting.dialect for parting in report.partings}
    for name, result in report.results.items():
        expected = getattr(sb, op)(np.float32(value), GRID, name)
        assert np.array_equal(result, expected[0] if op == "quantize" else expected, equal_nan=True)
        assert name in parted or np.array_equal(result, report.results["pytorch"], equal_nan=True)
    assert as_json(report)["op"] == op


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_identify_finds_each_dialect(dialect):
    observed = sb.quantize(X, GRID, dialect).codes
    (group,) = (group for group in sb.compare(X, GRID).groups if dialect in group)
    assert sorted(sb.identify(X, observed.tolist(), GRID).matches) == sorted(group)


def test_identify_gives_inputs_that_separate_the_matches():
    report = sb.identify([0.0, 1.0], [3, 13], GRID)
    probes = np.float32([probe["inputs"][0] for probe in as_json(report)["separating_inputs"]])
    assert len(report.matches) == 18
    assert len(sb.compare(probes, GRID, report.matches).groups) >= len(
        sb.compare(X, GRID, report.matches).groups
    )


S = np.float32(0.1)


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        (np.trunc(X / S) + 3, "tie rule"),
        (np.ceil(np.float64(X / S) - 0.5) + 3, "tie rule"),
        (np.trunc(np.float64(X * (1 / S)) + np.copysign(0.5, X)) + 3, "tie rule|reciprocal"),
        (np.rint(X / S + 3), "place of the zero point|precision"),
        (np.rint(np.float16(X) / np.float16(S)) + 3, "precision"),
    ],
)
def test_identify_finds_the_single_change(device, kind):
    report = sb.identify(X, device.clip(-128, 127), GRID)
    assert report.matches == []
    assert report.change.kind in kind.split("|")
    assert report.change.description in " ".join(str(report).split())


def test_identify_admits_when_nothing_fits():
    report = sb.identify(X, calls.codes(X.shape), GRID)
    assert (report.matches, report.change) == ([], None)


def test_identify_an_add():
    observed = sb.add(*PAIR, sb.Affine(0.2), "litert-optimized")
    assert sb.identify(PAIR, observed, sb.Affine(0.2), "add").matches == ["litert-optimized"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.compare(X, GRID, op="sub"), "op must be"),
        (lambda: sb.compare(X, GRID, []), "dialects is empty"),
        (lambda: sb.compare(X, GRID, op="add"), "pair of Quantized"),
        (lambda: sb.compare(X, sb.Affine([1, 2], axis=0)), "scale has 2 values"),
        (lambda: sb.explain([1, 2], GRID, ["pytorch"]), "one number"),
        (lambda: sb.identify(X, X[:5].astype(int), GRID), "observed has shape"),
        (lambda: sb.identify([1.0], [200], GRID), "observed holds 200"),
        (lambda: sb.identify([], [], GRID), "empty"),
        (lambda: sb.register_dialect("pytorch", f32), "taken"),
        (lambda: sb.register_dialect("a */ b", f32), "name must be"),
        (
            lambda: sb.register_dialect("mixed", lambda x, grid: x / grid.scale),
            "float32 and float64",
        ),
        (lambda: sb.register_dialect("branching", lambda x, grid: x if x > 0 else -x), "Use where"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_users_dialect_gets_kernels_gradients_and_tools():
    def quantize(x, grid):
        scaled = x / f32(grid.scale)
        return trunc(scaled) + f32(grid.zero_point)

    sb.register_dialect("truncating", quantize)
    try:
        x = torch.tensor([0.19, -0.19, 99], requires_grad=True)
        assert sb.quantize(x, GRID, "truncating").codes.tolist() == [4, 2, 127]
        sb.fake_quantize(x, GRID, "truncating").sum().backward()
        assert x.grad.tolist() == [1, 1, 0]
        assert sb.identify(*sb.vectors(GRID, "truncating"), GRID).matches == ["truncating"]
        assert "scaled = x / scale" in str(sb.explain(0.19, GRID, ["truncating", "litert"]))
    finally:
        del REGISTRY["truncating"]
