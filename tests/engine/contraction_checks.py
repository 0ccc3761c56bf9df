"""Compiled layers against the interpreter, by every method that a processor has.

It needs only NumPy, so it also runs on other processors, real or emulated.
"""

from unittest import mock

import numpy as np

import samebits as sb
from samebits.compiler.cpu.contract import choice, plan
from samebits.compiler.cpu.contract.dots import dots
from tests.support.bits import assert_same_bits
from tests.support.contractions import Shapes, case
from tests.support.guard_pages import guarded
from tests.support.interpreter import interpreted

# (shapes, dialect, type of x), which between them need every part of a kernel.
LAYERS = [
    (Shapes((2, 9, 7, 34), (37, 3, 3, 34), padding="same"), "litert", "int8"),
    (Shapes((1, 6, 5, 32), (64, 3, 3, 32), padding=((1, 0), (0, 2))), "onnxruntime-avx2", "uint8"),
    (Shapes((1, 9, 9, 3), (5, 3, 3, 3), (2, 2), "same"), "pytorch", "uint8"),
    (Shapes((1, 5, 6, 5), (33, 3, 3, 5), padding="same"), "pytorch-onednn", "uint8"),
    (Shapes((1, 7, 6, 37), (37, 3, 3, 1), (1, 2), "same"), "pytorch", "uint8"),
    (Shapes((2, 5, 19, 9), (9, 2, 3, 1), padding=2, dilation=(2, 3)), "litert-optimized", "int8"),
    (Shapes((2, 4, 5, 11), (44, 3, 2, 1), (2, 1), "same"), "onnxruntime-avx2", "uint8"),
    (Shapes((1, 4, 5, 6), (6, 3, 3, 2), padding=1), "litert-xnnpack", "int8"),
    (Shapes((3, 70), (35, 70)), "onnxruntime", "uint8"),
    (Shapes((3, 70), (35, 70)), "tflite-micro", "int16"),
]


def check(layer, dialect, at_end=True):
    x = layer.x._replace(codes=guarded(layer.x.codes, at_end))
    assert_same_bits(layer._replace(x=x).run(dialect), interpreted(layer.run, dialect))


def by_every_method(layer, dialect, rng, most=99):
    """Once for each instruction and algorithm, with a tile and a cut into tasks that are drawn."""
    kinds = {}

    def draw(own, isa, threads):
        if not kinds:
            for method in (found for dot in dots(isa) for found in choice.methods(own, dot, isa)):
                kinds.setdefault((method.shape.dot, method.is_winograd), []).append(method)
        methods = list(kinds.values())[order[turn] % len(kinds)]
        cuts = list(choice.cuts(own, methods[rng.integers(len(methods))], 3))
        return cuts[rng.integers(len(cuts))]

    turn, order = 0, np.arange(99) + rng.integers(99)
    with mock.patch.object(plan, "choose", draw):
        while turn < min(len(kinds) or 1, most):
            sb.release_memory()
            check(layer, dialect, turn % 2)
            turn += 1
    sb.release_memory()


def main(most=99):
    rng = np.random.default_rng(0)
    for shapes, dialect, x_type in LAYERS:
        by_every_method(case(shapes, dialect, x_type), dialect, rng, most)
