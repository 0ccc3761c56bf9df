"""Fake-quantizing modules, to put in a model or a `QConfig`."""

from abc import ABCMeta
from functools import partialmethod
from typing import Any

from torch.ao import quantization
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

from samebits.dialects.measuring import symmetric_middle
from samebits.dialects.registry import find
from samebits.params import Dynamic
from samebits.torch.observers import new_observer
from samebits.torch.observing import AVERAGE, FUSED
from samebits.torch.quantizers import Learned, Observed

_UINT8 = Dynamic("uint8")


class _CountsSwapped(ABCMeta):
    """Swapped modules are instances too. torchao refuses any that inherit from PyTorch's."""

    def __instancecheck__(cls, instance: object) -> bool:
        return getattr(type(instance), "_swapped_to", None) is cls or super().__instancecheck__(
            instance
        )


class FakeQuantize(Observed, quantization.FakeQuantize, metaclass=_CountsSwapped):
    """Observes its input's range, and fake-quantizes it with a dialect's arithmetic.

    `observer` is "min-max", "moving-average", or "fused" for the moving average with the rule of
    PyTorch's fused operator.
    """

    # Switches such as `disable_observer` know a scripted module only by this name.
    _jit_override_qualname = "__torch__.torch.ao.quantization.fake_quantize.FakeQuantize"

    def __init__(
        self,
        params: Dynamic = _UINT8,
        dialect: str = "pytorch",
        observer: str = AVERAGE,
        averaging_constant: float = 0.01,
        factory_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(new_observer(params, observer, averaging_constant))  # type: ignore[no-untyped-call]
        dialect = find(dialect, params.dtype).name
        self._set_up(dialect, observer == FUSED, symmetric_middle(params.dtype))
        self.to((factory_kwargs or {}).get("device"))


class LearnableFakeQuantize(Learned, _LearnableFakeQuantize, metaclass=_CountsSwapped):
    """A fake-quantizer whose scale and zero point are learned.

    It observes until `enable_param_learning()` is called. Per channel, pass `channels`, so that
    the parameters have their size before an optimizer or a data-parallel wrapper sees them.
    """

    _observing_switch = "static_enabled"

    def __init__(
        self,
        params: Dynamic = _UINT8,
        dialect: str = "pytorch",
        observer: str = AVERAGE,
        averaging_constant: float = 0.01,
        channels: int | None = None,
        use_grad_scaling: bool = False,
        factory_kwargs: dict[str, Any] | None = None,
    ) -> None:
        constructor = new_observer(params, observer, averaging_constant)
        if channels is not None and (not isinstance(channels, int) or channels < 1):
            raise ValueError(f"channels must be a positive integer, not {channels!r}.")
        super().__init__(  # type: ignore[no-untyped-call]
            constructor,
            params.dtype.min,
            params.dtype.max,
            channel_len=channels or -1,
            use_grad_scaling=use_grad_scaling,
        )
        dialect = find(dialect, params.dtype).name
        self._set_up(dialect, observer == FUSED, symmetric_middle(params.dtype))
        self.to((factory_kwargs or {}).get("device"))


# PyTorch marks methods for TorchScript that it cannot compile, which would stop `torch.jit.trace`.
for _name in dir(LearnableFakeQuantize):
    if hasattr(_method := getattr(LearnableFakeQuantize, _name), "_torchscript_modifier"):
        setattr(LearnableFakeQuantize, _name, partialmethod(_method))
