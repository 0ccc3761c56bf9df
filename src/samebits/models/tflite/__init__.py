"""Reads a .tflite file with its schema's generated code, which is plain Python."""

import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from samebits.formula.types import Array, Type, named_type
from samebits.functions import unpack
from samebits.models.graph import Coding, Graph, Node, Port, Tensor
from samebits.models.grids import affine
from samebits.models.tflite.operators import Stored, node_of
from samebits.operators.shapes import Lengths

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {
    code: name.lower()
    for name, code in vars(schema.TensorType).items()
    if name.startswith(("INT", "UINT", "FLOAT16", "FLOAT32", "FLOAT64", "BOOL"))
}


def read(path: Path) -> Graph:
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise ValueError("it is not a LiteRT model.")
    try:
        return _File(content).graph()
    except (struct.error, IndexError, AttributeError, OverflowError):
        raise ValueError("it is damaged or truncated: an offset in it leads nowhere.") from None


class _File:
    def __init__(self, content: bytes) -> None:
        self.content, self.model = content, schema.Model.GetRootAs(content)
        # Tables can share their parts, so a small file could stand for endless ones.
        self.budget = 4 * len(content)

    def spend(self, count: int) -> None:
        self.budget -= count
        if self.budget < 0:
            raise ValueError("it is damaged: it lists more than it holds.")

    def item(self, table: Any, field: str, index: int) -> Any:
        if not 0 <= index < getattr(table, f"{field}Length")():
            raise ValueError(f"it is damaged: it has no item {index} among its {field}.")
        self.spend(8)
        return getattr(table, field)(int(index))

    def items(self, table: Any, field: str) -> Iterator[Any]:
        return (self.item(table, field, i) for i in range(getattr(table, f"{field}Length")()))

    def numbers(self, table: Any, field: str) -> Array:
        self.spend(count := getattr(table, f"{field}Length")())
        return np.array(
            getattr(table, f"{field}AsNumpy")() if count else [], None if count else int
        )

    def text(self, raw: bytes | None) -> str:
        self.spend(len(raw or b""))
        return (raw or b"").decode(errors="replace")

    def graph(self) -> Graph:
        main = self.item(self.model, "Subgraphs", 0)
        tensors: list[Stored] = []
        taken = {""}
        for index, own in enumerate(self.items(main, "Tensors")):
            name = self.text(own.Name()) or f"#{index}"
            while name in taken:
                name = self.text(f"{name}#{index}".encode())
            taken.add(name)
            tensors.append(self.tensor(own, name))

        def listed(table: Any, field: str) -> list[Stored | None]:
            indexes = self.numbers(table, field)
            if not all(-1 <= index < len(tensors) for index in indexes):
                raise ValueError(f"it is damaged: it has no tensors {indexes[:8]}.")
            return [tensors[index] if index >= 0 else None for index in indexes]

        nodes = [
            node_of(self.kind(own), _options(own), listed(own, "Inputs"), listed(own, "Outputs"))
            for own in self.items(main, "Operators")
        ]
        inputs, outputs = ([*filter(None, listed(main, end))] for end in ("Inputs", "Outputs"))
        given = {name for node in nodes for name in node.writes} | {own.port.name for own in inputs}
        stored = {own.port.name: own.value for own in tensors if own.value is not None}
        return Graph(
            inputs={own.port.name: _described(own) for own in inputs},
            outputs={own.port.name: _described(own) for own in outputs},
            nodes=tuple(nodes),
            constants=stored
            | {name: own for name, own in _states(tensors).items() if name not in given},
            runtime=("litert", "tflite-micro"),
            shapes={own.port.name: own.signature for own in tensors if own.shape}
            | {own.port.name: own.shape for own in inputs},
            aliases={
                self.text(end.Name()): tensors[end.TensorIndex()].port.name
                for signature in self.items(self.model, "SignatureDefs")
                for end in self.items(signature, "Inputs")
                if not signature.SubgraphIndex()
            },
            indexes={own.port.name: index for index, own in enumerate(tensors)},
            nested=tuple(
                Node(name=f"subgraph {index}", kind=self.kind(own), inputs=(), outputs=())
                for index, graph in enumerate(self.items(self.model, "Subgraphs"))
                for own in (self.items(graph, "Operators") if index else ())
            ),
        )

    def kind(self, operator: Any) -> str:
        code = self.item(self.model, "OperatorCodes", operator.OpcodeIndex())
        kind = _KINDS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
        return self.text(code.CustomCode()) + " (custom)" if kind == "CUSTOM" else kind

    def tensor(self, own: Any, name: str) -> Stored:
        dtype = named_type(_TYPES[own.Type()]) if own.Type() in _TYPES else None
        shape = tuple(self.numbers(own, "Shape").tolist())
        signature: Lengths = tuple(
            n if n >= 0 else None for n in self.numbers(own, "ShapeSignature").tolist()
        )
        if min(shape, default=0) < 0 or len(shape) > 32 or len(signature) not in (0, len(shape)):
            raise ValueError(f"it is damaged: {name!r} has shape {shape[:8]}.")
        coding, grid = None, own.Quantization()
        if grid and grid.ScaleLength() and dtype is not None and "int" in dtype.name:
            zeros = self.numbers(grid, "ZeroPoint") if grid.ZeroPointLength() else np.array(0)
            coding = Coding(
                self.numbers(grid, "Scale"), zeros, dtype.name, grid.QuantizedDimension()
            )
        is_plain = not (own.Sparsity() or own.IsVariable() or (grid and grid.DetailsType()))
        dtype = dtype if is_plain else None
        value = self.value(own.Buffer(), name, dtype, shape) if own.Buffer() else None
        return Stored(Port(name, coding), dtype, shape, signature or shape, value)

    def value(
        self, index: int, name: str, dtype: Type | None, shape: tuple[int, ...]
    ) -> Array | None:
        buffer = self.item(self.model, "Buffers", index)
        if buffer.Offset() > 1:  # It follows the flatbuffer.
            data = np.frombuffer(self.content, np.uint8)[buffer.Offset() :][: buffer.Size()]
        else:
            data = buffer.DataAsNumpy() if buffer.DataLength() else np.empty(0, np.uint8)
        if dtype is None or not (data.size or buffer.Offset() > 1):
            return None
        bits = int(dtype.name[-1]) if dtype.kind == "V" else 8 * dtype.itemsize
        if data.size != (wanted := -(-prod(shape) * bits // 8)):
            raise ValueError(
                f"it is damaged: {name!r} is {dtype} {shape}, which is {wanted:,} bytes, "
                f"but it has {data.size:,}."
            )
        if bits < 8:
            self.spend(data.size)
            return np.asarray(unpack(data, dtype.name, shape))
        return data.view(dtype).reshape(shape)


def _options(operator: Any) -> Any:
    return schema.BuiltinOptionsCreator(operator.BuiltinOptionsType(), operator.BuiltinOptions())


def _states(tensors: list[Stored]) -> dict[str, Array]:
    """Stand-ins for constants that are empty, and for tensors that only refused nodes read."""
    return {
        own.port.name: np.empty(0 if own.dtype is None else own.shape, own.dtype)
        for own in tensors
        if own.value is None and (own.dtype is None or not prod(own.shape))
    }


def _described(own: Stored) -> Tensor:
    if own.dtype is None:
        raise ValueError(f"its input or output {own.port.name!r} is not an array of numbers.")
    coding: Any = own.port.coding
    return Tensor(own.dtype, own.signature, affine(*coding) if coding else None)
