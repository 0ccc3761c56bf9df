"""Dask arrays, lazily and chunk by chunk.

Extremes do not depend on the order in which they are found, so a measured grid is the same as for
the whole array. The sums of gradients do, and are refused.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from samebits.arrays import numpy as numpy_adapter
from samebits.compiler.block.problem import BlockProblem
from samebits.compiler.problem import Grouping, Problem, Spec, is_packed
from samebits.dialects.grid import Extremes, Grid, TensorPeak, Weighted
from samebits.formula.types import Array, Type
from samebits.formula.value import Level
from samebits.operators.binding import bind
from samebits.operators.quantizing import EXTREMES
from samebits.operators.request import Form, Request

Chunks = tuple[tuple[int, ...], ...]


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[da.Array]:
    if out is not None:
        raise TypeError(f"{request.call}: out cannot be used, as Dask arrays are lazy.")
    operands = [
        numpy_adapter.in_whole_bytes(operand)
        if isinstance(operand, da.Array)
        else numpy_adapter.host_operand(request, index, operand)
        for index, operand in enumerate(operands)
    ]
    if any(np.isnan(np.shape(operand)).any() for operand in operands):
        raise ValueError(f"{request.call}: chunk sizes are unknown. Call compute_chunk_sizes().")
    problem = _problem(request, operands)
    if isinstance(problem, BlockProblem):
        return [_map_blocks(request, operands, problem)]
    graph, count = problem.graph, len(request.operator.tensors)
    if graph.has_totals or any(map(is_packed, graph.inputs + graph.outputs)):
        raise TypeError(
            f"{request.call}: this result depends on the whole array. Compute it first."
        )
    chunks, form, results = _chunks(problem, operands[:count]), request.forms[0], []
    if any(reduction.level == Level.UNIFORM for reduction in graph.reductions):
        return _with_tensor_peak(request, operands, chunks, problem)
    if form.kind is Grid:
        low, high = _extremes(operands[count - 1].rechunk(chunks), form, problem)
        results = _measured(request, low, high, problem)
        request = request._replace(forms=(form._replace(kind=Extremes),))
        operands += [low, high]
    elif len(graph.outputs) > 1:
        results = _of_parameters_alone(request, operands, problem)
    if graph.outputs[0].level != Level.ELEMENT:
        return results
    shaped = (r.reshape(spec.shape) for r, spec in zip(results, problem.results[1:], strict=True))
    return [_map(request, operands, chunks), *shaped]


def _problem(request: Request, operands: Sequence[Any]) -> Problem:
    return bind(request, [Spec.dense(np.result_type(o), np.shape(o)) for o in operands]).problem


def _chunks(problem: Problem, tensors: Sequence[Any]) -> Chunks:
    """The last tensor's, moved where they would cut a block."""
    lazy = [tensor for tensor in tensors if isinstance(tensor, da.Array)]
    lead = da.broadcast_to(max(reversed(lazy), key=lambda tensor: tensor.size), problem.shape)
    for axis, size in problem.grouping.blocks.items():
        lead = lead.rechunk({axis: max(lead.chunksize[axis] // size, 1) * size})
    return tuple(lead.chunks)


def _group_chunks(problem: Problem, chunks: Chunks) -> Chunks:
    if not (blocks := problem.grouping.blocks):
        return tuple(chunks[axis] for axis in problem.grouping.axes)
    return tuple(tuple(-(-n // blocks.get(a, 1)) for n in own) for a, own in enumerate(chunks))


def _run(request: Request, *operands: Any) -> list[Array]:
    count = len(request.operator.tensors)
    plain = [o if type(o) in (int, float) else np.asarray(o) for o in operands[count:]]
    return numpy_adapter.execute(request, (*operands[:count], *plain))


def _result(request: Request, index: int, *operands: Any) -> Array:
    return _run(request, *operands)[index]


def _with_tensor_peak(
    request: Request, operands: Sequence[Any], chunks: Chunks, problem: Problem
) -> list[da.Array]:
    """Once that is known, each chunk can measure its own blocks."""
    x, form = operands[-1], request.forms[0]._replace(grouping=Grouping())
    _, peak = _extremes(x, form, replace(problem, grouping=Grouping()))
    request = request._replace(forms=(request.forms[0]._replace(kind=TensorPeak),))
    stand_in = np.zeros((1,) * x.ndim, x.dtype)
    return [
        peak.map_blocks(partial(_result, request, index, stand_in), dtype=value.type)
        if value.level == Level.UNIFORM
        else _map(request, [*operands, peak], chunks, index)
        for index, value in enumerate(problem.graph.outputs)
    ]


def _map(request: Request, operands: Sequence[Any], chunks: Chunks, index: int = 0) -> Any:
    problem, pairs = _problem(request, operands), []
    for value, operand in zip(problem.arguments, operands, strict=True):
        axes = problem.axes_of(value)
        if value.level == Level.ELEMENT:
            axes = axes[len(axes) - operand.ndim :]
            lengths = zip(axes, operand.shape, strict=True)
            cuts = [chunks[axis] if n == problem.shape[axis] else n for axis, n in lengths]
            pairs += [da.asarray(operand).rechunk(tuple(cuts)), axes]
        elif value.level == Level.GROUP:
            pairs += [da.asarray(operand).rechunk(_group_chunks(problem, chunks)), axes]
        else:
            pairs += [operand.reshape(()), ()] if isinstance(operand, da.Array) else [operand, None]
    result = problem.graph.outputs[index]
    axes = problem.axes_of(result)
    meta = np.empty((0,) * len(axes), result.type)
    own_chunks = _group_chunks(problem, chunks) if result.level == Level.GROUP else chunks
    function, sizes = partial(_result, request, index), dict(enumerate(own_chunks))
    return da.blockwise(function, axes, *pairs, meta=meta, align_arrays=False, adjust_chunks=sizes)


def _map_blocks(request: Request, operands: Sequence[Any], problem: BlockProblem) -> Any:
    """For a block format. With importance a chunk has whole rows, as some formats sum them."""
    axis, count, (result,) = problem.axis, problem.group_shape[problem.axis], problem.results
    lead = next(operand for operand in operands if isinstance(operand, da.Array))
    each = lead.chunksize[axis] * count // max(lead.shape[axis], 1)
    runs = normalize_chunks(-1 if request.forms[0].kind is Weighted else max(each, 1), (count,))[0]

    def chunks(spec: Spec) -> Chunks:
        own = tuple(run * spec.shape[axis] // max(count, 1) for run in runs)
        others = zip(spec.shape, lead.chunks, strict=True)
        return tuple(own if a == axis else (1,) if n == 1 else c for a, (n, c) in enumerate(others))

    pairs = zip(operands, problem.specs, strict=True)
    arrays = [da.asarray(own).reshape(spec.shape).rechunk(chunks(spec)) for own, spec in pairs]
    meta, axes = np.empty((0,) * lead.ndim, result.type), tuple(range(lead.ndim))
    return da.blockwise(
        partial(_result, request, 0),
        axes,
        *(item for array in arrays for item in (array, axes)),
        meta=meta,
        align_arrays=False,
        adjust_chunks=dict(enumerate(chunks(result))),
    )


def _chunk_extremes(form: Form, others: tuple[int, ...], x: Array) -> Array:
    """The lowest and the negated highest, so that one minimum combines both."""
    low, high = _run(Request(EXTREMES, forms=(form,)), x)
    return np.expand_dims(np.stack([low, -high], axis=-1), others)


def _extremes(x: Any, form: Form, problem: Problem) -> tuple[da.Array, da.Array]:
    grouping = problem.grouping
    others = () if grouping.blocks else tuple(a for a in range(x.ndim) if a not in grouping.axes)
    kept = iter(_group_chunks(problem, x.chunks))
    chunks = [(1,) * len(own) if a in others else next(kept) for a, own in enumerate(x.chunks)]
    meta = np.empty((0,) * (x.ndim + 1), np.float64 if x.dtype == np.float64 else np.float32)
    function = partial(_chunk_extremes, form, others)
    both = x.map_blocks(function, chunks=(*chunks, 2), new_axis=x.ndim, meta=meta)
    both = both.min(axis=others) if others else both
    return both[..., 0], -both[..., 1]


def _group_result(request: Request, real: Type, index: int, low: Array, high: Array) -> Array:
    """A result that follows from extremes alone, from a tensor that holds just those."""
    pairs = np.where(low <= high, np.stack([low, high]), np.nan).reshape(2, -1).astype(real)
    (form,) = request.forms
    grouping = Grouping((0,), (2,)) if form.grouping.blocks else Grouping((1,))
    request = request._replace(forms=(form._replace(grouping=grouping),))
    return _run(request, pairs)[index].reshape(np.shape(low))


def _measured(request: Request, low: da.Array, high: da.Array, problem: Problem) -> list[Any]:
    function = partial(partial, _group_result, request, problem.specs[0].type)
    return [
        da.map_blocks(function(index), low, high, meta=np.empty((0,) * low.ndim, value.type))
        for index, value in enumerate(problem.graph.outputs)
        if value.level == Level.GROUP
    ]


def _of_parameters_alone(request: Request, operands: Sequence[Any], problem: Problem) -> list[Any]:
    """Per-group results that read no element, so zeros can stand for each tensor."""
    count, kept = len(request.operator.tensors), problem.axes_of(problem.graph.outputs[1])
    shape = [n if axis in kept else 1 for axis, n in enumerate(problem.shape)]
    stand_ins = [np.zeros(shape, tensor.dtype) for tensor in operands[:count]]
    return [da.from_array(result) for result in _run(request, *stand_ins, *operands[count:])[1:]]
