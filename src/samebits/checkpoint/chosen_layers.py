"""Which of a model's layers a scheme quantizes, and what stops it where that is not safe."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

from samebits.checkpoint.compressed_format import (
    CONFIG,
)
from samebits.checkpoint.linear_layers import Role, expert_sets, fused_sets, role_of
from samebits.checkpoint.selection import Selection, ignoring, matcher
from samebits.files.stored import Stored, TensorFile
from samebits.formats.floating import NVFP4
from samebits.formula.types import F64
from samebits.params import Dynamic

_SERVED_SIZES = (128, 64, 32)  # the groups that vLLM has integer kernels for
_WANT_SPLIT_EXPERTS = ("llama4", "llama4_text")
_MOST_NAMED = 8  # patterns in one message


class ChosenLayers:
    """Which modules are quantized. A fused set is taken or left as a whole, as vLLM needs."""

    def __init__(
        self,
        shards: Sequence[TensorFile],
        config: dict[str, Any],
        selection: Selection,
        linear: Sequence[str],
    ) -> None:
        self.chosen: dict[str, Stored] = {}
        self.unquantized: list[str] = []  # as config.json lists them
        self.left_alone: list[str] = []
        self._doubts: dict[str, Role] = {}
        declared, seen = [matcher(pattern, "--linear") for pattern in linear], set[str]()
        for shard in shards:
            for name, stored in shard.tensors.items():
                if name in seen:
                    raise ValueError(f"two of its shards hold {name!r}.")
                seen.add(name)
                if len(stored.shape) > 1 and name.endswith(".weight") and not stored.is_float:
                    raise ValueError(f"{name!r} is {stored.type_name}, so it is already quantized.")
                if stored.is_weight:
                    role = role_of(name, stored.shape, config)
                    if role is Role.EXPERTS and config.get("model_type") in _WANT_SPLIT_EXPERTS:
                        raise ValueError(
                            f"{name!r} holds several experts. In a quantized Llama 4, transformers "
                            "would put random ones in their place, even with --ignore. Write our "
                            "own format with --dialect."
                        )
                    if role is Role.UNKNOWN and any(match(name) for match in declared):
                        role = Role.LINEAR
                    self._place(name, stored, role, selection.takes(shard, name))
        if self._doubts:
            raise ValueError(_doubt(self._doubts, bool(self.chosen)))
        self.ignored_siblings: list[str] = []
        modules = [*self.chosen, *self.unquantized]
        self.sets = fused_sets(modules)
        for fused in self.sets + expert_sets(modules):
            if not all(module in self.chosen for module in fused):
                spared = [module for module in fused if self.chosen.pop(module, None)]
                self.unquantized += spared
                self.ignored_siblings += (f"{module}.weight" for module in spared)
        if not self.chosen:
            raise ValueError("no linear layer is left to quantize.")

    def _place(self, name: str, stored: Stored, role: Role, is_taken: bool) -> None:
        module = name.removesuffix(".weight")
        if is_taken and role is Role.LINEAR:
            if stored.type == F64 or not stored.nbytes:
                what = "float64" if stored.nbytes else "empty"
                raise ValueError(f"{name!r} is {what}. Copy it as it is with {ignoring(name)}.")
            self.chosen[module] = stored
            return
        if is_taken and role is not Role.LEFT:
            self._doubts[name] = role
        self.left_alone += [name] * is_taken
        if role is Role.EXPERTS:  # which loaders split, under names of their own
            self.unquantized.append(rf"re:{re.escape(module.rpartition('.')[0])}(\.|$)")
        elif module != name and len(stored.shape) == 2:
            self.unquantized.append(module)


def _kind_of(name: str) -> str:
    """The pattern for a tensor and its like in every other layer."""
    return re.sub(r".*\.\d+\.(?!\d+$)", "", name.removesuffix(".weight"))


def _doubt(doubts: Mapping[str, Role], has_others: bool) -> str:
    """Names every kind of tensor that has the first one's trouble, so that one answer does."""
    name, role = min(doubts.items())
    kinds = sorted({_kind_of(own) for own in doubts if doubts[own] is role})[:_MOST_NAMED]
    copy = f"Copy such tensors as they are with {' '.join(map(ignoring, kinds))}"
    if role is Role.EXPERTS:
        return f"{name!r} holds several experts, in an order that its name does not show. {copy}."
    doubt = f"the names and {CONFIG} do not show that {name!r} belongs to a linear layer"
    if role is Role.TRANSPOSED:
        way = f"{copy}, or" if has_others else "With --ignore nothing would be left to quantize, so"
        return (
            f"{doubt}: in GPT-2 it is a Conv1D's, which loaders do not quantize. {way} write our "
            "own format with --dialect."
        )
    declare = " ".join(f"--linear {shlex.quote(kind)}" for kind in kinds)
    return f"{doubt}. {copy} or, if the model's code makes it an nn.Linear, say {declare}."


def check_experts(
    layers: Collection[str], dynamic: Dynamic, config: dict[str, Any], linear: Sequence[str]
) -> None:
    if dynamic.dtype != NVFP4 or "model_type" not in config:  # which transformers needs
        return
    declared = [matcher(pattern, "--linear") for pattern in linear]
    for module in chain.from_iterable(expert_sets(layers)):
        if not any(match(f"{module}.weight") for match in declared):
            raise ValueError(
                f"{module + '.weight'!r} is an expert's. transformers would load it without its "
                "NVFP4 tensor scale, and generate garbage. Use --scheme MXFP4A16 or W4A16 or, if "
                "the folder is for vLLM alone, say --linear experts."
            )


def check_widths(layers: Mapping[str, Stored], dynamic: Dynamic) -> None:
    """Even blocks over two axes must fit, since the inputs are quantized in groups to match."""
    size = max(dynamic._form.grouping.block_sizes, default=1)
    for module, stored in layers.items():
        if (width := stored.shape[1]) % size:
            widths = [own.shape[1] for own in layers.values()]
            fitting = [n for n in _SERVED_SIZES if not any(w % n for w in widths)]
            other = f"Use --block-size {fitting[0]}, or copy" if fitting else "Copy"
            raise ValueError(
                f"{module + '.weight'!r} is {width} wide, which is no multiple of the group of "
                f"{size}. {'Copy' if dynamic.dtype.block_size else other} it as it is with "
                f"{ignoring(_kind_of(module))}."
            )
