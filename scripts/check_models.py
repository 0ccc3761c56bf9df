"""Checks every tensor of whole models against their real runtimes.

`python -m scripts.check_models [--runs N] MODEL...`. `python -m benchmarks.networks` builds some.
Models of 224-pixel images get crops of photographs, and others get seeded inputs.
"""

import argparse

import numpy as np

import samebits as sb
from benchmarks.networks import images
from samebits.models import feeds
from tests.models import real


def feeds_for(model, count):
    (name, tensor), *_ = model.inputs.items()
    if 224 not in tensor.shape:
        return feeds.batches(model.graph, None, count)
    crops = images(count, seed=1)
    crops = crops if tensor.shape[-1] == 3 else crops.transpose(0, 3, 1, 2)
    if tensor.dtype != np.float32:
        crops = sb.quantize(crops, tensor.params, "litert").codes
    return feeds.batches(model.graph, {name: crops})


def settings_for(model):
    """Each dialect, with the session entries under which ONNX Runtime gives its bits."""
    if model.path.suffix == ".tflite":
        return dict.fromkeys(real.LITERT)
    if model.notes:  # Only so does it run every int8 group as an integer operator.
        return {"onnxruntime": {"session.qdqisint8allowed": "1"}}
    return dict.fromkeys(["onnxruntime", real.onnxruntime_here()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=sb.load_model)
    parser.add_argument("--runs", type=int, default=4)
    arguments = parser.parse_args()
    for model in arguments.models:
        for dialect, settings in settings_for(model).items():
            size = 0
            for feed in feeds_for(model, arguments.runs):
                tensors = real.check(model, feed, dialect, settings)
                size += sum(array.size for array in tensors.values())
            print(f"{model.path.name}, {dialect}: {len(tensors)} tensors, {size:,} elements, equal")
