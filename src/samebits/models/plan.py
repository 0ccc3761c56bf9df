"""Lowers a graph, for one dialect and inputs of known shapes, to requests on views of buffers."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, cast

import numpy as np

from samebits.arrays import numpy as numpy_adapter
from samebits.arrays.dispatch import execute
from samebits.compiler.problem import Spec, memory_order
from samebits.dialects.registry import find
from samebits.formula.types import Array, Shape, Type
from samebits.models import plain
from samebits.models.graph import MISFITS, Graph, Node, Port, RefusalError, fits, in_one_line
from samebits.models.grids import BYTES, Bound, bound
from samebits.models.views import Operand, View, broadcast, is_dense
from samebits.operators.binding import bind
from samebits.operators.operator import Operator
from samebits.operators.request import Request

MOST_AXES = 8
MOST_TENSOR_BYTES, MOST_BYTES = 1 << 31, 1 << 34
MOST_STEPS = 100_000


class Step(NamedTuple):
    node: Node
    request: Request
    operands: tuple[Operand | float, ...]  # all but the views are constant
    results: tuple[Operand, ...]
    out: Spec | None  # to bind with, if the result is a part of a buffer that other steps write


@dataclass(frozen=True)
class Plan:
    sizes: Sequence[int]  # of each buffer, in bytes
    inputs: Mapping[str, View]  # each is a whole buffer, in row-major order
    steps: Sequence[Step]
    outputs: Mapping[str, Operand]


def spec_of(operand: Operand | float) -> Spec:
    return operand.spec if isinstance(operand, View) else numpy_adapter.spec_of(operand)


class Planner:
    """A step whose operands are all constant is run at once, and its results are constants."""

    node: Node
    dialect: str  # of that node
    grids: list[Bound]  # of those of its inputs, and then its outputs, that hold codes

    def __init__(self, graph: Graph, dialect: str, given: Mapping[str, Array] | None = None):
        self.graph, self.chosen = graph, find(dialect).name
        self.values = ChainMap[str, Operand]({}, given or {}, graph.constants)  # type: ignore[arg-type]
        self.flipped: dict[str, Operand] = {}  # int8 codes as uint8, and the other way round
        # Where the runtime would not fuse them all, int8 groups run as they do with its session
        # entry qdqisint8allowed. They must still be uint8 for pairs of products to saturate.
        self.shifts = self.is_own and (not graph.keeps_int8 or find(dialect).has("pairs"))
        self.sizes: list[int] = []
        self.steps: list[Step] = []
        self.folded: list[Step] = []
        self.bytes = 0

    def plan(self, shapes: Mapping[str, Shape], wanted: Sequence[str]) -> Plan:
        inputs = {name: self.buffer(self.graph.inputs[name].dtype, shapes[name]) for name in shapes}
        self.values |= inputs
        self.lower(self.graph.needed(wanted))
        self._check_shapes()
        return Plan(self.sizes, inputs, self.steps, {name: self.value(name) for name in wanted})

    def lower(self, nodes: Sequence[Node]) -> None:
        reasons = {node: reason for node in nodes if (reason := self._lack(node))}
        for node in () if reasons else nodes:
            self.node, self.dialect = node, node.instead.get(self.chosen, self.chosen)
            try:
                self._lower(node)
            except MISFITS as error:
                reasons[node] = in_one_line(error)
        if reasons:
            raise RefusalError(f"it cannot run in {self.chosen}.", reasons)

    def _lack(self, node: Node) -> str:
        own = node.operator
        if own and own.formula and not own.is_derivable and not find(self.chosen).has(own.formula):
            return f"it has no {own.call}"
        return "" if node.lower else node.refusal

    def _lower(self, node: Node) -> None:
        if any(name not in self.values and name not in self.flipped for name in node.reads):
            return  # An earlier node was refused.
        ports = node.inputs + node.outputs
        try:
            self._lower_with(node, [port for port in ports if port.as_unsigned and self.shifts])
        except TypeError as error:  # The dialect may have only one of the two 8-bit types.
            try:
                self._lower_with(node, [p for p in ports if p.coding and p.coding.dtype in BYTES])
            except TypeError:
                raise error from None

    def _lower_with(self, node: Node, to_flip: Sequence[Port]) -> None:
        names = {port.name for port in to_flip}
        self.grids = []
        for name, coding, _ in node.inputs + node.outputs:
            if coding:
                scale, zero = (self.value(v) if isinstance(v, str) else v for v in coding[:2])
                grid = bound(scale, zero, *coding[2:])
                self.grids.append(grid.flipped() if name in names else grid)
        operands = [self.value(p.name, p.name in names) if p.name else None for p in node.inputs]
        made = cast(Callable[..., Operand | list[Operand]], node.lower)(self, *operands)
        results = made if isinstance(made, list) else [made]
        if any(port.name for port in node.outputs[len(results) :]):
            raise ValueError(f"it has {len(node.outputs)} outputs, where {len(results)} belong.")
        for port, result in zip(node.outputs, results, strict=False):
            (self.flipped if port.name in names else self.values)[port.name] = result

    @property
    def is_own(self) -> bool:
        """Whether the dialect is one of the runtime that the file's format belongs to."""
        return self.chosen.startswith(self.graph.runtime)

    def value(self, name: str, flipped: bool = False) -> Operand:
        own, other = (self.flipped, self.values) if flipped else (self.values, self.flipped)
        if name not in own:
            own[name] = self.apply(plain.FLIP, other[name], grids=())
        found = own[name]
        return found if isinstance(found, View) else numpy_adapter.in_whole_bytes(found)

    def redo(self, node: Node) -> list[Array]:
        """The node's results, from the tensors that were given."""
        self.lower([*self.graph.needed(node.reads, self.values), node])
        return [cast(Array, self.value(name)) for name in node.writes]

    def _check_shapes(self) -> None:
        """Converters leave out axes of length 1 at times, so only those may differ."""
        made, said = {**self.flipped, **self.values}, self.graph.shapes
        if all(made[name].shape == said.get(name) for name in self.graph.inputs):
            for name in filter(made.__contains__, said):
                own, shape = made[name].shape, said[name]
                is_alike = [n for n in own if n != 1] == [n for n in shape if n != 1]
                if not (is_alike or fits(own, shape)):
                    raise ValueError(f"it says that {name!r} has shape {shape}, but it has {own}.")

    def _reserve(self, dtype: Type, shape: Shape) -> int:
        size = prod(shape) * dtype.itemsize
        self.bytes += size
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"a tensor cannot have shape {shape[: MOST_AXES + 1]}.")
        if (
            prod(filter(None, shape)) * dtype.itemsize > MOST_TENSOR_BYTES
            or self.bytes > MOST_BYTES
        ):
            raise ValueError(
                f"a tensor of shape {shape} passes the limit of 2 GiB for one and 16 GiB for all."
            )
        return size

    def buffer(self, dtype: Type, shape: Shape, order: Shape | None = None) -> View:
        self.sizes.append(self._reserve(dtype, shape))
        strides = Spec.dense(dtype, shape, order).strides or ()
        return View(len(self.sizes) - 1, dtype, shape, strides)

    def empty(self, shape: Shape, *sources: Operand, dtype: Type | None = None) -> Operand:
        """Room for what is made of some tensors, laid out as the first is."""
        first, dtype = sources[0], dtype or sources[0].dtype
        order = memory_order(first.shape, first.strides) if first.ndim == len(shape) else None
        if any(isinstance(source, View) for source in sources):
            return self.buffer(dtype, shape, order)
        self._reserve(dtype, shape)
        return np.ndarray(shape, dtype, strides=Spec.dense(dtype, shape, order).strides)

    def apply_all(
        self,
        operator: Operator,
        *tensors: Operand,
        attributes: tuple[object, ...] = (),
        numbers: Sequence[float] = (),
        grids: Sequence[Bound] | None = None,
        dialect: str | None = None,
        out: Operand | None = None,
    ) -> list[Operand]:
        """On the node's own grids and in its own dialect, unless others are given."""
        if any(tensor is None for tensor in tensors):
            raise ValueError("one of its inputs is missing.")
        if len(self.steps) + len(self.folded) >= MOST_STEPS:
            raise ValueError(f"the model passes the limit of {MOST_STEPS:,} steps.")
        grids = self.grids if grids is None else grids
        forms = tuple(grid.form for grid in grids)
        request = Request(operator, dialect or self.dialect, forms, attributes)
        operands = (*tensors, *(value for grid in grids for value in grid.values), *numbers)
        place = None if out is None else spec_of(out)
        specs = bind(request, list(map(spec_of, operands)), place).checked(operands).results
        results: list[Operand]
        if is_constant := not any(isinstance(own, View) for own in (*operands, out)):
            for spec in specs[out is not None :]:
                self._reserve(spec.type, spec.shape)
            results = [*execute(request, operands, out)]
        elif out is None:
            results = [
                replace(self.buffer(s.type, s.shape), strides=s.strides or ()) for s in specs
            ]
        else:
            results = [out]
        step = Step(self.node, request, operands, tuple(results), place)
        (self.folded if is_constant else self.steps).append(step)
        return results

    def apply(self, operator: Operator, *tensors: Operand, **options: object) -> Operand:
        return self.apply_all(operator, *tensors, **options)[0]  # type: ignore[arg-type]

    def copy(self, x: Operand, out: Operand) -> Operand:
        if isinstance(out, np.ndarray):
            out[...] = x
        elif out.size:
            self.apply(plain.COPY, broadcast(x, out.shape), grids=(), out=out)
        return out

    def dense(self, x: Operand) -> Operand:
        """In row-major order."""
        if is_dense(x):
            return x
        if isinstance(x, View):
            return self.copy(x, self.buffer(x.dtype, x.shape))
        self._reserve(x.dtype, x.shape)
        return np.ascontiguousarray(x)

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        """One length may be -1."""
        known = prod(length for length in shape if length != -1)
        rest = x.size // known if known > 0 and list(shape).count(-1) == 1 else -1
        whole = tuple(rest if length == -1 else length for length in shape)
        if min(whole, default=0) < 0 or prod(whole) != x.size or len(whole) > MOST_AXES:
            raise ValueError(f"shape {x.shape} cannot become {tuple(shape)}.")
        if isinstance(x, np.ndarray):
            return x.reshape(whole)
        return x.reshaped(whole) or self.reshape(self.dense(x), whole)
