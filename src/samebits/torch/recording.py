"""A module's whole forward pass as one operator, for TorchScript and `torch.fx` to record.

Both would otherwise keep only what the example input made the module do.
"""

import json
from functools import lru_cache

from torch import Tensor

from samebits.arrays.torch import LIBRARY, is_tracing
from samebits.torch.step import Settings, State, Step, fit_channels, steps_of

LIBRARY.define(
    "quantizer(str settings, Tensor x, Tensor(a!)[] state, float constant, bool scales_gradient)"
    " -> Tensor"
)


@lru_cache(maxsize=256)
def _steps(settings: str) -> tuple[Step, Step]:
    return steps_of(Settings(*json.loads(settings)))


def _quantizer(
    settings: str, x: Tensor, tensors: list[Tensor], constant: float, scales_gradient: bool
) -> Tensor:
    step, state = _steps(settings)[x.is_cuda], State(*tensors)
    axis = step.settings.axis
    if axis is not None and state.low.shape != state.scale.shape:
        fit_channels(state, x, axis)
    y = step.run(x, state, constant, scales_gradient, is_tracing())
    return y.clone() if y is x else y  # the schema promises a new tensor


LIBRARY.impl("quantizer", _quantizer, "CompositeImplicitAutograd")
