"""Which dialect gave some observed outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from samebits.analysis.aiming import aimed
from samebits.analysis.arrays import as_numpy, codes_of, differs, place_of
from samebits.analysis.fixes import Fix, fix, fix_with_scales
from samebits.analysis.grids import Grid, one_group
from samebits.analysis.probes import probes, separating
from samebits.analysis.report import Ranking, Table, listed, number, plain, skips
from samebits.analysis.scale_probes import measured_probes
from samebits.analysis.scales import Peaks, Scales
from samebits.analysis.subject import Subject, dialect_names
from samebits.formats import Float, format_of
from samebits.formula.types import Array, Shape
from samebits.operators.operator import Gives
from samebits.params import Dynamic

_LONGEST_DRAWN = 128


class Probe(NamedTuple):
    inputs: tuple[Any, ...]
    results: dict[str, Any]
    at: Shape | None = None  # in the result of a layer, whose inputs are whole tensors
    peaks: Peaks | None = None  # that the input needs beside it, if its scale is measured


@dataclass(frozen=True, repr=False)
class Identification(Ranking):
    op: str
    size: int
    differing: dict[str, int]  # nearest first
    skipped: dict[str, str]
    change: Fix | None = None  # if none matches
    probes: tuple[Probe, ...] = ()  # if several do
    probes_one_group: bool = False  # whether they are for the first of several grids

    def parts(self) -> list[str | Table]:
        matches, scope = self.matches, f"all {self.size:,} observed outputs"
        if len(matches) == 1:
            parts: list[str | Table] = [f"{matches[0]} gives {scope}, and no other dialect does."]
        elif matches:
            parts = [
                f"{len(matches)} dialects give {scope}: {listed(matches)}.",
                *self._separation(),
            ]
        else:
            count = self.differing[self.nearest[0]]
            parts = [
                f"No dialect gives {scope}. Nearest, with {count:,} different: "
                f"{listed(self.nearest)}."
            ]
            parts.append(
                f"{self.change.dialect} would match with one change ({self.change.kind}): "
                f"{self.change.description}."
                if self.change
                else "No single change of saturation, range of codes, tie rule, reciprocal, zero "
                "point, precision or measured scale makes one match. Check the grid, and that the "
                "inputs kept all their digits and their type."
            )
        counts = [count for count in dict.fromkeys(self.differing.values()) if count]
        rows = [
            (f"{count:,}", ", ".join(n for n, own in self.differing.items() if own == count))
            for count in counts
        ]
        parts += [Table(("outputs that differ", "dialects"), rows)] * bool(rows)
        return [*parts, *skips(self.skipped)]

    def _separation(self) -> list[str | Table]:
        if not self.probes:
            return ["No input was found that tells them apart on this grid."]
        rows = []
        for index, (inputs, results, at, peaks) in enumerate(self.probes):
            shown = {name: number(result) for name, result in results.items()}
            outcomes = [
                f"{value}: {', '.join(name for name in shown if shown[name] == value)}"
                for value in dict.fromkeys(shown.values())
            ]
            whole = [
                f"separating_inputs[{index}] in the JSON",
                f"at {list(at or ())} of the result",
            ]
            beside = peaks._asdict().items() if peaks else ()
            single = [", ".join(map(number, inputs))]
            single += (f"{name} {number(own)}" for name, own in beside if own is not None)
            rows.append((single if at is None else whole, outcomes))
        return [
            "These inputs would tell them apart"
            + " (per channel, in the first)" * self.probes_one_group
            + ":",
            Table(("input", "outputs"), rows),
        ]

    def to_dict(self) -> dict[str, Any]:
        facts = {
            "op": self.op,
            "elements": self.size,
            "matches": self.matches,
            "nearest": self.nearest,
        }
        details = {
            "change": self.change,
            "separating_inputs": self.probes,
            "differing": self.differing,
        }
        return dict(plain(facts | details | {"skipped": self.skipped}))


def identify(
    x: Any, observed: Any, params: Any, op: str = "quantize", **options: Any
) -> Identification:
    """Find the dialects that give `observed` for the input `x`.

    In a `Dynamic` float format each chooses its own scales. If `observed` is a `Quantized`, or a
    pair of codes and scales, those count among the outputs. With integers, each chooses its own
    only if none matches on the grid that `pytorch` measures.
    """
    subject, scales = Subject.of("identify", x, params, op, **options), None
    if subject.measures and isinstance(observed, tuple) and len(observed) == 2:
        observed, scales = observed
    report = _identified(subject, observed, scales)
    if isinstance(params, Dynamic) and not subject.measures and not report.matches:
        on_own_grids = _identified(replace(subject, grids=(cast(Grid, params),)), observed, None)
        return on_own_grids if on_own_grids.matches else report
    return report


def _identified(subject: Subject, observed: Any, given: object) -> Identification:
    expected, distances, scales, skipped = None, [], None, dict[str, str]()
    for names, result in subject.outcomes(dialect_names("identify", None), skipped):
        expected = _observed(subject, observed, result) if expected is None else expected
        count = differs(result, expected).sum()
        if given is not None:
            own = subject.measured(names[0]).grid
            scales = scales or Scales.observed(given, own)
            count += scales.distance(Scales.of(own))
        distances.append((int(count), names))
    assert expected is not None
    distances.sort(key=lambda pair: pair[0])
    differing = {name: count for count, names in distances for name in names}
    size = expected.size + (scales.size if scales else 0)
    report = Identification(subject.op.name, size, differing, skipped)
    if len(report.matches) > 1:
        is_grouped = any(grid.axis is not None for grid in subject.grids)
        one = is_grouped and not (subject.measures or subject.op.binder)
        return replace(report, probes=_probes(subject, report.matches), probes_one_group=one)
    if not report.matches:
        nearest = [names[0] for _, names in distances]
        if not subject.measures:
            return replace(report, change=fix(subject, nearest, expected))
        if isinstance(subject.grid.dtype, Float):
            return replace(report, change=fix_with_scales(subject, nearest, expected, scales))
    return report


def _observed(subject: Subject, observed: Any, like: Array) -> Array:
    """A flat dump is accepted for any shape of its size."""
    name = "identify: observed"
    if isinstance(observed, tuple) and hasattr(observed, "codes"):
        observed = observed.codes
    # Codes outside the grid's range are evidence that the range is wrong.
    holds_codes = subject.op.gives is Gives.CODES
    array = (
        codes_of(observed, format_of(like.dtype), name) if holds_codes else as_numpy(observed, name)
    )
    squeezed = [tuple(n for n in shape if n != 1) for shape in (array.shape, like.shape)]
    if array.size != like.size or (squeezed[0] != squeezed[1] and min(map(len, squeezed)) > 1):
        raise ValueError(f"{name} has shape {array.shape}, but the result has shape {like.shape}.")
    if not like.size:
        raise ValueError(f"{name} is empty, so every dialect would match.")
    return array.astype(like.dtype, copy=False).reshape(like.shape)


def _probes(subject: Subject, dialects: list[str]) -> tuple[Probe, ...]:
    if subject.op.binder:
        return tuple(_layer_probes(aimed(subject, dialects[0], dialects)[0], dialects))
    if subject.measures and isinstance(subject.grid.dtype, Float):
        return tuple(_scale_probes(measured_probes(subject, dialects[0])[0], dialects))
    if subject.measures:
        (x,), rng = subject.tensors, np.random.default_rng(0)
        drawn = rng.standard_normal(np.minimum(x.shape, _LONGEST_DRAWN)[-2:]).astype(x.dtype)
        drawn = drawn.reshape((1,) * (x.ndim - drawn.ndim) + drawn.shape)
        return tuple(_layer_probes(replace(subject, tensors=(drawn,)), dialects))
    subject = replace(subject, grids=tuple(map(one_group, subject.grids)))
    subject, _ = probes(subject, dialects[0], dialects)
    return tuple(
        Probe(tuple(tensor[index] for tensor in subject.tensors), results)
        for index, results in separating(subject, dialects).items()
    )


def _scale_probes(subject: Subject, dialects: list[str]) -> Iterator[Probe]:
    (x,) = subject.tensors
    for index, results in separating(subject, dialects).items():
        at = place_of(index, x.shape)
        yield Probe((x[at],), results, peaks=Peaks.of(subject, at))


def _layer_probes(subject: Subject, dialects: list[str]) -> Iterator[Probe]:
    """Beside weights, one sample of x is enough."""
    shape = subject.problem(dialects[0]).shape
    for index, results in separating(subject, dialects).items():
        at, inputs = place_of(index, shape), subject.tensors
        if subject.op.weights:
            at, inputs = (0, *at[1:]), (inputs[0][at[0] : at[0] + 1],)
        yield Probe(inputs, results, at)
