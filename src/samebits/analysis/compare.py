"""Which dialects agree on a tensor, and where and by how much the others differ."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.arrays import differs, place_of
from samebits.analysis.grids import Grid, parameters
from samebits.analysis.moving import ends, moves
from samebits.analysis.report import Report, Table, by_runtime, number, plain, skips
from samebits.analysis.scales import Peaks, Scales
from samebits.analysis.subject import Subject, dialect_names
from samebits.formats import Int
from samebits.formula import FLOATS
from samebits.formula.types import Array

BINS = 64
EXAMPLES = 5
_CHUNK = 1 << 20


class Example(NamedTuple):
    tensor: str | None
    at: tuple[int, ...]
    inputs: tuple[Any, ...]  # none in a layer, where `explain` takes `at`
    baseline: Any
    result: Any
    params: Grid  # the element's own, as `explain` takes it
    input_params: tuple[Grid, ...]
    peaks: Peaks | None = None  # if each dialect chose its own scale


@dataclass
class Difference:
    """How a dialect's results differ from the baseline's."""

    count: int = 0
    scales: int = 0  # where each dialect chooses its own; a tensor's scale counts too
    largest: float = 0
    examples: list[Example] = field(default_factory=list)
    along_range: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))
    by_tensor: dict[str, int] = field(default_factory=dict)
    # Dialects agree with each other if they differ from the baseline in the same way.
    fingerprint: tuple[int, int] = (0, 1)

    def note(self, evidence: bytes) -> None:
        crc, adler = self.fingerprint
        self.fingerprint = zlib.crc32(evidence, crc), zlib.adler32(evidence, adler)


class Comparison(Report):
    """Differences are counted against the first dialect, which is the `baseline`."""

    def __init__(self, op: str, dialects: Sequence[str]) -> None:
        self.op, self.size, self.tensors, self.scales = op, 0, 0, 0
        self.differences = {name: Difference() for name in dialects}
        self.skipped: dict[str, str] = {}
        self.moved: list[str] = []
        self.spans: set[tuple[float, float]] = set()  # what each tensor's `along_range` covers
        self.preface = self.postscript = ""
        self.shows_grids = True

    @property
    def baseline(self) -> str:
        return next(iter(self.differences))

    @property
    def groups(self) -> list[list[str]]:
        """The dialects that agree on every element, nearest to the baseline first."""
        groups: dict[Any, list[str]] = {}
        for name in sorted(self.differences, key=self._distance):
            key = self._distance(name), self.differences[name].fingerprint
            groups.setdefault(key, []).append(name)
        return list(groups.values())

    def _distance(self, name: str) -> tuple[int, int]:
        return self.differences[name].count, self.differences[name].scales

    def include(self, subject: Subject, tensor: str | None = None) -> None:
        baseline, first = None, subject
        for names, result in subject.outcomes(list(self.differences), self.skipped):
            if baseline is None:
                baseline, first = np.asarray(result, order="C"), subject.measured(names[0])
                if self.size and self.baseline not in names:
                    raise ValueError(f"{self.baseline} cannot run: {self.skipped[self.baseline]}")
            else:
                self._count(subject, tensor, names, baseline, result)
                if subject.measures:
                    self._count_scales(first, subject.measured(names[0]), names)
            del result
        for name in self.skipped:
            self.differences.pop(name, None)
        self.moved = [n for n in self.differences if n in self.moved or moves(subject.grid, n)]
        assert baseline is not None
        self.spans.add(_span(subject.grid, baseline))
        self.size += baseline.size
        self.tensors += 1
        if subject.measures:
            self.scales += Scales.of(first.grid).size

    def _count_scales(self, baseline: Subject, other: Subject, names: list[str]) -> None:
        own = Scales.of(other.grid)
        if count := own.distance(Scales.of(baseline.grid)):
            evidence = own.groups.tobytes() + repr((self.tensors, own.of_tensor)).encode()
            for difference in map(self.differences.__getitem__, names):
                difference.scales += count
                difference.note(evidence)

    def _count(
        self, subject: Subject, tensor: str | None, names: list[str], baseline: Array, result: Array
    ) -> None:
        expected, actual = baseline.reshape(-1), result.reshape(-1)
        low, high = _span(subject.grid, expected)
        for start in range(0, actual.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            where = np.flatnonzero(differs(expected[part], actual[part])) + start
            if not where.size:
                continue
            theirs, own = (
                np.nan_to_num(array[where].astype(np.float64)) for array in (expected, actual)
            )
            bins = ((theirs - low) * (BINS / (high - low))).clip(0, BINS - 1).astype(np.intp)
            counts, largest = np.bincount(bins, minlength=BINS), float(np.abs(own - theirs).max())
            evidence = (where + self.size).tobytes() + own.tobytes()
            wanted = EXAMPLES - min(len(self.differences[name].examples) for name in names)
            examples = [_example(subject, tensor, i, baseline, result) for i in where[:wanted]]
            for difference in map(self.differences.__getitem__, names):
                difference.count += where.size
                difference.largest = max(difference.largest, largest)
                difference.examples = (difference.examples + examples)[:EXAMPLES]
                difference.along_range += counts
                difference.note(evidence)
                if tensor is not None:
                    difference.by_tensor[tensor] = difference.by_tensor.get(tensor, 0) + where.size

    def parts(self) -> list[str | Table]:
        groups = self.groups
        scope = f"{self.size:,} elements" + (
            f" in {self.tensors} tensors" if self.tensors > 1 else ""
        )
        verdict = "they all agree" if len(groups) == 1 else f"they fall into {len(groups)} groups"
        parts: list[str | Table] = [
            f"{self.op} of {scope} in {len(self.differences)} dialects: {verdict}."
        ]
        header = ("dialects that agree", ["differ from", self.baseline], "at most", "for example")
        if self.scales:
            header = (*header[:2], "scales that do", header[3])
        parts.append(Table(header, [self._row(group) for group in groups]))
        if self.moved:
            parts.append("* Moved the grid, so its differences are not only rounding.")
        parts += skips(self.skipped)
        return [part for part in (self.preface, *parts, self.postscript) if part]

    def _row(self, group: list[str]) -> tuple[object, ...]:
        runtimes = by_runtime(name + "*" * (name in self.moved) for name in group)
        names, difference = list(map(", ".join, runtimes.values())), self.differences[group[0]]
        scales = _share(difference.scales, self.scales)
        if not difference.count:
            return names, "-", scales, "-"
        tensor, at, inputs, baseline, result, grid, _, peaks = difference.examples[0]
        given = {"peak": peaks.peak} if peaks else parameters(grid)
        source = ", ".join(map(number, inputs)) or list(at)
        example = [
            f"{source} gives {number(result)}, not {number(baseline)}",
            *[", ".join(f"{name} {number(own)}" for name, own in given.items())] * self.shows_grids,
            *[f"at {tensor}{list(at)}"] * bool(tensor),
        ]
        third = scales if self.scales else f"{difference.largest:g}"
        return names, _share(difference.count, self.size), third, example

    def to_dict(self) -> dict[str, Any]:
        groups = [
            {
                "dialects": group,
                "differing": own.count,
                "differing_scales": own.scales if self.scales else None,
                "largest_difference": own.largest,
                "examples": own.examples,
                "along_range": own.along_range,
                "by_tensor": own.by_tensor,
            }
            for group in self.groups
            for own in [self.differences[group[0]]]
        ]
        facts = {
            "op": self.op,
            "elements": self.size,
            "tensors": self.tensors,
            "baseline": self.baseline,
        }
        return dict(
            plain(facts | {"groups": groups, "moved_grid": self.moved, "skipped": self.skipped})
        )


def compare(
    x: Any, params: Any, dialects: Sequence[str] | None = None, op: str = "quantize", **options: Any
) -> Comparison:
    """Run `op` in each dialect, on one grid.

    A `Dynamic` of integers is measured once, as `pytorch` does. In a float format each dialect
    chooses its own scales, which are compared too.
    """
    subject = Subject.of("compare", x, params, op, **options)
    comparison = Comparison(subject.op.name, dialect_names("compare", dialects))
    comparison.include(subject)
    return comparison


def _share(count: int, whole: int) -> str:
    if not count:
        return "-"
    return f"{count:,}" + (f" ({count / whole:.1%})" if count / whole >= 0.001 else "")


def _example(
    subject: Subject, tensor: str | None, index: int, baseline: Array, result: Array
) -> Example:
    at = place_of(index, result.shape)
    if subject.op.binder:
        sources = subject.grids[: len(subject.op.coded)]
        return Example(tensor, at, (), baseline[at], result[at], subject.grid, sources)
    if subject.measures:
        value, peaks = subject.tensors[0][at], Peaks.of(subject, at)
        return Example(tensor, at, (value,), baseline[at], result[at], subject.grid, (), peaks)
    element = subject.element(at)
    inputs = tuple(source[0] for source in element.tensors)
    *input_params, params = element.grids
    return Example(tensor, at, inputs, baseline[at], result[at], params, tuple(input_params))


def _span(grid: Grid, results: Array) -> tuple[float, float]:
    if results.dtype not in FLOATS:
        return grid.dtype.min, grid.dtype.max + 1
    is_whole = isinstance(grid.dtype, Int)
    values = np.concatenate(ends(grid)) if is_whole else results[np.isfinite(results)]
    return float(values.min(initial=0)), float(values.max(initial=0)) or 1.0
