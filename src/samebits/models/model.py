"""A model that users load and run."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from os import PathLike
from pathlib import Path
from stat import S_ISREG

from samebits.dialects.registry import find
from samebits.formula.types import Array, Shape
from samebits.models import feeds
from samebits.models.graph import MISFITS, Graph, RefusalError, Tensor, by_reason, in_one_line
from samebits.models.plan import Plan, Planner
from samebits.models.quick import Ready, caller
from samebits.models.runner import Runner

FORMATS = (".tflite", ".onnx")
_KEPT_RUNNERS = 64


class Model:
    def __init__(self, path: Path, graph: Graph) -> None:
        self.path, self.graph = path, graph
        self.runner = lru_cache(_KEPT_RUNNERS)(self._new_runner)
        self._warned: set[str] = set()
        self._ready: dict[str, Ready | None] = {}  # the last call in each dialect

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        return self.graph.inputs

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        return self.graph.outputs

    @property
    def notes(self) -> dict[str, str]:
        """By node, where the format's own runtime does not run the integer operator."""
        return {node.name: node.note for node in self.graph.nodes if node.note}

    def caveat(self, dialect: str) -> str:
        """The notes as one line, if they bear on this dialect."""
        noted = {node: node.note for node in self.graph.nodes if node.note}
        if not noted or not dialect.startswith(self.graph.runtime):
            return ""
        return (
            f"The runtime's results may differ from these, at {len(noted)} of "
            f"{len(self.graph.nodes)} nodes. {by_reason(noted)}"
        )

    def run(
        self, inputs: feeds.Inputs, dialect: str, all_tensors: bool = False
    ) -> dict[str, Array]:
        """The outputs by name or, with `all_tensors`, every tensor that a node gives."""
        is_usual = all_tensors is False and type(dialect) is str
        if is_usual and (ready := self._ready.get(dialect)):
            x = inputs.get(ready.name) if type(inputs) is dict and len(inputs) == 1 else inputs
            if found := caller()(ready, x):
                return found
        arrays = feeds.named(self.graph, inputs)
        shapes = tuple([array.shape for array in arrays.values()])
        runner = self.runner(find(dialect).name, shapes, bool(all_tensors))
        if dialect not in self._warned and (caveat := self.caveat(dialect)):
            warnings.warn(f"{self.path.name}: {caveat}", RuntimeDiffersWarning, stacklevel=2)
        self._warned.add(dialect)
        results = runner(arrays)
        if is_usual:
            self._ready[dialect] = runner.ready()
        return results

    def _new_runner(self, dialect: str, shapes: Sequence[Shape], all_tensors: bool) -> Runner:
        return Runner(self.plan(dict(zip(self.inputs, shapes, strict=True)), dialect, all_tensors))

    def plan(self, shapes: Mapping[str, Shape], dialect: str, all_tensors: bool = False) -> Plan:
        for name, tensor in self.inputs.items():
            feeds.check_shape(name, shapes[name], tensor)
        wanted = [*dict.fromkeys([*self.graph.computed * all_tensors, *self.outputs])]
        planner = Planner(self.graph, dialect)
        try:
            return planner.plan(shapes, wanted)
        except RefusalError as error:
            raise RefusalError(f"{self.path} cannot run in {dialect}.", error.reasons) from None
        except ValueError as error:
            raise ValueError(f"{self.path} cannot be run: {error}") from None

    def __reduce__(self) -> tuple[object, ...]:
        return load_model, (self.path.absolute(),)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {own.dtype} {own.shape}" for name, own in tensors.items())
            for tensors in (self.inputs, self.outputs)
        )
        notes = f", {len(self.notes)} with notes" if self.notes else ""
        return f"<{self.path.name}: {inputs} -> {outputs}; {len(self.graph.nodes)} nodes{notes}>"


class RuntimeDiffersWarning(UserWarning):
    """The real runtime does not run some nodes as their integer operators."""


def load_model(path: str | PathLike[str]) -> Model:
    """A .tflite or .onnx model, read without its runtime."""
    model = read_model(path)
    if refused := {node: node.refusal for node in model.graph.nodes if not node.lower}:
        lead = f"{model.path} has nodes that cannot be reproduced, though `audit` checks the rest."
        raise RefusalError(lead, refused)
    return model


def read_model(source: str | PathLike[str]) -> Model:
    """The same, with any nodes that are refused."""
    path = Path(source)
    if path.suffix.lower() not in FORMATS or not S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path}: the model must be a .onnx or .tflite file.")
    try:
        reader = import_module(f"samebits.models{path.suffix.lower()}")
    except ImportError as error:
        raise ValueError(
            f"Reading {path.name} needs {error.name}. Install samebits with its 'models' extra."
        ) from None
    try:
        graph: Graph = reader.read(path)
        graph.check()
    except MISFITS as error:
        raise ValueError(f"{path} cannot be run: {in_one_line(error)}") from None
    return Model(path, graph)
