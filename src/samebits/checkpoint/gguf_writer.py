"""A GGUF file of floats to the quantized one that `llama-quantize` would write."""

import os
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, Keys, LlamaFileType

from samebits.checkpoint.gguf_coder import Coder
from samebits.checkpoint.gguf_mix import ARCHITECTURES, EMBEDDINGS, Model, fitting, layer_of, mix
from samebits.checkpoint.plans import Conversion, Job, Order, Plan, entries_of
from samebits.checkpoint.selection import Selection
from samebits.files.atomic import check_apart
from samebits.files.gguf_file import (
    SPLIT_KEYS_AND_TOTAL,
    GgufFile,
    as_floats,
    encoded,
    entry_of,
    open_gguf,
    squeezed,
    writing_gguf,
)
from samebits.files.imatrix_file import Imatrix, open_imatrix
from samebits.files.stored import PIECE_BYTES, Stored, TensorFile, Write, about

_SOURCE_TYPES = ("F32", "F16", "BF16")
_OTHER_SUFFIXES = (".safetensors", ".npy", ".npz", ".csv")
_MOST_NOTED_BYTES = 127  # of a path in the metadata


def to_gguf(order: Order) -> Conversion:
    if order.block_size is not None:
        raise ValueError(f"--block-size does not go with {order.scheme}, whose blocks are fixed.")
    if order.source.is_dir() and (inside := min(order.source.glob("*.gguf"), default=None)):
        raise ValueError(f"{order.source} is a folder. Name the model's file, such as {inside}.")
    if order.source.is_dir() or order.source.suffix.lower() in _OTHER_SUFFIXES:
        raise ValueError(
            f"{order.source}: {order.scheme} is made from a GGUF file of floats. llama.cpp's "
            "convert_hf_to_gguf.py writes one."
        )
    if order.target.suffix.lower() in _OTHER_SUFFIXES:
        raise ValueError(f"{order.target}: {order.scheme} is written as a .gguf file.")
    source = open_gguf(order.source)
    imatrix = None if order.imatrix is None else open_imatrix(order.imatrix)
    check_apart(order.target, *source.parts, *([Path(imatrix.typed_path)] if imatrix else ()))
    selection = Selection([source], order.source.parent, order.ignore)
    with about(source.path):
        writer = _Writer(source, order.scheme, imatrix, selection)
    notes = {"fell_back": writer.fell_back, "without_importance": writer.without_importance}
    return Conversion(source, writer, selection, notes=notes)


def in_order(source: GgufFile) -> dict[str, Stored]:
    names = sorted(source.tensors, key=lambda name: (layer_of(name), os.fsencode(name)))
    return {name: source.tensors[name] for name in names}


def metadata(source: GgufFile, file_type: int, **more: int | str) -> dict[str, bytes]:
    """A key that is set again moves to the end."""
    own = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION, Keys.General.FILE_TYPE: file_type}
    new = {key: encoded(value) for key, value in (own | more).items()}
    dropped = (*new, *SPLIT_KEYS_AND_TOTAL)
    return {key: value for key, value in source.values.items() if key not in dropped} | new


class _Writer:
    def __init__(
        self, source: GgufFile, scheme: str, imatrix: Imatrix | None, selection: Selection
    ) -> None:
        self.source, self.imatrix, tensors = source, imatrix, in_order(source)
        shapes = {name: squeezed(stored.shape) for name, stored in tensors.items()}
        wanted = mix(scheme, _model(source, imatrix is not None), shapes)
        self.fell_back: list[str] = []
        self.without_importance: list[str] = []
        self.jobs: list[Job] = []
        ignored = set(selection.ignored)
        for name, stored in tensors.items():
            with about(f"tensor {name!r}"):
                if name in wanted and name not in ignored:
                    self.jobs.append(self._job(name, stored, wanted[name]))
                else:
                    self.jobs.append(_copy_job(name, stored, checks=name not in ignored))
        is_quantized = any(stored.type is None for stored in tensors.values())
        if is_quantized and not any(job.converts for job in self.jobs):
            raise ValueError("it is already quantized.")
        self.values = metadata(source, LlamaFileType[f"MOSTLY_{scheme}"], **_noted(imatrix))

    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        writing = partial(writing_gguf, planned=entries_of(self.jobs), values=self.values)
        return [Plan(self.source, self.jobs, writing)]

    def file_name(self, name: str) -> str:
        return name

    def _job(self, name: str, stored: Stored, wanted: str) -> Job:
        type = fitting(wanted, stored.shape[-1])
        self.fell_back += [name] * (type != wanted)
        if type == stored.type_name:
            return _copy_job(name, stored, checks=True)
        if stored.type_name not in _SOURCE_TYPES:
            state = "already quantized, as " * (stored.type is None) + stored.type_name
            raise ValueError(f"it is {state}. Start from a file of {', '.join(_SOURCE_TYPES)}.")
        read = self.imatrix.entries.get(name) if self.imatrix else None
        needed = prod(stored.shape) // stored.shape[-2]
        if read and (given := read().size) != needed:
            if name not in EMBEDDINGS:
                raise ValueError(
                    f"it has shape {stored.shape}, so it needs {needed} values of importance, but "
                    f"--imatrix has {given}. Was that made for another model?"
                )
            read = None
        self.without_importance += [name] * bool(self.imatrix and not read)
        coder = Coder(name, stored, type, None if type in ("F16", "Q8_0") else read)
        return Job(name, stored.nbytes, {name: entry_of(type, stored.shape)}, coder.run)


def _model(source: GgufFile, has_importance: bool) -> Model:
    if Keys.IMatrix.CHUNK_COUNT in source.values:
        raise ValueError("it is an importance matrix, not a model. Give it to --imatrix.")
    name = source.first(Keys.General.ARCHITECTURE, str)
    if name not in ARCHITECTURES:
        raise ValueError(
            f"its architecture is {name[:80]!r}, for which llama.cpp's mix of types is not known "
            f"here. These are: {', '.join(ARCHITECTURES)}."
        )

    def count(key: str, default: int | None = None) -> Any:
        return source.first(key.format(arch=name), int, default)

    heads, experts = count(Keys.Attention.HEAD_COUNT, 0), count(Keys.LLM.EXPERT_COUNT, 0)
    value_heads = count(Keys.Attention.HEAD_COUNT_KV, heads)
    return Model(name, count(Keys.LLM.BLOCK_COUNT), heads, value_heads, experts, has_importance)


def _noted(imatrix: Imatrix | None) -> dict[str, int | str]:
    if imatrix is None:
        return {}
    paths = {"file": imatrix.typed_path, "dataset": imatrix.dataset}
    noted: dict[str, int | str] = {
        key: os.fsdecode(os.fsencode(path)[:_MOST_NOTED_BYTES].partition(b"\0")[0])
        for key, path in paths.items()
        if path is not None
    }
    noted["entries_count"] = len(imatrix.entries)
    if 0 < imatrix.chunks < 2**31:
        noted["chunks_count"] = imatrix.chunks
    return {f"quantize.imatrix.{key}": value for key, value in noted.items()}


def _copy_job(name: str, stored: Stored, *, checks: bool) -> Job:
    entry = entry_of(stored.type_name, stored.shape)

    def run(write: Write) -> None:
        for piece in stored.pieces(PIECE_BYTES):
            is_checked = checks and stored.is_float
            if is_checked and not np.isfinite(as_floats(np.frombuffer(piece, stored.type))).all():
                raise ValueError("it is not finite: it holds NaN or infinity.")
            write(name, entry, piece)

    return Job(name, stored.nbytes, {name: entry}, run, converts=False)
