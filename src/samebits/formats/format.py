"""What every format has."""

from abc import ABC, abstractmethod

from samebits.formula import Value
from samebits.formula.types import Type


class Format(ABC):
    """A *code* is a number from `min` to `max`. A formula rounds to one, but may overshoot."""

    min: float
    max: float
    storage: Type  # of an array of codes
    # If the format fixes its groups, they are runs of so many elements, along the last axis unless
    # the user names another.
    block_size: int | None = None

    @property
    def steps(self) -> float:
        return self.max - self.min

    @property
    def family(self) -> str:
        """The name by which a dialect says that it has this format."""
        return self.spelling

    @property
    @abstractmethod
    def bits(self) -> int:
        """How many a code needs."""

    @property
    @abstractmethod
    def spelling(self) -> str:
        """Text from which `format_of` gives this format back."""

    @abstractmethod
    def encode(self, code: Value) -> Value:
        """Saturated, and in the type `storage`."""

    @abstractmethod
    def as_decoded(self, code: Value) -> Value:
        """What a dialect's dequantize would be given for `encode(code)`, or the same in floats."""

    @abstractmethod
    def clamp(self, code: Value) -> Value:
        """Saturated, but still a float."""

    @abstractmethod
    def contains(self, code: Value) -> Value:
        """Whether saturating would leave it as it is."""
