"""Users' arrays as the tools take them, and how two are compared."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays import numpy as numpy_adapter
from samebits.formats import Float, Format
from samebits.formats.floating import ELEMENTS
from samebits.formula import F32, FLOATS
from samebits.formula.types import SMALL_FLOATS, U8, Array, Shape, Type, named_type, type_name
from samebits.libraries import framework_of


def as_numpy(array: Any, name: str, *, floats: bool = False) -> Array:
    """Any library's array, on the host."""
    framework = framework_of(type(array))
    if framework == "torch":
        array = array.detach().cpu()
        own = type_name(array.dtype)
        is_lacked = own == "bfloat16" or own in SMALL_FLOATS.names
        array = array.float().numpy().astype(named_type(own)) if is_lacked else array.numpy()
    elif framework == "cupy":
        array = array.get()
    elif framework:
        array = np.asarray(array)
    return numpy_adapter.as_array(array, name, floats=floats)


def codes_of(values: Any, codes: Format, name: str) -> Array:
    """Numbers of any type, in the type of the codes."""
    array = as_numpy(values, name)
    if isinstance(codes, Float):
        return small_floats(array, codes.storage, name)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    wrong = (array < codes.min) | (array > codes.max)
    if array.dtype.kind == "f":
        wrong |= array != np.rint(array)
    if wrong.any():
        raise ValueError(f"{name} holds {array[wrong].flat[0]}, which is not a code of {codes}.")
    return array.astype(codes.storage, copy=False)


@np.errstate(all="ignore")
def small_floats(array: Array, type: Type, name: str) -> Array:
    """From their values; or from their bits, which are in uint8 or else are not all values."""
    values, result = array.astype(float), array.astype(F32).astype(type)
    wrong = differs(result.astype(float) + 0, values + 0)
    if array.dtype != U8 and not wrong.any():
        return result
    patterns = 1 << (ELEMENTS[type.name].bits if type.name in ELEMENTS else 8)
    are_bits = np.isin(values, range(patterns))
    if not are_bits.all():
        raise ValueError(
            f"{name} holds {array[~are_bits if array.dtype == U8 else wrong].flat[0]}, which is "
            f"not a {type}. Give the values, or the bits of one to a byte."
        )
    return values.astype(U8).view(type)


def differs(a: Array, b: Array) -> NDArray[np.bool_]:
    """Bit for bit, except that any NaN equals any NaN."""
    bits = f"u{a.dtype.itemsize}"
    unequal: NDArray[np.bool_] = np.asarray(a.view(bits) != b.view(bits))
    if (a.dtype in FLOATS or a.dtype in SMALL_FLOATS) and unequal.any():
        with np.errstate(invalid="ignore"):
            unequal &= ~(np.isnan(a) & np.isnan(b))
    return unequal


def place_of(index: int | np.intp, shape: Shape) -> Shape:
    """From an index into the flattened array."""
    return tuple(map(int, np.unravel_index(index, shape)))
