"""Finds the integer operators in a QDQ graph: a float node between dequantizing and quantizing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samebits.formula.types import F32, I32
from samebits.models.graph import Coding, Node, Port
from samebits.models.grids import BYTES
from samebits.models.onnx import fusion, operators
from samebits.models.onnx.file import Raw
from samebits.models.onnx.operators import DQ, MOVES, ON_CODES, Q, Translator, node_of
from samebits.models.onnx.uses import Sink, Uses, is_per_tensor, is_same

_WEIGHTED = ("Conv", "Gemm", "MatMul")


class Held(NamedTuple):
    """The codes that a float tensor is dequantized from."""

    port: Port
    coding: Coding
    behind: frozenset[str] = frozenset()  # the operators that have moved them since


class Grouper:
    """A node that no output needs in the end, such as the DQ of a weight, is dropped later."""

    def __init__(self, translator: Translator, uses: Uses) -> None:
        self.translator, self.uses, self.constants = translator, uses, translator.constants
        self.held: dict[str, Held] = {}
        self.hidden: set[str] = set()
        self.absorbed: set[tuple[str, ...]] = set()  # the outputs of nodes that are in a group

    def nodes(self, raws: Sequence[Raw]) -> Iterator[Node]:
        for raw in raws:
            if raw.outputs not in self.absorbed:
                yield from self._moved(raw) or self._group(raw) or [self._single(raw)]

    def _hide(self, name: str, coding: Coding | None, as_unsigned: bool = False) -> Port:
        self.hidden.add(name := f"{name} (as codes)")
        return Port(name, coding, as_unsigned)

    def _absorb(self, sink: Sink) -> None:
        self.absorbed.update(raw.outputs for raw in (*sink.moves, *sink.clamps, sink.end))
        self.translator.types[sink.end.outputs[0]] = sink.coding.dtype

    def _single(self, raw: Raw) -> Node:
        uses = self.uses
        node = self.translator.node(raw, is_alone=uses.is_alone(raw))
        if raw.op == DQ and node.lower:
            port = uses.codes(raw.inputs[0], uses.coding_of(raw))
            if coding := uses.plain_coding(raw):
                self.held[raw.outputs[0]] = Held(port, coding)
            return replace(node, inputs=(port,))
        if raw.op == Q and node.lower:
            port = uses.codes(raw.outputs[0], uses.coding_of(raw))
            return replace(node, outputs=(port,), note=fusion.MERGED * uses.starts_second_pair(raw))
        if raw.op == "Shape" and raw.input(0) in self.held:
            return replace(node, inputs=(Port(self.held[raw.inputs[0]].port.name),))
        return node

    def _moved(self, raw: Raw) -> list[Node]:
        """Moving the codes and then dequantizing them is the same as the other way round."""
        held, order = self.held.get(raw.input(0)), raw.attributes.get("perm")
        if raw.op not in MOVES or not held or (raw.op == "Pad" and not self._pads_zeros(raw)):
            return []
        coding = held.coding
        if not is_per_tensor(coding):
            if raw.op != "Transpose" or not isinstance(order, list) or coding.axis not in order:
                return []
            coding = coding._replace(axis=order.index(coding.axis))
        outputs, others = [], []
        for name in filter(None, raw.outputs):
            if (sink := self.uses.sink(name, adjacent=True)) and is_same(coding, sink.coding):
                self._absorb(sink)
                outputs.append(held.port._replace(name=sink.end.outputs[0]))
                continue
            outputs.append(port := self._hide(name, coding, held.port.as_unsigned))
            onwards = port._replace(as_unsigned=self.uses.may_shift(name, coding))
            self.held[name] = Held(onwards, coding, held.behind | {raw.op})
            dequantizing = raw._replace(op=DQ, attributes={})
            others.append(node_of(dequantizing, operators.DEQUANTIZING, [port], [Port(name)]))
        inputs = [held.port, *map(Port, raw.inputs[1:])]
        more = {"on_codes": True} if raw.op == "Pad" else {}
        return [node_of(raw, MOVES[raw.op], inputs, outputs, **more), *others]

    def _pads_zeros(self, raw: Raw) -> bool:
        value = self.constants.get(raw.input(2), 1 if raw.input(2) else 0)
        return not np.any(value) and not raw.attributes.get("value")

    def _group(self, raw: Raw) -> list[Node]:
        if raw.op not in ON_CODES or len(raw.outputs) != 1:
            return []
        count = 2 if raw.op in _WEIGHTED else 1 if raw.op == "ReduceMean" else len(raw.inputs)
        held = [self.held[name] for name in raw.inputs[:count] if name in self.held]
        images = held[:1] if raw.op in _WEIGHTED else held
        if not held or len(held) != count or not all(is_per_tensor(own.coding) for own in images):
            return []
        added = self._bias_added(raw)
        sink = self.uses.sink((added or raw).outputs[0])
        if not sink and raw.op not in ("Gemm", "MatMul"):
            return []
        types = {own.coding.dtype for own in (*held, sink) if own}
        if raw.op in operators.ON_NUMBERS and not types <= set(BYTES):
            return []  # The runtime leaves it in float, which is exact.

        rest, notes = list(map(Port, raw.inputs[count:])), list[str]()
        bias = raw.input(2) if raw.op in _WEIGHTED else ""
        if added and sink:
            bias = next(name for name in added.inputs if name not in raw.outputs)
            self.absorbed.add(added.outputs)
        if bias:
            if not (made := self._bias(raw, self.held.get(bias, bias), held, has_sink=bool(sink))):
                return []
            rest, notes = [made[0]], [made[1]]
        notes += [fusion.FLOAT_GEMM * bool(added and not sink)]
        notes += (fusion.barrier(sorted(own.behind)) for own in held)
        fused = "QGemm" if raw.op == "Gemm" or (added and sink) else f"QLinear{raw.op}"
        fused = fused if sink or fused == "QGemm" else "MatMulIntegerToFloat"
        return self._fused(raw, fused, [own.port for own in held] + rest, sink, notes)

    def _fused(
        self, raw: Raw, fused: str, inputs: list[Port], sink: Sink | None, notes: list[str]
    ) -> list[Node]:
        """`fused` is the name that ONNX Runtime's integer operator has, or would have."""
        attributes = {name: own for name, own in raw.attributes.items() if name != "beta"}
        if raw.op == "Softmax":
            attributes["opset"] = self.translator.opset
        result = Port(raw.outputs[0])
        if sink:
            result = self.uses.codes(sink.end.outputs[0], sink.coding)
            if sink.moves:
                result = self._hide(raw.outputs[0], sink.coding, sink.coding.dtype == "int8")
            notes += [fusion.barrier([own.op for own in sink.moves])]
            if not fusion.is_implied(sink.limits, sink.coding):
                attributes["limits"] = sink.limits
                notes += [fusion.CLAMP]
        note = next(filter(None, [fusion.obstacle(raw.op, fused, [*inputs, result]), *notes]), "")
        if note:  # Left alone, the codes stay in the model's own types.
            *inputs, result = (port._replace(as_unsigned=False) for port in (*inputs, result))
        label = f"{raw.op}, as {fused}" if fused in operators.INTEGER_OPERATORS else raw.op
        rule = ON_CODES[raw.op] if sink else operators.INTEGER_OPERATORS[fused].rule
        node = node_of(raw._replace(op=label, attributes=attributes), rule, inputs, [result])
        return [replace(node, note=note), *(self._drain(sink, result) if sink else ())]

    def _drain(self, sink: Sink, port: Port) -> Iterator[Node]:
        self._absorb(sink)
        for raw in sink.moves:
            result = port._replace(name=sink.end.outputs[0])
            if raw is not sink.moves[-1]:
                result = self._hide(raw.outputs[0], *port[1:])
            yield node_of(raw, MOVES[raw.op], [port, *map(Port, raw.inputs[1:])], [result])
            port = result

    def _bias_added(self, raw: Raw) -> Raw | None:
        """The Add of a constant row after a MatMul, of which ONNX Runtime makes one Gemm."""
        reader = self.uses.only_reader(raw.outputs[0]) if raw.op == "MatMul" else None
        if not reader or reader.op != "Add":
            return None
        names = (self.held[n].port.name if n in self.held else n for n in reader.inputs)
        return reader if any(np.ndim(self.constants.get(name, 0)) == 1 for name in names) else None

    def _bias(
        self, raw: Raw, given: Held | str, held: Sequence[Held], *, has_sink: bool
    ) -> tuple[Port, str] | None:
        """It as integers on the accumulators' scale, and any note. None if it is not constant."""
        name = given if isinstance(given, str) else given.port.name
        if name not in self.constants:
            return None
        step = F32.type(raw.attributes.get("alpha", 1)) * np.ravel(held[0].coding.scale)
        step, real = step * np.ravel(held[1].coding.scale), self.constants[name]
        beta, note = raw.attributes.get("beta", 1), "" if has_sink else fusion.FLOAT_GEMM
        if isinstance(given, Held):
            scale, zero_point = (np.ravel(value) for value in given.coding[:2])
            if fusion.takes_bias(real, scale, zero_point, step) and beta == 1:
                return Port(name), ""
            real, note = (real.astype(int) - zero_point.astype(int)) * scale, fusion.OTHER_BIAS
        port = self._hide(f"the bias of {raw.outputs[0]}", None)
        steps = np.rint(real.astype(F32) * F32.type(beta) / step).astype(float)
        self.constants[port.name] = np.nan_to_num(steps).clip(-(2**31), 2**31 - 1).astype(I32)
        return port, note or fusion.OTHER_BIAS * (beta != 1)
