"""A fake-quantizer's forward pass, on its tensors: one kernel observes, and one quantizes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from samebits.arrays.torch import execute, execute_eagerly, kernels
from samebits.arrays.torch.ops import is_exporting
from samebits.compiler.problem import Grouping
from samebits.dialects.grid import AffineGrid, Extremes
from samebits.formats import Int
from samebits.operators.request import Form, Request
from samebits.operators.training import FAKE_QUANTIZE, Training
from samebits.torch.observing import FUSED, OBSERVE, Observer

# A switch's position where that is free to ask for, and otherwise the switch, for kernels to read.
Switch = Tensor | int
_INTO_STATE = kernels.Into(state=4)


class Settings(NamedTuple):
    """All that a module is, apart from its tensors. Plain values, so that a graph can hold them."""

    dialect: str | None  # None for PyTorch's own arithmetic on whichever device
    lowest: int
    highest: int
    axis: int | None
    symmetric: bool
    observer: str | None  # its kind, or None if the grid is fixed
    observed_lowest: int  # with `reduce_range`, a learnable module's observer has fewer codes
    observed_highest: int
    observed_middle: int  # the zero point that the observer gives a symmetric grid
    learnable: bool
    learned_middle: int


class State(NamedTuple):
    """A module's tensors. Without an observer, it has only the first four."""

    quantizing: Tensor
    observing: Tensor
    scale: Tensor
    zero_point: Tensor
    low: Any = None
    high: Any = None
    eps: Any = None  # the least scale that is observed
    learned_eps: Any = None


class Step(NamedTuple):
    """The operations that the settings come to on one kind of device."""

    settings: Settings
    observe: Request
    observe_rows: Request  # for an input that has the channels first
    quantize: Request
    quantize_if_on: Request

    def run(
        self,
        x: Tensor,
        state: State,
        constant: float,
        scales_gradient: bool,
        traced: bool,
        ranks: ProcessGroup | None = None,
    ) -> Tensor:
        """`constant` is the moving average's, and `ranks` are those that share their extremes."""
        settings, scale = self.settings, state.scale
        quantizing: Any = state.quantizing
        observing: Any = state.observing
        on_host = not traced and quantizing.is_cpu
        if on_host:
            quantizing, observing = quantizing.item(), observing.item()
        observes, quantizes = not on_host or observing, not on_host or quantizing
        exporting = traced and is_exporting()
        if settings.learnable and not (exporting or (on_host and observing)):
            # Through `data`, as in PyTorch: a module that runs twice must not spoil its first pass.
            scale.data.clamp_(min=state.learned_eps)

        # The fused operator works out its grid whenever it quantizes, and only then.
        fused = settings.observer == FUSED and not settings.learnable
        updating = quantizing if fused else observing
        if settings.observer and (observes or updating):
            request, seen = self.observe, x
            if not observes:
                request, seen = self.observe_rows, state.low
            elif ranks:
                request, seen = self.observe_rows, self._extremes_of(ranks, x, state)
            scale = self._update(request, seen, state, constant, observing, updating, traced)

        if not quantizes:
            return x
        request, switch = (self.quantize, ()) if on_host else (self.quantize_if_on, (quantizing,))
        if not settings.learnable:
            operands = (x, scale, state.zero_point, *switch)
            y: Tensor = (execute if traced else execute_eagerly)(request, operands)[0]
            return y

        zero_point = state.zero_point
        if exporting:
            scale = scale.clamp(min=state.learned_eps)
            if settings.symmetric:
                zero_point = torch.full_like(zero_point, settings.learned_middle)
        elif settings.symmetric and on_host:
            zero_point.data.fill_(settings.learned_middle)
        elif settings.symmetric:
            zero_point.data.masked_fill_(quantizing.bool(), settings.learned_middle)
        count = x.numel() * settings.highest if scales_gradient else 0
        rest = (zero_point, 1.0 / count**0.5 if count else 1.0, *switch)
        return _learn(request, x, state.scale, scale, rest, traced)

    def observed_grid(self, state: State) -> tuple[Tensor, Tensor]:
        """The scale and zero point for the extremes so far. The state stays as it is."""
        channels = state.low.numel()
        scale, zero_point = state.scale.expand(channels), state.zero_point.expand(channels)
        state = state._replace(scale=scale, zero_point=zero_point)
        operands = self._operands(state, 0.0, observing=0, updating=1)
        _, _, scale, zero_point, _ = kernels.run(self.observe_rows, (state.low, *operands))
        return scale.reshape(-1), zero_point.reshape(-1)

    def _operands(
        self, state: State, constant: float, observing: Switch, updating: Switch
    ) -> tuple[Any, ...]:
        _, _, scale, zero_point, low, high, eps, _ = state
        if type(observing) is int and eps.is_cpu:
            eps = eps.item()  # a number is quicker to pass
        middle = self.settings.observed_middle
        return low, high, scale, zero_point, constant, eps, middle, observing, updating

    def _update(
        self,
        request: Request,
        x: Tensor,
        state: State,
        constant: float,
        observing: Switch,
        updating: Switch,
        traced: bool,
    ) -> Tensor:
        """Updates the extremes and the grid in place. Gives the scale for this batch."""
        operands = self._operands(state, constant, observing, updating)
        if not (traced or x.is_meta) and (
            found := kernels.run_plain(request, (x, *operands), _INTO_STATE)
        ):
            return found[-1]
        *updated, scale = execute(request, (x, *operands))
        for old, new in zip(operands[:4], updated, strict=True):
            old.detach().copy_(new)
        return scale.reshape(state.scale.shape)

    def _extremes_of(self, ranks: ProcessGroup, x: Tensor, state: State) -> Tensor:
        """For each channel, a row with the extremes that x has over all ranks."""
        low, high = (torch.full_like(state.low, end) for end in (math.inf, -math.inf))
        on = state.observing.new_ones(1)
        operands = self._operands(state._replace(low=low, high=high), 0.0, on, on)
        low, high, _, _, scale = execute(self.observe, (x, *operands))
        both = torch.stack([-low, high], -1).float().masked_fill(scale.isnan()[..., None], math.inf)
        torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX, ranks)
        both[..., 0].neg_()
        return both


def _learn(
    request: Request,
    x: Tensor,
    learned: Tensor,
    scale: Tensor,
    rest: Sequence[Any],
    traced: bool,
) -> Tensor:
    """Quantizes with `scale`, and sends its gradient to the parameter `learned`."""
    y: Tensor
    if scale is learned:
        y = (execute if traced else execute_eagerly)(request, (x, learned, *rest))[0]
    elif traced:
        y = execute(request, (x, learned - learned.detach() + scale.detach(), *rest))[0]
    else:
        # The parameter itself must be saved, as in PyTorch, where a later pass may change it.
        kept, learned.data = learned.data, scale.reshape(learned.shape)
        try:
            y = execute_eagerly(request, (x, learned, *rest))[0]
        finally:
            learned.data = kept
    return y


def sized(state: State, x: Tensor, axis: int) -> dict[str, Tensor]:
    """The tensors that lack a value for each of x's channels, with one.

    PyTorch's per-channel extremes start out empty, and their grid single.
    """
    channels, grown = x.shape[axis] if -x.ndim <= axis < x.ndim else 0, {}
    if not state.low.numel():
        grown["low"] = state.low.new_full((channels,), math.inf)
        grown["high"] = state.high.new_full((channels,), -math.inf)
    for name, tensor in (("scale", state.scale), ("zero_point", state.zero_point)):
        if tensor.shape != (channels,) and tensor.numel() == 1 and channels:
            grown[name] = tensor.detach().reshape(1).repeat(channels)
    return grown


def fit_channels(state: State, x: Tensor, axis: int) -> None:
    """In place, and as tensors that can still be written once inference mode has ended."""
    with torch.inference_mode(state.scale.is_inference()):
        for name, grown in sized(state, x, axis).items():
            getattr(state, name).data = grown


@lru_cache(maxsize=256)
def steps_of(settings: Settings) -> tuple[Step, Step]:
    """For the CPU, and for CUDA."""
    return _step(settings, "pytorch"), _step(settings, "pytorch-cuda")


def _step(settings: Settings, own_dialect: str) -> Step:
    dialect, axis = settings.dialect or own_dialect, settings.axis

    def form(lowest: int, highest: int, axis: int | None) -> Form:
        """Marked as checked, as a module keeps its own parameters valid."""
        grouping = Grouping(() if axis is None else (axis,))
        return Form(AffineGrid, Int(lowest, highest).spelling, grouping, settings.symmetric)

    def observe(axis: int | None) -> Request:
        grid = form(settings.observed_lowest, settings.observed_highest, axis)
        forms = (grid._replace(kind=Extremes), grid)
        return Request(OBSERVE, dialect, forms, Observer(settings.observer or ""))

    def quantize(*, switched: bool) -> Request:
        grid = form(settings.lowest, settings.highest, axis)
        return Request(FAKE_QUANTIZE, dialect, (grid,), Training(settings.learnable, switched))

    return Step(
        settings,
        observe=observe(axis),
        observe_rows=observe(None if axis is None else 0),
        quantize=quantize(switched=False),
        quantize_if_on=quantize(switched=True),
    )
