"""Which dialect gave the results that a device gave for a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from samebits.analysis.arrays import as_numpy
from samebits.analysis.models.gaps import Gaps, first_difference
from samebits.analysis.models.running import (
    ModelOrPath,
    able,
    as_model,
    results,
    skips_in_short,
    stacked,
)
from samebits.analysis.report import Ranking, Table, listed, plain
from samebits.dialects.registry import find
from samebits.formula.types import Array
from samebits.models import feeds
from samebits.models.graph import Tensor
from samebits.models.model import Model
from samebits.params import Affine


@dataclass(frozen=True, repr=False)
class ModelIdentification(Ranking):
    size: int
    differing: dict[str, int]  # nearest first
    first_differing: dict[str, str]  # the first observed tensor that a dialect does not give
    separating: str | None  # a tensor on which some of the matches differ
    skipped: dict[str, str]
    caveat: str

    def parts(self) -> list[str | Table]:
        matches, scope = self.matches, f"all {self.size:,} observed values"
        if len(matches) == 1:
            lead = f"{matches[0]} gives {scope}, and no other dialect that was tried does."
        elif matches:
            lead = f"{len(matches)} dialects give {scope}: {listed(matches)}. " + (
                f"A dump of the tensor {self.separating!r} would narrow that down."
                if self.separating
                else "They agree on every tensor of these inputs. Others may tell them apart."
            )
        else:
            lead = (
                f"No dialect gives {scope}. Nearest, with {self.differing[self.nearest[0]]:,} "
                f"different: {listed(self.nearest)}. Check that the device had this model and "
                "these inputs, and that floats kept all their digits."
            )
        rows = [
            (name, f"{self.differing[name]:,}", own) for name, own in self.first_differing.items()
        ]
        table = Table(("dialect", "values that differ", "first in"), rows)
        return [
            lead,
            *[table] * bool(rows),
            *filter(None, [self.caveat]),
            *skips_in_short(self.skipped),
        ]

    def to_dict(self) -> dict[str, Any]:
        facts = {"elements": self.size, "matches": self.matches, "nearest": self.nearest}
        return dict(plain(facts | {key: own for key, own in vars(self).items() if key != "size"}))


def identify_model(
    model: ModelOrPath, inputs: feeds.Inputs, observed: ArrayLike | Mapping[str, ArrayLike]
) -> ModelIdentification:
    """`observed` is the model's output, or any of its tensors by name.

    The dialects of the model's own runtime, and users', are tried first, and then the others.
    """
    own, skipped = as_model(model), dict[str, str]()
    runs, seen = feeds.batches(own.graph, inputs), _named(own, observed)
    names, gaps = able("identify_model", own, None, runs[0], skipped), dict[str, Gaps]()
    grids = {name: tensor.params for name, tensor in own.outputs.items()}
    likely = [n for n in names if n.startswith(own.graph.runtime) or not find(n).verified]
    for dialect in [*likely, *(name for name in names if name not in likely)]:
        if dialect not in likely and not all(gaps[name].differing for name in likely):
            break  # Another runtime's arithmetic could only match by chance.
        every = (results(own, feed, dialect, all_tensors=True) for feed in runs)
        ours = stacked({name: run[name] for name in run if name in seen} for run in every)
        seen = {name: _like(seen[name], ours[name], name, grids.get(name)) for name in ours}
        gaps[dialect] = Gaps()
        gaps[dialect].include(ours, seen)
    names = sorted(gaps, key=lambda name: gaps[name].differing)
    matches = [name for name in names if not gaps[name].differing]
    partings = (
        first_difference(
            own.graph, *(results(own, feed, name, True) for name in (matches[0], other))
        )
        for other in matches[1:]
        for feed in runs
    )
    index = next((index for index in partings if index is not None), None)
    return ModelIdentification(
        size=sum(array.size for array in seen.values()),
        differing={name: gaps[name].differing for name in names},
        first_differing={
            name: next(tensor for tensor, gap in gaps[name].items() if gap.differing)
            for name in names[len(matches) :]
        },
        separating=None if index is None else own.graph.nodes[index].writes[0],
        skipped={
            n: why for n, why in skipped.items() if not matches or n.startswith(own.graph.runtime)
        },
        caveat="" if matches else own.caveat(names[0]),
    )


def _named(model: Model, observed: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, Array]:
    known, graph = {*model.graph.computed, *model.outputs}, model.graph
    given = dict(observed) if isinstance(observed, Mapping) else {"": observed}
    if len(given) == 1 and given.keys().isdisjoint(known):
        if len(model.outputs) > 1:
            raise ValueError(
                f"the model's outputs are {list(model.outputs)}, so name the observed."
            )
        given = dict(zip(model.outputs, given.values(), strict=True))
    unknown = given.keys() - known - graph.inputs.keys() - graph.constants.keys()
    if unknown or given.keys().isdisjoint(known):
        raise ValueError(f"the model computes no tensors named {sorted(unknown or given)[:8]}.")
    return {
        name: as_numpy(given[name], f"the observed {name!r}") for name in given if name in known
    }


def _like(array: Array, ours: Array, name: str, grid: Affine | None) -> Array:
    """A dump may be flat, or have a flat row for each sample."""
    label = f"the observed {name!r}"
    seen, wanted = ([n for n in own.shape if n != 1] for own in (array, ours))
    is_flat = len(seen) < 2 or (len(seen) == 2 and seen[0] == len(ours))
    if array.size != ours.size or not (is_flat or seen == wanted) or not array.size:
        raise ValueError(f"{label} has shape {array.shape}, but the model gives {ours.shape}.")
    return feeds.typed(array, Tensor(ours.dtype, None, grid), label).reshape(ours.shape)
