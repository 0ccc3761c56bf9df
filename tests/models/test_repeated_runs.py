"""A model is prepared once, and from its second run on it is called by generated code."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits as sb
from samebits.models import feeds
from samebits.models.links import is_fixed
from tests.models import by_hand, networks, real
from tests.support.guard_pages import guarded


@pytest.fixture
def model():
    return sb.load_model(networks.tflite("uint8_ends"))


def samples(model, count):
    """Inputs, with the outputs of a model that has never run before."""
    for feed in feeds.batches(model.graph, None, count):
        yield *feed.values(), sb.load_model(model.path).run(feed, "litert")


def test_every_form_of_input(model, monkeypatch):
    (name,), ((x, y), (other, other_y)) = model.inputs, samples(model, 2)
    for form in (x, np.asfortranarray(x), x, x.repeat(2, 2)[:, :, ::2], np.int16(x), x.tolist()):
        np.testing.assert_equal(model.run(form, "litert"), y)
    for own, both in model.run(np.concatenate([x, other]), "litert").items():
        np.testing.assert_equal(both, np.concatenate([y[own], other_y[own]]))
    model.run(x, "litert")
    for wrong in (x[:, 1:], x[0], {"other": x}, {name: x, "other": x}):
        with pytest.raises(ValueError, match="input"):
            model.run(wrong, "litert")

    monkeypatch.delattr(feeds, "named")  # which only the slow way needs
    first, references = model.run(guarded(x, True), "litert"), sys.getrefcount(other)
    np.testing.assert_equal(model.run({name: other}, "litert"), other_y)
    np.testing.assert_equal(first, y)
    assert sys.getrefcount(other) == references


@pytest.mark.parametrize("count", [1, 3])
def test_several_callers(model, count, threads):
    inputs, expected = zip(*samples(model, 3), strict=True)
    model.run(inputs[0], "litert")
    threads(count)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda x: model.run(x, "litert"), inputs * 100)
    np.testing.assert_equal(tuple(results), expected * 100)


@pytest.mark.parametrize(("x_type", "w_type"), [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("MatMulInteger", [(2, 3, 9), (9, 5)], {}),
        ("ConvInteger", [(2, 6, 5, 4), (10, 3, 3, 3)], {"pads": [1, 2, 0, 1], "group": 2}),
    ],
)
def test_a_zero_point_that_changes_from_run_to_run(
    op, shapes, attributes, x_type, w_type, tmp_path
):
    rng, path = np.random.default_rng(0), tmp_path / "m.onnx"
    x, w = (rng.integers(256, size=own) for own in shapes)
    feed = {"x": x.astype(x_type), "zx": np.array(0, x_type)}
    constants = {"w": w.astype(w_type), "zw": np.array(3, w_type)}
    nodes = [by_hand.node(op, "x w zx zw", "y", **attributes)]
    path.write_bytes(by_hand.onnx_model(nodes, feed, constants).SerializeToString())
    model, dialect = sb.load_model(path), real.onnxruntime_here()
    for zero_point in (0, 77, 255):
        real.check(model, feed | {"zx": np.array(zero_point).astype(x_type)}, dialect)
    steps = model.plan({"x": x.shape, "zx": ()}, dialect).steps
    assert all(map(is_fixed, steps)) == ((op, x_type) != ("ConvInteger", "int8"))
