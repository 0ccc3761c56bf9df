"""One operator on given inputs, to be run in any dialect."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays import numpy as numpy_adapter
from samebits.dialects.registry import REGISTRY, find
from samebits.formula import FLOATS
from samebits.formula.graph import Graph
from samebits.formula.types import bfloat16
from samebits.libraries import framework_of
from samebits.operations.binding import bind
from samebits.operations.operation import Operation
from samebits.ops import calibrate
from samebits.params import Affine, Dynamic, Range
from samebits.targets import reference
from samebits.targets.cpu.program import Program
from samebits.targets.problem import Problem

OPERATORS = ("quantize", "fake_quantize", "dequantize", "requantize", "add")
OPERAND_GRIDS = {"add": 2, "requantize": 1}  # how many come before the result's
MEASURED_BY = "pytorch"
_INTERPRETED = 100_000  # up to so many elements, interpreting once is quicker than compiling

Array = NDArray[Any]
Grid = Affine | Range


@dataclass(frozen=True)
class Subject:
    op: str
    tensors: tuple[Array, ...]
    grids: tuple[Grid, ...]  # those of the inputs that are codes, then the result's if it has one

    @staticmethod
    def of(call: str, x: Any, params: Any, op: str) -> "Subject":
        """A `Dynamic` is measured once, so that every dialect works on one grid."""
        op = operator_name(call, op)
        if op in ("quantize", "fake_quantize"):
            tensor = as_numpy(x, f"{call}: the input", "floats")
            if isinstance(params, Dynamic):
                params = calibrate(tensor, params, MEASURED_BY)
            return Subject(op, (tensor,), (on_host(call, params),))
        inputs = x if op == "add" else (x,)
        wanted = "a pair of Quantized" if op == "add" else "a Quantized"
        if (
            not isinstance(inputs, tuple | list)
            or len(inputs) != (2 if op == "add" else 1)
            or not all(isinstance(q, tuple) and len(q) == 2 for q in inputs)
        ):
            raise TypeError(f"{call}: the input of {op} must be {wanted}.")
        grids = [on_host(call, grid) for _, grid in inputs]
        tensors = (
            codes_of(codes, grid, f"{call}: codes")
            for (codes, _), grid in zip(inputs, grids, strict=True)
        )
        return Subject(
            op, tuple(tensors), (*grids, *([] if op == "dequantize" else [on_host(call, params)]))
        )

    def operation(self, dialect: str) -> Operation:
        forms = tuple(grid._form for grid in self.grids)
        return Operation(self.op, dialect, forms, "float32" if self.op == "dequantize" else "")

    @property
    def operands(self) -> tuple[Any, ...]:
        return (*self.tensors, *(operand for grid in self.grids for operand in grid._operands))

    def problem(self, dialect: str) -> Problem:
        return bind(
            self.operation(dialect), list(map(numpy_adapter.spec_of, self.operands))
        ).problem

    def run(self, dialect: str) -> Array:
        parameters = self.operands[len(self.tensors) :]
        result: Array = numpy_adapter.execute(self.operation(dialect), self.tensors, parameters)[0]
        return result

    def interpret(self, dialect: str) -> Array:
        """For a few elements this is quicker than compiling."""
        return reference.run(self.problem(dialect), self.operands)[0][0]

    def run_changed(self, dialect: str, graph: Graph) -> Array:
        """With another graph over the same operands."""
        problem = replace(self.problem(dialect), graph=graph)
        if problem.layout.size <= _INTERPRETED:
            return reference.run(problem, self.operands)[0][0]
        (spec,), program = problem.results, Program(problem)
        result: Array = np.ndarray(spec.shape, spec.type, strides=spec.strides)
        program.launch(program.address, 0, *self.operands, result)
        return result

    def outcomes(
        self, dialects: Iterable[str], skipped: dict[str, str]
    ) -> Iterable[tuple[list[str], Array]]:
        """Each distinct graph's dialects and result. `skipped` gets why any cannot run."""
        by_graph: dict[Graph, list[str]] = {}
        errors: list[Exception] = []
        for name in dialects:
            if self.op in ("add", "requantize") and not getattr(REGISTRY[name], self.op):
                skipped[name] = f"it has no {self.op}"
                continue
            try:
                by_graph.setdefault(self.problem(name).graph, []).append(name)
            except (TypeError, ValueError) as error:
                skipped[name], errors = str(error), [*errors, error]
        ran = False
        for names in by_graph.values():
            try:
                result = self.run(names[0])
            except ValueError as error:
                skipped |= dict.fromkeys(names, str(error))
                errors.append(error)
                continue
            ran = True
            yield names, result
        if not ran:
            raise errors[0] if errors else ValueError(f"None of these dialects has {self.op}.")


def operator_name(call: str, op: Any) -> str:
    name = op.replace("-", "_") if isinstance(op, str) else ""
    if name not in OPERATORS:
        raise ValueError(f"{call}: op must be one of {', '.join(OPERATORS)}, not {op!r}.")
    return name


def dialect_names(call: str, dialects: Sequence[str] | None) -> list[str]:
    names = (
        list(REGISTRY)
        if dialects is None
        else [dialects]
        if isinstance(dialects, str)
        else list(dialects)
    )
    if not names:
        raise ValueError(f"{call}: dialects is empty.")
    return list(dict.fromkeys(find(name).name for name in names))


def as_numpy(array: Any, name: str, holds: str = "numbers") -> Array:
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
    return numpy_adapter.as_array(array, name, holds)


def codes_of(values: Any, grid: Grid, name: str) -> Array:
    """Whole numbers of any type, as the grid's codes."""
    array, codes = as_numpy(values, name), grid.dtype
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    wrong = (array < codes.min) | (array > codes.max)
    if array.dtype.kind == "f":
        wrong |= array != np.rint(array)
    if wrong.any():
        raise ValueError(f"{name} holds {array[wrong].flat[0]}, which is not a code of {codes}.")
    return array.astype(codes.storage, copy=False)


def on_host(call: str, params: Any) -> Grid:
    if not isinstance(params, Affine | Range):
        raise TypeError(
            f"{call}: params must be an Affine or a Range, not {type(params).__name__}."
        )
    if params._form.signature is not None:
        return params
    values = (
        o if type(o) in (int, float) else as_numpy(o, f"{call}: params") for o in params._operands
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
    first, second = (o.flat[index] if np.ndim(o) else o for o in grid._operands)
    return rebuilt(grid, first, second, 0)


def differs(a: Array, b: Array) -> NDArray[np.bool_]:
    """Bit for bit, except that any NaN equals any NaN."""
    bits = f"u{a.dtype.itemsize}"
    unequal: NDArray[np.bool_] = np.asarray(a.view(bits) != b.view(bits))
    if a.dtype in FLOATS and unequal.any():
        with np.errstate(invalid="ignore"):
            unequal &= ~(np.isnan(a) & np.isnan(b))
    return unequal
