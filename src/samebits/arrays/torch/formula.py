"""An elementwise graph in PyTorch's operators, those that ONNX has and that round as ours do."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from samebits.arrays.torch.tensors import torch_type
from samebits.formula.graph import steps_to
from samebits.formula.op import Op
from samebits.formula.value import Level, Value


def _trunc(x: Tensor) -> Tensor:
    return x.abs().floor() * x.sign()


def _round_away(x: Tensor) -> Tensor:
    whole = _trunc(x)
    return torch.where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


def _flush(x: Tensor) -> Tensor:
    tiny = torch.tensor([torch.finfo(x.dtype).tiny], dtype=x.dtype, device=x.device)
    return torch.where(x.abs() < tiny, torch.zeros_like(tiny), x)


_STEPS: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.DIV: torch.div,
    Op.NEG: torch.neg,
    Op.ABS: torch.abs,
    Op.SQRT: torch.sqrt,
    Op.RINT: torch.round,
    Op.FLOOR: torch.floor,
    Op.TRUNC: _trunc,
    Op.ROUND_AWAY: _round_away,
    Op.FLUSH: _flush,
    Op.MIN: lambda a, b: torch.where(a < b, a, b),
    Op.MAX: lambda a, b: torch.where(a > b, a, b),
    Op.LT: torch.lt,
    Op.LE: torch.le,
    Op.EQ: torch.eq,
    Op.WHERE: torch.where,
    Op.BRANCH: torch.where,
    Op.SHORTCUT: lambda valid, cheap, exact: exact,
    # Every result is converted to its step's type, which is all that these do.
    Op.CAST: lambda x: x,
    Op.TO_INTEGER: lambda x: x,
    Op.REPEAT: lambda x: x,
}
_ON_TRUTHS = {Op.AND: torch.logical_and, Op.OR: torch.logical_or, Op.XOR: torch.logical_xor}


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tracer records `to` even where it changes nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def evaluate(result: Value, inputs: Mapping[Value, Tensor], device: torch.device) -> Tensor:
    """The inputs must broadcast, and have an axis: optimizers take liberties with scalars."""
    known = dict(inputs)
    for value in steps_to([result], stop=inputs.__contains__):
        if value in inputs:
            continue
        dtype, args = torch_type(value.type), [known[arg] for arg in value.args]
        if value.op is Op.CONSTANT:
            tensor = torch.tensor([value.number.item()], dtype=dtype, device=device)
        elif value.op is Op.DIV and value.level < Level.ELEMENT:
            # The same quotient. But ONNX Runtime would turn `x * (1 / scale)` into `x / scale`.
            tensor = args[0].double() / args[1].double()
        elif value.op in _ON_TRUTHS and dtype is torch.bool:
            tensor = _ON_TRUTHS[value.op](*args)
        elif value.op in _STEPS:
            tensor = _STEPS[value.op](*args)
        else:
            raise ValueError(f"fake_quantize: ONNX has no operator for the step '{value.op}'.")
        known[value] = converted(tensor, dtype)
    return known[result]
