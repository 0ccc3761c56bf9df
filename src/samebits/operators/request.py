"""What is asked for, apart from the arrays. It is quick to hash, and can be saved as JSON."""

import json
from functools import lru_cache
from operator import index
from typing import Any, NamedTuple

from samebits.compiler.problem import Grouping
from samebits.dialects.grid import KINDS, Grid
from samebits.formats import Block, Format, format_of
from samebits.libraries import torch_is_compiling
from samebits.operators.operator import Operator, operator_named

_spelled = lru_cache(maxsize=1024)(format_of)


class Form(NamedTuple):
    """A grid without its values."""

    kind: type[Grid]  # `Grid` itself if the values are to be measured
    dtype: str  # a format's spelling
    grouping: Grouping = Grouping()
    symmetric: bool = False
    is_checked: bool = True  # false if a framework holds a value, which every call then checks
    has_negative_scale: bool = False
    has_zero_scale: bool = False

    @property
    def codes(self) -> Format:
        return (format_of if torch_is_compiling() else _spelled)(self.dtype)


class Given:
    """A grid as a call takes it."""

    __slots__ = ("_form", "_values")
    _form: Form
    _values: tuple[Any, ...]  # Python numbers, or arrays of any library


class Request(NamedTuple):
    operator: Operator
    dialect: str = ""
    forms: tuple[Form, ...] = ()
    attributes: Any = ()  # of the type that the operator's own have

    @property
    def call(self) -> str:
        return self.operator.call

    @property
    def blocks(self) -> Block | None:
        """The format, if the request is one for the block nest."""
        codes = self.forms[0].codes if self.operator.on_blocks else None
        return codes if isinstance(codes, Block) else None

    def flattened(self) -> tuple[object, ...]:
        """As plain tuples, which a tracer can treat as a constant. `parsed` reads their JSON."""
        forms = [(f.kind.__name__, f.dtype, _fixed(f.grouping), *tuple(f)[3:]) for f in self.forms]
        return self.operator.name, self.dialect, tuple(forms), tuple(self.attributes)


def _fixed(grouping: Grouping) -> tuple[tuple[int, ...], ...]:
    """`torch.compile` takes an integer that has changed for a symbol, until it is an index."""
    return tuple([tuple([index(n) for n in numbers]) for numbers in grouping])


@lru_cache(maxsize=1024)
def parsed(text: str) -> Request:
    name, dialect, rows, fields = _as_tuples(json.loads(text))
    operator = operator_named(name)
    forms = (Form(KINDS[kind], dtype, Grouping(*by), *rest) for kind, dtype, by, *rest in rows)
    return Request(operator, dialect, tuple(forms), type(operator.attributes)(*fields))


def _as_tuples(item: Any) -> Any:
    return tuple(map(_as_tuples, item)) if isinstance(item, list) else item
