"""One operator on given inputs, to be run in any dialect."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from samebits.arrays import dispatch
from samebits.arrays import numpy as numpy_adapter
from samebits.attributes import from_options
from samebits.compiler import reference
from samebits.compiler.cpu.program import Program
from samebits.compiler.problem import Grouping, Problem
from samebits.dialects.registry import REGISTRY, find
from samebits.formats import Block, Float, Format
from samebits.formats.floating import ELEMENTS
from samebits.formula import F32, FLOATS
from samebits.formula.graph import Graph
from samebits.formula.types import SMALL_FLOATS, U8, Array, Type, named_type, type_name
from samebits.functions import calibrate, result_ends
from samebits.libraries import framework_of
from samebits.operators.binding import bind
from samebits.operators.catalogue import dialects, public_operators
from samebits.operators.operator import CODES, REALS, Gives, Operator
from samebits.operators.quantizing import QUANTIZE
from samebits.operators.request import Request
from samebits.params import Affine, Dynamic, Params, Range, grid_of

MEASURED_BY = "pytorch"
_INTERPRETED = 100_000  # up to so many elements, interpreting once is quicker than compiling
_FEW = 256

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
        """A `Dynamic` of integers is measured once, so that every dialect works on one grid.

        One of a float format stays, as the libraries differ most in the scales that they choose.
        """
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
            if stays := isinstance(params.dtype, Float):
                tensors[0] = np.atleast_1d(tensors[0])  # one number is a block by itself
            grids.append(
                cast(Grid, params) if stays else calibrate(tensors[0], params, MEASURED_BY)
            )
        elif len(grids) == input_grids(op) and not (params is None and op.weights):
            grids.append(on_host(call, params))
        clamp = options.pop("clamp", None) if op.coded and len(grids) > len(op.coded) else None
        ends = () if clamp is None else result_ends(op, grids[-1], clamp)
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
    def measures(self) -> bool:
        """Whether each dialect chooses its own scales."""
        return isinstance(self.grid, Dynamic)

    def measured(self, dialect: str) -> "Subject":
        """On the grid that the dialect works on."""
        grid: object = self.grid
        if not isinstance(grid, Dynamic):
            return self
        return replace(self, grids=(calibrate(self.tensors[0], grid, dialect),))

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
        return self.results(dialect, real)[0]

    def results(self, dialect: str, real: Type = F32) -> Sequence[Array]:
        return dispatch.execute(self.request(dialect, real), self.operands)

    def _run_once(self, dialect: str) -> Array:
        """A few elements are not worth compiling for, unless a check has an error to tell."""
        if not self.op.binder and 0 < (problem := self.problem(dialect)).size <= _FEW:
            results, held = reference.run(problem, self.operands)
            if all(held):
                return results[0]
        return self.run(dialect)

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
        known, unable = dialects(), None
        for name in names:
            if self.op.name not in known[name].operators:
                skipped[name] = f"it has no {self.op.name}"
                continue
            if lacked := [g.dtype for g in self.grids if g.dtype.family not in known[name].formats]:
                skipped[name] = f"it has no {lacked[0].family}"
                unable = name, lacked[0]
                continue
            try:
                by_problem.setdefault(self.problem(name), []).append(name)
            except (TypeError, ValueError) as error:
                skipped[name] = str(error).replace(f"the dialect {name!r}", "that dialect")
                errors.append(error)
        ran = False
        for alike in by_problem.values():
            try:
                result = self._run_once(alike[0])
            except ValueError as error:
                skipped |= dict.fromkeys(alike, str(error))
                errors.append(error)
                continue
            ran = True
            yield alike, result
        if not ran and unable and not errors:
            find(*unable)  # whose error lists the dialects that have the format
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
        own = type_name(array.dtype)
        is_lacked = own == "bfloat16" or own in SMALL_FLOATS.names
        array = array.float().numpy().astype(named_type(own)) if is_lacked else array.numpy()
    elif framework == "cupy":
        array = array.get()
    elif framework:
        array = np.asarray(array)
    return numpy_adapter.as_array(array, name, floats=floats)


def codes_of(values: Any, codes: Format, name: str) -> Array:
    """Numbers of any type, in the type of the codes."""
    array = as_numpy(values, name)
    if isinstance(codes, Float):
        return small_floats(array, codes.storage, name)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    wrong = (array < codes.min) | (array > codes.max)
    if array.dtype.kind == "f":
        wrong |= array != np.rint(array)
    if wrong.any():
        raise ValueError(f"{name} holds {array[wrong].flat[0]}, which is not a code of {codes}.")
    return array.astype(codes.storage, copy=False)


@np.errstate(all="ignore")
def small_floats(array: Array, type: Type, name: str) -> Array:
    """From their values; or from their bits, which are in uint8 or else are not all values."""
    values, result = array.astype(float), array.astype(F32).astype(type)
    wrong = differs(result.astype(float) + 0, values + 0)
    if array.dtype != U8 and not wrong.any():
        return result
    patterns = 1 << (ELEMENTS[type.name].bits if type.name in ELEMENTS else 8)
    are_bits = np.isin(values, range(patterns))
    if not are_bits.all():
        raise ValueError(
            f"{name} holds {array[~are_bits if array.dtype == U8 else wrong].flat[0]}, which is "
            f"not a {type}. Give the values, or the bits of one to a byte."
        )
    return values.astype(U8).view(type)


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
    own = dict(zip(parameters(params), values, strict=True))
    return type(params)(**own, dtype=params.dtype, axis=params.axis, block_size=params.block_size)


def one_group(grid: Grid, index: int = 0) -> Grid:
    """One channel's or block's grid, with the same formulas, for a tensor of any shape."""
    if grid.axis is None:
        return grid
    values = tuple(np.asarray(o.flat[index]) if np.ndim(o) else o for o in grid._values)
    grouping = Grouping((0,), grid._form.grouping.block_sizes[-1:])
    group: Grid = grid_of(grid._form._replace(grouping=grouping), values)
    return group


def group_at(grid: Grid, at: tuple[int, ...]) -> Grid:
    return one_group(grid, group_index(grid, np.broadcast_shapes(*map(np.shape, grid._values)), at))


def group_index(grid: Grid, shape: tuple[int, ...], at: tuple[int, ...]) -> int:
    """That of an element's group, in a flattened parameter of this shape."""
    if not (blocks := grid._form.grouping.blocks):
        return 0 if grid.axis is None else at[grid.axis]
    block = list(at)
    for axis, size in blocks.items():
        block[axis] //= size
    return int(np.ravel_multi_index(block, shape)) if shape else 0


def zero_code(grid: Grid, dialect: str) -> int:
    return int(Subject(QUANTIZE, (np.zeros(1, F32),), (one_group(grid),)).interpret(dialect)[0])


def parameters(grid: Params) -> dict[str, Any]:
    pairs = zip(grid._form.kind.parameters, grid._values, strict=True)
    return {own.name: value for own, value in pairs}


def differs(a: Array, b: Array) -> NDArray[np.bool_]:
    """Bit for bit, except that any NaN equals any NaN."""
    bits = f"u{a.dtype.itemsize}"
    unequal: NDArray[np.bool_] = np.asarray(a.view(bits) != b.view(bits))
    if (a.dtype in FLOATS or a.dtype in SMALL_FLOATS) and unequal.any():
        with np.errstate(invalid="ignore"):
            unequal &= ~(np.isnan(a) & np.isnan(b))
    return unequal
