"""A Hugging Face folder to one that transformers and vLLM load, with compressed-tensors' bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samebits.checkpoint.chosen_layers import ChosenLayers, check_experts, check_widths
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
from samebits.checkpoint.linear_layers import ignore_list
from samebits.checkpoint.loading import caveats
from samebits.checkpoint.own_format import VERSION_KEY
from samebits.checkpoint.plans import Conversion, Job, Loss, Order, Plan, copy_job, safetensors_plan
from samebits.checkpoint.selection import Selection
from samebits.files.folder import Folder, open_folder
from samebits.files.stored import Entry, TensorFile, Write, about
from samebits.formats.floating import NVFP4
from samebits.formula.types import float_type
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
        layers = ChosenLayers(shards, config, selection, order.linear)
        check_widths(layers.chosen, scheme.layout.dynamic)
        check_experts(layers.chosen, scheme.layout.dynamic, config, order.linear)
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
    layers: ChosenLayers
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
