"""What codes can be: their limits, and how a number is stored as one."""

from samebits.formats.format import Format
from samebits.formats.integer import Int


def format_of(dtype: object) -> Format:
    """The format that a `dtype` argument, or a format's `spelling`, stands for."""
    return dtype if isinstance(dtype, Format) else Int.of(dtype)


__all__ = ["Format", "Int", "format_of"]
