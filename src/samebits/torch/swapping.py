"""Moves a prepared model's fake-quantizers onto our kernels."""

from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import torch

from samebits.dialects.registry import find
from samebits.formats import Int
from samebits.torch.modules import FakeQuantize, LearnableFakeQuantize
from samebits.torch.qat import MIXINS, OWN_DIALECT, Configured
from samebits.torch.quantizers import Learned, Observed, Quantizer

M = TypeVar("M", bound=torch.nn.Module)

# torchao has copies of PyTorch's classes, so they are told by name, and torchao is never imported.
_PACKAGES = ("torch.ao.quantization.", "torchao.quantization.pt2e.", "torchao.quantization.qat.")
_FIXED = ("FakeQuantize", "FusedMovingAvgObsFakeQuantize", "FixedQParamsFakeQuantize")
_LEARNABLE = ("_LearnableFakeQuantize", "LearnableFakeQuantize")
_ENDINGS = ("FakeQuantize", "FakeQuantizeBase", "FakeQuantizer", "FakeQuantizerBase")
# These only hold fake-quantizers. Other such layers, as for MX and NVFP4, quantize by themselves.
_HOLDERS = ("FakeQuantizedLinear", "FakeQuantizedEmbedding")
_OBSERVERS = (
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "PerChannelMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
)


def swap(model: M, dialect: str | None = None) -> M:
    """Make every fake-quantizer of a prepared model use `dialect`, in place.

    With no dialect they keep their arithmetic: `torchao-qat` for those of torchao's `QATConfig`,
    and otherwise PyTorch's on whichever device they run on. Modules keep their identity, their
    buffers and their parameters. If any of them cannot be reproduced, none is changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"swap: model must be a torch.nn.Module, not {type(model).__name__}.")
    dialect = None if dialect is None else find(dialect).name
    found: dict[str, Any] = {name: m for name, m in model.named_modules() if _is_fake_quantizer(m)}
    if not found:
        raise ValueError("swap: model has no fake-quantizers. Prepare it for training first.")
    alike: dict[str, list[str]] = {}  # a language model has hundreds with one obstacle
    for name, module in found.items():
        if obstacle := _obstacle(module, dialect):
            reason = f"({type(module).__name__}) {obstacle}"
            alike.setdefault(reason, []).append(name or "the model")
    obstacles = [
        f"{first} {reason}" + f", like {len(others)} more" * bool(others)
        for reason, (first, *others) in alike.items()
    ]
    if dialect is not None and not all(map(_mixin_of, found.values())):
        find(dialect, Int.of("int8"))  # which raises if it has no integers
    if obstacles:
        raise ValueError(f"swap: cannot reproduce these fake-quantizers: {'; '.join(obstacles)}.")
    for module in found.values():
        if isinstance(module, Quantizer):
            module._set_up(dialect, *module._chosen)
        elif _mixin_of(module):
            if not isinstance(module, Configured):
                module.__class__ = _swapped_class(module.__class__)
            module._set_up(dialect)
        else:
            fused = type(module).__name__.startswith("Fused")
            module.__class__ = _swapped_class(module.__class__)
            module._set_up(dialect, fused)
    for module in model.modules():
        _make_picklable(module)
    return model


def _make_picklable(module: torch.nn.Module) -> None:
    """PyTorch's prepare step leaves a local function in each qconfig, which pickle refuses."""
    for constructor in (
        *(getattr(module, "qconfig", None) or ()),
        getattr(module, "_observer_ctr", None),
    ):
        late = getattr(constructor, "callable_args", {})
        if "<locals>" in getattr(late.get("factory_kwargs"), "__qualname__", ""):
            late["factory_kwargs"] = partial(_device_of, module)


def _device_of(module: torch.nn.Module) -> dict[str, Any] | None:
    tensor = next(chain(module.parameters(), module.buffers()), None)
    return None if tensor is None else {"device": tensor.device}


def _is_fake_quantizer(module: torch.nn.Module) -> bool:
    names = [base.__name__ for base in type(module).__mro__] + [
        getattr(module, "original_name", "")
    ]
    return any(
        name.endswith(_ENDINGS) or (name.endswith(_HOLDERS) and set(_HOLDERS).isdisjoint(names))
        for name in names
    )


def _is_upstream(module: torch.nn.Module, names: tuple[str, ...]) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith(_PACKAGES)


def _mixin_of(module: torch.nn.Module) -> type[Configured] | None:
    if isinstance(module, Configured):
        return type(module)
    return MIXINS[type(module).__name__] if _is_upstream(module, tuple(MIXINS)) else None


def _obstacle(module: Any, dialect: str | None) -> str | None:
    if isinstance(module, Quantizer):
        return None
    if (mixin := _mixin_of(module)) and "forward" not in vars(module):
        return mixin.obstacle(module.config, dialect or OWN_DIALECT)
    if not _is_upstream(module, _FIXED + _LEARNABLE) or "forward" in vars(module):
        return "has a forward pass of its own"
    observer = module.activation_post_process
    fixed = ("FixedQParamsObserver",) if type(module).__name__.startswith("Fixed") else ()
    if not _is_upstream(observer, _OBSERVERS + fixed):
        return f"observes with a {type(observer).__name__}"
    if observer.qscheme == torch.per_channel_affine_float_qparams:
        return "has fractional zero points"
    return None


@cache
def _swapped_class(original: type) -> type:
    """A subclass of the original, since convert steps look for their own."""
    pickled = {"__reduce_ex__": lambda self, protocol: (_blank, (original,), self.__getstate__())}
    if original.__name__ in MIXINS:
        return type(original.__name__, (MIXINS[original.__name__], original), pickled)
    learns = original.__name__ in _LEARNABLE
    ours, mixin = (LearnableFakeQuantize, Learned) if learns else (FakeQuantize, Observed)
    if issubclass(ours, original):
        return ours
    members = {
        "_swapped_to": ours,
        "_jit_override_qualname": f"__torch__.{original.__module__}.{original.__name__}",
        "__module__": ours.__module__,
    }
    return type(ours.__name__, (mixin, original), members | pickled)


def _blank(original: type) -> Any:
    return object.__new__(_swapped_class(original))
