"""Numbers dumped as text. What could be read in two ways is refused."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.formats import Int

MOST_BYTES = 1 << 28
_FEW_LINES, _FEW_CELLS, _LONGEST_CELL = 500, 64, 1100  # A float64 in full has 1,077 characters.
_DECIMAL, _HEX = r"(\d++[.,]?\d*|[.,]\d+)(e[-+]?\d{1,9})?f?", r"0x([\da-f]+|[\da-f.]+p[-+]?\d+)"
_NUMBER = re.compile(rf"(?ai)[-+]?({_DECIMAL}|{_HEX}|inf(inity)?|nan)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Such as 0.5V, N/A, #VALUE!, "about 0.5" or nothing. Taking it for a title would lose a value.
_DAMAGED = re.compile(r"(?i)([^\w\s]*\d\S*|n/?a|null|none|[-?]+|#\S+[!?a])(\t|$)|\D*\d+\.\d+$|\s*$")
# Blank lines, comments and Excel's note of its separator. "#VALUE!" is no comment, but a cell.
_NO_DATA = re.compile(r"[\s,;\x1a]*+$|\s*+(#(?![,;\t]|[A-Z/0]+[!?]|N/A)|//|```)|sep=.$")
_AS_ASCII = {0x2212: "-"} | {0xFEE0 + c: chr(c) for c in range(33, 127)}  # minus, full-width forms
_INDEX_TITLES = ("", "i", "n", "#", "id", "idx", "index", "row", "unnamed: 0")


def read_text(path: Path, column: str | None = None, codes: Int | None = None) -> NDArray[Any]:
    """A matrix or a vector: of `codes` if those are given, and otherwise of float32."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError("it is past the limit of 256 MiB for text. Save it as .npy.")
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors="replace") as file:
        lines = ((n, line) for n, line in enumerate(file, 1) if not _NO_DATA.match(line))
        head = list(islice(lines, _FEW_LINES))
        last = [re.sub(r'"[^"]*"?', "", line[:4096]).strip() for _, line in reversed(head[-2:])]
        separator = next((mark for line in last for mark in ";\t|," if mark in line), " ")
        rows = [list(islice(_cells(line, separator), _FEW_CELLS)) for _, line in head]
        start = _first_data_row(rows, [n for n, _ in head], column)
        titles, rows = rows[start - 1] if start else [], rows[start:]
        if column:
            kept = _chosen_column(head[start - 1][1] if start else "", separator, column)
        else:
            kept = _value_columns(titles, rows, sum(1 for _ in _cells(head[start][1], separator)))
        if codes is None and separator == "," and not column:
            _refuse_halves([row[kept.find(1) :] for row in rows])
        values = _values(chain(head[start:], lines), separator, kept, codes, titled=start > 0)
        flat = np.loadtxt(values, codes.storage if codes else np.float32, ndmin=1)
    width = sum(kept)
    return flat.reshape(-1, width) if 1 < width < flat.size and flat.size % width == 0 else flat


def _cells(line: str, separator: str) -> Iterable[str]:
    end = len(line.rstrip(separator + " \t\n"))
    if end < 1 << 14 and '"' not in line and line.isascii():
        return line.split() if separator == " " else map(str.strip, line[:end].split(separator))
    # One at a time, as a list of a huge line's cells takes twenty times its size.
    cell = re.compile(rf'(?:^|[{separator}]) *+((?:"[^"]*")*+[^{separator}]*)')
    return (m[1].strip().strip('" ').translate(_AS_ASCII) for m in cell.finditer(line, 0, end))


def _first_data_row(rows: list[list[str]], numbers: list[int], column: str | None) -> int:
    """A title may have a number in it, but it starts with a word and has another width."""
    numeric = [index for index, row in enumerate(rows) if any(map(_NUMBER.fullmatch, row))]
    if not numeric:
        raise ValueError(f"it holds no numbers in its first {_FEW_LINES} lines.")
    for start in numeric:
        first = rows[start]
        starts_with_numbers = all(_NUMBER.fullmatch(cell or "0") for cell in first[:2])
        if starts_with_numbers or len(first) == len(rows[numeric[-1]]):
            break
    titles, rest = rows[start - 1] if start else [], rows[start + 1 :]
    if titles and _DAMAGED.match("\t".join(titles)[:200]):
        what = repr(" ".join(titles)[:80]) if any(titles) else "an empty cell"
        raise ValueError(f"line {numbers[start - 1]}: {what} is neither a number nor a title.")
    # pandas numbers unnamed columns. Only a ramp or a column of integers starts so by itself.
    counting = [str(number) for number in range(len(first))]
    is_numbered = rest and first == counting and len(titles) < len(first)
    has_index = rest and first[0].lower() in _INDEX_TITLES and first[1:] == counting[:-1]
    if has_index or (is_numbered and column):
        return start + 1
    has_integers = any(re.match(r"[-+]?(\d+$|0x)", row[0]) for row in rest)
    if is_numbered and not (has_integers and (len(first) == 1 or _count(rest[0]) >= len(first))):
        raise ValueError(
            f"line {numbers[start]} may be values or column numbers. Delete it, or write 0.0 for 0."
        )
    return start


def _count(cells: Sequence[str]) -> float:
    """Where the cells count up from, or -1."""
    numbers = [float(c) if re.fullmatch(r"\d++\.?\d*(e\+\d+)?", c) else -1 for c in cells]
    return numbers[0] if all(n == numbers[0] + i for i, n in enumerate(numbers)) else -1


def _chosen_column(header: str, separator: str, column: str) -> bytes:
    for fold in (str, str.casefold):
        kept = bytes(fold(title) == fold(column) for title in _cells(header, separator))
        if sum(kept) == 1:
            return kept
    titles = [title[:40] for title in islice(_cells(header, separator), 20)]
    raise ValueError(f"it has no single column {column!r}. Its columns are {titles}.")


def _value_columns(titles: list[str], rows: list[list[str]], width: int) -> bytes:
    """1 for each column of values, and 0 for an empty margin and for row numbers."""
    columns = list(zip_longest(*rows, fillvalue=""))[:width]
    margin = next((index for index, cells in enumerate(columns) if any(cells)), 0)
    kept = bytes(margin) + b"\1" * (width - margin)
    for index, (title, cells) in enumerate(zip(titles, columns, strict=False)):
        if len(titles) > 1 and title.lower() in _INDEX_TITLES and _count(cells) in (0, 1):
            return kept[:index] + b"\0" + (kept[index + 1 :] if sum(kept) > 1 else b"\1")
    is_unnamed = len(titles) > margin and titles[margin] in ("", "Unnamed: 0", "index")
    if sum(kept) > 1 and (is_unnamed or (len(rows) > 3 and _count(columns[margin]) in (0, 1))):
        raise ValueError(
            "its first column may be values or row numbers. Delete it, title it 'index' if it "
            "counts the rows, or name a column as FILE:COLUMN."
        )
    return kept


def _refuse_halves(rows: list[list[str]]) -> None:
    lines = [",".join(row) for row in rows if len(row) > 1 or "." in "".join(row)]
    if lines and all(re.fullmatch(r"(?i)[-+]?\d+,\d+(e[-+]?\d+)?", line) for line in lines):
        raise ValueError(f"{lines[0][:40]!r} may be two values or a decimal comma. Use points.")


def _values(
    lines: Iterator[tuple[int, str]], separator: str, kept: bytes, codes: Int | None, titled: bool
) -> Iterator[str]:
    """The cells of the kept columns, as NumPy spells numbers."""
    spell = lru_cache(1 << 10)(partial(_as_decimal, codes))
    fewest, width = kept.rfind(1) + 1, len(kept)
    comma, marks_decimals, has_point = "", False, False
    for number, line in lines:
        for count, cell in enumerate(_cells(line, separator), 1):
            if count <= width and kept[count - 1]:
                if "," in cell:
                    comma = comma or f"line {number}: in {cell[:40]!r}"
                    marks_decimals = marks_decimals or not _THOUSANDS.fullmatch(cell)
                has_point = has_point or "." in cell
                try:
                    yield spell(cell)
                except (ValueError, OverflowError) as error:
                    raise ValueError(f"line {number}: {error}") from None
            elif cell and count <= width and not titled:
                raise ValueError(f"line {number}: column {count} is empty above this line.")
        # A dump of so many values to a line may end on a short one.
        if count > width or (count < fewest and (titled or next(lines, None))):
            hint = ", or it ends on an empty cell" if count < width else ""
            raise ValueError(f"line {number} has {count} values, not {width}{hint}.")
    if comma and (has_point or not marks_decimals):
        raise ValueError(f"{comma} the comma may mark decimals or thousands. Use a point, or none.")


def _as_decimal(codes: Int | None, cell: str) -> str:
    if len(cell) > _LONGEST_CELL:
        raise ValueError(f"a cell of {len(cell):,} characters is too long for a number.")
    if not _NUMBER.fullmatch(cell):
        what = repr(cell[:40]) if cell else "an empty cell"
        raise ValueError(f"{what} is not a number. To read one column, name it as FILE:COLUMN.")
    text = cell.lower().replace(",", ".")
    if "p" in text:
        text = repr(float.fromhex(text))
    elif "x" in text and not codes:
        raise ValueError(f"{cell} may be an integer or a float's bits. Write decimals, or C's %a.")
    elif "x" in text and codes:
        # Without a sign, it is the storage's bits.
        bits, span = int(text, 16), 1 << 8 * codes.storage.itemsize
        text = str(bits - span if codes.min < 0 and span // 2 <= bits < span else bits)
    if not codes:
        return text if text.endswith("inf") else text.removesuffix("f")
    # Unlike a float, a Decimal holds all 64 bits. "7f" may be hexadecimal, so it is no code.
    code = None if text[-1] in "fn" else Decimal(text)
    if code is None or not codes.min <= code <= codes.max or code != int(code):
        raise ValueError(f"{cell} is not a code of {codes}.")
    return str(int(code))
