"""Reads an .onnx file, in the QOperator or the QDQ form, with the `onnx` package's schema."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from samebits.models.graph import Graph, Tensor
from samebits.models.grids import affine
from samebits.models.onnx.file import File, text, type_of
from samebits.models.onnx.fusion import INT8
from samebits.models.onnx.groups import Grouper
from samebits.models.onnx.operators import RUNTIME, Translator, refused
from samebits.models.onnx.uses import Uses, is_per_tensor

T = TypeVar("T")


def read(path: Path) -> Graph:
    file = File(path)
    main = file.model.graph
    inputs = {
        text(own.name): _described(own) for own in main.input if own.name not in file.constants
    }
    outputs = {text(own.name): _described(own) for own in main.output}
    types = {name: own.dtype.name for name, own in inputs.items()}
    translator = Translator(file.constants, types, file.opset)
    is_static = all(own.shape is not None and None not in own.shape for own in inputs.values())
    raws = _in_order(file.nodes, lambda raw: raw.inputs, lambda raw: raw.outputs)
    with np.errstate(all="ignore"):
        uses = Uses(raws, outputs, translator, is_static=is_static)
        nodes = list((grouper := Grouper(translator, uses)).nodes(raws))
    for port in (port for node in nodes for port in node.inputs + node.outputs):
        ends = inputs if port.name in inputs else outputs
        if port.name in ends and port.coding and is_per_tensor(port.coding):
            ends[port.name] = ends[port.name]._replace(params=affine(*port.coding))  # type: ignore[arg-type]
    graph = Graph(
        inputs=inputs,
        outputs=outputs,
        nodes=tuple(_in_order(nodes, lambda node: node.reads, lambda node: node.writes)),
        constants=file.constants,
        runtime=(RUNTIME,),
        shapes={name: own.shape for name, own in (inputs | outputs).items() if own.shape},
        version=file.opset,
        keeps_int8=any(node.note == INT8 for node in nodes),
        hidden=grouper.hidden,
        unsigned=uses.unsigned,
        nested=tuple(map(refused, file.nested)),
    )
    # A subgraph reads tensors that its node does not list.
    kept = graph.needed([*outputs, *(name for raw in file.nested for name in raw.inputs)])
    return replace(graph, nodes=tuple(kept))


def _described(info: onnx.ValueInfoProto) -> Tensor:
    """A type that is left out is taken for float32."""
    own = info.type.tensor_type
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in own.shape.dim)
    return Tensor(type_of(own.elem_type or 1), shape if own.HasField("shape") else None)


def _in_order(
    nodes: Sequence[T], reads: Callable[[T], Iterable[str]], writes: Callable[[T], Iterable[str]]
) -> list[T]:
    """Each after those that it reads from, and otherwise as they are."""
    makers = {name: index for index, node in enumerate(nodes) for name in writes(node) if name}
    sorter = TopologicalSorter(
        {
            i: {makers[name] for name in reads(node) if name in makers}
            for i, node in enumerate(nodes)
        }
    )
    try:
        sorter.prepare()
    except CycleError:
        raise ValueError("its nodes read each other's results in a circle.") from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(first := heapq.heappop(ready))
        ordered.append(nodes[first])
    return ordered
