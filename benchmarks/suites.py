"""The cells, by suite. Each is (name, shape, a function from a float32 tensor to its contest)."""

from functools import partial

import ml_dtypes
import numpy as np

from benchmarks import forward as f
from benchmarks import frameworks

SIZES = {"1K": (8, 12, 11), "64K": (36, 40, 46), "1M": (96, 104, 106), "32M": (312, 320, 336)}
BLOCK_SIZES = {"1K": (3, 384), "64K": (43, 1536), "1M": (344, 3072), "32M": (10900, 3072)}
AXES = {None: "tensor", 0: "first axis", 1: "middle axis", 2: "last axis"}


def by_axis(name, function, axes, **settings):
    return {f"{name}, {AXES[axis]}": partial(function, axis=axis, **settings) for axis in axes}


def on(view, function, **settings):
    return lambda x: function(view(x), **settings)


def as_type(dtype):
    return lambda x: x.astype(dtype)


CORE = {
    **by_axis("pytorch fake-quantize", f.fake_quantize, AXES),
    "pytorch fake-quantize, float16": on(as_type(np.float16), f.fake_quantize),
    "pytorch fake-quantize, bfloat16": on(as_type(ml_dtypes.bfloat16), f.fake_quantize),
    **by_axis("pytorch quantize", f.quantize, AXES),
    **by_axis("pytorch dequantize", f.dequantize, (None, 2)),
    **by_axis("pytorch measured quantize", f.dynamic_quantize, (None, 0, 2)),
    "pytorch add": partial(f.add, dialect="pytorch"),
    **by_axis("tensorflow FakeQuant", f.tensorflow_fake_quant, (None, 2)),
    "tensorflow QDQ, range given": partial(f.tensorflow_qdq, measured=False),
    **by_axis("tensorflow QDQ, measured", f.tensorflow_qdq, (None, 1), measured=True),
    "executorch add": partial(f.add, dialect="executorch"),
    "executorch quantize": partial(f.quantize, dialect="executorch"),
    "mxnet, calibrated": partial(f.mxnet, measured=False),
    "mxnet, measured": partial(f.mxnet, measured=True),
}
DEPLOYMENT = {
    **by_axis("onnxruntime quantize", f.quantize, (None, 1), dialect="onnxruntime"),
    "onnxruntime dequantize": partial(f.dequantize, dialect="onnxruntime"),
    "onnxruntime measured quantize": partial(f.dynamic_quantize, dialect="onnxruntime"),
    **{
        f"{name} quantize": partial(f.quantize, dialect=name)
        for name in ("pytorch-decomposed", "litert", "litert-xnnpack")
    },
    **{
        f"{name} add": partial(f.add, dialect=name)
        for name in ("onnxruntime", "litert", "litert-optimized", "litert-xnnpack")
    },
    **{
        f"{name} requantize": partial(f.requantize, dialect=name)
        for name in ("litert", "litert-xnnpack")
    },
}
BLOCKS = {
    f"int4 blocks of {size}, {'measured' if measured else 'given'}": partial(
        f.int4_blocks, size=size, measured=measured
    )
    for measured in (False, True)
    for size in (32, 128)
}
TRAINING = {
    **by_axis("torch fixed, both passes", frameworks.torch_training, (None, 1), learnable=False),
    **by_axis(
        "torch learnable, both passes", frameworks.torch_training, (None, 0, 2), learnable=True
    ),
    "jax fixed, both passes": partial(frameworks.jax_training, learnable=False),
    **by_axis("jax learnable, both passes", frameworks.jax_training, (None, 2), learnable=True),
    "torch fake-quantize": partial(frameworks.fake_quantize, library="torch"),
    "jax fake-quantize": partial(frameworks.fake_quantize, library="jax"),
}
TENSORFLOW = {
    "tensorflow fake-quantize": partial(frameworks.fake_quantize, library="tensorflow"),
    "tensorflow Vars, both passes": frameworks.tensorflow_training,
}
SHAPES = [
    ("ResNet stem weight", (64, 3, 7, 7), partial(f.fake_quantize, axis=0)),
    ("ResNet 3x3 weight, measured", (512, 512, 3, 3), partial(f.dynamic_quantize, axis=0)),
    ("ResNet activation, 7x7 channels", (32, 512, 7, 7), partial(f.fake_quantize, axis=1)),
    (
        "ResNet activation, channels last, both passes",
        (16, 56, 56, 64),
        on(lambda x: x.transpose(0, 3, 1, 2), frameworks.torch_training, axis=1, learnable=False),
    ),
    (
        "transformer weight, bfloat16",
        (3072, 768),
        on(as_type(ml_dtypes.bfloat16), f.quantize, axis=0),
    ),
    (
        "transformer activation, float16",
        (8, 197, 768),
        on(as_type(np.float16), f.fake_quantize, axis=2),
    ),
    ("transformer activation, measured by token", (1576, 768), partial(f.dynamic_quantize, axis=0)),
    ("three channels last", (8, 224, 224, 3), partial(f.quantize, axis=3)),
    ("three channels last, measured", (8, 224, 224, 3), partial(f.dynamic_quantize, axis=3)),
    ("inner axis of 2", (4000, 130, 2), partial(f.fake_quantize, axis=1)),
    ("depthwise weight, channels of 9", (9600, 1, 3, 3), partial(f.fake_quantize, axis=0)),
    ("channels of 4", (100_000, 4), partial(f.quantize, axis=0)),
    ("channels of 4, measured", (100_000, 4), partial(f.dynamic_quantize, axis=0)),
    ("transposed", (1000, 1100), on(np.transpose, f.fake_quantize, axis=0)),
    ("sliced rows", (1000, 2304), on(lambda x: x[:, 768:1536], f.fake_quantize)),
    ("every other element", (1000, 2100), on(lambda x: x[:, ::2], f.fake_quantize)),
    ("float64", SIZES["1M"], on(as_type(np.float64), f.fake_quantize)),
    *(
        (name, SIZES[size], function)
        for name, function in {
            "pytorch drop-in, a new scale each call": frameworks.changing_parameters,
            "tensorflow drop-in, per channel": partial(
                f.tensorflow_fake_quant, axis=2, drop_in=True
            ),
            "executorch drop-in": f.add_drop_in,
            **by_axis("FakeQuantize module, both passes", frameworks.module, (None, 0)),
        }.items()
        for size in ("1K", "1M")
    ),
]


def _sized(cells, sizes):
    return [(name, shape, function) for name, function in cells.items() for shape in sizes.values()]


SUITES = {
    "core": _sized(CORE, SIZES),
    "deployment": _sized(DEPLOYMENT, SIZES),
    "blocks": _sized(BLOCKS, BLOCK_SIZES),
    "training": _sized(TRAINING, SIZES),
    "tensorflow": _sized(TENSORFLOW, SIZES),
    "shapes": SHAPES,
}
