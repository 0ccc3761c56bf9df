"""One operator on given inputs, to be run in any dialect."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np

from samebits.analysis.arrays import as_numpy, codes_of
from samebits.analysis.grids import Grid, group_at, on_host, one_group, refuse_blocks
from samebits.arrays import dispatch
from samebits.arrays import numpy as numpy_adapter
from samebits.attributes import from_options
from samebits.compiler import reference
from samebits.compiler.cpu.program import Program
from samebits.compiler.problem import Problem
from samebits.dialects.registry import REGISTRY, find
from samebits.formats import Float
from samebits.formula import F32
from samebits.formula.graph import Graph
from samebits.formula.types import Array, Type
from samebits.functions import calibrate, result_ends
from samebits.operators.binding import bind
from samebits.operators.catalogue import dialects, public_operators
from samebits.operators.operator import CODES, REALS, Gives, Operator
from samebits.operators.quantizing import QUANTIZE
from samebits.operators.request import Request
from samebits.params import Affine, Dynamic, grid_of

MEASURED_BY = "pytorch"
_INTERPRETED = 100_000  # up to so many elements, interpreting once is quicker than compiling
_FEW = 256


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
                label = own if count > 1 else "codes"
                tensors.append(codes_of(given[0], grids[-1].dtype, f"{call}: {label}"))
            else:
                raise misfit
        refuse_blocks(call, params)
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


def zero_code(grid: Grid, dialect: str) -> int:
    return int(Subject(QUANTIZE, (np.zeros(1, F32),), (one_group(grid),)).interpret(dialect)[0])
