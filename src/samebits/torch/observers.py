"""Updates PyTorch's own min-max observers, which hold the state, in one pass over the input."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.ao import quantization
from torch.nn.parallel import DistributedDataParallel

from samebits.arrays import torch_kernels
from samebits.arrays.torch import execute, is_tracing
from samebits.formula import Int
from samebits.operations.observing import AVERAGE, FUSED, KINDS, MIN_MAX
from samebits.operations.operation import Form, Operation
from samebits.params import Dynamic

_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)
_TYPES = {"uint8": torch.quint8, "int8": torch.qint8, "int32": torch.qint32}


def new_observer(params: Dynamic, kind: str, averaging_constant: float) -> Any:
    """A constructor of the PyTorch observer that matches."""
    if not isinstance(params, Dynamic):
        raise TypeError(f"params must be a Dynamic, not {type(params).__name__}.")
    if params.block_size:
        raise ValueError("params has a block_size, but observers work per tensor or per channel.")
    if kind not in KINDS:
        raise ValueError(f"observer must be one of {', '.join(KINDS)}, not {kind!r}.")
    if not 0 < averaging_constant <= 1:
        raise ValueError(
            f"averaging_constant must be above 0 and at most 1, not {averaging_constant}."
        )
    codes, per_channel = params.dtype, params.axis is not None
    if codes.bits > 32 or not codes.min <= 0 < codes.max < 2**31:
        raise ValueError(f"params must have codes around 0 that fit in int32, not {codes}.")
    scheme = "per_channel_" if per_channel else "per_tensor_"
    scheme += "symmetric" if params.symmetric else "affine"
    settings: dict[str, Any] = {
        "dtype": _TYPES.get(codes.storage.name)
        or (torch.int16 if codes.storage.name == "int16" else torch.qint32),
        "qscheme": getattr(torch, scheme),
    }
    if codes not in (Int.of("uint8"), Int.of("int8")):
        settings |= {"quant_min": codes.min, "quant_max": codes.max}
    if per_channel:
        settings["ch_axis"] = params.axis
    if kind != MIN_MAX:
        settings["averaging_constant"] = averaging_constant
    name = "MovingAverage" * (kind != MIN_MAX) + "PerChannel" * per_channel + "MinMaxObserver"
    return getattr(quantization, name).with_args(**settings)


def form_of(observer: Any) -> Form:
    """The grid's form, marked as checked: a module keeps its own parameters valid."""
    axis = observer.ch_axis if observer.qscheme in _PER_CHANNEL else None
    codes, symmetric = Int(observer.quant_min, observer.quant_max), observer.qscheme in _SYMMETRIC
    return Form("affine", codes.min, codes.max, codes.storage.name, axis, None, symmetric)


def symmetric_zero_point(observer: Any) -> int:
    """It depends on how the observer was built, and on its package, so the observer is asked."""
    probe = copy.deepcopy(observer).cpu()
    return int(probe._calculate_qparams(torch.tensor(-1.0), torch.tensor(1.0))[1])


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """As attributes, a module's buffers cost a fifth of a small call."""
    return module._buffers


class Step(NamedTuple):
    """What a module needs in order to update its observer and its grid."""

    operation: Operation
    middle: int

    @staticmethod
    def of(observer: Any, dialect: str, fused: bool, middle: int | None) -> "Step":
        form = form_of(observer)
        option = FUSED if fused else AVERAGE if hasattr(observer, "averaging_constant") else MIN_MAX
        operation = Operation("observe", dialect, (form._replace(kind="observed"), form), option)
        return Step(operation, symmetric_zero_point(observer) if middle is None else middle)

    def run(
        self,
        module: Any,
        x: Tensor,
        grid: tuple[Tensor, Tensor],
        observing: Tensor | int,
        updating: Tensor | int,
    ) -> None:
        observer, operation = module._modules["activation_post_process"], self.operation
        own = buffers_of(observer)
        state = [own["min_val"], own["max_val"], *grid]
        axis = operation.forms[0].axis
        if axis is not None and state[0].shape != state[2].shape:
            _fit_channels(state, module, x.shape[axis] if -x.ndim <= axis < x.ndim else 0)
        if (group := _data_parallel_group()) and module.training and module.synchronize:
            x = _extremes_of_all_ranks(x, operation.forms[0], group)
        constant = 0.0 if operation.option == MIN_MAX else float(observer.averaging_constant)
        parameters = (*state, constant, own["eps"], self.middle, observing, updating)
        if not is_tracing():
            call, words = torch_kernels.prepare(operation, (x, *parameters))
            if call and call.replaces_parameters:
                call.replace_parameters(words)
                return
        for old, new in zip(state, execute(operation, (x,), parameters), strict=True):
            old.detach().copy_(new)


def _fit_channels(state: list[Tensor], module: Any, channels: int) -> None:
    """PyTorch's per-channel observers start out empty, and take their size from the first input."""
    observer = module.activation_post_process
    if not state[0].numel():
        state[0] = observer.min_val = state[0].new_full((channels,), math.inf)
        state[1] = observer.max_val = state[1].new_full((channels,), -math.inf)
    for index, name in ((2, "scale"), (3, "zero_point")):
        if state[index].shape != (channels,) and state[index].numel() == 1:
            state[index] = state[index].detach().reshape(1).repeat(channels)
            if isinstance(getattr(module, name), torch.nn.Parameter):
                getattr(module, name).data = state[index]
            else:
                setattr(module, name, state[index])


def _data_parallel_group() -> Any:
    """Only a forward pass through the wrapper is sure to be made by every rank."""
    wrapper = DistributedDataParallel._active_ddp_module
    return None if wrapper is None else wrapper.process_group


def _extremes_of_all_ranks(x: Tensor, form: Form, group: Any) -> Tensor:
    """A small tensor with the extremes that x has over all ranks, on the same axis."""
    low, high = execute(Operation("extremes", "", (form._replace(kind="dynamic"),)), (x,), ())
    both = torch.stack([-low, high]).float()
    torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX, group)
    both[0].neg_()
    if form.axis is None:
        return both
    rank = max(x.ndim, 2) + (form.axis >= 0)
    return both.t().reshape(-1, 2, *[1] * (rank - 2)).movedim(0, form.axis)
