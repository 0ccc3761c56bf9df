"""An .onnx file's nodes and constants, with its local functions written out."""

from collections.abc import Iterable, Mapping
from functools import cache
from math import prod
from os.path import isfile, realpath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper, inliner, numpy_helper

from samebits.formula.types import U8, Array, Type

_DOMAINS = ("", "ai.onnx", "com.microsoft")
_MOST_INLINED = 1 << 28  # bytes, with 1000 more for each node
_LITERALS = {"value_float": np.float32, "value_int": np.int64}


class Raw(NamedTuple):
    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


def type_of(code: int) -> Type:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"it is damaged: there is no element type {code}.") from None


def text(name: str | bytes) -> str:
    """Protobuf gives bytes where they are not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Functions that call each other can multiply without end, so they are measured first."""
    functions = {(own.domain, own.name, own.overload): own for own in model.functions}
    bodies = (model.graph, *model.functions)

    @cache
    def size_of(function: tuple[str, str, str]) -> int:
        own = functions.get(function)
        return size(own.node) + sum(a.ByteSize() for a in own.attribute_proto) if own else 0

    def size(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(
            1000
            + node.ByteSize()
            + size_of((node.domain, node.op_type, node.overload))
            + sum(size(own.g.node) for own in node.attribute)
            for node in nodes
        )

    def give_defaults(nodes: Iterable[onnx.NodeProto]) -> None:
        """The inliner would take each operator's default in place of the function's."""
        for node in nodes:
            for own in node.attribute:
                give_defaults(own.g.node)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                given = {own.name for own in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)

    try:
        if sum(size(body.node) for body in bodies) > _MOST_INLINED:
            raise ValueError("its functions are too large when they are written out.")
        for body in bodies:
            give_defaults(body.node)
        return inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"its functions cannot be written out: {error}") from None


class File:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, onnx.ModelProto()
        try:
            self.model.ParseFromString(path.read_bytes())
        except DecodeError:
            raise ValueError("it is damaged, truncated or not an ONNX model.") from None
        self.model = inlined(self.model) if self.model.functions else self.model
        graph = self.model.graph
        if not graph.node:
            raise ValueError("it is not an ONNX model with any nodes.")
        versions = (own.version for own in self.model.opset_import if own.domain in _DOMAINS[:2])
        self.opset = max(versions, default=0)
        self.nested: list[Raw] = []
        self._maps: dict[Path, Array] = {}
        self.constants = self._initializers(graph)
        self.nodes = []
        for raw in map(self._raw, graph.node):
            if raw.op == "Constant" and len(raw.attributes) == len(raw.outputs) == 1:
                ((kind, value),) = raw.attributes.items()
                self.constants[raw.outputs[0]] = np.asarray(value, _LITERALS.get(kind.rstrip("s")))
            else:
                self.nodes.append(raw)

    def _initializers(self, graph: onnx.GraphProto) -> dict[str, Array]:
        if graph.sparse_initializer:
            raise ValueError("it has sparse tensors.")
        return {text(own.name): self._tensor(own) for own in graph.initializer}

    def _raw(self, node: onnx.NodeProto) -> Raw:
        inputs, outputs = (tuple(map(text, names)) for names in (node.input, node.output))
        op = text(node.op_type)
        op = op if node.domain in _DOMAINS else f"{text(node.domain)}.{op}"
        attributes = {text(own.name): self._attribute(own) for own in node.attribute}
        return Raw(op, text(node.name) or next(iter(outputs), op), inputs, outputs, attributes)

    def _attribute(self, own: AttributeProto) -> object:
        if own.type == AttributeProto.GRAPH:
            self._initializers(own.g)  # Their external data is checked too.
            self.nested += list(map(self._raw, own.g.node))
        if own.type in (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS):
            raise ValueError("it has sparse tensors.")
        value = self._tensor(own.t) if own.type == own.TENSOR else helper.get_attribute_value(own)
        return text(value) if isinstance(value, bytes) else value

    def _tensor(self, tensor: onnx.TensorProto) -> Array:
        dtype, shape = type_of(tensor.data_type), tuple(tensor.dims)
        label = f"{text(tensor.name)!r} is {dtype} {shape[:8]}"
        if min(shape, default=0) < 0 or len(shape) > 32:
            raise ValueError(f"it is damaged: {label}.")
        narrow = [bits for bits in (2, 4, 6) if f"t{bits}" in dtype.name and dtype.kind == "V"]
        size = -(-prod(shape) * min(narrow, default=8 * dtype.itemsize) // 8)
        if tensor.data_location == tensor.EXTERNAL:
            data = self._external({own.key: text(own.value) for own in tensor.external_data}, size)
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, U8)
        elif prod(shape) <= 4 * tensor.ByteSize():
            return numpy_helper.to_array(tensor)
        else:
            data = np.empty(0, U8)
        if data.size != size:
            raise ValueError(f"it is damaged: {label}, of {size:,} bytes, but has {data.size:,}.")
        if narrow:
            packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(data))
            return numpy_helper.to_array(packed)
        return data.view(dtype).reshape(shape)

    def _external(self, fields: Mapping[str, str], size: int) -> Array:
        location = Path(fields.get("location", ""))
        real = Path(realpath(self.path.parent / location))
        # A download cache links both files into one other folder.
        folders = (Path(realpath(self.path.parent)), Path(realpath(self.path)).parent)
        leaves = location.is_absolute() or ".." in location.parts
        if leaves or not any(map(real.is_relative_to, folders)):
            raise ValueError(f"its external data {str(location)!r} is outside the model's folder.")
        if not isfile(real):  # noqa: PTH113 (Path's raises for a name that is too long)
            raise ValueError(f"its external data {str(location)!r} is missing.")
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", size))
        if min(offset, length) < 0 or offset + length > real.stat().st_size:
            raise ValueError(f"its external data {str(location)!r} lacks the bytes that it needs.")
        if length and real not in self._maps:
            self._maps[real] = np.asarray(np.memmap(real, U8, "r"))
        return self._maps[real][offset : offset + length] if length else np.empty(0, U8)
