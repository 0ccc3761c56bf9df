"""From its second run on, a model is called by generated code."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits as sb
from samebits.models import feeds
from tests.models import networks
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
