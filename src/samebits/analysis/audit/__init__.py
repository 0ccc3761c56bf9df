"""Runs a quantized model in its real runtime, and checks each node against two dialects."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samebits import functions
from samebits.analysis.audit.nodes import Node, Uncovered
from samebits.analysis.report import Report, Table, plain
from samebits.analysis.subject import differs
from samebits.dialects.registry import find
from samebits.formula.types import Array

_LITERT_DEFAULT = "litert-xnnpack"
_LONGEST_TAIL = 15
_SHOWN = 25


class Finding(NamedTuple):
    name: str
    kind: str
    elements: int
    not_reproduced: int
    only_in_scalar_tail: bool
    would_change: int | None
    why_not: str | None  # if the other dialect cannot run the node


@dataclass(frozen=True, repr=False)
class Audit(Report):
    runtime: str
    against: str
    nodes: list[Finding]
    uncovered: list[Uncovered]

    def parts(self) -> list[str | Table]:
        nodes = self.nodes
        exact = sum(not node.not_reproduced for node in nodes)
        changed = [node for node in nodes if node.would_change]
        moved = sum(node.would_change or 0 for node in changed)
        elements = sum(node.elements for node in nodes)
        parts: list[str | Table] = [
            f"{self.runtime} reproduces {exact} of {len(nodes)} nodes exactly. "
            f"Under {self.against}, {moved:,} of {elements:,} elements would change, "
            f"in {len(changed)} nodes."
        ]
        notable = nodes
        if len(nodes) > _SHOWN:
            notable = [node for node in nodes if node.not_reproduced or node.would_change]
            notable = sorted(notable, key=lambda n: (-n.not_reproduced, -(n.would_change or 0)))[
                :_SHOWN
            ]
            parts.append("Only the nodes that differ most are shown. The JSON form has them all.")
        if notable:
            parts.append(
                Table(
                    ("node", "operator", "elements", "reproduced", "would change"),
                    list(map(_row, notable)),
                )
            )
        for reason in dict.fromkeys(node.reason for node in self.uncovered):
            kinds = Counter(node.kind for node in self.uncovered if node.reason == reason)
            counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
            parts.append(f"Not covered ({reason}): {counts}.")
        return parts

    def to_dict(self) -> dict[str, Any]:
        nodes = [node._asdict() | {"reproduced": not node.not_reproduced} for node in self.nodes]
        facts = {"runtime": self.runtime, "against": self.against}
        return dict(plain(facts | {"nodes": nodes, "not_covered": self.uncovered}))


def audit(
    model: str | Path,
    against: str,
    inputs: Mapping[str, Any] | None = None,
    runtime: str | None = None,
) -> Audit:
    """`model` is a .onnx or .tflite file. Without `inputs`, seeded ones are generated.

    For a .tflite file, `runtime` picks LiteRT's kernels by their dialect's name.
    """
    path, against = Path(model), find(against).name
    if path.suffix.lower() not in (".onnx", ".tflite"):
        raise ValueError(f"{path}: the model must be a .onnx or .tflite file.")
    path.stat()
    try:
        dialect, watched = _watch(path, inputs, runtime)
    except ImportError as error:
        raise ValueError(
            f"Auditing {path.name} needs {error.name}. Install samebits with its 'audit' extra."
        ) from None
    except Exception as error:  # Each runtime and parser has error classes of its own.
        raise ValueError(f"{path} cannot be run: {' '.join(str(error).split())}") from error
    items = [
        _finding(node, dialect, against) if isinstance(node, Node) else node for node in watched
    ]
    findings = [item for item in items if isinstance(item, Finding)]
    return Audit(
        dialect, against, findings, [item for item in items if isinstance(item, Uncovered)]
    )


def _watch(
    path: Path, inputs: Mapping[str, Any] | None, runtime: str | None
) -> tuple[str, Iterator[Node | Uncovered]]:
    if path.suffix.lower() == ".onnx":
        from samebits.analysis.audit import onnx_model

        if runtime is not None:
            raise ValueError("runtime is for .tflite models. An ONNX model's opset decides.")
        return onnx_model.watch(path, inputs)
    from samebits.analysis.audit import litert_model

    runtime = runtime or _LITERT_DEFAULT
    if runtime not in litert_model.RESOLVERS:
        raise ValueError(
            f"runtime must be one of {', '.join(litert_model.RESOLVERS)}, not {runtime!r}."
        )
    return runtime, litert_model.watch(path, inputs, runtime)


def _run(node: Node, dialect: str) -> Array:
    first, *others = (tuple(pair) for pair in zip(node.tensors, node.grids, strict=False))
    if node.op == "dequantize":
        return np.asarray(functions.dequantize(first, dialect, node.output.dtype))  # type: ignore[arg-type]
    if node.op == "quantize":
        return np.asarray(functions.quantize(node.tensors[0], node.grids[0], dialect).codes)
    return np.asarray(
        getattr(functions, node.op)(first, *others, node.grids[-1], dialect, node.clamp).codes
    )


def _finding(node: Node, dialect: str, against: str) -> Finding | Uncovered:
    try:
        wrong = differs(_run(node, dialect), node.output).ravel()
    except (TypeError, ValueError) as error:
        return Uncovered(node.name, node.kind, str(error))
    in_tail = dialect.startswith("litert-") and wrong.any() and not wrong[:-_LONGEST_TAIL].any()
    facts = (node.name, node.kind, wrong.size, int(wrong.sum()), bool(in_tail))
    if node.op in ("add", "requantize") and not find(against).has(node.op):
        return Finding(*facts, None, f"it has no {node.op}")
    try:
        return Finding(*facts, int(differs(_run(node, against), node.output).sum()), None)
    except (TypeError, ValueError) as error:
        return Finding(*facts, None, str(error))


def _row(node: Finding) -> tuple[object, ...]:
    verdict = (
        f"no: {node.not_reproduced:,} differ" + ", in its scalar tail" * node.only_in_scalar_tail
    )
    change = node.why_not or f"{node.would_change:,}"
    return (
        node.name,
        node.kind,
        f"{node.elements:,}",
        verdict if node.not_reproduced else "yes",
        change,
    )
