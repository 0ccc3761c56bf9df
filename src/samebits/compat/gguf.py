"""`gguf.quantize` and `gguf.dequantize`, with the K-quants and importance that the package lacks.

The bytes are those of llama.cpp's C code. Types that samebits has no kernels for, such as F16 and
MXFP4, are left to the package.
"""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import gguf
import numpy as np
from gguf import (
    GGMLQuantizationType,
    LazyNumpyTensor,
    quant_shape_from_byte_shape,
    quant_shape_to_byte_shape,
)

from samebits import functions
from samebits.formats import BLOCKS
from samebits.params import Dynamic

__all__ = [
    "GGMLQuantizationType",
    "QuantError",
    "dequantize",
    "quant_shape_from_byte_shape",
    "quant_shape_to_byte_shape",
    "quantize",
]
_GRIDS = {GGMLQuantizationType[format.name]: Dynamic(format.name) for format in BLOCKS}
_TYPES: dict[object, GGMLQuantizationType] = {
    key: type for type in GGMLQuantizationType for key in (type, type.name)
}


class QuantError(gguf.QuantError, ValueError):
    """Rows that are not whole blocks. Converters catch the package's, and fall back to F16."""


def quantize(data: Any, qtype: GGMLQuantizationType | str, importance: Any = None) -> Any:
    """Each row's blocks, as uint8. `importance` has a value for each column, as an imatrix does.

    For a stack of experts it may have a row of them for each.
    """
    type, shape = _type("quantize", qtype), np.shape(data)
    if (grid := _GRIDS.get(type)) is None:
        return _by_the_package(gguf.quantize, data, type)
    if shape and shape[-1] and shape[-1] % grid.block_size:
        raise QuantError(
            f"quantize: data has shape {tuple(shape)}, but {type.name} needs rows of a multiple "
            f"of {grid.block_size} weights."
        )
    if data.__class__ is LazyNumpyTensor:
        later = partial(quantize, qtype=type, importance=importance)
        return _lazily(later, data, np.uint8, quant_shape_to_byte_shape(shape, type))
    if isinstance(data, np.ndarray) and data.dtype.kind in "iub":
        data = data.astype(np.float32)
    if importance is not None:
        grid = Dynamic(type.name, importance=importance)
    return functions.quantize(data, grid, "llama.cpp").codes


def dequantize(data: Any, qtype: GGMLQuantizationType | str) -> Any:
    """The float32 weights that rows of blocks stand for."""
    type = _type("dequantize", qtype)
    if (grid := _GRIDS.get(type)) is None:
        return _by_the_package(gguf.dequantize, data, type)
    if data.__class__ is LazyNumpyTensor:
        shape = quant_shape_from_byte_shape(data.shape, type)
        return _lazily(partial(dequantize, qtype=type), data, np.float32, shape)
    if isinstance(data, np.ndarray) and data.dtype.kind == "i" and data.itemsize == 1:
        data = data.view(np.uint8)
    return functions.dequantize((data, grid), "llama.cpp")  # type: ignore[arg-type]


def _type(call: str, qtype: GGMLQuantizationType | str) -> GGMLQuantizationType:
    key = qtype.upper() if isinstance(qtype, str) else qtype
    # LlamaFileType numbers the same names differently: its Q8_0 would be taken for Q5_1.
    is_other_enum = isinstance(key, Enum) and not isinstance(key, GGMLQuantizationType)
    if is_other_enum or not isinstance(key, (str, int, np.integer)) or key not in _TYPES:
        raise ValueError(
            f"{call}: qtype must be a GGMLQuantizationType or the name of one, such as "
            f"{', '.join(type.name for type in _GRIDS)}, not {qtype!r}."
        )
    return _TYPES[key]


def _by_the_package(function: Callable[..., Any], data: Any, type: GGMLQuantizationType) -> Any:
    if not isinstance(data, np.ndarray | LazyNumpyTensor):
        raise TypeError(
            f"{function.__name__}: {type.name} is left to the gguf package, so data must be a "
            f"NumPy array, not {data.__class__.__name__}."
        )
    try:
        return function(data, type)
    except NotImplementedError:
        raise NotImplementedError(
            f"{function.__name__}: qtype is {type.name}, for which neither samebits nor the gguf "
            "package has this function."
        ) from None


def _lazily(
    function: Callable[[Any], Any], data: LazyNumpyTensor, dtype: type, shape: tuple[int, ...]
) -> LazyNumpyTensor:
    meta = LazyNumpyTensor.meta_with_dtype_and_shape(dtype, shape)
    return LazyNumpyTensor(meta=meta, args=(data,), func=function)
