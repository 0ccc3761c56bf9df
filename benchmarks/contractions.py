"""Single calls of `linear` and `conv2d`: python -m benchmarks.contractions

The peer is a model of that one node, which has packed its weights and need not look at them again.
It is timed on one thread and on all, and the quicker counts. Images are NHWC beside XNNPACK, and
NCHW beside ONNX Runtime, whose dialect is the one that it has on this processor.
"""

from functools import partial
from statistics import geometric_mean

import numpy as np

import samebits as sb
from benchmarks.timing import medians
from tests.models.real import onnxruntime_here
from tests.runtimes import litert
from tests.runtimes.contractions import litert_node, onnxruntime_layer
from tests.support.bits import assert_same_bits
from tests.support.contractions import Case, Shapes

CELLS = [
    Shapes((1, 128), (128, 128)),
    Shapes((1, 1024), (1024, 1024)),
    Shapes((16, 1024), (1024, 1024)),
    Shapes((128, 768), (768, 768)),
    Shapes((1, 16, 16, 16), (16, 3, 3, 16), padding="same"),
    Shapes((1, 56, 56, 64), (128, 1, 1, 64)),
    Shapes((8, 28, 28, 64), (64, 3, 3, 64), padding="same"),
    Shapes((8, 64, 64, 3), (32, 3, 3, 3), (2, 2), "same"),
    Shapes((8, 56, 56, 32), (32, 3, 3, 1), padding="same"),
]


def drawn(shapes, x_type):
    """Its weights are bell-shaped, as trained ones are."""
    rng, codes, channels = np.random.default_rng(0), sb.Int.of(x_type), shapes.w[0]
    x = rng.integers(codes.min, codes.max, shapes.x, x_type)
    w = rng.normal(0, 36, shapes.w).clip(-127, 127).astype(np.int8)
    grid = sb.Affine(np.float32(0.05), codes.min + 125, x_type)
    w_grid = sb.Affine(np.float32(rng.uniform(2e-4, 6e-4, channels)), axis=0)
    bias = rng.integers(-999, 999, channels, np.int32)
    return Case(shapes, sb.Quantized(x, grid), sb.Quantized(w, w_grid), bias, grid)


def beside_xnnpack(shapes, counts):
    layer = drawn(shapes, "int8")
    name, tensors, options = litert_node(layer)
    peer = partial(litert.operator, "litert-xnnpack", name, *tensors, options=options)
    peers = {n: partial(peer(threads=n), layer.x.codes) for n in counts}
    return "litert-xnnpack", layer[1:], "NHWC", peers


def beside_onnxruntime(shapes, counts):
    layer, peers = drawn(shapes, "uint8"), {}
    for count in sorted(counts):
        sb.set_num_threads(count)  # which the session follows
        peers[count] = partial(*onnxruntime_layer(layer))
    x, w = (
        q if layer.is_linear else q._replace(codes=q.codes.transpose(0, 3, 1, 2).copy())
        for q in layer[1:3]
    )
    return onnxruntime_here(), (x, w, *layer[3:]), "NCHW", peers


def main():
    print("| x | w | dialect | µs | runtime, µs | x runtime |\n|---|---|---|--:|--:|--:|")
    ratios = []
    for beside in (beside_xnnpack, beside_onnxruntime):
        for shapes in CELLS:
            dialect, operands, layout, peers = beside(shapes, {1, sb.get_num_threads()})
            ours = partial(sb.conv2d, *operands, dialect, *shapes[2:], layout)
            ours = partial(sb.linear, *operands, dialect) if len(shapes.w) == 2 else ours
            assert_same_bits(ours().codes, peers[1]())
            times = medians({"ours": ours, **peers})
            own, peer = times.pop("ours"), min(times.values())
            ratios.append(peer / own)
            figures = f"{own:,.1f} | {peer:,.1f} | {peer / own:.2f}"
            print(f"| {shapes.x} | {shapes.w} | {dialect} | {figures} |", flush=True)
    print(f"\nGeometric mean: {geometric_mean(ratios):.2f}x the runtime.")


if __name__ == "__main__":
    main()
