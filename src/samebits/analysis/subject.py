"""One operator on given inputs, to be run in any dialect."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays import dispatch
from samebits.arrays import numpy as numpy_adapter
from samebits.attributes import from_options
from samebits.compiler import reference
from samebits.compiler.cpu.program import Program
from samebits.compiler.problem import Problem
from samebits.dialects.registry import REGISTRY, find
from samebits.formats import Block, Format
from samebits.formula import F32, FLOATS
from samebits.formula.graph import Graph
from samebits.formula.types import Array, Type, bfloat16
from samebits.functions import calibrate, result_ends
from samebits.libraries import framework_of
from samebits.operators.binding import bind
from samebits.operators.catalogue import dialects, public_operators
from samebits.operators.operator import CODES, REALS, Gives, Operator
from samebits.operators.quantizing import QUANTIZE
from samebits.operators.request import Request
from samebits.params import Affine, Dynamic, Range, grid_of

MEASURED_BY = "pytorch"
_INTERPRETED = 100_000  # up to so many elements, interpreting once is quicker than compiling

Grid = Affine | Range


def comparable() -> list[Operator]:
    return [op for op in public_operators().values() if op.gives in (Gives.CODES, Gives.FLOATS)]


def operator_of(call: str, op: object, among: Iterable[Operator] | None = None) -> Operator:
    named = {own.name: own for own in among or comparable()}
    if not isinstance(op, str) or op.replace("-", "_") not in named:
        raise ValueError(f"{call}: op must be one of {', '.join(named)}, not {op!r}.")
    return named[op.replace("-", "_")]


def takes_floats(op: Operator) -> bool:
    return REALS in op.tensors.values()


def input_grids(op: Operator) -> int:
    """How many grids come before the last. Floats made from codes have none of their own."""
    return len(op.coded) - (op.gives is Gives.FLOATS and not takes_floats(op))


@dataclass(frozen=True)
class Subject:
    op: Operator
    tensors: tuple[Array, ...]
    grids: tuple[Grid, ...]  # those of the inputs that are codes, then the result's if it has one
    attributes: Any = None  # if they are not the usual ones
    numbers: tuple[float, ...] = ()  # a clamp

    @staticmethod
    def of(call: str, x: Any, params: Any, name: str, **options: Any) -> "Subject":
        """A `Dynamic` is measured once, so that every dialect works on one grid."""
        op = operator_of(call, name)
        count, tensors, grids = len(op.tensors), [], []
        inputs = (x,) if count == 1 else x
        wanted = {1: "a Quantized", 2: "a pair of Quantized"}.get(count, "(x, w, bias)")
        wanted += ", with x and w each a Quantized" * (count > 2)
        misfit = TypeError(f"{call}: the input of {op.name} must be {wanted}.")
        if not isinstance(inputs, tuple | list) or len(inputs) != count:
            raise misfit
        for given, (own, holds) in zip(inputs, op.tensors.items(), strict=True):
            if holds is REALS:
                tensors.append(as_numpy(given, f"{call}: the input", floats=True))
            elif holds.absent:
                absent = np.zeros(holds.absent.shape, holds.absent.type)
                tensors.append(absent if given is None else as_numpy(given, f"{call}: {own}"))
            elif isinstance(given, tuple) and len(given) == 2:
                grids.append(on_host(call, given[1]))
                label = own if op.weights else "codes"
                tensors.append(codes_of(given[0], grids[-1].dtype, f"{call}: {label}"))
            else:
                raise misfit
        _refuse_blocks(call, params)
        if isinstance(params, Dynamic) and takes_floats(op):
            params = calibrate(tensors[0], params, MEASURED_BY)
        if len(grids) == input_grids(op) and not (params is None and op.weights):
            grids.append(on_host(call, params))
        clamp = options.pop("clamp", None) if op.coded and len(grids) > len(op.coded) else None
        ends = result_ends(op, grids[-1], clamp)
        return Subject(op, tuple(tensors), tuple(grids), from_options(call, op, options), ends)

    @staticmethod
    def of_request(request: Request, operands: Sequence[Any]) -> "Subject":
        rest = iter(operands)
        tensors = tuple(np.asarray(next(rest)) for _ in request.operator.tensors)
        grids = tuple(
            grid_of(form, tuple(islice(rest, len(form.kind.parameters)))) for form in request.forms
        )
        return Subject(request.operator, tensors, grids, request.attributes, tuple(rest))

    @property
    def grid(self) -> Grid:
        """The result's. A layer's bare accumulators are taken as codes with a step of 1."""
        are_bare = self.op.weights and len(self.grids) == len(self.op.coded)
        return Affine(1.0, 0, "int32") if are_bare else self.grids[-1]

    @property
    def coded_on(self) -> list[Grid | None]:
        """Each tensor's grid, or None if it holds floats."""
        grids = iter(self.grids)
        return [next(grids) if holds is CODES else None for holds in self.op.tensors.values()]

    def element(self, at: tuple[int, ...]) -> "Subject":
        """What one result comes from. It stands twice, as a lone element may take another path."""
        places = [
            tuple(min(i, n - 1) for i, n in zip(at[len(at) - t.ndim :], t.shape, strict=True))
            for t in self.tensors
        ]
        owners = [place for place, grid in zip(places, self.coded_on, strict=True) if grid]
        tensors = (np.repeat(t[place], 2) for t, place in zip(self.tensors, places, strict=True))
        grids = map(group_at, self.grids, (*owners, at))
        return replace(self, tensors=tuple(tensors), grids=tuple(grids))

    def zeros(self, dialect: str) -> "Subject":
        """The same operator on inputs that stand for zero."""
        tensors = [np.zeros_like(tensor) for tensor in self.tensors]
        for tensor, grid in zip(tensors, self.coded_on, strict=True):
            if isinstance(grid, Affine) and not grid.block_size:
                after = ~(grid.axis or 0) % max(tensor.ndim, 1)
                tensor[...] = np.reshape(grid.zero_point, (-1, *[1] * after)[: tensor.ndim])
            elif grid:
                tensor[...] = zero_code(grid, dialect)
        return replace(self, tensors=tuple(tensors))

    def request(self, dialect: str, real: Type = F32) -> Request:
        forms = tuple(grid._form for grid in self.grids)
        return Request(self.op, dialect, forms, self.attributes or self.op.giving(real))

    @property
    def operands(self) -> tuple[Array | float, ...]:
        values = (operand for grid in self.grids for operand in grid._values)
        return (*self.tensors, *values, *self.numbers)

    def problem(self, dialect: str) -> Problem:
        return bind(self.request(dialect), list(map(numpy_adapter.spec_of, self.operands))).problem

    def run(self, dialect: str, real: Type = F32) -> Array:
        result: Array = dispatch.execute(self.request(dialect, real), self.operands)[0]
        return result

    def interpret(self, dialect: str, graph: Graph | None = None) -> Array:
        """Once, and unchecked: the dialect's graph, or another over the same operands."""
        problem = self.problem(dialect)
        problem = replace(problem, graph=Graph((graph or problem.graph).outputs))
        if problem.size <= _INTERPRETED or self.op.binder:
            return reference.run(problem, self.operands)[0][0]
        (spec,), program = problem.results, Program(problem)
        result: Array = np.ndarray(spec.shape, spec.type, strides=spec.strides)
        program.launch(program.address, 0, *self.operands, result)
        return result

    def outcomes(
        self, names: Iterable[str], skipped: dict[str, str]
    ) -> Iterable[tuple[list[str], Array]]:
        """Each distinct problem's dialects and result. `skipped` gets why any cannot run."""
        by_problem: dict[Problem, list[str]] = {}
        errors: list[Exception] = []
        known = dialects()
        for name in names:
            if self.op.name not in known[name].operators:
                skipped[name] = f"it has no {self.op.name}"
                continue
            try:
                by_problem.setdefault(self.problem(name), []).append(name)
            except (TypeError, ValueError) as error:
                skipped[name] = str(error).replace(f"the dialect {name!r}", "that dialect")
                errors.append(error)
        ran = False
        for alike in by_problem.values():
            try:
                result = self.run(alike[0])
            except ValueError as error:
                skipped |= dict.fromkeys(alike, str(error))
                errors.append(error)
                continue
            ran = True
            yield alike, result
        if not ran:
            raise errors[0] if errors else ValueError(f"None of these dialects has {self.op.name}.")


def dialect_names(call: str, given: Sequence[str] | None) -> list[str]:
    names = [given] if isinstance(given, str) else list(REGISTRY if given is None else given)
    if not names:
        raise ValueError(f"{call}: dialects is empty.")
    return list(dict.fromkeys(find(name).name for name in names))


def as_numpy(array: Any, name: str, *, floats: bool = False) -> Array:
    """Any library's array, on the host."""
    framework = framework_of(type(array))
    if framework == "torch":
        array = array.detach().cpu()
        is_bfloat16 = str(array.dtype) == "torch.bfloat16"
        array = array.float().numpy().astype(bfloat16()) if is_bfloat16 else array.numpy()
    elif framework == "cupy":
        array = array.get()
    elif framework:
        array = np.asarray(array)
    return numpy_adapter.as_array(array, name, floats=floats)


def codes_of(values: Any, codes: Format, name: str) -> Array:
    """Whole numbers of any type, in the type of the codes."""
    array = as_numpy(values, name)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    wrong = (array < codes.min) | (array > codes.max)
    if array.dtype.kind == "f":
        wrong |= array != np.rint(array)
    if wrong.any():
        raise ValueError(f"{name} holds {array[wrong].flat[0]}, which is not a code of {codes}.")
    return array.astype(codes.storage, copy=False)


def _refuse_blocks(call: str, params: object) -> None:
    if isinstance(codes := getattr(params, "dtype", None), Block):
        raise ValueError(
            f"{call}: the tools do not take {codes}. Only llama.cpp has it, and it codes whole "
            "blocks by a search, not single values."
        )


def on_host(call: str, params: Any) -> Grid:
    _refuse_blocks(call, params)
    if not isinstance(params, Affine | Range):
        raise TypeError(
            f"{call}: params must be an Affine or a Range, not {type(params).__name__}."
        )
    if params._form.is_checked:
        return params
    values = (
        o if type(o) in (int, float) else as_numpy(o, f"{call}: params") for o in params._values
    )
    first, second = values
    return rebuilt(params, first, second, params.axis, params.block_size)


def rebuilt(
    like: Grid, first: Any, second: Any, axis: int | None, block_size: int | None = None
) -> Grid:
    return type(like)(first, second, like.dtype, axis, block_size)


def one_group(grid: Grid, index: int = 0) -> Grid:
    """One channel's or block's grid, with the same formulas, for a tensor of any shape."""
    if grid.axis is None:
        return grid
    first, second = (o.flat[index] if np.ndim(o) else o for o in grid._values)
    return rebuilt(grid, first, second, 0, min(grid._form.grouping.block_sizes, default=None))


def group_at(grid: Grid, at: tuple[int, ...]) -> Grid:
    if not (blocks := grid._form.grouping.blocks):
        return grid if grid.axis is None else one_group(grid, at[grid.axis])
    block, shape = list(at), np.broadcast_shapes(*map(np.shape, grid._values))
    for axis, size in blocks.items():
        block[axis] //= size
    return one_group(grid, int(np.ravel_multi_index(block, shape)) if shape else 0)


def zero_code(grid: Grid, dialect: str) -> int:
    return int(Subject(QUANTIZE, (np.zeros(1, F32),), (one_group(grid),)).interpret(dialect)[0])


def parameters(grid: Grid) -> dict[str, Any]:
    pairs = zip(grid._form.kind.parameters, grid._values, strict=True)
    return {own.name: value for own, value in pairs}


def differs(a: Array, b: Array) -> NDArray[np.bool_]:
    """Bit for bit, except that any NaN equals any NaN."""
    bits = f"u{a.dtype.itemsize}"
    unequal: NDArray[np.bool_] = np.asarray(a.view(bits) != b.view(bits))
    if a.dtype in FLOATS and unequal.any():
        with np.errstate(invalid="ignore"):
            unequal &= ~(np.isnan(a) & np.isnan(b))
    return unequal
