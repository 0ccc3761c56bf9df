"""PyTorch's own operators, on NumPy arrays."""

import itertools
import warnings
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from torch.ao import quantization as ao

from tests.support import inputs

QUANTIZED = {"uint8": torch.quint8, "int8": torch.qint8, "int32": torch.qint32}
decomposed = torch.ops.quantized_decomposed
warnings.filterwarnings("ignore", message=".*quantize_per_tensor.*deprecated.*")


def to_torch(array, requires_grad=False):
    array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return (
            torch.from_numpy(array.view(np.int16))
            .view(torch.bfloat16)
            .requires_grad_(requires_grad)
        )
    return torch.from_numpy(array).requires_grad_(requires_grad)


def to_numpy(tensor):
    tensor = (tensor.int_repr() if tensor.is_quantized else tensor).detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def call(function, *args, **kwargs):
    """Arrays go in and come out as NumPy's."""
    result = function(*(to_torch(a) if isinstance(a, np.ndarray) else a for a in args), **kwargs)
    return tuple(map(to_numpy, result)) if isinstance(result, tuple) else to_numpy(result)


@contextmanager
def engine(dialect):
    """Selects the engine that a dialect stands for."""
    before = torch.backends.quantized.engine
    torch.backends.quantized.engine = dialect.partition("-")[2] or "fbgemm"
    try:
        yield
    finally:
        torch.backends.quantized.engine = before


def quantized(codes, scale, zero_point):
    return torch._make_per_tensor_quantized_tensor(to_torch(codes), scale, zero_point)


def gradients(function, dy, *args):
    """The result, and the gradient of each float array among the arguments."""
    learned = [isinstance(a, np.ndarray) and a.dtype.kind != "i" for a in args]
    args = [
        to_torch(arg, learn) if isinstance(arg, np.ndarray) else arg
        for arg, learn in zip(args, learned, strict=True)
    ]
    result = function(*args)
    result.backward(to_torch(dy))
    grads = [arg.grad for arg, learn in zip(args, learned, strict=True) if learn]
    return [to_numpy(tensor) for tensor in (result, *grads) if tensor is not None]


def learned_terms(function, device):
    """A learnable per-channel operator's results. A sum of one element leaves no order open."""
    scales, zeros, rows = inputs.channels(0, 255)
    rows = rows[:, ::3]
    arrays = (rows.reshape(-1, 1), *(np.float32(a).repeat(rows.shape[1]) for a in (scales, zeros)))
    tensors = [to_torch(array).to(device).requires_grad_() for array in arrays]
    y = function(*tensors, 0, 0, 255, 0.37)
    dy = (torch.arange(len(y)) % 17 - 8.3).view(-1, 1).to(device)
    results = map(to_numpy, (y, *torch.autograd.grad(y, tensors, dy)))
    return dict(zip(("learned", "dx", "dscale", "dzero"), results, strict=True))


def observing_modules():
    for kind, ends, scheme in itertools.product(
        (ao.FakeQuantize, ao.FusedMovingAvgObsFakeQuantize),
        ((0, 255), (-128, 127), (0, 127), (-127, 127), (-8, 7)),
        (torch.per_channel_affine, torch.per_channel_symmetric),
    ):
        settings = {"dtype": torch.qint8 if ends[0] else torch.quint8, "qscheme": scheme}
        yield kind(ao.MovingAveragePerChannelMinMaxObserver, *ends, **settings)


def observed_states(module, device):
    """A fake-quantizer's range and grid, after each of a few batches."""
    module, states = module.to(device), {"low": [], "high": [], "scales": [], "zeros": []}
    for seed in range(3):
        module(to_torch(inputs.samples(60, seed)).to(device))
        observer = module.activation_post_process
        tensors = (observer.min_val, observer.max_val, module.scale, module.zero_point)
        for steps, tensor in zip(states.values(), tensors, strict=True):
            steps.append(to_numpy(tensor).copy())
    return {name: np.stack(steps) for name, steps in states.items()}
