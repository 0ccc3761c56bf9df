"""PyTorch's own operators, on NumPy arrays."""

import warnings

import ml_dtypes
import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed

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
