"""Makes a NumPy call again on another library's arrays."""

import numpy as np

import samebits as sb
from tests.support.bits import arrays_in, assert_same_bits


def converted(argument, convert, *, grids=False):
    if isinstance(argument, sb.Quantized):
        return sb.Quantized(
            convert(argument.codes), converted(argument.params, convert, grids=grids)
        )
    if grids and isinstance(argument, sb.Affine | sb.Range) and argument.axis is not None:
        values = map(convert, arrays_in(argument))
        return type(argument)(*values, argument.dtype, argument.axis, argument.block_size)
    return convert(argument) if isinstance(argument, np.ndarray) else argument


def assert_same_as_numpy(call, convert, restore, array_type, wrap=lambda function: function()):
    """With the grids' values as they are, and then as the library's arrays."""
    function, *arguments = call
    expected = arrays_in(function(*arguments))
    for grids in (False, True):
        theirs = [converted(argument, convert, grids=grids) for argument in arguments]
        results = arrays_in(wrap(lambda theirs=theirs: function(*theirs)))
        assert isinstance(results[0], array_type)
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_bits(restore(actual) if isinstance(actual, array_type) else actual, wanted)
