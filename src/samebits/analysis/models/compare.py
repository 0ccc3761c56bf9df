"""How a model's results differ between dialects, where they first part, and why."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits.analysis.models.gaps import Gaps, first_difference
from samebits.analysis.models.parting import Parting, parting
from samebits.analysis.models.running import ModelOrPath, able, as_model, results, skips_in_short
from samebits.analysis.report import Report, Table, listed, plain
from samebits.models import feeds
from samebits.models.model import Model

GENERATED_RUNS = 8  # fewer if the inputs are large
MADE_UP = "The inputs were random, with a fixed seed. Real ones may give other counts."


@dataclass
class ModelDifference:
    """How a dialect's results differ from the baseline's."""

    outputs: Gaps = field(default_factory=Gaps)
    tensors: Gaps = field(default_factory=Gaps)  # all of them, in the model's order
    first: Parting | None = None
    fingerprint: int = 0  # of every result


@dataclass(frozen=True, repr=False)
class ModelComparison(Report):
    """Differences are counted against the first dialect, which is the `baseline`."""

    model: Model
    differences: dict[str, ModelDifference]
    skipped: dict[str, str]
    generated: bool

    @property
    def baseline(self) -> str:
        return next(iter(self.differences))

    @property
    def groups(self) -> list[list[str]]:
        """Of dialects that agree on every tensor."""
        groups: dict[tuple[int, int], list[str]] = {}
        for name, own in self.differences.items():
            groups.setdefault((own.fingerprint, own.tensors.differing), []).append(name)
        return list(groups.values())

    def parts(self) -> list[str | Table]:
        (_, *same), *others = self.groups
        found = [(listed(names), self.differences[names[0]]) for names in others]
        parts: list[str | Table] = [
            f"{names} against {self.baseline}: {own.outputs.in_words()}"
            + ("." if own.outputs.differing else ", but inner tensors do.")
            for names, own in found
        ]
        if same:
            own = self.differences[same[0]]
            parts.append(
                f"{listed(same)} against {self.baseline}: {own.outputs.in_words()}, nor does "
                f"any of the {len(own.tensors):,} tensors, on these inputs."
            )
        elif not others:
            parts.append(f"Only {self.baseline} ran, so nothing was compared.")
        for names, own in found:
            parts += ["", f"{names}: {own.first}"]
        caveat = next(filter(None, map(self.model.caveat, self.differences)), "")
        ending = [*filter(None, [caveat, MADE_UP * self.generated]), *skips_in_short(self.skipped)]
        return parts + [""] * bool(ending) + ending

    def to_dict(self) -> dict[str, Any]:
        differences = {
            name: {"outputs": own.outputs, "first": own.first, "tensors": own.tensors}
            for name, own in list(self.differences.items())[1:]
        }
        facts = {"baseline": self.baseline, "groups": self.groups, "differences": differences}
        limits = {"notes": self.model.notes, "skipped": self.skipped, "generated": self.generated}
        return dict(plain(facts | limits))


def compare_model(
    model: ModelOrPath, dialects: Sequence[str] | None = None, inputs: feeds.Inputs | None = None
) -> ModelComparison:
    """Each dialect is set against the first. The default is all that can run the model.

    `inputs` may hold several samples along the first axis. The default is seeded ones.
    """
    own, skipped = as_model(model), dict[str, str]()
    runs = feeds.batches(own.graph, inputs, GENERATED_RUNS)
    first, *others = names = able("compare_model", own, dialects, runs[0], skipped)
    differences = {name: ModelDifference() for name in names}
    earliest: dict[str, int] = {}
    for feed in runs:
        baseline = results(own, feed, first, all_tensors=True)
        for name, difference in differences.items():
            tensors = results(own, feed, name, all_tensors=True) if name in others else baseline
            difference.tensors.include(baseline, tensors)
            for array in tensors.values():
                difference.fingerprint = zlib.crc32(array.tobytes(), difference.fingerprint)
            index = first_difference(own.graph, baseline, tensors)
            if index is not None and index < earliest.setdefault(name, index + 1):
                earliest[name] = index
                difference.first = parting(own.graph, index, feed | baseline, tensors, first, name)
    for difference in differences.values():
        difference.outputs = difference.tensors.only(own.outputs)
    return ModelComparison(own, differences, skipped, inputs is None)
