"""Any operation as one JAX primitive, with its rules for compiling, batching and sharding."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from samebits.arrays import xla_ffi
from samebits.formula import FLOATS, cast
from samebits.formula.graph import Graph
from samebits.formula.types import Type
from samebits.formula.value import Level
from samebits.operations.binding import Binding, bind
from samebits.operations.operation import Operation
from samebits.targets.problem import Problem, Spec, is_packed


def as_pairs(operand: Any) -> Any:
    return np.ascontiguousarray(np.asarray(operand)[..., None]).view(np.uint32)


@dataclass(frozen=True)
class Request:
    operation: Operation
    # JAX narrows 64-bit arrays, so ours travel as pairs of uint32. These are their true types.
    wide: tuple[Type | None, ...]
    x64: bool

    def binding(self, arrays: Sequence[Any]) -> Binding:
        return _binding(self, tuple((np.dtype(a.dtype), tuple(a.shape)) for a in arrays))


@lru_cache(maxsize=1024)
def _binding(request: Request, arrays: tuple[tuple[Type, tuple[int, ...]], ...]) -> Binding:
    specs = [
        Spec.dense(type, shape) if wide is None else Spec.dense(wide, shape[:-1])
        for wide, (type, shape) in zip(request.wide, arrays, strict=True)
    ]
    binding = bind(request.operation, specs)
    graph, outputs = binding.problem.graph, []
    for value in graph.outputs:
        if value.type.itemsize == 8 and not request.x64:
            # Every dialect that measures a float64 scale narrows it before using it.
            if value.level == Level.ELEMENT or value.type not in FLOATS:
                raise TypeError(
                    f"{binding.call}: a result is {value.type}, which needs jax_enable_x64."
                )
            value = cast(value, np.dtype(np.float32))
        outputs.append(value)
    return replace(
        binding, problem=replace(binding.problem, graph=Graph(tuple(outputs), graph.checks))
    )


def _description(request: Request, arrays: Sequence[Any], *, checks: bool) -> str:
    operands = [
        (None if wide is None else wide.name, np.dtype(array.dtype).name, array.shape)
        for wide, array in zip(request.wide, arrays, strict=True)
    ]
    return json.dumps([request.operation.flattened(), request.x64, operands, checks])


def described(description: str) -> Problem:
    fields, x64, operands, checks = json.loads(description)
    wide = tuple(name and np.dtype(name) for name, _, _ in operands)
    arrays = tuple((np.dtype(name), tuple(shape)) for _, name, shape in operands)
    problem = _binding(Request(Operation.unflattened(fields), wide, x64), arrays).problem
    return problem if checks else problem.without_checks()


def _ffi_call(target: str, description: str, own: Any, arrays: Sequence[Any]) -> list[Any]:
    results = [jax.ShapeDtypeStruct(r.shape, r.type) for r in described(description).results]
    call = jax.ffi.ffi_call(target, [*results, own])
    return list(call(*arrays, **xla_ffi.attributes(description)))


def call_on_host(request: Request, *arrays: Any, checks: bool = False) -> list[Any]:
    """With `checks`, those that failed follow the results."""
    description = _description(request, arrays, checks=checks)
    xla_ffi.prepare_on_host(description)
    results = _ffi_call(
        xla_ffi.HOST_TARGET, description, jax.ShapeDtypeStruct((), np.int32), arrays
    )
    return results if checks else results[:-1]


def call_on_device(request: Request, *arrays: Any) -> list[Any]:
    description = _description(request, arrays, checks=False)
    scratch = jax.ShapeDtypeStruct((xla_ffi.device_program(description).scratch_bytes,), np.uint8)
    return _ffi_call(xla_ffi.DEVICE_TARGET, description, scratch, arrays)[:-1]


def _is_elementwise(problem: Problem) -> bool:
    """Whether any slice of the tensors can be done alone."""
    ends = (*problem.arguments, *problem.graph.outputs)
    pairs = zip(problem.arguments, problem.specs, strict=True)
    one_shape = all(s.shape == problem.shape for value, s in pairs if value.level == Level.ELEMENT)
    plain = (
        not problem.block_size and not problem.graph.reductions and not any(map(is_packed, ends))
    )
    return plain and one_shape and len(problem.graph.outputs) == 1


def _sharded(call: Callable[..., list[Any]], *arrays: Any, request: Request) -> list[Any]:
    """Each device does its own shard where it can. Otherwise XLA gives every device the whole."""
    problem = request.binding(arrays).problem
    if not _is_elementwise(problem) or not problem.shape:
        return call(request, *arrays)
    axes = {
        Level.ELEMENT: range(len(problem.shape)),
        Level.GROUP: [problem.axis or 0],
        Level.UNIFORM: [],
    }
    spans = [list(axes[value.level]) for value in problem.arguments]

    def partition(mesh: Any, operands: Any, result: Any) -> Any:
        names = [*result.sharding.spec, *[None] * len(problem.shape)]
        shardings = [
            NamedSharding(mesh, PartitionSpec(*(names[a] for a in span))) for span in spans
        ]
        return mesh, lambda *shards: call(request, *shards)[0], shardings[0], tuple(shardings)

    factors = [
        " ".join(
            [f"d{axis}" for axis in span] + [f"own{i}_{n}" for n in range(array.ndim - len(span))]
        )
        for i, (span, array) in enumerate(zip(spans, arrays, strict=True))
    ]
    function = custom_partitioning(lambda *whole: call(request, *whole)[0])
    function.def_partition(partition, sharding_rule=f"{', '.join(factors)} -> {factors[0]}")
    return [function(*arrays)]


def _results_like(*arrays: Any, request: Request) -> list[Any]:
    """A result with a tensor's shape has its sharding too."""
    first = arrays[0]
    whole = first.sharding.update(spec=PartitionSpec())
    return [
        first.update(dtype=spec.type, weak_type=False)
        if spec.shape == first.shape
        else first.update(shape=spec.shape, dtype=spec.type, weak_type=False, sharding=whole)
        for spec in request.binding(arrays).problem.results
    ]


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, request: Request) -> Any:
    moved = [
        a if axis is None else jax.numpy.moveaxis(a, axis, 0)
        for a, axis in zip(arrays, axes, strict=True)
    ]
    mapped = [axis is not None for axis in axes]
    examples = [
        jax.ShapeDtypeStruct(a.shape[m:], a.dtype) for a, m in zip(moved, mapped, strict=True)
    ]
    problem, operation = request.binding(examples).problem, request.operation
    if _is_elementwise(problem) and mapped == [v.level == Level.ELEMENT for v in problem.arguments]:
        # Counted from the end, an axis stays where it is when one is added in front.
        from_end = None if problem.axis is None else problem.axis - len(problem.shape)
        forms = tuple(f if f.axis is None else f._replace(axis=from_end) for f in operation.forms)
        batch = replace(request, operation=operation._replace(forms=forms))
        return primitive.bind(*moved, request=batch), [0]

    def one(slices: list[Any]) -> Any:
        rest = iter(slices)
        own = (next(rest) if m else a for a, m in zip(moved, mapped, strict=True))
        return primitive.bind(*own, request=request)

    results = jax.lax.map(one, [a for a, m in zip(moved, mapped, strict=True) if m])
    return results, [0] * len(results)


def apply(request: Request, arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, a shared operand is first marked as varying, so its gradient is summed."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    arrays = [
        jax.lax.pcast(a, axes, to="varying") if axes else a
        for a, axes in zip(arrays, missing, strict=True)
    ]
    return list(primitive.bind(*arrays, request=request))


@lru_cache(maxsize=1024)
def compiled(request: Request) -> Any:
    return jax.jit(partial(primitive.bind, request=request))


def lowering(call: Callable[..., list[Any]]) -> Any:
    return mlir.lower_fun(partial(_sharded, call), multiple_results=True)


primitive = Primitive("samebits")
primitive.multiple_results = True
primitive.def_impl(lambda *arrays, request: _compiled_anyway(request, arrays))
primitive.def_abstract_eval(_results_like)
batching.primitive_batchers[primitive] = _batched
mlir.register_lowering(primitive, lowering(call_on_host), platform="cpu", cacheable=False)
mlir.register_lowering(primitive, lowering(call_on_device), platform="cuda", cacheable=False)
prim_requires_devices_during_lowering.add(primitive)


def _compiled_anyway(request: Request, arrays: Sequence[Any]) -> Any:
    with jax.disable_jit(False):
        return compiled(request)(*arrays)
