"""A pass over every formula and every way of moving memory, needing only NumPy and ml_dtypes."""

import zlib

import numpy as np

import samebits as sb
from samebits.compiler.cpu.isa import host
from tests.engine import contraction_checks
from tests.support import blocks, calls, layers
from tests.support.bits import arrays_in, assert_same_results
from tests.support.guard_pages import guarded_calls
from tests.support.interpreter import interpreted


def every_call():
    for index, dialect in enumerate(calls.DIALECTS):
        yield from calls.every_operator(
            dialect, (37, 83), np.float32, "int8", (None, 0, 1)[index % 3]
        )
    for real in calls.FLOAT_TYPES[1:]:
        yield from calls.every_operator("pytorch", (37, 83), real, "int16", 1, 32)
        every = np.arange(65536, dtype=np.uint16).view(calls.FLOAT_TYPES[2]).astype(real)
        yield sb.fake_quantize, every, sb.Affine(2.0**-26, 0, "int32"), "pytorch"
        yield sb.fake_quantize, every, sb.Affine(0.7, 0, "int32"), "pytorch"
    for layout in calls.LARGE_LAYOUTS[::3]:
        yield from calls.every_operator("pytorch", layout[0], np.float32, "int8", *layout[1:])
    for grid in calls.WEIGHT_GRIDS[1::3]:
        yield from calls.on_weights(*grid)[:2]
    yield from blocks.some_calls(["Q5_0", "Q4_K"])
    yield from layers.every_layer("litert-optimized", "uint8", (2, 6, 7, 35))
    yield sb.quantize, calls.tensor(6_400_003), sb.Affine(0.1, 3), "pytorch"
    yield from guarded_calls(range(1, 40))


def main():
    """Prints the instruction set, and a checksum that is the same on every processor."""
    checksum = 0
    for function, *arguments in every_call():
        result = function(*arguments)
        assert_same_results(result, interpreted(function, *arguments))
        for array in map(np.asarray, arrays_in(result)):
            plain = np.where(array != array, np.zeros_like(array), array)
            checksum = zlib.crc32(plain.tobytes(), checksum)
    contraction_checks.main(most=2)
    print(host().name, f"{checksum:08x}")
