"""Arrays that begin or end at a page that cannot be touched."""

import ctypes
import mmap

import numpy as np

import samebits as sb
from samebits.params import grid_of
from tests.support import calls

PAGE = mmap.PAGESIZE


def guarded(array, at_end):
    size = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE), np.uint8)
    for start in (0, PAGE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), PAGE, 0) == 0
    start = PAGE + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guarded_calls(lengths):
    """Calls whose tensors, parameters and results all border on such a page."""
    for length in lengths:
        for at_end in (False, True):
            yield from _calls((3, length), at_end)


def _calls(shape, at_end):
    def into(function, like):
        return lambda *arguments: function(*arguments, out=guarded(like, at_end))

    x, q = (
        guarded(a, at_end) for a in (calls.tensor(shape, finite=True), calls.codes(shape, "int4"))
    )
    half = guarded(x.astype(np.float16), at_end)
    for axis, block_size in ((None, None), (0, None), (1, None), (1, 8), (0, 2)):
        params = calls.affine(shape, "int4", axis, block_size)
        if axis is not None:
            params = grid_of(params._form, tuple(guarded(o, at_end) for o in params._values))
        yield into(sb.quantize, q), x, params, "pytorch"
        yield into(sb.dequantize, half), (q, params), "pytorch", "float16"
        yield into(sb.fake_quantize, half), half, sb.Dynamic("int4", axis, block_size), "pytorch"
        yield sb.fake_quantize_grad, x, x[::-1, ::-1], params, "pytorch", True
    data = guarded(sb.pack(q, 4), at_end)
    yield into(sb.pack, data), q, 4
    yield into(sb.unpack, q), data, "int4", shape
