"""Numbers dumped as text. What could be read in two ways is refused."""

import csv
import json
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.formula import Int

MOST_BYTES = 1 << 28
_DECIMAL = re.compile(
    r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?f?|inf(inity)?|nan)", re.I | re.ASCII
)
_HEX_FLOAT = re.compile(r"[-+]?0x[\da-f.]+p[-+]?\d+", re.I | re.ASCII)
_HEX = re.compile(r"[-+]?0x[\da-f]+", re.I | re.ASCII)
_DAMAGED_VALUE = re.compile(r"[-+\[{(]*\.?\d\S*|n/?a|null|none|[-?]+|#\S+[!?a]", re.I)
# Blank lines, comments and Excel's note of its separator. "#VALUE!" is no comment, but a cell.
_NO_DATA = re.compile(r"[\s,;\x1a]*$|\s*(#(?![,;\t]|[A-Z/0]+[!?]|N/A)|//|```)|sep=.$")
_INDEX_TITLES = ("", "i", "n", "#", "id", "idx", "index", "row", "unnamed: 0")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path, column: str | None = None, codes: Int | None = None) -> NDArray[Any]:
    """A matrix or a vector: of `codes` if those are given, and otherwise of float32."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError("it is past the limit of 256 MiB for text. Save it as .npy.")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    delimiter, rows = _rows(unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    titles, rows = _without_header(rows)
    rows = _chosen_column(titles, rows, column) if column else _without_index(titles, rows)
    _check_commas(rows, delimiter, floats=codes is None)

    width = len(rows[0].cells)
    for row in rows[1:]:
        # A dump of so many values to a line may end on a short one.
        if len(row.cells) > width or (len(row.cells) < width and (titles or row is not rows[-1])):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, but line {rows[0].line} has {width}."
            )
    numbers = [_number(cell, row.line, codes) for row in rows for cell in row.cells]
    with np.errstate(over="ignore"):
        flat = np.array(numbers, np.float32 if codes is None else codes.storage)
    is_matrix = width > 1 and len(rows) > 1 and len(rows[-1].cells) == width
    return flat.reshape(-1, width) if is_matrix else flat


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (_DECIMAL, _HEX_FLOAT, _HEX))


def _rows(text: str) -> tuple[str, list[_Row]]:
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if not _NO_DATA.match(line)]
    last = re.sub(r'"[^"]*"', "", lines[-1][1] if lines else "").strip()
    body = "\n".join(re.sub(r'"[^"]*"', "", line).strip() for _, line in lines[-2:])
    delimiter = next((mark for mark in ";\t|," if mark in last), None) or next(
        (m for m in ";\t|," if m in body), " "
    )
    rows = []
    for number, line in lines:
        try:
            cells = [
                cell.strip()
                for cell in next(
                    csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True)
                )
            ]
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}.") from None
        while len(cells) > 1 and not cells[-1]:
            cells.pop()
        rows.append(_Row(number, cells))
    return delimiter, rows


def _without_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The last line of words above the numbers titles the columns."""
    numeric = [index for index, row in enumerate(rows) if any(map(_is_number, row.cells))]
    if not numeric:
        raise ValueError("it holds no numbers.")
    # A title may have a number in it, but it starts with a word and does not look like the data.
    last = rows[numeric[-1]].cells
    start = next(index for index in numeric if _may_be_data(rows[index].cells, last))
    titles, first, rest = rows[start - 1].cells if start else [], rows[start], rows[start + 1 :]
    if titles and (
        _DAMAGED_VALUE.fullmatch(titles[0]) or re.fullmatch(r"\D*\d\.\d+", " ".join(titles))
    ):
        raise ValueError(
            f"line {rows[start - 1].line}: {' '.join(titles)!r} is not a number, nor "
            "clearly a title."
        )
    counting = [str(number) for number in range(len(first.cells))]
    if rest and first.cells == ["", *counting[:-1]]:
        return first.cells, rest
    if (
        not titles
        and rest
        and first.cells == counting
        and all("." in cell for row in rest for cell in row.cells)
    ):
        raise ValueError(
            f"line {first.line} may be values or column numbers. Delete it, or write 0.0 for 0."
        )
    return titles, rows[start:]


def _may_be_data(cells: list[str], last: list[str]) -> bool:
    return (
        len(cells) == len(last)
        or not cells[0]
        or (_is_number(cells[0]) and (len(cells) < 2 or _is_number(cells[1])))
    )


def _chosen_column(titles: list[str], rows: list[_Row], column: str) -> list[_Row]:
    if titles.count(column) != 1:
        raise ValueError(f"it has no single column {column!r}. Its columns are {titles}.")
    index = titles.index(column)
    for row in rows:
        if len(row.cells) > len(titles):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, under {len(titles)} titles."
            )
    return [_Row(row.line, row.cells[index : index + 1] or [""]) for row in rows]


def _without_index(titles: list[str], rows: list[_Row]) -> list[_Row]:
    while not any(row.cells[0] for row in rows):
        titles, rows = titles[1:], [_Row(row.line, row.cells[1:]) for row in rows]
    width = len(rows[0].cells)
    for index, title in enumerate(titles):
        if title.lower() in _INDEX_TITLES and len(titles) > 1 and _counts_rows(rows, index):
            return [_Row(line, cells[:index] + cells[index + 1 :] or [""]) for line, cells in rows]
    if width > 1 and len(rows) > 3 and _counts_rows(rows, 0):
        raise ValueError(
            "its first column may be values or row numbers. Title it 'index', or name a "
            "column as FILE:COLUMN."
        )
    return rows


def _counts_rows(rows: list[_Row], column: int) -> bool:
    cells = ["".join(row.cells[column : column + 1]).removesuffix(".0") for row in rows]
    return any(cells == [str(n + start) for n in range(len(rows))] for start in (0, 1))


def _check_commas(rows: list[_Row], delimiter: str, *, floats: bool) -> None:
    cells = [cell for row in rows for cell in row.cells]
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        raise ValueError(
            f"in {with_comma[0]!r} the comma may mark decimals or thousands. Use a point, or none."
        )
    if with_comma and any("." in cell for cell in cells):
        raise ValueError(f"it has both decimal points and commas, as in {with_comma[0]!r}.")
    halves = all(
        re.fullmatch(r"[-+]?\d+(,\d+(e[-+]?\d+)?)?", ",".join(row.cells), re.I) for row in rows
    )
    if floats and delimiter == "," and halves and len(cells) > len(rows):
        example = ",".join(max(rows, key=lambda row: len(row.cells)).cells)
        raise ValueError(
            f"{example!r} may be two values or one with a decimal comma. Use decimal points."
        )


def _number(cell: str, line: int, codes: Int | None) -> float:
    if not _is_number(cell):
        advice = " To read one column, name it as FILE:COLUMN." if cell else ""
        raise ValueError(
            f"line {line}: {repr(cell) if cell else 'an empty cell'} is not a number.{advice}"
        )
    if _HEX.fullmatch(cell):
        if codes is None:
            raise ValueError(
                f"line {line}: {cell} may be an integer or a float's bits. Write decimals, "
                "or C's %a."
            )
        # Without a sign, it is the storage's bits.
        value: float = int(cell, 16)
        span = 1 << 8 * codes.storage.itemsize
        if codes.min < 0 and span // 2 <= value < span:
            value -= span
    elif _HEX_FLOAT.fullmatch(cell):
        value = float.fromhex(cell)
    else:
        value = (
            int(cell)
            if codes and cell.lstrip("+-").isdigit()
            else float(re.sub(r"(?<=[\d.])[fF]$", "", cell).replace(",", "."))
        )
    if codes and not (codes.min <= value <= codes.max and value == int(value)):
        raise ValueError(f"line {line}: {cell} is not a code of {codes}.")
    return value
