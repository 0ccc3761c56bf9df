"""What an audit found, and what it could not check."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samebits.analysis.models.compare import MADE_UP
from samebits.analysis.models.gaps import Gaps
from samebits.analysis.report import Report, Table, listed, plain

_SHOWN = 25


class Finding(NamedTuple):
    """A node, run on the inputs that it had in the real runtime."""

    name: str
    kind: str
    elements: int
    not_reproduced: int
    would_change: int | None
    why_not: str | None  # if the other dialect cannot run the node
    note: str = ""  # what the runtime is expected to do instead


class Uncovered(NamedTuple):
    name: str
    kind: str
    reason: str


@dataclass
class Outcome:
    """The results of a whole run, beside those of the real runtime."""

    outputs: Gaps = field(default_factory=Gaps)
    tensors: Gaps = field(default_factory=Gaps)  # those that were watched
    first_node: str | None = None  # at which those part
    why_not: str | None = None  # if there was no such run

    def in_words(self) -> str:
        """Outputs often agree on made-up inputs only because they are flat, so the rest is told."""
        text = f"{self.outputs.in_words()}."
        if self.first_node:
            text += (
                f" With the inner tensors, {self.tensors.differing:,} of {self.tensors.elements:,} "
                f"elements differ. They first part at {self.first_node}."
            )
        return text


@dataclass(frozen=True, repr=False)
class Audit(Report):
    real: str  # the runtime and its setting
    runtime: str  # its dialect
    against: str | None
    settings: dict[str, Outcome]  # its other settings
    dialects: dict[str, Outcome]  # those two, in samebits
    nodes: list[Finding]
    uncovered: list[Uncovered]
    disturbed: bool  # whether watching the tensors changed the outputs
    generated: bool

    def parts(self) -> list[str | Table]:
        parts: list[str | Table] = [*self._unable(), *self._outputs(), *self._not_covered(), ""]
        parts.append(self._summary())
        notable = self.nodes
        if len(notable) > _SHOWN:
            notable = [node for node in notable if node.not_reproduced or node.would_change]
            notable = sorted(notable, key=lambda n: (-n.not_reproduced, -(n.would_change or 0)))
            parts += ["The table has those that differ most. The JSON form has all."] * bool(
                notable
            )
        header = ("node", "operator", "elements", "reproduced", "would change")
        count = len(header) - (self.against is None)
        rows = [_row(node)[:count] for node in notable[:_SHOWN]]
        parts += [Table(header[:count], rows)] * bool(rows)
        notes = Counter(node.note for node in self.nodes if node.note)
        mark = " marked *" * any(node.note for node in notable[:_SHOWN])
        parts += (f"{_nodes(count)}{mark}: {note}." for note, count in notes.items())
        if self.disturbed:
            parts.append(
                "Watching the tensors changed the outputs, so the nodes may run otherwise."
            )
        return parts + [MADE_UP] * self.generated

    def _unable(self) -> list[str]:
        if not (reasons := [node.why_not.rstrip(".") for node in self.nodes if node.why_not]):
            return []
        return [
            f"{self.against} cannot run {len(reasons)} of the {_nodes(len(self.nodes))} that were "
            f"checked, so what they would change is not known: "
            f"{listed(list(dict.fromkeys(reasons))[:5])}."
        ]

    def _outputs(self) -> list[str]:
        ours = {f"samebits in {name}": own for name, own in self.dialects.items()}
        return [
            f"{name} did not run the whole model: {own.why_not.rstrip('.')}."
            if own.why_not
            else f"{name} against {self.real}: {own.in_words()}"
            for name, own in (self.settings | ours).items()
        ]

    def _not_covered(self) -> list[str]:
        lines = []
        for reason in dict.fromkeys(node.reason for node in self.uncovered):
            kinds = Counter(node.kind for node in self.uncovered if node.reason == reason)
            counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
            lines.append(f"Not covered ({reason.rstrip('.')}): {counts}.")
        if lines and any(own.first_node for own in self.settings.values()):
            lines.append("Not every tensor was watched, so the settings may part sooner.")
        return lines

    def _summary(self) -> str:
        nodes, left = self.nodes, len(self.uncovered)
        if not nodes:
            return "No node could be checked by itself."
        exact = sum(not node.not_reproduced for node in nodes)
        text = f"{self.runtime} reproduces {exact} of {_nodes(len(nodes))} exactly"
        text += f", and {left} more {'was' if left == 1 else 'were'} not checked." if left else "."
        if ran := [node for node in nodes if node.would_change is not None]:
            changed = [node.would_change for node in ran if node.would_change]
            text += (
                f" Under {self.against}, each on the same inputs, {sum(changed):,} of "
                f"{sum(node.elements for node in ran):,} elements would change, in {len(changed)} "
                f"of the {_nodes(len(ran))} that it ran."
            )
        return text

    def to_dict(self) -> dict[str, Any]:
        facts = {key: getattr(self, key) for key in ("real", "runtime", "against")}
        for key in ("settings", "dialects"):
            facts[key] = {name: vars(own) for name, own in getattr(self, key).items()}
        nodes = [node._asdict() | {"reproduced": not node.not_reproduced} for node in self.nodes]
        limits = {"disturbed": self.disturbed, "generated": self.generated}
        return dict(plain(facts | {"not_covered": self.uncovered, "nodes": nodes} | limits))


def _nodes(count: int) -> str:
    return f"{count} node" + "s" * (count != 1)


def _row(node: Finding) -> tuple[str, ...]:
    verdict = f"no: {node.not_reproduced:,} differ" if node.not_reproduced else "yes"
    change = node.why_not or f"{node.would_change or 0:,}"
    name = node.name if len(node.name) <= 48 else f"{node.name[:22]}...{node.name[-23:]}"
    return name, node.kind, f"{node.elements:,}", verdict + " *" * bool(node.note), change
