"""Quantizes two published networks with the runtimes' own tools.

`python -m benchmarks.networks FOLDER` writes those that the folder lacks. The weights are timm's
(Apache-2.0), from Hugging Face. The images are crops of scikit-learn's two sample photographs.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np


def images(count, seed=0):
    """Normalised crops of 224 pixels, channels last."""
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(seed)
    corners = zip(rng.integers(0, 200, count), rng.integers(0, 400, count), strict=True)
    crops = [photos[i % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
    return np.float32((np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))


def published(name):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(name, "model.safetensors"))


def mobilenet_v2(path):
    import keras

    from tests.runtimes.converters import to_tflite

    weights = published("timm/mobilenetv2_100.ra_in1k")
    pairs = [("conv_stem", "bn1")]
    for block in sorted({key[:10] for key in weights if key.startswith("blocks.")}):
        names = [n for n in ("pw", "dw", "pwl") if f"{block}.conv_{n}.weight" in weights]
        names = names if "pwl" in names else names[::-1]
        pairs += [(f"{block}.conv_{n}", f"{block}.bn{i + 1}") for i, n in enumerate(names)]
    network = keras.applications.MobileNetV2(weights=None)
    layers = iter(layer for layer in network.layers if layer.weights)
    for convolution, norm in [*pairs, ("conv_head", "bn2")]:
        order = (2, 3, 0, 1) if convolution.endswith("dw") else (2, 3, 1, 0)
        next(layers).set_weights([weights[f"{convolution}.weight"].transpose(order)])
        (layer := next(layers)).epsilon = 1e-5
        parts = ("weight", "bias", "running_mean", "running_var")
        layer.set_weights([weights[f"{norm}.{part}"] for part in parts])
    next(layers).set_weights([weights["classifier.weight"].T, weights["classifier.bias"]])
    path.write_bytes(to_tflite(network, [images(16)], shapes=[(1, 224, 224, 3)], ends="int8"))


def float_resnet18():
    import torch
    from torch.nn import functional

    weights = {key: torch.tensor(w) for key, w in published("timm/resnet18.a1_in1k").items()}

    def layer(x, convolution, norm, stride=1):
        w = weights[f"{convolution}.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        x = functional.conv2d(x, w, None, stride, w.shape[-1] // 2)
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    class ResNet18(torch.nn.Linear):
        def forward(self, x):
            x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
            for name in (f"layer{stage}.{block}." for stage in "1234" for block in "01"):
                shrinks = f"{name}downsample.0.weight" in weights
                y = layer(x, f"{name}conv1", f"{name}bn1", 1 + shrinks).relu()
                if shrinks:
                    x = layer(x, f"{name}downsample.0", f"{name}downsample.1", 2)
                x = (layer(y, f"{name}conv2", f"{name}bn2") + x).relu()
            return super().forward(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    network = ResNet18(512, 1000)
    network.load_state_dict({part: weights[f"fc.{part}"] for part in ("weight", "bias")})
    return network


def resnet18(path, **options):
    import torch

    from tests.runtimes.converters import quantize_onnx

    batches = [{"image": image[None].transpose(0, 3, 1, 2)} for image in images(16)]
    with tempfile.TemporaryDirectory() as folder:
        source, names = Path(folder, "float.onnx"), {"input_names": ["image"]}
        example = (torch.tensor(batches[0]["image"]),)
        torch.onnx.export(
            float_resnet18(), example, source, dynamo=False, output_names=["logits"], **names
        )
        quantize_onnx(source, path, batches, **options)


BUILDERS = {
    "mobilenet_v2.tflite": mobilenet_v2,
    "resnet18_defaults.onnx": resnet18,
    "resnet18_uint8.onnx": partial(resnet18, activations="uint8", per_channel=True),
}


def built(folder):
    """The path of each network, which is built if it is not there."""
    paths = [Path(folder, name) for name in BUILDERS]
    for path in paths:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            BUILDERS[path.name](path)
    return paths


if __name__ == "__main__":
    print(*built(sys.argv[1]), sep="\n")
