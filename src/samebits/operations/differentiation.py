"""Which operations make up the two passes of a differentiated `fake_quantize`, in any framework."""

from typing import NamedTuple

from samebits.operations.operation import LEARNABLE, Operation


class Passes(NamedTuple):
    forward: Operation
    backward: Operation  # takes dy, x, the forward pass's parameters and `extra`
    extra: tuple[float, ...]
    learns: bool  # whether the backward pass also gives the parameters' gradients


def passes(operation: Operation, parameters_need_gradients: bool) -> Passes:
    # A second form stands only for the bounds that mask the gradient.
    form = operation.forms[-1]
    backward = operation._replace(name="fake_quantize_grad", forms=(form._replace(signature=()),))
    if operation.option == LEARNABLE:
        return Passes(operation, backward, (), True)
    if not parameters_need_gradients:
        return Passes(operation, backward, (), False)
    if form.kind == "affine":
        raise ValueError(
            "fake_quantize: scale or zero_point requires gradients, but learnable is False. "
            "Pass learnable=True, or detach them."
        )
    return Passes(operation, backward._replace(option=LEARNABLE), (1.0,), True)


def with_mask(operation: Operation) -> Operation:
    """The forward pass that also gives one bit an element, which is all that `pass_back` needs."""
    return Operation("fake_quantize_with_mask", *operation[1:])


def pass_back(operation: Operation) -> Operation:
    return Operation("pass_back", operation.dialect, (), operation.forms[-1].kind)
