"""Derivatives in JAX. That of an operator with no gradient is zero."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from samebits.arrays.jax.primitive import Job, apply, as_pairs, primitive
from samebits.formula import F64
from samebits.operators.operator import Gives

# The linear map from the operands' tangents to the result's. Only its transpose is ever run.
_tangent = Primitive("samebits_tangent")


def register() -> None:
    ad.primitive_jvps[primitive] = _with_tangents
    ad.primitive_transposes[_tangent] = _transpose
    _tangent.def_abstract_eval(lambda x, *others, **settings: x.update(weak_type=False))
    _tangent.def_impl(_no_forward_mode)
    mlir.register_lowering(_tangent, _no_forward_mode)


def _with_tangents(arrays: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> Any:
    results = primitive.bind(*arrays, job=job)
    operator = job.request.operator
    if not operator.gradient:
        if operator.gives is Gives.GRADIENTS:
            raise TypeError(f"{operator.call} has no derivative.")
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    moving = tuple(index for index, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    plan = operator.gradient(job.request, moving != (0,))
    backward = Job(plan.backward, (None, *job.wide, *[F64] * len(plan.extra)), job.x64)
    inputs = (*arrays, *(tangents[index] for index in moving))
    return results, [_tangent.bind(*inputs, job=backward, moving=moving, extra=plan.extra)]


def _transpose(
    dy: Any, *inputs: Any, job: Job, moving: tuple[int, ...], extra: tuple[float, ...]
) -> list[Any]:
    if isinstance(dy, ad.Zero):
        return [None] * len(inputs)
    arrays = inputs[: -len(moving)]
    gradients = apply(job, [dy, *arrays, *map(as_pairs, extra)])
    return [None] * len(arrays) + [_like(gradients[index], arrays[index]) for index in moving]


def _like(gradient: Any, array: Any) -> Any:
    return gradient.reshape(np.shape(array)).astype(array.dtype)


def _no_forward_mode(*arguments: Any, **settings: Any) -> NoReturn:
    raise TypeError("fake_quantize has only a reverse-mode derivative. Use jax.grad or jax.vjp.")
