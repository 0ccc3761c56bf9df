"""A Hugging Face folder to one that transformers and vLLM load, with compressed-tensors' bytes."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samebits.checkpoint.coder import Storing, code, peak_of
from samebits.checkpoint.compressed_format import (
    CONFIG,
    CONFIG_KEY,
    DIALECT,
    PACKED,
    Layout,
    config_text,
    read_config,
    to_words,
)
from samebits.checkpoint.linear_layers import Role, expert_sets, fused_sets, ignore_list, role_of
from samebits.checkpoint.loading import caveats
from samebits.checkpoint.own_format import VERSION_KEY
from samebits.checkpoint.plans import Conversion, Job, Loss, Order, Plan, copy_job, safetensors_plan
from samebits.checkpoint.selection import Selection, ignoring, matcher
from samebits.files.folder import Folder, open_folder
from samebits.files.stored import Entry, Stored, TensorFile, Write, about
from samebits.formats.floating import NVFP4
from samebits.formula.types import F64, float_type
from samebits.params import Dynamic


class Scheme(NamedTuple):
    layout: Layout
    quantizes_inputs: bool = False  # the runtime does, as it runs


COMPRESSED_SCHEMES = {
    "W8A8": Scheme(Layout("int-quantized", Dynamic("int8", 0, symmetric=True)), True),
    "W8A16": Scheme(Layout(PACKED, Dynamic("int8", 1, 128, symmetric=True))),
    "W4A16": Scheme(Layout(PACKED, Dynamic("int4", 1, 128, symmetric=True))),
    "W4A16_ASYM": Scheme(Layout(PACKED, Dynamic("int4", 1, 128))),
    "FP8_DYNAMIC": Scheme(Layout("float-quantized", Dynamic("float8_e4m3fn", 0)), True),
    "FP8_BLOCK": Scheme(
        Layout("float-quantized", Dynamic("float8_e4m3fn", (0, 1), (128, 128))), True
    ),
    "NVFP4A16": Scheme(Layout(f"nvfp4-{PACKED}", Dynamic("nvfp4", 1))),
    "MXFP4A16": Scheme(Layout(f"mxfp4-{PACKED}", Dynamic("mxfp4", 1))),
}
_WORD = 8  # 4-bit codes to an int32
_SERVED_SIZES = (128, 64, 32)  # the groups that vLLM has integer kernels for
_WANT_SPLIT_EXPERTS = ("llama4", "llama4_text")
_MOST_NAMED = 8  # patterns in one message


def to_compressed_tensors(order: Order) -> Conversion:
    if not (order.source / CONFIG).is_file():
        order.source.stat()
        raise ValueError(f"{order.source}: {order.scheme} needs a model's folder with a {CONFIG}.")
    scheme, config = _scheme(order), read_config(order.source)
    folder = _without_other_weights(open_folder(order.source))
    shards = [shard for shard in folder.shards if shard.path.parent == folder.path]
    if config.get(CONFIG_KEY) or any(VERSION_KEY in shard.metadata for shard in shards):
        raise ValueError(f"{folder.path}: it is already quantized. Dequantize it first.")
    with about(folder.path):
        selection = Selection(shards, folder.path, order.ignore)
        layers = _Layers(shards, config, selection, order.linear)
        _check_widths(layers.chosen, scheme.layout.dynamic)
        _check_experts(layers.chosen, scheme.layout.dynamic, config, order.linear)
    config[CONFIG_KEY] = _settings(scheme, ignore_list(layers.unquantized, layers.chosen))
    return Conversion(
        folder,
        _Compressor(scheme.layout, layers, [shard.path for shard in shards]),
        selection,
        {folder.path / CONFIG: config_text(config)},
        {
            "left_alone": layers.left_alone,
            "ignored_siblings": layers.ignored_siblings,
            "caveats": caveats(scheme.layout, config, layers.chosen, layers.unquantized),
        },
    )


def _scheme(order: Order) -> Scheme:
    scheme, size = COMPRESSED_SCHEMES[order.scheme], order.block_size
    own = scheme.layout.dynamic
    if size is None or size == own.dtype.block_size:
        return scheme
    if own.block_size is None or own.dtype.block_size:
        groups = f"groups of {own.block_size}" if own.block_size else "one scale for each row"
        raise ValueError(f"{order.scheme} has {groups}, so it takes no --block-size.")
    if type(size) is not int or size < 1 or size % _WORD:
        raise ValueError(f"--block-size must be a positive multiple of {_WORD}, not {size!r}.")
    sizes = (size, size) if isinstance(own.block_size, tuple) else size
    dynamic = Dynamic(own.dtype, own.axis, sizes, own.symmetric)
    return scheme._replace(layout=scheme.layout._replace(dynamic=dynamic))


def _without_other_weights(folder: Folder) -> Folder:
    """Beside the model's own shards, another copy of the weights could be loaded in their place."""
    single, index = (folder.path / f"model.safetensors{end}" for end in ("", ".index.json"))
    own = next((own.shards for own in folder.indexes if own.path == index), [single])
    if single.is_file() and single not in own:
        raise ValueError(f"{folder.path}: {index.name} and {single.name} are two models.")
    if not own or not own[0].is_file():
        raise ValueError(f"{folder.path}: it has no {single.name} and no {index.name}.")
    beside = {path for path in folder.files if path.parent == folder.path} - {*folder.others}
    extra = sorted(beside - {*own, index})
    return replace(
        folder,
        shards=[shard for shard in folder.shards if shard.path not in extra],
        indexes=[kept for kept in folder.indexes if kept.path not in extra],
        left_out=folder.left_out + extra,
    )


class _Layers:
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


def _check_experts(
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


def _check_widths(layers: Mapping[str, Stored], dynamic: Dynamic) -> None:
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


def _settings(scheme: Scheme, ignore: list[str]) -> dict[str, Any]:
    format, weights, inputs = scheme.layout.format, scheme.layout.arguments, None
    if scheme.quantizes_inputs:
        inputs = weights | {"dynamic": True, "strategy": "token"}
        if block := weights.get("block_structure"):
            del inputs["block_structure"]
            inputs |= {"strategy": "group", "group_size": block[1]}
    group = {"targets": ["Linear"], "format": format, "weights": weights}
    return {
        "quant_method": DIALECT,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": ignore,
    }


@dataclass(frozen=True)
class _Compressor:
    layout: Layout
    layers: _Layers
    own_shards: list[Path]  # those in subfolders are copied

    def file_name(self, name: str) -> str:
        return name

    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        peaks: dict[str, Callable[[], float]] = {}
        for fused in self.layers.sets if self.layout.dynamic.dtype == NVFP4 else ():
            peaks |= dict.fromkeys(fused, cache(partial(self._joint_peak, fused)))
        taken = {
            name for shard in shards if shard.path in self.own_shards for name in shard.tensors
        }
        plans = []
        for shard in shards:
            jobs = []
            for name, stored in shard.tensors.items():
                if self.layers.chosen.get(module := name.removesuffix(".weight")) is not stored:
                    jobs.append(copy_job(name, stored))
                    continue
                own = self.layout.entries(stored.shape, float_type(stored.type))
                entries = {f"{module}.{part}": entry for part, entry in own.items()}
                for clash in sorted(entries.keys() & taken - {name}):
                    raise ValueError(
                        f"{shard.path}: it holds {clash!r}, so it is already quantized."
                    )
                run = partial(self._write, module, entries, peaks.get(module))
                jobs.append(Job(name, stored.nbytes, entries, run))
            plans.append(safetensors_plan(shard, jobs, {"format": "pt"} | shard.metadata))
        return plans

    def _joint_peak(self, fused: list[str]) -> float:
        peaks = []
        for module in fused:
            with about(f"it shares a scale with {module + '.weight'!r}"):
                peaks.append(peak_of(f"{module}.weight", self.layers.chosen[module]))
        return max(peaks)

    def _write(
        self, module: str, entries: dict[str, Entry], peak: Callable[[], float] | None, write: Write
    ) -> Loss:
        def put(part: str, values: Any) -> None:
            if (name := f"{module}.{part}") in entries:
                write(name, entries[name], values)

        (format, dynamic), stored = self.layout, self.layers.chosen[module]
        bits = dynamic.dtype.bits
        storing = Storing(4 if bits == 4 else None, 1 << bits - 1 if format == PACKED else 0)
        put_codes = partial(put, self.layout.codes_name)
        grid, error = code(
            f"{module}.weight",
            stored,
            dynamic,
            DIALECT,
            storing,
            put_codes,
            peak() if peak else None,
        )
        put("weight_scale", grid.scale)
        put("weight_global_scale", grid.tensor_divisor)
        put("weight_shape", np.array(stored.shape, np.int64))
        if not dynamic.symmetric:
            put("weight_zero_point", to_words(grid.zero_point.T).T)
        return Loss(error, lambda max_error: None)
