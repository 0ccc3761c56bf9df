"""Why two dialects give different results for one node of a model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from samebits.analysis.arrays import differs, place_of
from samebits.analysis.explain import reason
from samebits.analysis.models.gaps import Gap
from samebits.analysis.report import number
from samebits.analysis.subject import Subject
from samebits.formula.types import U8, Array
from samebits.models.graph import Graph, Node
from samebits.models.plan import Planner, Step

_MOVES_THAT_PART = {
    "SPACE_TO_BATCH_ND": "tflite-micro pads it with the code 0, and not with the zero point."
}


class Parting(NamedTuple):
    """The first node at which a dialect's results are not the baseline's, in one run."""

    number: int
    node: str
    kind: str
    elements: int
    differing: int
    at: tuple[int, ...]  # the first of them
    results: dict[str, Any]  # there
    reason: str

    def __str__(self) -> str:
        values = " and ".join(f"{number(own)} in {name}" for name, own in self.results.items())
        return (
            f"the first node that parts is node {self.number}, {self.kind} {self.node!r}, in "
            f"{self.differing:,} of {self.elements:,} elements. "
            f"At {list(self.at)} it gives {values}. {self.reason}"
        )


def parting(
    graph: Graph, index: int, mine: Mapping[str, Array], theirs: Mapping[str, Array], *dialects: str
) -> Parting:
    """`mine` has the model's inputs too."""
    node = graph.nodes[index]
    name = next(
        own for own in node.writes if own in theirs and Gap.of(mine[own], theirs[own]).differing
    )
    wrong = differs(mine[name], theirs[name])
    at = place_of(wrong.argmax(), wrong.shape)
    results = dict(zip(dialects, (mine[name][at], theirs[name][at]), strict=True))
    why = _MOVES_THAT_PART.get(node.kind) or _reason(
        *(_steps(graph, node, mine, dialect) for dialect in dialects)
    )
    return Parting(
        index, node.name, node.short_kind, wrong.size, int(wrong.sum()), at, results, why
    )


def _steps(graph: Graph, node: Node, tensors: Mapping[str, Array], dialect: str) -> list[Step]:
    """The node's own arithmetic, run again on the inputs that both dialects had."""
    planner = Planner(graph, dialect, tensors)
    planner.redo(node)
    return [step for step in planner.folded if step.node is node and step.request.forms]


def _reason(mine: list[Step], theirs: list[Step]) -> str:
    whole = ([step for step in steps if step.out is None] for steps in (mine, theirs))
    for a, b in zip(*whole, strict=False):
        if a.request.operator is not b.request.operator:
            break
        if not (wrong := differs(_result(a), _result(b))).any():
            continue
        at = place_of(wrong.argmax(), wrong.shape)
        first, other = _dialect_at(a, at, mine), _dialect_at(b, at, theirs)
        # The two may have the codes in other types, or another clamp.
        for step in (b, a):
            with suppress(TypeError, ValueError):
                if found := reason(
                    Subject.of_request(step.request, step.operands), at, first, other
                ):
                    return found
        if _clamp(a) != _clamp(b):
            return "They round the limit of its fused activation to different codes."
        break
    return "The two do not take it as the same operator on the same types."


def _result(step: Step) -> Array:
    """One dialect may have as uint8 what the other has as int8."""
    y = cast(Array, step.results[0])
    return (y ^ 128).view(np.int8) if y.dtype == U8 else y


def _clamp(step: Step) -> list[Any]:
    count = len(step.request.operator.tensors) + 2 * len(step.request.forms)
    return [end - 128 * (step.results[0].dtype == U8) for end in cast(Any, step.operands[count:])]


def _dialect_at(step: Step, at: tuple[int, ...], steps: list[Step]) -> str:
    """That of a scalar tail, if a later step wrote the element again."""
    element = cast(Array, step.results[0])[(*at, None)]
    writers = [own for own in steps if np.shares_memory(element, cast(Array, own.results[0]))]
    return writers[-1].request.dialect
