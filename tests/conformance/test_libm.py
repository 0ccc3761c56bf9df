"""The formulas for the C library's functions, against this machine's glibc."""

import ctypes
import platform

import numpy as np
import pytest

from samebits.compiler.reference import evaluate
from samebits.dialects import libm
from samebits.formula import F32
from samebits.formula.value import Level, argument
from tests.support import inputs
from tests.support.bits import assert_same_bits

LIBRARY, VERSION = platform.libc_ver()


@pytest.mark.skipif(
    LIBRARY != "glibc" or not "2.28" <= VERSION <= "2.40", reason="needs glibc 2.28 to 2.40"
)
@pytest.mark.parametrize("name", ["expf", "tanhf"])
def test_the_same_bits(name):
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL("libm.so.6")))
    rng = np.random.default_rng(0)
    # Where the methods change: multiples of ln(2) / 4, 1, 22, and the ends of float32.
    marks = inputs.neighbours(
        np.float32([*np.arange(130) * np.log(2) / 4, 1, 22, 88.72284, 103.972])
    )
    sizes = np.r_[np.float32(2 ** rng.uniform(-30, 7, 50_000)), marks, inputs.edges(), np.inf]
    x, value = np.float32(np.r_[sizes, -sizes]), argument("x", F32, Level.ELEMENT)
    result = getattr(libm, name)(value)
    assert_same_bits(evaluate([result], {value: x})[result], np.float32(list(map(function, x))), x)
