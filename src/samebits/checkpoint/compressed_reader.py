"""A compressed-tensors folder back to floats, whoever wrote it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.checkpoint.compressed_format import (
    CONFIG,
    CONFIG_KEY,
    DIALECT,
    PACKED,
    Layout,
    config_text,
    from_words,
    read_config,
)
from samebits.checkpoint.plans import Conversion, Job, Plan, copy_job, safetensors_plan
from samebits.checkpoint.rows import Rows
from samebits.files.folder import open_folder
from samebits.files.safetensors_file import entry_for
from samebits.files.stored import Stored, TensorFile, Write, about
from samebits.formats import Float, Int
from samebits.formula.types import Type, bfloat16, float_type
from samebits.functions import dequantize, unpack
from samebits.params import Affine, Quantized

_KEYS = (CONFIG_KEY, "compression_config")  # the second is that of early releases
_PARTS = ("", "_packed", "_scale", "_zero_point", "_shape", "_global_scale", "_g_idx")
_OF_ACTIVATIONS = re.compile(r".*\.(input|output|[qkv])_(global_scale|scale|zero_point)")


def settings_of(folder: Path) -> dict[str, Any] | None:
    """None unless it is a folder of compressed-tensors."""
    config = read_config(folder) if (folder / CONFIG).is_file() else {}
    tables = (config[key] for key in _KEYS if isinstance(config.get(key), dict))
    return next((table for table in tables if table.get("quant_method") == DIALECT), None)


def from_compressed_tensors(path: Path) -> Conversion:
    folder, config = open_folder(path), read_config(path)
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    expander = _Expander(path, _layers(path, folder.shards))
    return Conversion(folder, expander, rewritten={path / CONFIG: config_text(plain)})


@dataclass(frozen=True)
class Layer:
    layout: Layout
    parts: Mapping[str, Stored]  # by the last part of their names
    usual_type: Type  # of the model, for formats whose scales do not have it

    @cached_property
    def rows(self) -> Rows:
        shape, scale = self.parts[self.layout.codes_name].shape, self.parts["weight_scale"]
        if self.layout.format == PACKED:
            shape = tuple(map(index, self.parts["weight_shape"].read()))
        elif self.layout.format.endswith(PACKED):
            shape = (*shape[:-1], 2 * shape[-1])
        in_blocks = self.layout.dynamic.dtype.block_size
        real = self.usual_type if in_blocks else float_type(scale.type)
        return Rows(shape, real, self.layout.dynamic._form.grouping)

    def fits(self) -> bool:
        try:
            wanted = self.layout.entries(self.rows.shape, self.rows.type)
        except (KeyError, TypeError, ValueError):
            return False
        wanted.pop("weight_shape", None)  # which is int32 in some folders
        if self.layout.dynamic.axis is None:  # One scale is stored with one axis, or with none.
            wanted = {part: own for part, own in wanted.items() if own.shape != (1,)}
            if self.parts["weight_scale"].nbytes != self.rows.type.itemsize:
                return False
        return all(
            part in self.parts and (self.parts[part].type_name, self.parts[part].shape) == entry[:2]
            for part, entry in wanted.items()
        )

    def pieces(self) -> Iterator[NDArray[Any]]:
        dynamic, rows, stored = self.layout.dynamic, self.rows, self.parts[self.layout.codes_name]
        scale, zero_point, of_tensor = self._parameters()
        order, runs = self._column_order(), rows.runs()
        size = stored.nbytes // max(rows.shape[0], 1) * len(runs[0])
        for run, data in zip(runs, stored.pieces(size), strict=True):
            codes, dtype, offset = self._codes(data, len(run))
            values = rows.part(scale, run), rows.part(zero_point, run) + offset
            grid = Affine(
                *values, dtype, dynamic.axis, dynamic.block_size, tensor_divisor=of_tensor
            )
            y = dequantize(
                Quantized(codes if order is None else codes[:, order], grid), DIALECT, rows.type
            )
            yield y if order is None else y[:, np.argsort(order)]

    def _parameters(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
        dynamic, groups = self.layout.dynamic, self.rows.grouping.shape(self.rows.shape)
        zero_point: NDArray[Any] = np.zeros((), np.int32)
        divisor = None
        if not dynamic.symmetric:
            zero_point = self.parts["weight_zero_point"].read()
            if self.layout.format == PACKED and groups:
                zero_point = from_words(zero_point.T, dynamic.dtype.bits, groups[0]).T
            zero_point = zero_point.astype(np.int32).reshape(groups)
        if isinstance(dynamic.dtype, Float) and dynamic.dtype.has_tensor_scale:
            divisor = self.parts["weight_global_scale"].read()
        return self.parts["weight_scale"].read().reshape(groups), zero_point, divisor

    def _column_order(self) -> NDArray[Any] | None:
        """GPTQ may have grouped the columns by their activations."""
        if (
            "weight_g_idx" not in self.parts
            or (groups := self.parts["weight_g_idx"].read()).min() < 0
        ):
            return None
        size = self.layout.dynamic.block_size
        if type(size) is not int or not np.array_equal(
            np.sort(groups), np.arange(self.rows.shape[1]) // size
        ):
            raise ValueError("its weight_g_idx does not put its columns into whole groups.")
        return np.argsort(groups, kind="stable")

    def _codes(self, data: NDArray[np.uint8], count: int) -> tuple[NDArray[Any], object, int]:
        """With their format, and what was added to them."""
        (format, dynamic), width = self.layout, self.rows.shape[1]
        codes, bits = dynamic.dtype, dynamic.dtype.bits
        if not format.endswith(PACKED):
            return data.view(codes.storage).reshape(count, width), codes, 0
        if format != PACKED:
            return unpack(data, codes, (count, width)), codes, 0
        if 8 % bits:
            return from_words(data.reshape(count, -1), bits, width), codes, 0
        unsigned = Int.of(f"uint{bits}")
        padded = data if bits == 8 else unpack(data, unsigned, data.size * 8 // bits)
        return padded.reshape(count, -1)[:, :width], unsigned, 1 << bits - 1


def _layers(path: Path, shards: Sequence[TensorFile]) -> dict[str, Layer]:
    """The quantized modules."""
    tensors = {n: own for s in shards if s.path.parent == path for n, own in s.tensors.items()}
    with about(path / CONFIG):
        layouts = _layouts(settings_of(path) or {})
    sizes = Counter[Any]()
    for stored in tensors.values():
        sizes[stored.type] += stored.nbytes * stored.is_float
    usual = max(sizes, key=sizes.__getitem__) if sizes.total() else bfloat16()
    layers = {}
    for module in (n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")):
        named = ((f"weight{part}", tensors.get(f"{module}.weight{part}")) for part in _PARTS)
        parts = {part: stored for part, stored in named if stored}
        tried = (Layer(layout, parts, usual) for layout in _meant_for(module, layouts))
        if not (layer := next((own for own in tried if own.fits()), None)):
            raise ValueError(f"{path}: the tensors of {module!r} do not fit its {CONFIG}.")
        layers[module] = layer
    for name, stored in tensors.items():
        are_codes = len(stored.shape) > 1 and not stored.is_float and re.search("weight|proj", name)
        if are_codes and name.rpartition(".")[0] not in layers:
            raise ValueError(f"{path}: {name!r} holds codes, but has no weight_scale beside it.")
    return layers


def _layouts(settings: dict[str, Any]) -> dict[str, Layout]:
    """By target."""
    try:
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ValueError("its weights are stored as sparse ones, which are not read.")
        if (settings.get("transform_config") or {}).get("config_groups"):
            raise ValueError("its weights were rotated, so alone they are not the model's.")
        return {
            target: Layout.described(group.get("format") or settings["format"], group["weights"])
            for group in settings["config_groups"].values()
            for target in group["targets"]
            if group.get("weights") and re.compile(target.removeprefix("re:"))
        }
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"its {CONFIG_KEY} is damaged ({error!r}).") from None


def _meant_for(module: str, layouts: Mapping[str, Layout]) -> list[Layout]:
    """A name comes before a pattern, and that before a class, which the tensors do not show."""
    patterns = [own for own in layouts if own.startswith("re:") and re.match(own[3:], module)]
    classes = [own for own in layouts if own.isidentifier() and own[0].isupper()]
    return [layouts[own] for own in (module, *patterns, *classes) if own in layouts]


@dataclass(frozen=True)
class _Expander:
    path: Path
    layers: Mapping[str, Layer]

    def file_name(self, name: str) -> str:
        return name

    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        return [safetensors_plan(own, list(self._jobs(own)), own.metadata) for own in shards]

    def _jobs(self, shard: TensorFile) -> Iterator[Job]:
        for name, stored in shard.tensors.items():
            module, _, part = name.rpartition(".")
            layer = self.layers.get(module)
            if shard.path.parent != self.path:
                yield copy_job(name, stored)
            elif layer and part == layer.layout.codes_name:
                yield _restoring(f"{module}.weight", layer)
            elif not (layer and part in layer.parts) and not _OF_ACTIVATIONS.fullmatch(name):
                yield copy_job(name, stored)


def _restoring(name: str, layer: Layer) -> Job:
    entry = entry_for(layer.rows.type, layer.rows.shape)

    def run(write: Write) -> None:
        for piece in layer.pieces():
            write(name, entry, piece)

    return Job(name, sum(part.nbytes for part in layer.parts.values()), {name: entry}, run)
