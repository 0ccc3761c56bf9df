"""What a formula may know of a layer's sums, beside their values."""

from enum import Enum, auto

from samebits.formula.types import F64, I32, Type
from samebits.formula.value import Level, Value, argument

CHANNEL = argument("channel", I32, Level.GROUP)
# Of a window among all of them.
ROW, COLUMN = argument("row", I32, Level.GROUP), argument("column", I32, Level.GROUP)
PLACES = (ROW, COLUMN, CHANNEL)
# No accumulator of the channel is larger, whatever the input. It is for shortcuts alone.
REACH = argument("reach", F64, Level.GROUP)


def sums(type: Type) -> Value:
    return argument("acc", type, Level.ELEMENT)


class Pairing(Enum):
    """Which products of raw codes are added two by two, saturating to int16, before the sum."""

    ALONG_WINDOW = auto()  # neighbours in the order (row, column, channel), padding included
    WITHIN_TAP = auto()  # the same, but an odd last channel stays single, and padding is skipped
    CHANNELS_FIRST = auto()  # neighbours in the order (channel, row, column)
