"""What codes can be: their limits, and how a number is stored as one."""

from samebits.formats.block import BLOCKS, Block
from samebits.formats.floating import ELEMENTS, MX, NVFP4, Float
from samebits.formats.format import Format
from samebits.formats.integer import Int
from samebits.formula.types import type_name

_RECORDS: tuple[Format, ...] = (*ELEMENTS.values(), *MX, NVFP4, *BLOCKS)
NAMED = {record.spelling.lower(): record for record in _RECORDS}


def format_of(dtype: object) -> Format:
    """The format that a `dtype` argument, or a format's `spelling`, stands for."""
    if isinstance(dtype, Format):
        return dtype
    if (name := type_name(dtype).lower()) in NAMED:
        return NAMED[name]
    try:
        return Int.of(dtype)
    except (TypeError, ValueError) as error:
        others = ", ".join([record.spelling for record in _RECORDS])
        raise type(error)(f"{error} The other formats are {others}.") from None


__all__ = ["BLOCKS", "Block", "Float", "Format", "Int", "format_of"]
