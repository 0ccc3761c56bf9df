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

from samebits.arrays.xla import handlers
from samebits.compiler.problem import Grouping, Problem, Spec, is_packed
from samebits.formula import FLOATS, bitcast, cast
from samebits.formula.graph import Graph
from samebits.formula.types import U8, Type
from samebits.formula.value import Level
from samebits.operators.binding import Binding, bind
from samebits.operators.request import Request, parsed

_LACKED = (
    "float6_e2m3fn",
    "float6_e3m2fn",
)  # XLA has no arrays of these, so uint8 holds their bits
_PACKED = "float4_e2m1fn"  # XLA keeps two in a byte, where kernels take one


def as_pairs(operand: Any) -> Any:
    return np.ascontiguousarray(np.asarray(operand)[..., None]).view(np.uint32)


@dataclass(frozen=True)
class Job:
    request: Request
    # JAX narrows 64-bit arrays, so ours travel as pairs of uint32. These are their true types.
    wide: tuple[Type | None, ...]
    x64: bool

    def binding(self, arrays: Sequence[Any]) -> Binding:
        return _binding(self, tuple((np.dtype(a.dtype), tuple(a.shape)) for a in arrays))


@lru_cache(maxsize=1024)
def _binding(job: Job, arrays: tuple[tuple[Type, tuple[int, ...]], ...]) -> Binding:
    specs = [
        Spec.dense(type, shape) if wide is None else Spec.dense(wide, shape[:-1])
        for wide, (type, shape) in zip(job.wide, arrays, strict=True)
    ]
    binding = bind(job.request, specs)
    graph, outputs = binding.problem.graph, []
    for value in graph.outputs:
        if value.type.itemsize == 8 and not job.x64:
            # Every dialect that measures a float64 scale narrows it before using it.
            if value.level == Level.ELEMENT or value.type not in FLOATS:
                raise TypeError(
                    f"{binding.call}: a result is {value.type}, which needs jax_enable_x64."
                )
            value = cast(value, np.dtype(np.float32))
        outputs.append(bitcast(value, U8) if value.type.name in _LACKED else value)
    return replace(
        binding, problem=replace(binding.problem, graph=Graph(tuple(outputs), graph.checks))
    )


def _description(job: Job, arrays: Sequence[Any], *, checks: bool) -> str:
    operands = [
        (None if wide is None else wide.name, np.dtype(array.dtype).name, array.shape)
        for wide, array in zip(job.wide, arrays, strict=True)
    ]
    return json.dumps([job.request.flattened(), job.x64, operands, checks])


def described(description: str) -> Problem:
    fields, x64, operands, checks = json.loads(description)
    wide = tuple(name and np.dtype(name) for name, _, _ in operands)
    arrays = tuple((np.dtype(name), tuple(shape)) for _, name, shape in operands)
    problem = _binding(Job(parsed(json.dumps(fields)), wide, x64), arrays).problem
    return problem if checks else problem.without_checks()


def _ffi_call(target: str, description: str, own: Any, arrays: Sequence[Any]) -> list[Any]:
    specs = described(description).results
    like = [jax.ShapeDtypeStruct(s.shape, U8 if s.type.name == _PACKED else s.type) for s in specs]
    call = jax.ffi.ffi_call(target, [*like, own])
    *results, last = call(*map(_in_bytes, arrays), **handlers.attributes(description))
    return [*(_from_bytes(r, spec.type) for r, spec in zip(results, specs, strict=True)), last]


def _in_bytes(array: Any) -> Any:
    if array.dtype.name != _PACKED:
        return array
    return jax.lax.bitcast_convert_type(array, jax.numpy.uint4).astype(U8)


def _from_bytes(array: Any, type: Type) -> Any:
    if type.name != _PACKED:
        return array
    return jax.lax.bitcast_convert_type(array.astype(jax.numpy.uint4), type)


def call_on_host(job: Job, *arrays: Any, checks: bool = False) -> list[Any]:
    """With `checks`, those that failed follow the results."""
    description = _description(job, arrays, checks=checks)
    handlers.prepare_on_host(description)
    results = _ffi_call(
        handlers.HOST_TARGET, description, jax.ShapeDtypeStruct((), np.int32), arrays
    )
    return results if checks else results[:-1]


def call_on_device(job: Job, *arrays: Any) -> list[Any]:
    description = _description(job, arrays, checks=False)
    scratch = jax.ShapeDtypeStruct((handlers.device_program(description).scratch_bytes,), np.uint8)
    return _ffi_call(handlers.DEVICE_TARGET, description, scratch, arrays)[:-1]


def _is_elementwise(problem: Problem) -> bool:
    """Whether any slice of the tensors can be done alone."""
    ends = (*problem.arguments, *problem.graph.outputs)
    pairs = zip(problem.arguments, problem.specs, strict=True)
    one_shape = all(s.shape == problem.shape for value, s in pairs if value.level == Level.ELEMENT)
    plain = (
        not problem.grouping.blocks
        and not problem.graph.reductions
        and not any(map(is_packed, ends))
    )
    return plain and one_shape and len(problem.graph.outputs) == 1


def _sharded(call: Callable[..., list[Any]], *arrays: Any, job: Job) -> list[Any]:
    """Each device does its own shard where it can. Otherwise XLA gives every device the whole."""
    problem = job.binding(arrays).problem
    if not _is_elementwise(problem) or not problem.shape:
        return call(job, *arrays)
    spans = list(map(problem.axes_of, problem.arguments))

    def partition(mesh: Any, operands: Any, result: Any) -> Any:
        names = [*result.sharding.spec, *[None] * len(problem.shape)]
        shardings = [
            NamedSharding(mesh, PartitionSpec(*(names[a] for a in span))) for span in spans
        ]
        return mesh, lambda *shards: call(job, *shards)[0], shardings[0], tuple(shardings)

    factors = [
        " ".join(
            [f"d{axis}" for axis in span] + [f"own{i}_{n}" for n in range(array.ndim - len(span))]
        )
        for i, (span, array) in enumerate(zip(spans, arrays, strict=True))
    ]
    function = custom_partitioning(lambda *whole: call(job, *whole)[0])
    function.def_partition(partition, sharding_rule=f"{', '.join(factors)} -> {factors[0]}")
    return [function(*arrays)]


def _results_like(*arrays: Any, job: Job) -> list[Any]:
    """A result with a tensor's shape has its sharding too."""
    first = arrays[0]
    whole = first.sharding.update(spec=PartitionSpec())
    return [
        first.update(dtype=spec.type, weak_type=False)
        if spec.shape == first.shape
        else first.update(shape=spec.shape, dtype=spec.type, weak_type=False, sharding=whole)
        for spec in job.binding(arrays).problem.results
    ]


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, job: Job) -> Any:
    moved = [
        a if axis is None else jax.numpy.moveaxis(a, axis, 0)
        for a, axis in zip(arrays, axes, strict=True)
    ]
    mapped = [axis is not None for axis in axes]
    examples = [
        jax.ShapeDtypeStruct(a.shape[m:], a.dtype) for a, m in zip(moved, mapped, strict=True)
    ]
    problem, request = job.binding(examples).problem, job.request
    if _is_elementwise(problem) and mapped == [v.level == Level.ELEMENT for v in problem.arguments]:
        # Counted from the end, an axis stays where it is when one is added in front.
        from_end = Grouping(tuple(axis - len(problem.shape) for axis in problem.grouping.axes))
        forms = tuple(
            f._replace(grouping=from_end) if f.grouping.axes else f for f in request.forms
        )
        batch = replace(job, request=request._replace(forms=forms))
        return primitive.bind(*moved, job=batch), [0]

    def one(slices: list[Any]) -> Any:
        rest = iter(slices)
        own = (next(rest) if m else a for a, m in zip(moved, mapped, strict=True))
        return primitive.bind(*own, job=job)

    results = jax.lax.map(one, [a for a, m in zip(moved, mapped, strict=True) if m])
    return results, [0] * len(results)


def apply(job: Job, arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, a shared operand is first marked as varying, so its gradient is summed."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    arrays = [
        jax.lax.pcast(a, axes, to="varying") if axes else a
        for a, axes in zip(arrays, missing, strict=True)
    ]
    return list(primitive.bind(*arrays, job=job))


@lru_cache(maxsize=1024)
def compiled(job: Job) -> Any:
    return jax.jit(partial(primitive.bind, job=job))


def lowering(call: Callable[..., list[Any]]) -> Any:
    return mlir.lower_fun(partial(_sharded, call), multiple_results=True)


primitive = Primitive("samebits")
primitive.multiple_results = True
primitive.def_impl(lambda *arrays, job: _compiled_anyway(job, arrays))
primitive.def_abstract_eval(_results_like)
batching.primitive_batchers[primitive] = _batched
mlir.register_lowering(primitive, lowering(call_on_host), platform="cpu", cacheable=False)
mlir.register_lowering(primitive, lowering(call_on_device), platform="cuda", cacheable=False)
prim_requires_devices_during_lowering.add(primitive)


def _compiled_anyway(job: Job, arrays: Sequence[Any]) -> Any:
    with jax.disable_jit(False):
        return compiled(job)(*arrays)
