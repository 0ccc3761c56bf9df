"""Runs a quantized model in its real runtime, optimised and not, and in samebits, and compares."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from os import PathLike

from samebits.analysis.audit.child import RESOLVERS
from samebits.analysis.audit.nodes import NodeChecks
from samebits.analysis.audit.report import Audit, Outcome
from samebits.analysis.audit.runtimes import OPTIMISED, UNOPTIMISED, Runtime
from samebits.analysis.models.compare import GENERATED_RUNS
from samebits.analysis.models.gaps import Gaps, first_difference
from samebits.analysis.models.running import results, short_reason
from samebits.dialects.registry import find
from samebits.files.stored import about
from samebits.formula.types import Array
from samebits.models import feeds
from samebits.models.graph import RefusalError
from samebits.models.model import Model, read_model


def audit(
    model: Model | str | PathLike[str],
    against: str | None = None,
    inputs: feeds.Inputs | None = None,
    runtime: str | None = None,
) -> Audit:
    """`model` is a .onnx or .tflite file. Without `inputs`, seeded ones are generated.

    For a .tflite file, `runtime` picks LiteRT's kernels by their dialect's name.
    """
    against = None if against is None else find(against).name
    own = model if isinstance(model, Model) else read_model(model)
    settings, checks = _settings(own, runtime), NodeChecks(own.graph)
    with about(f"{own.path} cannot be run"), ExitStack() as stack:
        runs = feeds.batches(own.graph, inputs, GENERATED_RUNS)
        runtimes = [
            stack.enter_context(closing(Runtime(own, name, checks.watched(name))))
            for name in settings
        ]
        real, *others = runtimes
        dialect = real.setting if real.setting in RESOLVERS else _dialect_here(own, real)
        theirs = {other.name: Outcome() for other in others}
        ours = {name: Outcome() for name in filter(None, (dialect, against))}
        tally, disturbed = _Tally(own), Gaps()
        for feed in runs:
            outputs, tensors = real.run(feed)
            disturbed.include(outputs, tensors)
            for other in others:
                try:
                    if not (outcome := theirs[other.name]).why_not:
                        shipped, watched = other.run(feed)
                        tensors = checks.unpacked(watched) | tensors
                        tally.include(outcome, outputs, tensors, shipped, watched)
                except ValueError as error:
                    outcome.why_not = str(error)
            for name, outcome in ours.items():
                try:
                    if not outcome.why_not:
                        every = results(own, feed, name, all_tensors=True)
                        tally.include(outcome, outputs, tensors, every, every)
                except RefusalError as error:
                    outcome.why_not = short_reason(error, name)
            checks.include(feed | tensors, dialect, against)
    return Audit(
        real=real.name,
        runtime=dialect,
        against=against,
        settings=theirs,
        dialects=ours,
        nodes=checks.findings,
        uncovered=checks.uncovered(ran_whole=not ours[dialect].why_not),
        disturbed=bool(disturbed.differing),
        generated=inputs is None,
    )


def _settings(model: Model, runtime: str | None) -> Sequence[str]:
    """The one that is audited comes first."""
    if model.path.suffix.lower() == ".onnx":
        if runtime is not None:
            raise ValueError("runtime is for .tflite models. For ONNX, the processor decides.")
        return OPTIMISED, UNOPTIMISED
    if runtime is not None and runtime not in RESOLVERS:
        raise ValueError(f"runtime must be one of {', '.join(RESOLVERS)}, not {runtime!r}.")
    return sorted(RESOLVERS, key=lambda name: name != runtime)


def _dialect_here(model: Model, real: Runtime) -> str:
    formulas = {node.operator.formula for node in model.graph.nodes if node.operator}
    if "accumulator" in formulas and real.ask("saturates_pairs"):
        return "onnxruntime-avx2"
    return "onnxruntime-opset23" if model.graph.version >= 23 else "onnxruntime"


class _Tally:
    def __init__(self, model: Model) -> None:
        self.graph, self.earliest = model.graph, dict[int, int]()

    def include(self, outcome: Outcome, *results: Mapping[str, Array]) -> None:
        """The real runtime's outputs and tensors, and then those of another run."""
        outputs, tensors, other_outputs, other_tensors = results
        outcome.outputs.include(outputs, other_outputs)
        outcome.tensors.include(tensors, other_tensors)
        index = first_difference(self.graph, tensors, other_tensors)
        if index is not None and index < self.earliest.setdefault(id(outcome), index + 1):
            self.earliest[id(outcome)], outcome.first_node = index, str(self.graph.nodes[index])
