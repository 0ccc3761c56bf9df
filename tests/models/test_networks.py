"""Every tensor of whole networks equals the real runtime's."""

from itertools import product

import numpy as np
import pytest

import samebits as sb
from samebits.dialects.registry import REGISTRY
from samebits.models import feeds
from samebits.models.plan import Planner
from tests.conformance.test_recordings import recorded
from tests.models import networks, real
from tests.support.bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")


def feed_for(model, batch):
    runs = feeds.batches(model.graph, None, batch)
    return {name: np.concatenate([run[name] for run in runs]) for name in model.inputs}


@pytest.mark.parametrize("dialect", real.LITERT)
@pytest.mark.parametrize("name", networks.TFLITE)
def test_from_tensorflows_converter(name, dialect):
    model = sb.load_model(networks.tflite(name))
    # TensorFlow Lite Micro cannot resize an input.
    real.check(model, feed_for(model, 1 if dialect == "tflite-micro" else 5), dialect)


@pytest.mark.parametrize(
    "recipe",
    [
        ("residual", "QDQ"),
        ("residual", "QOperator"),
        ("residual", "QOperator", "int8", "int8", False),
        ("residual", "QDQ", "uint8", "uint8", False),
        ("chain", "QDQ", "int8"),
        ("chain", "QOperator"),
        ("attention", "QDQ"),
        ("attention", "QOperator"),
        ("dense", "dynamic"),
        ("dense", "QDQ"),
    ],
    ids=lambda recipe: "-".join(map(str, recipe)),
)
def test_from_onnx_runtimes_quantizer(recipe):
    model = sb.load_model(networks.onnx(*recipe))
    assert not model.notes
    for dialect in {"onnxruntime", real.onnxruntime_here()}:
        real.check(model, feed_for(model, 5), dialect)


def test_saturating_pairs_from_a_recording(tmp_path):
    """On a processor with VNNI, the live runtime sums exactly."""
    (case,) = recorded("network-avx2")
    (path := tmp_path / "m.onnx").write_bytes(case.model.tobytes())
    model = sb.load_model(path)
    tensors = model.run(case.x, "onnxruntime-avx2", all_tensors=True)
    assert b"".join(own.tobytes() for own in tensors.values()) == case.tensors.tobytes()
    assert (model.run(case.x, "onnxruntime")["y"] != tensors["y"]).any()


@pytest.mark.parametrize(
    ("build", "own", "others"),
    [
        (lambda: networks.tflite("classifier"), "litert", ["onnxruntime"]),
        (lambda: networks.tflite("sequence"), "litert", ["pytorch", "pytorch-qnnpack"]),
        (lambda: networks.onnx("residual", "QDQ"), "onnxruntime", ["litert", "tflite-micro"]),
    ],
)
def test_a_model_runs_in_another_runtimes_dialect(build, own, others):
    """No runtime can be asked, so each node must be within a rounding of the model's own."""
    model = sb.load_model(build())
    feed = feed_for(model, 2)
    tensors = model.run(feed, own, all_tensors=True)
    for dialect, node in product(others, model.graph.nodes):
        if node.outputs[0].coding:
            (y,) = Planner(model.graph, dialect, feed | tensors).redo(node)
            assert abs(y.astype(int) - tensors[node.writes[0]]).max() <= 2, (dialect, node)


def test_a_users_dialect_is_a_golden_model():
    own = REGISTRY["litert"].formulas
    sb.register_dialect("npu", own["quantize"], add=own["add"], accumulator=own["accumulator"])
    try:
        model = sb.load_model(networks.tflite("sequence"))
        feed = feed_for(model, 3)
        assert_same_bits(*(model.run(feed, name)["Identity"] for name in ("npu", "litert")))
    finally:
        del REGISTRY["npu"]


def test_a_users_dialect_borrows_the_layers_that_it_has_no_formula_for():
    name, lender, model = "borrower", "litert", sb.load_model(networks.tflite("gated"))
    own, feed = REGISTRY[lender].formulas, feed_for(model, 1)
    with pytest.raises(ValueError, match="no layers to lend"):
        sb.register_dialect(name, own["quantize"], like="tensorflow")
    sb.register_dialect(name, own["quantize"], accumulator=own["accumulator"], like=lender)
    try:
        np.testing.assert_equal(model.run(feed, name), model.run(feed, lender))
    finally:
        del REGISTRY[name]


def test_an_input_may_be_a_quantized_on_its_grid():
    model = sb.load_model(networks.tflite("gated"))
    feed, grid = feed_for(model, 1), model.inputs["x0"].params
    given = feed | {"x0": sb.Quantized(feed["x0"], sb.Affine(float(grid.scale), grid.zero_point))}
    np.testing.assert_equal(model.run(given, "litert"), model.run(feed, "litert"))
    with pytest.raises(ValueError, match="but the model takes codes on"):
        model.run(feed | {"x0": sb.Quantized(feed["x0"], sb.Affine(7.0))}, "litert")


def test_inputs_are_checked_and_results_are_the_callers_own():
    model = sb.load_model(networks.tflite("gated"))
    feed = feed_for(model, 1)
    first = model.run(feed, "litert")
    kept = {name: own.copy() for name, own in first.items()}
    model.run({name: ~own for name, own in feed.items()}, "litert")
    np.testing.assert_equal(first, kept)
    np.testing.assert_equal(model.run({n: own.tolist() for n, own in feed.items()}, "litert"), kept)
    assert list(first) == list(model.outputs)
    for inputs, cause in [
        (feed["x0"], "pass a mapping"),
        ({"x0": feed["x0"]}, "those given are"),
        (feed | {"x0": feed["x0"] / 3}, r"not int8. Its codes are on Affine\("),
        (feed | {"x0": feed["x0"][:, 1:]}, r"takes \(None, 7, 6, 3\)"),
        (feed | {"x1": "text"}, "must hold numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            model.run(inputs, "litert")
