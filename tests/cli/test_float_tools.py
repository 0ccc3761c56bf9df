"""The tools on FP8, FP6, FP4, MX and NVFP4, where each dialect chooses its own scales."""

import shlex

import ml_dtypes
import numpy as np
import pytest

import samebits as sb
from tests.runtimes.weights import to_torch
from tests.support.bits import assert_same_bits, differing

MXFP4, NVFP4, FLOAT8 = sb.Dynamic("mxfp4"), sb.Dynamic("nvfp4"), sb.Dynamic("float8_e4m3fn", 0)
W = np.random.default_rng(0).normal(0, 0.02, (32, 64)).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("dynamic", [MXFP4, NVFP4, FLOAT8], ids=str)
def test_compare_counts_codes_and_scales(dynamic):
    names = ["torchao", "compressed-tensors"]
    a, b = (sb.quantize(W, dynamic, name) for name in names)
    own = sb.compare(to_torch(W), dynamic, names).differences[names[1]]
    assert own.count == differing(a.codes, b.codes).sum() > 0
    scales = np.float32(a.params.scale) != np.float32(b.params.scale)
    assert own.scales == scales.sum() + (dynamic == NVFP4)


def test_equal_codes_on_other_scales_are_no_agreement():
    report = sb.compare(np.float32([5] * 16), NVFP4, ["torchao", "compressed-tensors"])
    assert [own.count for own in report.differences.values()] == [0, 0]
    assert len(report.groups) == 2


@pytest.mark.parametrize(
    ("block", "dynamic", "other", "reason"),
    [
        ([0.75, 6.5], MXFP4, "ocp", "down to a power of two: the peak 6.5 gets 2 against 1."),
        ([0.75, 6], MXFP4, "modelopt", "tie at 0.75 to even, where modelopt rounds it toward zero"),
        ([0, 6], MXFP4, "modelopt", "only the sign of the zero differs"),
        ([1, 5], NVFP4, "compressed-tensors", "chooses the tensor_divisor 540."),
        (
            [[1, 5]],
            FLOAT8,
            "ocp",
            "in the data's type, where ocp divides the peak by 448 in float32",
        ),
    ],
)
def test_explain_names_the_cause(block, dynamic, other, reason):
    report = sb.explain(np.array(block, W.dtype), dynamic, ["torchao", other])
    (parting,) = report.partings
    assert reason in parting.reason
    assert report.steps[other][0].value == np.max(block)


@pytest.mark.parametrize(
    ("dynamic", "dialect"), [(MXFP4, "modelopt"), (MXFP4, "ocp"), (NVFP4, "compressed-tensors")]
)
def test_identify_finds_the_dialect(dynamic, dialect):
    q = sb.quantize(W, dynamic, dialect)
    for observed in (q, q.codes.view(np.uint8), np.float32(q.codes), q.codes.view(np.uint8) + 0.0):
        report = sb.identify(W, observed, dynamic)
        assert dialect in report.matches
        assert "torchao" not in report.matches
    if dialect == "ocp":  # which differs from torchao-floor only at the lowest scale
        assert float(report.probes[0].peaks.peak) < 2.0**-120


def test_identify_names_the_change():
    even = sb.calibrate(W, MXFP4, "torchao-even")
    ceil = sb.calibrate(W, MXFP4, "torchao-ceil")
    codes, smaller = sb.quantize(W, even, "ocp").codes, np.float32(even.scale) / 4
    for observed, description in (
        (sb.quantize(W, ceil, "modelopt"), "choose the scales as torchao-ceil does"),
        ((codes, smaller), "store each scale times 0.25"),
        (sb.quantize(W, sb.Affine(smaller, dtype="mxfp4"), "ocp"), "multiply each scale by 0.25"),
    ):
        change = sb.identify(W, observed, MXFP4).change
        assert (change.kind, change.description[: len(description)]) == (
            "choice of scale",
            description,
        )
    grid = sb.Affine(1.0, dtype="float4_e2m1fn")
    change = sb.identify(np.float32([0.25, 2.5, -5]), [0.5, 3, -6], grid).change
    assert change.description == "round ties away from zero"


def test_integer_blocks_have_their_own_scales_too(cli):
    dynamic, names = sb.Dynamic("uint4", 1, 32, True), ["onnxruntime-nbits", "torchao"]
    np.savez("dump.npz", w=np.float32(W), q=sb.quantize(np.float32(W), dynamic, names[0]).codes)
    grid = ("--dtype=uint4", "--axis=1", "--block-size=32", "--symmetric", "--json")
    assert cli("identify", "dump.npz:w", "dump.npz:q", *grid)["matches"] == names[:1]
    (parting,) = sb.explain([[-0.5, 2]], dynamic, names).partings
    assert "nbits chooses the scale -0.25 and the zero_point 8, where torchao" in parting.reason


def test_what_is_no_code_is_refused():
    with pytest.raises(ValueError, match=r"observed holds 0\.7, which is not a float4_e2m1fn"):
        sb.identify([1.0], [0.7], MXFP4)
    with pytest.raises(ValueError, match=r"observed scales have shape \(3,\)"):
        sb.identify([1.0], ([4.0], [1, 1, 1]), MXFP4)


def test_measured_vectors_tell_the_dialects_apart(tmp_path):
    made = sb.vectors(MXFP4, "ocp", inputs=["bfloat16"])
    q = sb.quantize(made.inputs, MXFP4, "ocp")
    assert_same_bits(made.expected, q.codes)
    assert sb.identify(made.inputs, q, MXFP4).matches == ["ocp"]
    for suffix in (".npz", ".csv", ".h", ".mem"):
        made.save(tmp_path / f"v{suffix}")
    assert_same_bits(np.load(tmp_path / "v.npz")["scale"], q.params.scale.view(np.uint8))
    assert "uint8_t v_scale_bits[" in (tmp_path / "v.h").read_text()


def test_vectors_on_a_given_scale_hold_every_tie():
    x, expected = sb.vectors(sb.Affine(2.0, dtype="mxfp4"), "modelopt")
    assert {0.5, 1.5, 2.5, 3.5, 5, 7, 10} <= set(x.tolist())
    assert expected[x == 7].tolist() == [3]


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
def test_each_command_that_compare_prints_shows_a_cause(cli, dtype):
    np.save("w.npy", np.float32(W))
    printed = cli("compare", "w.npy", "--dtype", dtype)
    commands = printed.split("To see why:\n")[1].splitlines()
    assert commands
    for command in commands:
        report = cli(*shlex.split(command)[1:], "--json")
        assert len(set(report["results"].values())) == 2
        assert report["partings"]


@pytest.mark.parametrize("command", ["dialects", "compare"])
def test_the_lists_fit_a_screen(cli, command):
    printed = cli(command)
    assert len(printed.splitlines()) <= 45
    assert max(map(len, printed.splitlines())) <= 100
    assert {*printed.translate(str.maketrans(",*:", "   ")).split()} >= {*sb.dialects()}


def test_inspect_takes_blocks(cli):
    for op in ("quantize", "fake-quantize-grad"):
        assert ".entry" in cli(
            "inspect", op, "--dialect=modelopt", "--dtype=nvfp4", "--target=sm_90"
        )
