"""What makes the fake-quantizers of torchao's `QATConfig` ours, as classes to mix into theirs.

In `torchao-qat` each follows its config as torchao does. In any other dialect the config gives only
the codes and the groups, and the rest is that dialect's, as it will be in the checkpoint.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.arrays.torch import execute, is_exporting_to_onnx, is_tracing
from samebits.arrays.torch.tensors import is_jit_tracing
from samebits.compiler.problem import Grouping
from samebits.dialects.grid import Extremes, Grid
from samebits.dialects.registry import having
from samebits.formats import format_of
from samebits.operators.request import Form, Request
from samebits.operators.training import Training
from samebits.torch.qat_operators import FAKE_QUANTIZE_BUT_NAN, ROWS, extreme, measured, rounded

OWN_DIALECT = "torchao-qat"
_ONE_BIT = {"int1": "-1..0", "uint1": "0..1"}


class Configured(torch.nn.Module, ABC):
    """What the three kinds share."""

    config: Any
    enabled: bool
    dialect: str

    def _set_up(self, dialect: str | None) -> None:
        self.dialect = dialect or OWN_DIALECT

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        if (
            self.dialect == OWN_DIALECT
            and is_tracing()
            and (is_jit_tracing() or is_exporting_to_onnx())
        ):
            return self._as_in_torchao(x)  # the same bits, in a form that these can record
        y = self._as_in_training(x) if self.dialect == OWN_DIALECT else self._as_shipped(x)
        return y.reshape(x.shape)

    @staticmethod
    @abstractmethod
    def obstacle(config: Any, dialect: str) -> str | None:
        """Why the dialect cannot take such a module, as a verb phrase."""

    @abstractmethod
    def _as_in_training(self, x: Tensor) -> Tensor: ...

    def _as_in_torchao(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x)
        return y

    def _as_shipped(self, x: Tensor) -> Tensor:
        raise ValueError(f"{self} {self.obstacle(self.config, self.dialect)}.")

    def _fake_quantize(self, form: Form, *operands: Tensor) -> Tensor:
        request = Request(FAKE_QUANTIZE_BUT_NAN, self.dialect, (form,), Training())
        return execute(request, operands)[0]


class Intx(Configured):
    scale: Any
    zero_point: Any
    _should_compute_qparams: Callable[[], bool]

    @staticmethod
    def obstacle(config: Any, dialect: str) -> str | None:
        if dialect != OWN_DIALECT:
            kept = f"keeps its scales, which it can only in {OWN_DIALECT}"
            return _lack(config, dialect) if config.is_dynamic else kept
        if _granularity(config) == "PerToken":
            return "is symmetric per token, which torchao lacks" if config.is_symmetric else None
        domain = config.zero_point_domain.name
        return None if domain == "INT" else f"has the zero point domain {domain}"

    def _as_shipped(self, x: Tensor) -> Tensor:
        size = getattr(self.config.granularity, "group_size", None)
        grouping = Grouping((1,), (size,)) if size else ROWS
        form = Form(Grid, _codes(self.config), grouping, self.config.is_symmetric)
        return self._fake_quantize(form, _rows(x))

    def _as_in_training(self, x: Tensor) -> Tensor:
        config = self.config
        if not config.is_dynamic and self._should_compute_qparams():
            return self._as_in_torchao(x)  # only once, and it makes any parameters
        rows = _rows(x, getattr(config.granularity, "group_size", None))
        if config.is_dynamic:
            self._measure(x, rows)
        return _intx(rows, _codes(config), self.scale.reshape(-1), self.zero_point.reshape(-1))

    def _measure(self, x: Tensor, rows: Tensor) -> None:
        """For weights, torchao takes symmetric codes to be signed, and all others unsigned."""
        config = self.config
        if _granularity(config) == "PerToken":
            scale, zero_point = measured(rows, _codes(config), "asymmetric", config.eps)
            shape = tuple(x.shape[:-1])
        else:
            sign, mapping = ("", "symmetric") if config.is_symmetric else ("u", "offset")
            scale, zero_point = measured(rows, _codes(config, sign), mapping, config.eps)
            shape, zero_point = (len(x), -1), zero_point.to(dtype=config.scale_precision)
        self.scale = scale.to(dtype=config.scale_precision).view(shape)
        self.zero_point = zero_point.to(dtype=config.zero_point_precision).view(shape)


class Float8(Configured):
    @staticmethod
    def obstacle(config: Any, dialect: str) -> str | None:
        return _lack(config, dialect)

    def _groups(self, x: Tensor) -> Tensor:
        return x.reshape(1, -1) if _granularity(self.config) == "PerTensor" else _rows(x)

    def _as_in_training(self, x: Tensor) -> Tensor:
        config = self.config
        return _float8(self._groups, x, config.dtype, config.hp_value_lb, config.hp_value_ub)

    def _as_shipped(self, x: Tensor) -> Tensor:
        rows, bounds = self._groups(x), (self.config.hp_value_lb, self.config.hp_value_ub)
        form = Form(Grid, _codes(self.config), ROWS, symmetric=True)
        if bounds == (None, None):
            return self._fake_quantize(form, rows)
        peak = extreme(rows.detach(), "peak").clamp(*bounds)
        return self._fake_quantize(form._replace(kind=Extremes), rows, -peak, peak)


class Int4Weight(Configured):
    @staticmethod
    def obstacle(config: Any, dialect: str) -> str | None:
        if dialect == OWN_DIALECT:
            return None
        return (
            f"has the arithmetic of torchao's GPU kernels, which only {OWN_DIALECT} has (for "
            f"{dialect}, prepare the model with IntxWeightOnlyConfig)"
        )

    def _as_in_training(self, x: Tensor) -> Tensor:
        size = self.config.group_size
        if self.config.activation_dtype != torch.bfloat16:
            rows = _rows(_float8(_rows, x, torch.float8_e4m3fn, 1e-12, None), size)
            scale = (extreme(rows, "peak") / 8).clamp(min=1e-6)
            return _intx(rows, "int4", scale, torch.zeros_like(scale))
        rows = _rows(x.float(), size)
        high, low = extreme(rows, "highest"), extreme(rows, "lowest")
        scale = (high - low).clamp(min=1e-6) / 15
        uses = (low + scale * 8, scale, scale, low)
        return rounded("int4", "uint4", rows, scale, low, *uses).to(x.dtype)


MIXINS: dict[str, type[Configured]] = {
    "IntxFakeQuantizer": Intx,
    "FakeQuantizer": Intx,  # its older name
    "Float8FakeQuantizer": Float8,
    "Int4WeightFakeQuantizer": Int4Weight,
}


def _codes(config: Any, sign: str | None = None) -> str:
    """The dtype is PyTorch's, or one of torchao's enum. `sign` is "" or "u", to replace its own."""
    name = str(config.dtype).rpartition(".")[2].lower()
    name = name if sign is None else sign + name.removeprefix("u")
    return _ONE_BIT.get(name, name)


def _granularity(config: Any) -> str:
    return type(config.granularity).__name__


def _lack(config: Any, dialect: str) -> str | None:
    able = [name for name, own in having(format_of(_codes(config))).items() if own.has("measure")]
    return (
        None if dialect in able else f"has {_codes(config)} codes, which {dialect} cannot measure"
    )


def _rows(x: Tensor, group_size: int | None = None) -> Tensor:
    if group_size and x.shape[-1] % group_size:
        raise ValueError(f"group_size {group_size} does not divide the width, {x.shape[-1]}.")
    return x.reshape(-1, group_size or x.shape[-1])


def _intx(rows: Tensor, codes: str, scale: Tensor, zero_point: Tensor) -> Tensor:
    uses = (scale, zero_point, zero_point, 1 / scale) if scale.requires_grad else ()
    return rounded("intx", codes, rows, scale, zero_point, *uses)


def _float8(
    groups: Callable[[Tensor], Tensor],
    x: Tensor,
    dtype: torch.dtype,
    least: float | None,
    most: float | None,
) -> Tensor:
    """x is grouped anew for each use, so that its two gradients reach it apart."""
    peak = extreme(groups(x), "peak")
    if least is not None or most is not None:
        peak = peak.clamp(least, most)
    scale = (peak / torch.finfo(dtype).max).float()
    codes = str(dtype).removeprefix("torch.")
    return rounded("float8", codes, groups(x), scale, torch.zeros_like(scale), scale, scale)
