"""Checks each quantized node by itself, on the inputs that it had in the real runtime."""

from collections.abc import Mapping

from samebits.analysis.audit.report import Finding, Uncovered
from samebits.analysis.models.gaps import Gap
from samebits.formula.types import Array
from samebits.models.graph import Graph, Node, RefusalError
from samebits.models.plan import Planner

_MOST_WEIGHTS = 1 << 28  # elements that are quantized or dequantized from constants


class NodeChecks:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.found = graph, dict[Node, Finding]()
        self.reasons = {node: node.refusal for node in graph.nodes if not node.lower}
        self.nodes: list[Node] = []
        self.of_constants: list[str] = []
        weights = 0
        for node in graph.nodes:
            if node.lower and any(port.coding for port in node.inputs + node.outputs):
                if all(name in graph.constants for name in node.reads):
                    weights += max(graph.constants[name].size for name in node.reads)
                    if weights > _MOST_WEIGHTS:
                        self.reasons[node] = f"past the limit of {_MOST_WEIGHTS:,} weights"
                        continue
                    self.of_constants += node.writes
                self.nodes.append(node)

    def watched(self, setting: str) -> list[str]:
        """XNNPACK unpacks constants with a builtin kernel, but into memory of its own."""
        graph = self.graph
        names = {name for node in self.nodes for name in (*node.reads, *node.writes)}
        if setting == "litert-xnnpack":
            names -= {name for name in names if self._is_unpacked(name)}
        return [name for name in graph.computed if name in names]

    def _is_unpacked(self, name: str) -> bool:
        node = self.graph.nodes[self.graph.makers[name]] if name in self.graph.makers else None
        return bool(node and node.kind == "DEQUANTIZE" and node.reads[0] in self.graph.constants)

    def unpacked(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        return {name: own for name, own in tensors.items() if self._is_unpacked(name)}

    def include(self, tensors: Mapping[str, Array], dialect: str, against: str | None) -> None:
        for node in self.nodes:
            if node in self.reasons or not set(node.writes).isdisjoint(self.graph.hidden):
                continue  # What the runtime never holds is checked with the node that reads it.
            wrong = self._differing(node, tensors, dialect)
            if isinstance(wrong, str):
                self.reasons[node] = wrong
                continue
            other = self._differing(node, tensors, against) if against else None
            before = self.found.get(node, Finding(node.name, node.kind, 0, 0, 0, None))
            self.found[node] = before._replace(
                elements=before.elements + sum(tensors[name].size for name in node.writes),
                not_reproduced=before.not_reproduced + wrong,
                would_change=(before.would_change or 0) + other if isinstance(other, int) else None,
                why_not=other if isinstance(other, str) else None,
                note=node.note,
            )

    def _differing(self, node: Node, tensors: Mapping[str, Array], dialect: str) -> int | str:
        """How many elements, or why the dialect cannot run the node."""
        if not all(name in tensors for name in node.writes):
            return "the runtime cannot show its result"
        planner = Planner(self.graph, dialect, tensors)
        planner.shifts = planner.is_own  # as the runtime does by default
        try:
            ours = planner.redo(node)
        except RefusalError as error:
            return next(iter(error.reasons.values()))
        theirs = (tensors[name] for name in node.writes)
        return sum(
            Gap.of(a, b.astype(a.dtype)).differing for a, b in zip(ours, theirs, strict=True)
        )

    @property
    def findings(self) -> list[Finding]:
        return [own for node, own in self.found.items() if node not in self.reasons]

    def uncovered(self, *, ran_whole: bool) -> list[Uncovered]:
        """A run of the whole model covers the nodes that are not quantized."""
        others = () if ran_whole else set(self.graph.nodes) - set(self.nodes)
        reasons = dict.fromkeys(others, "it is not quantized") | self.reasons
        return [
            *(Uncovered(n.name, n.kind, reasons[n]) for n in self.graph.nodes if n in reasons),
            *(Uncovered(n.name, n.kind, "inside a subgraph") for n in self.graph.nested),
        ]
