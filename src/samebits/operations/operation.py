"""What is asked for, apart from the arrays.

It holds only strings and numbers, so that it is quick to hash and can stand in a traced graph.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from samebits.formula import Int

LEARNABLE = "learnable"  # an option of fake_quantize and its gradient
PARAMETER_NAMES = {
    "affine": ("scale", "zero_point"),
    "range": ("min", "max"),
    "fixed-point": ("multiplier", "shift"),
    "observed": ("min", "max"),  # extremes that are known already, for the dialect's rule
    "dynamic": (),
}
_CALLS = {
    "fake_quantize_with_mask": "fake_quantize",
    "pass_back": "fake_quantize",
    "squared_error": "dequantize",
}
_TENSORS = {
    "add": {"a": "codes", "b": "codes"},
    "dequantize": {"codes": "codes"},
    "fake_quantize_grad": {"dy": "floats", "x": "floats"},
    "pack": {"codes": "codes"},
    "pass_back": {"dy": "floats", "mask": "packed"},
    "quantize_asym": {"data": "numbers"},
    "requantize": {"codes": "codes"},
    "rescale": {"acc": "codes"},
    "squared_error": {"x": "floats", "codes": "codes"},
    "unpack": {"data": "packed"},
}


class Form(NamedTuple):
    """A grid without its values."""

    kind: str
    lowest: int
    highest: int
    storage: str
    axis: int | None = None
    block_size: int | None = None
    symmetric: bool = False
    has_negative_scale: bool = False
    has_zero_scale: bool = False
    # The types and shapes of values that were copied and checked; None if a framework holds one.
    signature: Hashable = ()

    @property
    def codes(self) -> Int:
        return Int(self.lowest, self.highest, self.storage)


class Operation(NamedTuple):
    """Its operands are the tensors, then each form's parameters, then any further numbers."""

    name: str
    dialect: str
    forms: tuple[Form, ...]
    option: str = ""
    shape: tuple[int, ...] | None = None  # of the result, if the operands do not tell
    switched: bool = False  # a last operand of 0 turns fake-quantizing off

    def without_signatures(self) -> "Operation":
        """The same, remembering only which forms have values that are still to be checked."""
        forms = (f if f.signature is None else f._replace(signature=()) for f in self.forms)
        return self._replace(forms=tuple(forms))

    @property
    def call(self) -> str:
        """The public function that errors name."""
        return _CALLS.get(self.name, self.name)

    @property
    def tensors(self) -> dict[str, str]:
        """Each tensor's name, and what it holds: "floats", "codes", "numbers" or "packed" items."""
        return _TENSORS.get(self.name, {"x": "floats"})

    def flattened(self) -> tuple[Any, ...]:
        """The fields as plain tuples, which is what a tracer can treat as a constant."""
        forms = tuple((*form[:-1], form.signature is None) for form in self.forms)
        return self.name, self.dialect, forms, self.option, self.shape, self.switched

    @staticmethod
    def unflattened(fields: Sequence[Any]) -> "Operation":
        name, dialect, rows, option, shape, switched = fields
        forms = tuple(Form._make((*row[:-1], None if row[-1] else ())) for row in rows)
        return Operation(
            name, dialect, forms, option, None if shape is None else tuple(shape), switched
        )
