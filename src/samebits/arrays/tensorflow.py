"""TensorFlow tensors on the CPU. In a graph the kernel is a `tf.py_function`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record, record_operation, stop_recording

from samebits.arrays import numpy as numpy_adapter
from samebits.arrays import repeating
from samebits.arrays.buffers import allocator
from samebits.dialects.grid import RangeGrid
from samebits.formula.types import SMALL_FLOATS, Type
from samebits.libraries import framework_of
from samebits.operators.binding import outline
from samebits.operators.operator import Passes
from samebits.operators.request import Request

repeating.start()


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    if out is not None:
        raise TypeError(f"{request.call}: out cannot be used, as TensorFlow tensors never change.")
    parameters = operands[len(request.operator.tensors) :]
    operands = [
        operand if isinstance(operand, tf.Tensor) else _converted(request, index, operand)
        for index, operand in enumerate(operands)
    ]
    gradient = request.operator.gradient
    eager = tf.executing_eagerly()
    if gradient and (could_possibly_record() or not eager):
        # A tape does not say which tensors it watches, so a range's ends always get gradients.
        is_range = request.forms[-1].kind is RangeGrid
        learns = any(
            getattr(p, "trainable", False) or (is_range and framework_of(type(p)))
            for p in parameters
        )
        return [_differentiable(request, operands, gradient(request, learns))]
    return (_run_now if eager else _run)(request, operands)


def _converted(request: Request, index: int, operand: Any) -> Any:
    if framework_of(type(operand)) == "tensorflow":
        return tf.convert_to_tensor(operand)
    return numpy_adapter.host_operand(request, index, operand)


def _run(request: Request, operands: Sequence[Any]) -> list[Any]:
    if tf.executing_eagerly():
        return _run_now(request, operands)
    held, filled = _tensors_among(operands)
    if any(tensor.shape.rank is None for tensor in held):
        raise ValueError(
            f"{request.call}: a tensor's rank is unknown. Give it with tf.ensure_shape."
        )
    types = [
        np.dtype(o.dtype.as_numpy_dtype) if tf.is_tensor(o) else np.result_type(o) for o in operands
    ]
    shapes = [tuple(o.shape) if tf.is_tensor(o) else np.shape(o) for o in operands]
    expected = outline(request, types, shapes)
    results = tf.py_function(
        lambda *tensors: _run_now(request, filled(tensors)),
        [tf.stop_gradient(tensor) for tensor in held],
        [_own_type(type) for type, _ in expected],
    )
    return [tf.ensure_shape(r, shape) for r, (_, shape) in zip(results, expected, strict=True)]


def _tensors_among(operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """The tensors, and a function that puts others in their places."""

    def filled(tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        return [next(rest) if tf.is_tensor(operand) else operand for operand in operands]

    return [operand for operand in operands if tf.is_tensor(operand)], filled


def _run_now(request: Request, operands: Sequence[Any]) -> list[Any]:
    arrays = [_view(request, o) if isinstance(o, tf.Tensor) else o for o in operands]
    return list(map(_tensor, repeating.run(_prepare, request, tuple(arrays), None) or ()))


def _prepare(request: Request, arrays: Sequence[Any], mode: None) -> repeating.Entry:
    call = numpy_adapter.prepare(request, arrays)
    # TensorFlow adopts only aligned memory.
    return call.prepared([allocator(spec, aligned=True) for spec in call.results])


def _view(request: Request, tensor: Any) -> Any:
    if "CPU" not in tensor.backing_device:
        raise ValueError(
            f"{request.call}: a TensorFlow tensor is on {tensor.backing_device}, "
            "but only those on the CPU are supported."
        )
    # `numpy()` would copy.
    return np.asarray(tensor._numpy())


def _own_type(type: Type) -> Any:
    """Floats that TensorFlow lacks are held as their bits."""
    if type in SMALL_FLOATS:
        return getattr(tf.dtypes.experimental, type.name, tf.uint8)
    return tf.as_dtype(type)


def _tensor(array: Any) -> Any:
    if array.dtype in SMALL_FLOATS:  # which TensorFlow can neither adopt nor bitcast to
        return tf.constant(array.view(_own_type(array.dtype).as_numpy_dtype))
    if array.dtype.kind == "V":  # bfloat16, which NumPy cannot export
        return tf.bitcast(_tensor(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _differentiable(request: Request, operands: Sequence[Any], plan: Passes) -> Any:
    held, filled = _tensors_among(operands)

    def forward(*tensors: Any) -> Any:
        inputs = filled(tensors)

        def backward(dy: Any) -> list[Any]:
            dx, *sums = _run(plan.backward, [tf.convert_to_tensor(dy), *inputs, *plan.extra])
            gradients = [dx, *map(_like_parameter, sums, inputs[1:]), *[None] * len(inputs)]
            return [gradients[index] for index, o in enumerate(inputs) if tf.is_tensor(o)]

        return _run(request, inputs)[0], backward

    if not tf.executing_eagerly():
        return tf.custom_gradient(forward)(*held)
    # This is what `custom_gradient` ends in, without its hundreds of microseconds.
    with stop_recording():
        result, backward = forward(*held)
    record_operation("SamebitsFakeQuantize", [result], held, backward)
    return result


def _like_parameter(gradient: Any, parameter: Any) -> Any:
    if not tf.is_tensor(parameter) or not parameter.dtype.is_floating:
        return None
    if gradient.shape.rank != parameter.shape.rank:
        gradient = tf.reshape(gradient, tf.shape(parameter))
    return gradient if gradient.dtype == parameter.dtype else tf.cast(gradient, parameter.dtype)
