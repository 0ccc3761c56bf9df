"""The checkpoints of compressed-tensors, which transformers and vLLM load."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.files.json_text import MOST_BYTES, parse_json
from samebits.files.safetensors_file import entry_for
from samebits.files.stored import Entry, about
from samebits.formats import Float, Int
from samebits.formats.floating import E8M0, MXFP4, MXFP8, NVFP4
from samebits.formula.types import F32, I32, I64, U8, Shape, Type, named_type
from samebits.functions import pack
from samebits.params import Dynamic

DIALECT = "compressed-tensors"
CONFIG, CONFIG_KEY = "config.json", "quantization_config"
PACKED = "pack-quantized"


class Layout(NamedTuple):
    """How a layer's weight is quantized and stored."""

    format: str
    dynamic: Dynamic  # of a matrix

    @property
    def codes_name(self) -> str:
        return "weight_packed" if self.format.endswith(PACKED) else "weight"

    def entries(self, shape: Shape, real: Type) -> dict[str, Entry]:
        """By the last part of their names."""
        codes, (rows, columns) = self.dynamic.dtype, shape
        groups = (*self.dynamic._form.grouping.shape(shape), 1)[:2]
        scale_type = codes.scale_type if isinstance(codes, Float) else None
        scale = U8 if scale_type == E8M0 else named_type(scale_type) if scale_type else real
        found = {self.codes_name: (codes.storage, shape), "weight_scale": (scale, groups)}
        if self.format == PACKED:
            found[self.codes_name] = I32, (rows, _words(columns, codes.bits))
            found["weight_shape"] = I64, (2,)
        elif self.format.endswith(PACKED):
            found[self.codes_name] = U8, (rows, columns // 2)
        if self.format == PACKED and not self.dynamic.symmetric and len(groups) == 2:
            found["weight_zero_point"] = I32, (_words(groups[0], codes.bits), groups[1])
        elif not self.dynamic.symmetric:
            found["weight_zero_point"] = codes.storage, groups
        if codes == NVFP4:
            found["weight_global_scale"] = F32, (1,)
        return {name: entry_for(*own) for name, own in found.items()}

    @property
    def arguments(self) -> dict[str, Any]:
        """The weights' table in config.json."""
        dynamic, codes, size = self.dynamic, self.dynamic.dtype, self.dynamic.block_size
        kind = "int" if isinstance(codes, Int) else "float"
        table = {"num_bits": codes.bits, "type": kind, "symmetric": dynamic.symmetric}
        table |= {"dynamic": False, "strategy": "channel"}
        if isinstance(size, tuple):
            table |= {"strategy": "block", "block_structure": list(size)}
        elif size:
            table |= {"strategy": "tensor_group" if codes == NVFP4 else "group", "group_size": size}
        if codes.block_size:
            table["scale_dtype"] = "torch.float8_e4m3fn" if codes == NVFP4 else "torch.uint8"
        return table

    @staticmethod
    def described(format: str, table: dict[str, Any]) -> "Layout":
        """From such a table, with the library's defaults."""
        bits, size = table.get("num_bits", 8), table.get("group_size")
        in_blocks = {"nvfp4-" + PACKED: NVFP4, "mxfp4-" + PACKED: MXFP4, "mxfp8-quantized": MXFP8}
        if format in in_blocks:
            return Layout(format, Dynamic(in_blocks[format], 1, size))
        kind = str(table.get("type", "int")).lower()
        plain = format in ("int-quantized", "float-quantized", "naive-quantized")
        if kind == "int" and bits in range(2, 9) and (plain or format == PACKED):
            dtype = f"int{bits}"
        elif (kind, bits) == ("float", 8) and plain:
            dtype = "float8_e4m3fn"
        else:
            raise ValueError(f"the format {format!r} with {bits}-bit {kind} weights is not read.")
        usual = "tensor" if size is None else "channel" if size == -1 else "group"
        blocks = table.get("block_structure")
        groupings: dict[str, tuple[Any, Any]] = {
            "tensor": (None, None),
            "channel": (0, None),
            "group": (1, size or 0),
            "block": ((0, 1), list(map(int, blocks.split("x"))) if type(blocks) is str else blocks),
        }
        axis, sizes = groupings[table.get("strategy") or usual]
        return Layout(format, Dynamic(dtype, axis, sizes, table.get("symmetric", True)))


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def to_words(codes: NDArray[Any]) -> NDArray[np.int32]:
    """Each row's int4 codes, counted from the lowest one, with the first in the lowest bits."""
    unsigned = (codes + 8).astype(U8)
    padded = np.pad(unsigned, ((0, 0), (0, -codes.shape[1] % 8)))
    words: NDArray[np.int32] = pack(padded, 4).view("<i4").reshape(len(codes), -1)
    return words


def from_words(words: NDArray[Any], bits: int, count: int) -> NDArray[np.int8]:
    stream = np.unpackbits(np.ascontiguousarray(words).view(U8), -1, count * bits, "little")
    unsigned = np.packbits(stream.reshape(len(words), count, bits), -1, "little")[..., 0]
    codes: NDArray[np.int8] = (unsigned - (1 << bits - 1)).view(np.int8)
    return codes


def read_config(folder: Path) -> dict[str, Any]:
    with about(path := folder / CONFIG), path.open("rb") as file:
        if not isinstance(config := parse_json(file.read(MOST_BYTES + 1)), dict):
            raise ValueError("it is no table of settings.")
    return config


def config_text(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
