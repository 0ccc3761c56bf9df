"""What is asked for, apart from the arrays.

It holds only strings and numbers, so that it is quick to hash and can stand in a traced graph.
"""

import json
from collections.abc import Hashable
from typing import NamedTuple

from samebits.formula import Int

PARAMETER_NAMES = {
    "affine": ("scale", "zero_point"),
    "range": ("min", "max"),
    "fixed-point": ("multiplier", "shift"),
    "dynamic": (),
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

    def without_signatures(self) -> "Operation":
        """The same, remembering only which forms have values that are still to be checked."""
        forms = (f if f.signature is None else f._replace(signature=()) for f in self.forms)
        return self._replace(forms=tuple(forms))

    def to_json(self) -> str:
        return json.dumps(self.without_signatures())

    @staticmethod
    def from_json(text: str) -> "Operation":
        name, dialect, rows, option, shape = json.loads(text)
        forms = (
            Form(*row[:-1])._replace(signature=None if row[-1] is None else ()) for row in rows
        )
        return Operation(
            name, dialect, tuple(forms), option, None if shape is None else tuple(shape)
        )
