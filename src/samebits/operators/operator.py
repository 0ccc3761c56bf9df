"""The record that describes an operator to everything else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from samebits.formula import FLOATS, Value
from samebits.formula.types import INTEGERS, SMALL_FLOATS, U8, Shape, Type, is_real
from samebits.operators.shapes import ShapeRule, same_shape

if TYPE_CHECKING:
    from samebits.compiler.problem import Spec
    from samebits.operators.binding import Binding
    from samebits.operators.request import Request


@dataclass(frozen=True, eq=False)
class Holds:
    """What an operand's elements are."""

    accepts: Callable[[Type], bool]
    demand: str
    packed_as: Type | None = None  # the type of the items that share each byte
    absent: "Spec | None" = None  # what stands in for an operand that may be left out


REALS = Holds(FLOATS.__contains__, "be float16, bfloat16, float32 or float64")
# These have a grid of their own, whose format says which types will do.
CODES = Holds(lambda type: type in INTEGERS or type in SMALL_FLOATS, "hold integers or float codes")
WHOLE_NUMBERS = Holds(INTEGERS.__contains__, "hold integers")
NUMBERS = Holds(is_real, "hold real numbers")


def packed(item: Type) -> Holds:
    return Holds(U8.__eq__, "be uint8", item)


class Gives(Enum):
    CODES, FLOATS, GRADIENTS, GRID = auto(), auto(), auto(), auto()


class Passes(NamedTuple):
    """How a call is differentiated, in any framework."""

    # Takes dy, the call's operands and `extra`. Gives the gradients of the leading operands.
    backward: "Request"
    extra: tuple[float, ...] = ()
    is_linear: bool = False  # so dy takes the place of the first operand
    # To save less: a call that also gives a bit for each element, and one on dy and those bits.
    masking: "Request | None" = None
    pass_back: "Request | None" = None


OPERATORS: dict[str, "Operator"] = {}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Operator:
    """A call's operands are its tensors, then each grid's parameters, then any further numbers.

    The grids are one for each tensor of codes, in order, and then any for the result.
    """

    name: str  # outside this package it is "module:name", so that a saved graph can find it
    tensors: Mapping[str, Holds]
    gives: Gives
    graph: Callable[..., Sequence[Value]] = lambda *_: ()  # (trace, *tensors) -> results
    on_blocks: Callable[..., Sequence[Value]] | None = None  # the same, for a block format
    # For a nest of its own, in place of the graph and of the rules for elementwise operands.
    binder: "Callable[[Request, tuple[Spec, ...], Spec | None], Binding] | None" = None
    adapter: str | None = None  # the module in `arrays` that runs it, whatever the library
    is_cpu_only: bool = False  # other libraries' arrays then go by way of NumPy
    attributes: tuple[Any, ...] = ()  # a named tuple, with the usual values
    shape: ShapeRule = same_shape
    # That of a result with one value for each group, where the tensor is the one group.
    single: Callable[[Sequence[Shape]], Shape] = lambda parameters: ()
    # (request, whether its parameters need gradients). Without one, the results are constants.
    gradient: "Callable[[Request, bool], Passes] | None" = None
    formula: str | None = None  # a public operator's own formula in a dialect
    is_derivable: bool = False  # it works in a dialect that lacks that formula
    # (attributes) -> shapes that suit its tensors, where matrices will not do
    example: Callable[[Any], Sequence[Shape]] | None = None
    weights: str | None = None  # the tensor that holds them; only its grid may have an axis
    called: str | None = None  # the public function that errors name, if not this one

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    @property
    def call(self) -> str:
        return self.called or self.name.rpartition(":")[2]

    @property
    def coded(self) -> list[str]:
        return [name for name, holds in self.tensors.items() if holds is CODES]

    def example_shapes(self, attributes: object = None) -> Sequence[Shape]:
        matrices = [(64, 1024)] * len(self.tensors)
        return self.example(attributes or self.attributes) if self.example else matrices

    def giving(self, real: Type) -> tuple[Any, ...]:
        """The usual attributes, with the type of the floats if that is among them."""
        usual: Any = self.attributes
        return usual._replace(dtype=real.name) if hasattr(usual, "dtype") else self.attributes

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return operator_named, (self.name,)


def operator_named(name: str) -> Operator:
    if home := name.rpartition(":")[0]:
        import_module(f"samebits.{home}")
    return OPERATORS[name]
