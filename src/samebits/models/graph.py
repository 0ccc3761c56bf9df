"""A model as every reader gives it."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import NamedTuple, TypeAlias

from samebits.formula.types import Array, Shape, Type
from samebits.operators.operator import Operator
from samebits.operators.shapes import Lengths
from samebits.params import Affine

# (a planner, an operand or None for each input) -> the result, or a list of them
Lower: TypeAlias = Callable[..., object]
_NAMED = 8  # nodes in a message, for each reason
# What Python raises where a file's numbers, lists or attributes are not what they should be.
MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Coding(NamedTuple):
    """A grid in a model. A parameter that the model computes or takes is a tensor's name."""

    scale: Array | str
    zero_point: Array | str
    dtype: str
    axis: int | None = None
    block_size: int | None = None


class Port(NamedTuple):
    """A tensor, as one node reads or writes it. An optional one that is left out has no name."""

    name: str
    coding: Coding | None = None
    as_unsigned: bool = False  # the format's own runtime adds 128 to these int8 codes


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    name: str
    kind: str  # the format's name for the operator
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    lower: Lower | None = None  # None if the node is refused
    operator: Operator | None = None  # the one that a dialect must have
    refusal: str = "samebits has no such operator"
    note: str = ""  # what the format's own runtime does instead
    instead: Mapping[str, str] = field(default_factory=dict)  # a dialect's stand-in for this node

    def __post_init__(self) -> None:
        try:
            if self.lower:
                bound = signature(self.lower).bind(None, *(port.name for port in self.inputs))
                own = bound.signature.parameters
                if any(
                    name == "" and own[key].default is not None
                    for key, name in bound.arguments.items()
                ):
                    raise TypeError("only an optional input may be left out")
        except (TypeError, ValueError):  # The latter is for an attribute that it does not take.
            object.__setattr__(self, "lower", None)
            object.__setattr__(self, "refusal", "its inputs or attributes are not the usual ones")

    @property
    def reads(self) -> list[str]:
        codings = [port.coding for port in self.inputs + self.outputs if port.coding]
        names = [port.name for port in self.inputs] + [p for own in codings for p in own[:2]]
        return [name for name in names if isinstance(name, str) and name]

    @property
    def writes(self) -> list[str]:
        return [port.name for port in self.outputs if port.name]

    @property
    def short_kind(self) -> str:
        """Without the integer operator that a group runs as."""
        return ascii(self.kind.partition(",")[0][:100])[1:-1]

    def __repr__(self) -> str:
        return f"{self.short_kind} {self.name[:1000]!r}"


class Tensor(NamedTuple):
    """An input or an output. A length that the model leaves open is None, as may the shape be."""

    dtype: Type
    shape: Lengths | None
    params: Affine | None = None


def fits(shape: Shape, wanted: Lengths | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(n in (None, m) for m, n in zip(shape, wanted, strict=True))
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Graph:
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    nodes: tuple[Node, ...]  # each after those that it reads from
    constants: Mapping[str, Array]
    runtime: tuple[str, ...]  # how the names of the dialects of the format's own runtime start
    keeps_int8: bool = False  # whether ONNX Runtime leaves a group in float for its int8 codes
    version: int = 0  # of ONNX's operator set
    shapes: Mapping[str, Lengths]  # what the file says, for inputs of the shapes that it says
    hidden: Collection[str] = ()  # tensors that the reader added
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for the inputs
    # What it takes to watch the tensors in the runtime:
    indexes: Mapping[str, int] = field(default_factory=dict)  # in a .tflite file
    unsigned: Collection[str] = ()  # int8 tensors that ONNX Runtime makes uint8
    nested: tuple[Node, ...] = ()  # in subgraphs, which never run

    @cached_property
    def makers(self) -> dict[str, int]:
        """For each tensor that is computed, its node's index."""
        return {name: index for index, node in enumerate(self.nodes) for name in node.writes}

    @property
    def computed(self) -> list[str]:
        return [name for name in self.makers if name not in self.hidden]

    def needed(self, wanted: Iterable[str], given: Container[str] = ()) -> list[Node]:
        """The nodes that lead from the tensors that are given to those that are wanted."""
        missing, found = list(wanted), set[int]()
        while missing:
            index = self.makers.get(name := missing.pop())
            if index is not None and index not in found and name not in given:
                found.add(index)
                missing += self.nodes[index].reads
        return [self.nodes[index] for index in sorted(found)]

    def check(self) -> None:
        known = {*self.inputs, *self.constants}
        for node in self.nodes:
            for name in node.reads:
                if name not in known:
                    raise ValueError(f"{node} reads {name!r}, which nothing before it gives.")
            for name in node.writes:
                if name in known:
                    raise ValueError(f"{node} writes {name!r}, which has a value already.")
                known.add(name)
        if not self.outputs:
            raise ValueError("it has no outputs.")
        for name in self.outputs.keys() - known:
            raise ValueError(f"nothing gives its output {name!r}.")


class RefusalError(ValueError):
    """Some nodes cannot be reproduced."""

    def __init__(self, message: str, reasons: Mapping[Node, str] | None = None) -> None:
        super().__init__(f"{message} {by_reason(reasons)}" if reasons else message)
        self.reasons = reasons or {}


def in_one_line(error: Exception) -> str:
    text = " ".join(str(error).split())[:1000]
    return text if isinstance(error, TypeError | ValueError) else f"it is malformed ({text})."


def by_reason(reasons: Mapping[Node, str]) -> str:
    """One line, which names the first few nodes for each reason, and counts the rest by kind."""
    groups: dict[str, list[Node]] = {}
    for node, reason in reasons.items():
        groups.setdefault(reason.rstrip("."), []).append(node)
    sentences = []
    for reason, nodes in list(groups.items())[:_NAMED]:
        rest = Counter(node.short_kind for node in nodes[_NAMED:])
        names = [*map(str, nodes[:_NAMED]), *(f"{n} more {kind}" for kind, n in rest.items())]
        sentences.append(f"{', '.join(names)}: {reason}.")
    others = sum(map(len, list(groups.values())[_NAMED:]))
    return " ".join(sentences + [f"There are {others} more."] * bool(others))
