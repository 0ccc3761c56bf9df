"""Shows a report in a terminal or a notebook. Whatever it contains stays text."""

import html
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console, Group
from rich.table import Table as RichTable
from rich.text import Text

from samebits.analysis.grids import parameters
from samebits.dialects.registry import runtime_of
from samebits.params import Params

_MOST_NAMED = 8


class Table(NamedTuple):
    header: Sequence[str | list[str]]  # as in a cell, a list is several lines
    rows: Sequence[Sequence[object]]


class Report:
    def parts(self) -> list[str | Table]:
        """Paragraphs and tables."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. Infinities and NaN, which JSON lacks, are strings."""
        raise NotImplementedError

    def __rich__(self) -> Group:
        return Group(*map(_in_terminal, self.parts()))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return "".join(map(_in_notebook, self.parts()))


def printable(item: object) -> str:
    """Control characters are spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(item))


def _lines(cell: object) -> list[str]:
    return [printable(line) for line in (cell if isinstance(cell, list) else [cell])]


def _in_terminal(part: str | Table) -> Text | RichTable:
    if isinstance(part, str):
        return Text(printable(part))
    table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in part.header:
        table.add_column(Text("\n".join(_lines(title))), overflow="fold")
    for row in part.rows:
        table.add_row(*(Text("\n".join(_lines(cell))) for cell in row))
    return table


def _in_notebook(part: str | Table) -> str:
    def element(tag: str, cell: object) -> str:
        return (
            f'<{tag} style="text-align: left">{"<br>".join(map(html.escape, _lines(cell)))}</{tag}>'
        )

    if isinstance(part, str):
        return element("p", part)
    rows = [[element("th", title) for title in part.header]]
    rows += [[element("td", cell) for cell in row] for row in part.rows]
    return f"<table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in rows)}</table>"


def plain(item: Any) -> Any:
    """Nested tuples, mappings, grids and NumPy values as what JSON can hold."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Params):
        grouping = {"axis": item.axis, "block_size": item.block_size}
        item = parameters(item) | {"dtype": str(item.dtype)} | grouping
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, np.ndarray | np.generic):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return [plain(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def number(value: Any) -> str:
    """The shortest decimal that stands for the value in its own type."""
    return str(np.asarray(value)[()])


def by_runtime(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(runtime_of(name.rstrip("*")), []).append(name)
    return groups


def skips(reasons: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each reason why some dialects could not run."""
    for given in dict.fromkeys(reasons.values()):
        names = [name for name, own in reasons.items() if own == given]
        reason = given.replace("it has no", "they have no") if names[1:] else given
        if len(names) > _MOST_NAMED:
            names = [f"{len(names)} dialects of {listed([*by_runtime(names)])}"]
        yield f"Skipped {listed(names)}: {reason.rstrip('.')}."


def listed(names: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


class Ranking(Report):
    """A report on how many observed values each dialect fails to give."""

    differing: dict[str, int]

    @property
    def matches(self) -> list[str]:
        return [name for name, count in self.differing.items() if not count]

    @property
    def nearest(self) -> list[str]:
        least = min(self.differing.values())
        return [name for name, count in self.differing.items() if count == least]
