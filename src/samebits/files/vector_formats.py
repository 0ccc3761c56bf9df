"""Writes test vectors. Floats are always given by their bits, since decimals invite rounding."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.files.atomic import replacing
from samebits.formula import F32, FLOATS
from samebits.formula.types import SMALL_FLOATS

Columns = Mapping[str, NDArray[Any]]


def write_vectors(
    path: Path, columns: Columns, kinds: NDArray[Any], about: Sequence[str], *, overwrite: bool
) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".npz", *_TEXT):
        raise ValueError(f"{path}: the name must end in one of .npz, {', '.join(_TEXT)}.")
    with replacing(path, overwrite=overwrite) as file:
        if suffix == ".npz":
            held = {name: _in_numpy_types(array) for name, array in columns.items()}
            np.savez(file, **held, kind=kinds)  # type: ignore[arg-type]
        else:
            flat = {name: array.ravel() for name, array in columns.items()}
            shapes = [f"{name} has shape {array.shape}" for name, array in columns.items()]
            notes = [*about, *([f"shape {kinds.shape}"] if _are_rows(flat) else shapes)]
            file.write(_TEXT[suffix](flat, kinds.ravel().tolist(), notes, path.stem).encode())


def _in_numpy_types(array: NDArray[Any]) -> NDArray[Any]:
    """Every bfloat16 is a float32, and smaller floats are held as their bits."""
    if array.dtype in SMALL_FLOATS:
        return array.view(np.uint8)
    return array.astype(F32) if array.dtype.name == "bfloat16" else array


def _is_float(array: NDArray[Any]) -> bool:
    return array.dtype in FLOATS or array.dtype in SMALL_FLOATS


def _are_rows(columns: Columns) -> bool:
    """Whether each result has its own inputs. In a layer, it has not."""
    return len({array.size for array in columns.values()}) == 1


def _hex(array: NDArray[Any]) -> list[str]:
    return [f"{bits:0{2 * array.itemsize}x}" for bits in array.view(f"u{array.itemsize}").tolist()]


def _csv(columns: Columns, kinds: list[str], notes: list[str], stem: str) -> str:
    text = io.StringIO()
    if not _are_rows(columns):
        rows = (
            (name, index, value, kinds[index] if name == "expected" else "")
            for name, array in columns.items()
            for index, value in enumerate(array.tolist())
        )
        csv.writer(text).writerows([("array", "index", "value", "kind"), *rows])
        return text.getvalue()
    table = {name: list(map(str, array)) for name, array in columns.items()}
    table |= {
        f"{name}_bits": [f"0x{h}" for h in _hex(a)] for name, a in columns.items() if _is_float(a)
    }
    csv.writer(text).writerows([[*table, "kind"], *zip(*table.values(), kinds, strict=True)])
    return text.getvalue()


def _c_header(columns: Columns, kinds: list[str], notes: list[str], stem: str) -> str:
    """Names start with the file's, so that several headers can be included together."""
    prefix = re.sub(r"^(?![A-Za-z])", "vectors_", re.sub(r"[^A-Za-z0-9]+", "_", stem))
    lines = [f"/* {note} */" for note in notes]
    lines += [
        "#pragma once",
        "#include <stdint.h>",
        "",
        f"#define {prefix.upper()}_COUNT {len(kinds)}",
    ]
    for name, array in columns.items():
        if _is_float(array):
            declaration, items = (
                f"uint{8 * array.itemsize}_t {prefix}_{name}_bits",
                [f"0x{h}u" for h in _hex(array)],
            )
        else:
            declaration, items = (
                f"{array.dtype}_t {prefix}_{name}",
                list(map(_c_integer, array.tolist())),
            )
        rows = (f"    {', '.join(items[start : start + 8])}," for start in range(0, len(items), 8))
        count = f"{prefix.upper()}_COUNT" if len(array) == len(kinds) else len(array)
        lines += ["", f"static const {declaration}[{count}] = {{", *rows, "};"]
    return "\n".join([*lines, ""])


def _c_integer(number: int) -> str:
    return "INT64_MIN" if number == -(2**63) else f"{number}{'u' * (number >= 2**63)}"


def _readmemh(columns: Columns, kinds: list[str], notes: list[str], stem: str) -> str:
    """A word for each vector, with the first input in its highest bits; or one for each item."""
    if not _are_rows(columns):
        lines, start = [f"// {note}" for note in notes], 0
        for name, array in columns.items():
            lines += [f"@{start:x} // {name}[{8 * array.itemsize - 1}:0]", *_hex(array)]
            start += len(array)
        return "\n".join([*lines, ""])
    fields = ", ".join(f"{name}[{8 * array.itemsize - 1}:0]" for name, array in columns.items())
    lines = [f"// {note}" for note in (*notes, f"{len(kinds)} words of {{{fields}}}")]
    words = ("_".join(word) for word in zip(*map(_hex, columns.values()), strict=True))
    return "\n".join(
        [*lines, *(f"{word} // {kind}" for word, kind in zip(words, kinds, strict=True)), ""]
    )


_TEXT = {".csv": _csv, ".h": _c_header, ".mem": _readmemh, ".hex": _readmemh}
