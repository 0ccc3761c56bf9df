"""Every tensor of whole networks equals the real runtime's."""

import numpy as np
import pytest

import samebits as sb
from samebits.models import feeds
from tests.models import networks, real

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
