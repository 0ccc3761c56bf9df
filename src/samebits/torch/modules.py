"""Fake-quantizing modules.

They are PyTorch's own, with another forward pass, so that their state dicts, their switches and
the framework's convert step all stay as they are. The switches are tensors: on a GPU and under
`torch.compile` the kernels read them, so that nothing waits and no graph breaks.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.ao import quantization
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

from samebits.arrays.torch import execute, is_exporting_to_onnx, is_tracing
from samebits.dialects.measuring import symmetric_middle
from samebits.dialects.registry import find
from samebits.operations.observing import AVERAGE, FUSED
from samebits.operations.operation import LEARNABLE, Operation
from samebits.params import Affine, Dynamic
from samebits.torch.observers import Step, buffers_of, form_of, new_observer

_UINT8 = Dynamic("uint8")


class _Quantizer(quantization.FakeQuantizeBase):
    """What the fixed and the learnable module share."""

    activation_post_process: Any
    scale: Any
    zero_point: Any
    eps: Tensor
    fake_quant_enabled: Tensor
    synchronize = True  # whether ranks share their extremes, under DistributedDataParallel
    _step: Step | None
    _option = ""

    def _switch_to(self, dialect: str) -> None:
        self._set_up(dialect, fused=self.fused, middle=self._step.middle if self._step else None)

    def _set_up(self, dialect: str, *, fused: bool, middle: int | None = None) -> None:
        observer = self.activation_post_process
        self.dialect, self.fused = find(dialect).name, fused
        observes = hasattr(observer, "min_val")
        self._step = Step.of(observer, dialect, fused, middle) if observes else None
        self._operation = Operation("fake_quantize", dialect, (form_of(observer),), self._option)
        self._switched_operation = self._operation._replace(switched=True)
        self._remember_switch()

    @property
    def params(self) -> Affine:
        """The grid in use. It refers to this module's tensors."""
        form = self._operation.forms[0]
        return Affine(self.scale, self.zero_point, form.codes, form.axis)

    def _fake_quantize(self, x: Tensor, switch: Tensor | int, *parameters: Any) -> Tensor:
        operation = self._operation
        if isinstance(switch, Tensor):
            operation, parameters = self._switched_operation, (*parameters, switch)
        elif not switch:
            return x
        result: Tensor = execute(operation, (x,), parameters)[0]
        return result

    def _switches(self, observer_switch: str) -> tuple[Tensor | int, Tensor | int]:
        """Their positions where those are free to ask for, and otherwise the switches."""
        buffers = buffers_of(self)
        observing, quantizing = buffers[observer_switch], buffers["fake_quant_enabled"]
        if not is_tracing():
            if observing.is_cpu:
                return observing.tolist()[0], quantizing.tolist()[0]
        elif is_exporting_to_onnx():
            # The exporter has put a stand-in in the buffer's place, but needs the real position.
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return 0, int(self._real_switch())
        return observing, quantizing

    def _remember_switch(self) -> None:
        self._real_switch = partial(Tensor.item, self.fake_quant_enabled)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._remember_switch()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._remember_switch()

    def extra_repr(self) -> str:
        form = self._operation.forms[0]
        return f"dialect={self.dialect!r}, dtype={form.codes}, axis={form.axis}"


def _to_onnx() -> bool:
    """An ONNX model has constants where the module has state, so nothing is observed."""
    return is_tracing() and is_exporting_to_onnx()


def _is_off(position: Tensor | int) -> bool:
    return not isinstance(position, Tensor) and not position


class FakeQuantize(_Quantizer, quantization.FakeQuantize):
    """Observes its input's range, and fake-quantizes it with a dialect's arithmetic.

    `observer` is "min-max", "moving-average", or "fused" for the moving average with the rule of
    PyTorch's fused operator.
    """

    def __init__(
        self,
        params: Dynamic = _UINT8,
        dialect: str = "pytorch",
        observer: str = AVERAGE,
        averaging_constant: float = 0.01,
        factory_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(new_observer(params, observer, averaging_constant))  # type: ignore[no-untyped-call]
        self._set_up(dialect, fused=observer == FUSED, middle=symmetric_middle(params.dtype))
        self.to((factory_kwargs or {}).get("device"))

    def forward(self, X: Tensor) -> Tensor:
        observing, quantizing = self._switches("observer_enabled")
        # The fused operator works out its grid whenever it quantizes, and only then.
        updating = quantizing if self.fused and not _to_onnx() else observing
        buffers = buffers_of(self)
        if self._step and not (_is_off(observing) and _is_off(updating)):
            self._step.run(self, X, (buffers["scale"], buffers["zero_point"]), observing, updating)
        return self._fake_quantize(X, quantizing, buffers["scale"], buffers["zero_point"])

    def calculate_qparams(self, **kwargs: Any) -> Any:
        """What the convert step takes: as before a swap, or another runtime's own choice."""
        if self.dialect.startswith("pytorch") and self.dialect != "pytorch-fused":
            return self.activation_post_process.calculate_qparams()
        return self.scale.clone(), self.zero_point.clone()


class LearnableFakeQuantize(_Quantizer, _LearnableFakeQuantize):
    """A fake-quantizer whose scale and zero point are learned.

    It observes until `enable_param_learning()` is called. Per channel, pass `channels`, so that
    the parameters have their size before an optimizer or a data-parallel wrapper sees them.
    """

    _option = LEARNABLE
    _observing_switch = "static_enabled"
    _symmetric_zero_point = 0  # as in PyTorch, even for unsigned codes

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
        self._set_up(dialect, fused=observer == FUSED, middle=symmetric_middle(params.dtype))
        self._symmetric_zero_point = symmetric_middle(params.dtype)
        self.to((factory_kwargs or {}).get("device"))

    def forward(self, X: Tensor) -> Tensor:
        observing, quantizing = self._switches(self._observing_switch)
        if not getattr(self, "_initialized", True):
            observing = self._create_parameters(X)
        if self._step and not _is_off(observing):
            self._step.run(self, X, (self.scale, self.zero_point), observing, observing)
        factor = (
            1.0 / (X.numel() * self.quant_max) ** 0.5
            if self.use_grad_scaling and X.numel()
            else 1.0
        )
        return self._fake_quantize(X, quantizing, *self._valid_grid(quantizing), factor)

    def _valid_grid(self, quantizing: Tensor | int) -> tuple[Tensor, Tensor]:
        """The zero point may wander past the codes, as the kernel clamps it."""
        centred = self._operation.forms[0].symmetric and not _is_off(quantizing)
        centre = self._symmetric_zero_point
        if torch.compiler.is_exporting():
            zero_point = torch.full_like(self.zero_point, centre) if centred else self.zero_point
            return self.scale.clamp(min=self.eps), zero_point
        # Through `data`, as in PyTorch: a module that runs twice must not spoil its first pass.
        self.scale.data.clamp_(min=self.eps)
        if centred:
            self.zero_point.data.fill_(centre)
        return self.scale, self.zero_point

    def _create_parameters(self, x: Tensor) -> int:
        """torchao's module has none until its first input, which it always observes."""
        learning = bool(self.learning_enabled)
        self.scale = torch.nn.Parameter(torch.ones(1, device=x.device), learning)
        self.zero_point = torch.nn.Parameter(torch.zeros(1, device=x.device), learning)
        self._initialized = True
        return 1
