"""A quantized GGUF file back to floats, in a .safetensors file or in another GGUF file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from samebits.checkpoint.gguf_writer import in_order, metadata
from samebits.checkpoint.plans import Conversion, Job, Plan, copy_job, entries_of
from samebits.files.atomic import check_apart
from samebits.files.gguf_file import GgufFile, entry_of, open_gguf, writing_gguf
from samebits.files.safetensors_file import writing_safetensors
from samebits.files.stored import PIECE_BYTES, Stored, TensorFile, Write
from samebits.formats import NAMED, Block
from samebits.formula.types import Array
from samebits.functions import dequantize
from samebits.params import Dynamic, Quantized


def from_gguf(source: Path, target: Path) -> Conversion:
    if target.suffix.lower() not in (".safetensors", ".gguf"):
        raise ValueError(f"{target}: the output must be a .safetensors or .gguf file.")
    opened = open_gguf(source)
    check_apart(target, *opened.parts)
    if all(stored.type is not None for stored in opened.tensors.values()):
        raise ValueError(f"{source}: it has no quantized tensor.")
    return Conversion(opened, _Dequantizer(opened, to_gguf=target.suffix.lower() == ".gguf"))


@dataclass(frozen=True)
class _Dequantizer:
    source: GgufFile
    to_gguf: bool

    def file_name(self, name: str) -> str:
        return name

    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        jobs = [_job(name, stored) for name, stored in in_order(self.source).items()]
        if self.to_gguf:
            values = metadata(self.source, gguf.LlamaFileType.ALL_F32)
            writing = partial(writing_gguf, planned=entries_of(jobs), values=values)
        else:
            writing = partial(writing_safetensors, planned=entries_of(jobs), metadata={})
        return [Plan(self.source, jobs, writing)]


def _job(name: str, stored: Stored) -> Job:
    if stored.type is not None:
        return copy_job(name, stored)
    entry, type = entry_of("F32", stored.shape), gguf.GGMLQuantizationType[stored.type_name]
    size, nbytes = gguf.GGML_QUANT_SIZES[type]

    def run(write: Write) -> None:
        for piece in stored.pieces(PIECE_BYTES // (4 * size) * nbytes):
            write(name, entry, _floats(piece, type))

    return Job(name, stored.nbytes, {name: entry}, run)


def _floats(data: Array, type: gguf.GGMLQuantizationType) -> Any:
    """The package has slower code for types that we lack, such as IQ4_XS."""
    if isinstance(NAMED.get(type.name.lower()), Block):
        return dequantize(Quantized(data, Dynamic(type.name)), "llama.cpp")  # type: ignore[arg-type]
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(data, type)
    except NotImplementedError:
        raise ValueError(f"it is {type.name}, which cannot be dequantized here.") from None
