"""What makes one of PyTorch's or torchao's fake-quantizers ours, as classes to mix into theirs.

Only the forward pass changes, so that their state dicts, their switches and the framework's
convert step all stay as they are. The switches are tensors: on a GPU and under `torch.compile` the
kernels read them, so that nothing waits and no graph breaks.
"""

import json
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch._jit_internal import is_scripting
from torch.distributed import ProcessGroup
from torch.fx import Proxy
from torch.nn.parallel import DistributedDataParallel

import samebits.torch.recording  # noqa: F401 (it defines samebits::quantizer)
from samebits.arrays.torch import is_exporting_to_onnx, is_tracing
from samebits.arrays.torch.tensors import is_jit_tracing
from samebits.dialects.measuring import ObserverRule
from samebits.dialects.registry import find
from samebits.formats import Int
from samebits.functions import fake_quantize
from samebits.params import Affine
from samebits.torch import exporting
from samebits.torch.observers import PER_CHANNEL, SYMMETRIC, symmetric_zero_point
from samebits.torch.observing import AVERAGE, FUSED, MIN_MAX
from samebits.torch.step import Settings, State, fit_channels, sized, steps_of

_AVERAGED = (AVERAGE, FUSED)


class Quantizer(ABC, torch.nn.Module):
    """What the fixed and the learnable module share."""

    __jit_unused_properties__ = ["dialect", "params"]  # noqa: RUF012

    if TYPE_CHECKING:  # TorchScript would take the annotation at its word
        activation_post_process: Any
    fake_quant_enabled: Tensor
    observer_enabled: Tensor
    synchronize = True  # whether ranks share their extremes, under DistributedDataParallel

    def _set_up(self, dialect: str | None, fused: bool, middle: int | None = None) -> None:
        """`middle` is a symmetric grid's zero point, if that is not left to PyTorch."""
        observer = self.activation_post_process
        averages = "MovingAverage" in type(observer).__name__
        kind = FUSED if fused else AVERAGE if averages else MIN_MAX
        observes, learnable = hasattr(observer, "min_val"), isinstance(self, Learned)
        codes: Any = self if learnable else observer
        self._chosen, self._codes = (fused, middle), _codes_of(self, observer)
        self._settings = Settings(
            dialect=dialect,
            lowest=codes.quant_min,
            highest=codes.quant_max,
            axis=observer.ch_axis if observer.qscheme in PER_CHANNEL else None,
            symmetric=observer.qscheme in SYMMETRIC,
            observer=kind if observes else None,
            observed_lowest=observer.quant_min,
            observed_highest=observer.quant_max,
            observed_middle=symmetric_zero_point(observer)
            if observes and middle is None
            else middle or 0,
            learnable=learnable,
            learned_middle=middle or 0,  # PyTorch takes 0, even for unsigned codes
        )
        self._settings_text, self._steps = json.dumps(self._settings), steps_of(self._settings)

    @property
    def dialect(self) -> str:
        """The one in use where the module is now."""
        return self._steps[self.fake_quant_enabled.is_cuda].quantize.dialect

    @property
    def params(self) -> Affine:
        """The grid that the module now quantizes to, with a whole zero point."""
        return self._affine(*self._grid(self._state()))

    def _affine(self, scale: Tensor, zero_point: Tensor) -> Affine:
        settings = self._settings
        return Affine(scale, zero_point, Int(settings.lowest, settings.highest), settings.axis)

    @abstractmethod
    def _state(self) -> State: ...

    @abstractmethod
    def _grid(self, state: State) -> tuple[Tensor, Tensor]: ...

    def _forward(self, x: Tensor, state: State, scales_gradient: bool = False) -> Tensor:
        observer: Any = self._modules["activation_post_process"]
        if _codes_of(self, observer) != self._codes:
            self._set_up(self._settings.dialect, *self._chosen)
        settings, traced = self._settings, is_tracing()
        constant = float(observer.averaging_constant) if settings.observer in _AVERAGED else 0.0
        if traced and is_exporting_to_onnx():
            return self._as_constants(x, state)
        if isinstance(x, Proxy) or (traced and is_jit_tracing()):
            tensors = [tensor for tensor in state if tensor is not None]
            arguments = (self._settings_text, x, tensors, constant, scales_gradient)
            return torch.ops.samebits.quantizer(*arguments)  # type: ignore[no-any-return]

        if settings.axis is not None and state.low.shape != state.scale.shape:
            state = self._fit_channels(state, x, settings.axis, traced)
        if state.scale.dtype is not torch.float32 and not traced:
            state = self._observe_in_own_type(state, x)
        ranks = _sharing_ranks() if self.training and self.synchronize else None
        return self._steps[x.is_cuda].run(x, state, constant, scales_gradient, traced, ranks)

    def _fit_channels(self, state: State, x: Tensor, axis: int, traced: bool) -> State:
        if not traced or self._settings.learnable:
            # An optimizer may hold the parameters, so they must grow in place, outside any graph.
            (torch.compiler.disable(fit_channels) if traced else fit_channels)(state, x, axis)
            return state
        # A graph cannot resize its inputs, but it can replace buffers.
        observer = self.activation_post_process
        places = {"low": (observer, "min_val"), "high": (observer, "max_val")}
        for name, grown in sized(state, x, axis).items():
            setattr(*places.get(name, (self, name)), grown)
        return self._state()

    def _observe_in_own_type(self, state: State, x: Tensor) -> State:
        """After `model.double()` or the like, PyTorch observes in that type; we only in float32."""
        settings = self._settings
        if settings.dialect or settings.observer not in (MIN_MAX, AVERAGE) or not state.observing:
            return state
        observer = self.activation_post_process
        observer(x.detach())
        for old, new in zip(state[2:4], observer.calculate_qparams(), strict=True):
            old.data.copy_(new)
        return state._replace(observing=torch.zeros_like(state.observing))

    def _as_constants(self, x: Tensor, state: State) -> Tensor:
        """An ONNX model has constants where the module has state, so nothing is observed."""
        with exporting.real(state) as real:
            if not real.quantizing:
                return x
            if real.observing and real.low is not None:
                if getattr(self, "is_dynamic", False):
                    raise ValueError("A fake-quantizer that measures each input has no ONNX form.")
                if not (real.low <= real.high).any():
                    raise ValueError(
                        "A fake-quantizer has observed nothing yet, so it has no grid to export. "
                        "Run the model on some data first."
                    )
            values = [(tensor.tolist(), tensor.dtype) for tensor in self._grid(real)]
        grid = (torch.tensor(value, dtype=dtype, device=x.device) for value, dtype in values)
        y: Tensor = fake_quantize(x, self._affine(*grid), self.dialect)
        return y

    def _leave_inference_mode(self) -> None:
        """A compiled first pass under inference mode leaves tensors that nothing else may write."""
        if not torch.is_inference_mode_enabled():
            for module in self.modules():
                for name, tensor in module.named_buffers(recurse=False):
                    if tensor.is_inference():
                        setattr(module, name, tensor.clone())

    def train(self, mode: bool = True) -> Self:
        if not is_tracing():
            self._leave_inference_mode()
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._leave_inference_mode()
        super()._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        settings = self._settings
        codes = Int(settings.lowest, settings.highest)
        return f"dialect={self.dialect!r}, dtype={codes}, axis={settings.axis}"


def _buffers_of(module: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Its own and its observer's. As attributes, they would cost a fifth of a small call."""
    return module._buffers, module._modules["activation_post_process"]._buffers


def _codes_of(module: Any, observer: Any) -> tuple[int, ...]:
    """Some training schedules narrow the codes as they go, by setting these."""
    return module.quant_min, module.quant_max, observer.quant_min, observer.quant_max


def _sharing_ranks() -> ProcessGroup | None:
    """The ranks that are sure to run this module too.

    That takes a pass through the wrapper. Under `join` some ranks have run out of inputs, and with
    `find_unused_parameters` they may take other branches, so waiting for them could never end.
    """
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is None or wrapper._join_config.enable or wrapper.find_unused_parameters:
        return None
    return wrapper.process_group


class Observed(Quantizer):
    """Its grid is observed, or fixed."""

    def forward(self, X: Tensor) -> Tensor:
        if is_scripting():
            return self._scripted(X)
        else:  # noqa: RET505 (TorchScript must not see this branch)
            return self._forward(X, self._state())

    def _scripted(self, x: Tensor) -> Tensor:
        observer, constant = self.activation_post_process, 0.0
        tensors = [self.fake_quant_enabled, self.observer_enabled, self.scale, self.zero_point]
        if hasattr(observer, "min_val"):
            tensors += [observer.min_val, observer.max_val, observer.eps]
        if hasattr(observer, "averaging_constant"):
            constant = float(observer.averaging_constant)
        return torch.ops.samebits.quantizer(self._settings_text, x, tensors, constant, False)  # type: ignore[no-any-return]

    def _state(self) -> State:
        own, observed = _buffers_of(self)
        tensors = (
            own["fake_quant_enabled"],
            own["observer_enabled"],
            own["scale"],
            own["zero_point"],
            observed.get("min_val"),
            observed.get("max_val"),
            observed.get("eps"),
            None,
        )
        return tuple.__new__(State, tensors)  # in half the time of its own constructor

    def _grid(self, state: State) -> tuple[Tensor, Tensor]:
        # With quantizing off, the fused module observes but leaves its grid behind.
        if self._settings.observer == FUSED and state.low.numel():
            return self._steps[state.scale.is_cuda].observed_grid(state)
        return state.scale, state.zero_point

    def calculate_qparams(self, **kwargs: Any) -> Any:
        """What the convert step takes: as before a swap, or another runtime's own choice."""
        state = self._state()
        if state.low is None:
            return state.scale, state.zero_point
        if (
            isinstance(find(self.dialect).formulas["measure"], ObserverRule)
            or not state.low.numel()
        ):
            return self.activation_post_process.calculate_qparams()
        scale, zero_point = self._grid(state)
        if (scale == 1).all():  # as at the start, though the observer may have run by itself
            scale, zero_point = self._steps[scale.is_cuda].observed_grid(state)
        return scale.clone(), zero_point.long()


class Learned(Quantizer):
    """Its grid is observed at first, and then learned."""

    use_grad_scaling: bool
    _observing_switch = "observer_enabled"

    def forward(self, X: Tensor) -> Tensor:
        state = self._state() if self.__dict__.get("_initialized", True) else self._first_state()
        return self._forward(X, state, self.use_grad_scaling)

    def _state(self) -> State:
        own, observed = _buffers_of(self)
        return State(
            own["fake_quant_enabled"],
            own[self._observing_switch],
            self.scale,
            self.zero_point,
            observed["min_val"],
            observed["max_val"],
            observed["eps"],
            own["eps"],
        )

    def _first_state(self) -> State:
        """torchao's module has no parameters until its first input, which it always observes."""
        learning, device = bool(self.learning_enabled), self.observer_enabled.device
        with torch.inference_mode(False):
            self.scale = torch.nn.Parameter(torch.ones(1, device=device), learning)
            self.zero_point = torch.nn.Parameter(torch.zeros(1, device=device), learning)
        self._initialized = True
        return self._state()._replace(observing=torch.ones_like(self.observer_enabled))

    def _grid(self, state: State) -> tuple[Tensor, Tensor]:
        """As the forward pass takes them. The parameters themselves may wander."""
        settings, zero_point = self._settings, state.zero_point.detach()
        if settings.symmetric:
            zero_point = torch.full_like(zero_point, settings.learned_middle)
        zero_point = zero_point.double().round().clamp(settings.lowest, settings.highest)
        return state.scale.detach().clamp(min=state.learned_eps), zero_point.int()
