"""A layer's options, as users give them, checked and put into its record's attributes."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from samebits.arguments import (
    index_argument,
    layout_argument,
    padding_argument,
    pair_argument,
    remembered,
)
from samebits.compiler.window import Pair
from samebits.operators.operator import OPERATORS, Gives, Operator


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _real(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)


def _indexes(value: Any, name: str) -> tuple[int, ...]:
    items = value if isinstance(value, (tuple, list)) else (value,)
    return tuple([index_argument(item, name) for item in items])


def _widths(value: Any, name: str) -> tuple[Pair, ...]:
    pairs = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(pairs, (tuple, list)) or not all(isinstance(p, (tuple, list)) for p in pairs):
        raise TypeError(f"{name} must have a (before, after) for each axis, not {value!r}.")
    return tuple([pair_argument(pair, name, 0) for pair in pairs])


_Check = Callable[[Any, str], Any]
_BY_NAME: dict[str, _Check] = {
    **dict.fromkeys(("size", "stride", "dilation"), pair_argument),
    "padding": padding_argument,
    "layout": layout_argument,
    "widths": _widths,
}
_BY_TYPE: dict[type, _Check] = {int: index_argument, float: _real, tuple: _indexes}


@remembered
def attributes_of(operator: str, *values: Any) -> Any:
    """From the first fields' values, in order. None stays if it is the usual value."""
    usual: Any = OPERATORS[operator].attributes
    checked = {}
    for field, default, value in zip(usual._fields, usual, values, strict=False):
        check = _BY_NAME.get(field) or _BY_TYPE.get(type(default), _flag)
        checked[field] = value if value is None is default else check(value, f"{operator}: {field}")
    return usual._replace(**checked)


def from_options(call: str, operator: Operator, options: Mapping[str, Any]) -> Any:
    """By name, as the tools take them. An operator that gives floats has none."""
    usual: Any = operator.attributes
    fields = getattr(usual, "_fields", ()) if operator.gives is Gives.CODES else ()
    for unknown in sorted(options.keys() - fields):
        known = f" It has {', '.join(fields)}." * bool(fields)
        raise TypeError(f"{call}: {operator.name} has no option {unknown!r}.{known}")
    return attributes_of(operator.name, *usual._replace(**options)) if options else None
