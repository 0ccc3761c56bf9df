"""Dask arrays, lazily and chunk by chunk.

Extremes do not depend on the order in which they are found, so a measured grid is the same as for
the whole array. The sums of gradients do, and are refused.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from samebits.arrays import numpy as numpy_adapter
from samebits.formula.value import Level
from samebits.operations.binding import bind
from samebits.operations.operation import Form, Operation
from samebits.targets.problem import Problem, Spec, is_packed


def execute(
    operation: Operation, tensors: Sequence[Any], parameters: Sequence[Any], out: Any = None
) -> list[Any]:
    if out is not None:
        raise TypeError(f"{operation.call}: out cannot be used, as Dask arrays are lazy.")
    operands = [
        numpy_adapter.in_whole_bytes(operand)
        if isinstance(operand, da.Array)
        else numpy_adapter.host_operand(operation, index, operand)
        for index, operand in enumerate((*tensors, *parameters))
    ]
    if any(np.isnan(np.shape(operand)).any() for operand in operands):
        raise ValueError(f"{operation.call}: chunk sizes are unknown. Call compute_chunk_sizes().")
    problem = _problem(operation, operands)
    graph, count = problem.graph, len(tensors)
    if graph.has_totals or any(map(is_packed, graph.inputs + graph.outputs)):
        raise TypeError(
            f"{operation.call}: this result depends on the whole array. Compute it first."
        )

    chunks = _chunks(problem, operands[:count])
    results = []
    if operation.forms[0].kind == "dynamic":
        form = operation.forms[0]
        low, high = _extremes(operands[count - 1].rechunk(chunks), form, problem)
        results = _measured(operation, low, high, problem)
        operation = operation._replace(forms=(form._replace(kind="observed", signature=None),))
        operands += [low, high]
    elif len(graph.outputs) > 1:
        results = _of_parameters_alone(operation, operands, problem)
    if graph.outputs[0].level != Level.ELEMENT:
        return results
    shaped = (r.reshape(spec.shape) for r, spec in zip(results, problem.results[1:], strict=True))
    return [_map(operation, operands, chunks), *shaped]


def _problem(operation: Operation, operands: Sequence[Any]) -> Problem:
    return bind(operation, [Spec.dense(np.result_type(o), np.shape(o)) for o in operands]).problem


def _chunks(problem: Problem, tensors: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    """The last tensor's, moved where they would cut a block."""
    lazy = [tensor for tensor in tensors if isinstance(tensor, da.Array)]
    lead = da.broadcast_to(max(reversed(lazy), key=lambda tensor: tensor.size), problem.shape)
    if problem.axis is not None and problem.block_size:
        blocks = max(lead.chunksize[problem.axis] // problem.block_size, 1)
        lead = lead.rechunk({problem.axis: blocks * problem.block_size})
    return tuple(lead.chunks)


def _group_chunks(
    problem: Problem, chunks: Sequence[tuple[int, ...]]
) -> tuple[tuple[int, ...], ...]:
    if problem.block_size is None:
        return (chunks[problem.axis or 0],)
    size = problem.block_size
    return tuple(
        tuple(-(-n // size) for n in own) if axis == problem.axis else own
        for axis, own in enumerate(chunks)
    )


def _run(operation: Operation, *operands: Any) -> list[Any]:
    count = len(operation.tensors)
    plain = [o if type(o) in (int, float) else np.asarray(o) for o in operands[count:]]
    return numpy_adapter.execute(operation, operands[:count], plain)


def _first_result(operation: Operation, *operands: Any) -> Any:
    return _run(operation, *operands)[0]


def _map(operation: Operation, operands: Sequence[Any], chunks: Sequence[tuple[int, ...]]) -> Any:
    problem, pairs = _problem(operation, operands), []
    axes = tuple(range(len(problem.shape)))
    for value, operand in zip(problem.arguments, operands, strict=True):
        if value.level == Level.ELEMENT:
            own = axes[len(axes) - operand.ndim :]
            cuts = [
                chunks[a] if n == problem.shape[a] else n
                for a, n in zip(own, operand.shape, strict=True)
            ]
            pairs += [da.asarray(operand).rechunk(tuple(cuts)), own]
        elif value.level == Level.GROUP:
            own = axes if problem.block_size else (problem.axis or 0,)
            pairs += [da.asarray(operand).rechunk(_group_chunks(problem, chunks)), own]
        else:
            pairs += [operand.reshape(()), ()] if isinstance(operand, da.Array) else [operand, None]
    meta = np.empty((0,) * len(axes), problem.results[0].type)
    function, sizes = partial(_first_result, operation), dict(enumerate(chunks))
    return da.blockwise(function, axes, *pairs, meta=meta, align_arrays=False, adjust_chunks=sizes)


def _chunk_extremes(form: Form, x: Any) -> Any:
    """The lowest and the negated highest, so that one minimum combines both."""
    low, high = _run(Operation("extremes", "", (form,)), x)
    both = np.stack([low, -high], axis=-1)
    if form.block_size:
        return both
    axis = None if form.axis is None else form.axis % x.ndim
    return both.reshape(*(n if index == axis else 1 for index, n in enumerate(x.shape)), 2)


def _extremes(x: Any, form: Form, problem: Problem) -> tuple[Any, Any]:
    others = tuple(axis for axis in range(x.ndim) if axis != problem.axis)
    chunks = (
        _group_chunks(problem, x.chunks)
        if form.block_size
        else [(1,) * len(own) if axis in others else own for axis, own in enumerate(x.chunks)]
    )
    meta = np.empty((0,) * (x.ndim + 1), np.float64 if x.dtype == np.float64 else np.float32)
    both = x.map_blocks(
        partial(_chunk_extremes, form), chunks=(*chunks, 2), new_axis=x.ndim, meta=meta
    )
    both = both if form.block_size else both.min(axis=others)
    return both[..., 0], -both[..., 1]


def _group_result(operation: Operation, index: int, low: Any, high: Any) -> Any:
    """A result that follows from extremes alone, from a tensor that holds just those."""
    pairs = np.where(low <= high, np.stack([low, high]), np.nan).reshape(2, -1)
    form = operation.forms[0]._replace(axis=1, block_size=None)
    return _run(operation._replace(forms=(form,)), pairs)[index].reshape(np.shape(low))


def _measured(operation: Operation, low: Any, high: Any, problem: Problem) -> list[Any]:
    return [
        da.map_blocks(
            partial(_group_result, operation, index),
            low,
            high,
            meta=np.empty((0,) * low.ndim, value.type),
        )
        for index, value in enumerate(problem.graph.outputs)
        if value.level == Level.GROUP
    ]


def _of_parameters_alone(
    operation: Operation, operands: Sequence[Any], problem: Problem
) -> list[Any]:
    """Per-group results that read no element, so zeros can stand for each tensor."""
    count = len(operation.tensors)
    shape = [
        n if problem.block_size or a == problem.axis else 1 for a, n in enumerate(problem.shape)
    ]
    stand_ins = [np.zeros(shape, tensor.dtype) for tensor in operands[:count]]
    return [da.from_array(result) for result in _run(operation, *stand_ins, *operands[count:])[1:]]
