"""compare and identify."""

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
    results = {name: sb.quantize(X, GRID, name).codes for name in calls.INTEGER_DIALECTS}
    assert sorted(name for group in report.groups for name in group) == sorted(results)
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
    assert ["litert", "tflite-micro"] in report.groups


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_identify_finds_each_dialect(dialect):
    observed = sb.quantize(X, GRID, dialect).codes
    (group,) = (group for group in sb.compare(X, GRID).groups if dialect in group)
    assert sorted(sb.identify(X, observed.tolist(), GRID).matches) == sorted(group)


def test_identify_gives_inputs_that_separate_the_matches():
    report = sb.identify([0.0, 1.0], [3, 13], GRID)
    probes = np.float32([probe["inputs"][0] for probe in as_json(report)["separating_inputs"]])
    assert len(report.matches) == len(calls.INTEGER_DIALECTS) - 2  # the two that move the grid
    assert len(sb.compare(probes, GRID, report.matches).groups) >= len(
        sb.compare(X, GRID, report.matches).groups
    )


S = np.float32(0.1)


def away(steps):
    return np.trunc(np.float64(steps) + np.copysign(0.5, steps))


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        (np.trunc(X / S) + 3, "tie rule"),
        (np.ceil(np.float64(X / S) - 0.5) + 3, "tie rule"),
        (away(X * (1 / S)) + 3, "tie rule|reciprocal|place of the zero point"),
        (away(X / S + 3), "place of the zero point|tie rule|reciprocal"),
        (np.rint(np.float16(X) / np.float16(S)) + 3, "precision"),
    ],
)
def test_identify_finds_the_single_change(device, kind):
    report = sb.identify(X, device.clip(-128, 127), GRID)
    assert report.matches == []
    assert report.change.kind in kind.split("|")
    assert report.change.description in " ".join(str(report).split())


def test_identify_finds_the_witness_of_wrapping():
    report = sb.identify([30, -0.1], [44, 255], sb.Affine(0.1, 0, "uint8"))
    assert report.change[1:] == ("saturation", "wrap around instead of saturating")


WIDE = np.float32(np.random.default_rng(0).uniform(-40, 40, 500))
CODES = np.rint(WIDE / S) + 3


def wrapped(codes, bits=8):
    return (codes + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


@pytest.mark.parametrize("op", ["quantize", "fake_quantize"])
@pytest.mark.parametrize(
    ("dtype", "device", "description"),
    [
        ("int8", wrapped(CODES), "wrap around instead of saturating"),
        ("int4", wrapped(CODES, 4), "wrap around instead of saturating"),
        ("int8", wrapped(CODES.clip(-128)), "wrap around above the highest code"),
        ("int8", wrapped(CODES.clip(None, 127)), "wrap around below the lowest code"),
        ("int8", CODES.clip(-127, 127), "use the codes -127..127"),
        ("int8", CODES.clip(-64, 63), "use the codes -64..63"),
        ("int8", CODES.clip(3, 63), "use the codes 3..63"),
        ("-127..127", CODES.clip(-128, 127), "use the codes -128..127"),
        ("int4", CODES.clip(-128, 127), "use the codes -128..127"),
    ],
)
def test_identify_varies_saturation_and_the_codes(dtype, device, description, op):
    observed = device if op == "quantize" else (device - 3) * S
    report = sb.identify(WIDE, observed, sb.Affine(0.1, 3, dtype), op)
    assert report.change.description == description


def test_identify_finds_a_narrow_range_that_changes_the_scale():
    observed = sb.fake_quantize(WIDE, sb.Range(-30, 20, "1..255"), "tensorflow")
    report = sb.identify(WIDE, observed, sb.Range(-30, 20, "uint8"), "fake_quantize")
    assert report.change.description == "use the codes 1..255"


def test_identify_varies_integer_operators():
    grid = sb.Affine(0.2)
    clamped = sb.add(*PAIR, grid, "litert", clamp=(0, 30))
    assert sb.identify(PAIR, clamped, grid, "add").change == (
        "litert",
        "range of codes",
        "use the codes 0..30",
    )
    q = sb.Quantized(np.int16(range(-30000, 30000, 7)), sb.Affine(0.0017, 0, "int16"))
    wide = sb.requantize(q, sb.Affine(0.2, 0, "int16"), "litert").codes
    assert sb.identify(q, wrapped(wide), grid, "requantize").change.kind == "saturation"
    ratio = float(np.float32(0.0017)) / float(np.float32(0.2))
    once = sb.rescale(np.int32(q.codes), *sb.quantize_multiplier(ratio), "single").clip(-128, 127)
    assert "round once" in sb.identify(q, once, grid, "requantize").change.description


def test_the_tools_skip_dialects_that_refuse_a_negative_scale():
    grid, x = sb.Affine(-0.25, 1), np.float32([0.125, 0.375, 2])
    for report in (
        sb.compare(x, grid),
        sb.explain(0.125, grid),
        sb.identify(x, sb.quantize(x, grid, "onnxruntime"), grid),
    ):
        assert "positive" in report.skipped["mxnet"]
        assert "onnxruntime" not in report.skipped
        assert "Skipped" in str(report)
    assert sb.compare(x, grid, ["onnxruntime", "litert"], "fake_quantize").moved == []
    with pytest.raises(ValueError, match="positive"):
        sb.explain(0.125, grid, ["onnxruntime", "mxnet"])


@pytest.mark.parametrize(("axis", "block_size"), [(None, None), (0, None), (-1, None), (1, 16)])
def test_each_example_has_its_own_grid(axis, block_size):
    x = calls.tensor((9, 50), finite=True)
    report = sb.compare(x, calls.affine(x.shape, "int8", axis, block_size))
    examples = [(name, e) for name, own in report.differences.items() for e in own.examples]
    assert len(examples) > 20
    for name, example in examples:
        results = sb.explain(*example.inputs, example.params, ["pytorch", name]).results
        assert list(results.values()) == [example.baseline, example.result]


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
