"""The derivative of `fake_quantize` in JAX. Every other operation has a derivative of zero."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from samebits.arrays.jax_primitive import Request, apply, as_pairs, primitive
from samebits.formula import F64
from samebits.operations.differentiation import passes

# The linear map from the operands' tangents to the result's. Only its transpose is ever run.
_tangent = Primitive("samebits_tangent")


def register() -> None:
    ad.primitive_jvps[primitive] = _with_tangents
    ad.primitive_transposes[_tangent] = _transpose
    _tangent.def_abstract_eval(lambda x, *others, **settings: x.update(weak_type=False))
    _tangent.def_impl(_no_forward_mode)
    mlir.register_lowering(_tangent, _no_forward_mode)


def _with_tangents(arrays: Sequence[Any], tangents: Sequence[Any], *, request: Request) -> Any:
    results = primitive.bind(*arrays, request=request)
    if request.operation.name == "fake_quantize_grad":
        raise TypeError("fake_quantize_grad has no derivative.")
    if request.operation.name != "fake_quantize":
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    moving = tuple(index for index, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    passes(request.operation, moving != (0,))
    inputs = (*arrays, *(tangents[index] for index in moving))
    return results, [_tangent.bind(*inputs, request=request, moving=moving)]


def _transpose(dy: Any, *inputs: Any, request: Request, moving: tuple[int, ...]) -> list[Any]:
    if isinstance(dy, ad.Zero):
        return [None] * len(inputs)
    arrays, plan = inputs[: -len(moving)], passes(request.operation, moving != (0,))
    backward = Request(plan.backward, (None, *request.wide, *[F64] * len(plan.extra)), request.x64)
    gradients = apply(backward, [dy, *arrays, *map(as_pairs, plan.extra)])
    return [None] * len(arrays) + [_like(gradients[index], arrays[index]) for index in moving]


def _like(gradient: Any, array: Any) -> Any:
    if gradient.shape != np.shape(array):
        gradient = gradient.sum().reshape(np.shape(array))
    return gradient.astype(array.dtype)


def _no_forward_mode(*arguments: Any, **settings: Any) -> NoReturn:
    raise TypeError("fake_quantize has only a reverse-mode derivative. Use jax.grad or jax.vjp.")
