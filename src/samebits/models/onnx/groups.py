"""Finds the integer operators in a QDQ graph: a float node between dequantizing and quantizing."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samebits.formula.types import F32, I32
from samebits.models import arithmetic
from samebits.models.arithmetic import NO_LIMITS, Limits
from samebits.models.graph import Coding, Node, Port
from samebits.models.grids import BYTES
from samebits.models.onnx import fusion
from samebits.models.onnx.file import Raw
from samebits.models.onnx.operators import (
    DQ,
    INTEGER_OPERATORS,
    MOVES,
    ON_CODES,
    ON_NUMBERS,
    TO_REALS,
    Q,
    Rule,
    Translator,
    node_of,
)
from samebits.models.views import number
from samebits.operators.quantizing import DEQUANTIZE

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_CLAMPS = ("Relu", "Clip")


class Held(NamedTuple):
    """The codes that a float tensor is dequantized from."""

    port: Port
    coding: Coding
    behind: tuple[str, ...] = ()  # the operators that have moved them since


class Sink(NamedTuple):
    """The way from a float result to the QuantizeLinear that is its only use."""

    moves: list[Raw]
    clamps: list[Raw]
    end: Raw


def is_per_tensor(coding: Coding) -> bool:
    scale, zero_point = coding[:2]
    are_constant = isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray)
    return are_constant and np.size(scale) == np.size(zero_point) == 1 and not coding.block_size


def is_same(a: Coding, b: Coding) -> bool:
    values = zip(a[:2], b[:2], strict=True)
    are_alike = is_per_tensor(a) and is_per_tensor(b) and a.dtype == b.dtype
    return are_alike and all(np.ravel(mine) == np.ravel(theirs) for mine, theirs in values)


def is_plain(coding: Coding) -> bool:
    """Its scales are positive float32 constants, and it is not in blocks."""
    scale, are_integers = coding.scale, "int" in coding.dtype and not coding.block_size
    return (
        isinstance(scale, np.ndarray)
        and scale.dtype == F32
        and are_integers
        and bool((scale > 0).all())
    )


class Grouper(Translator):
    def nodes(
        self, raws: Sequence[Raw], outputs: Collection[str], *, is_static: bool
    ) -> list[Node]:
        """With static shapes, the runtime folds away each Shape before it looks for groups."""
        self.outputs, self.hidden, self.unsigned = outputs, set[str](), set[str]()
        self.makers = {name: raw for raw in raws for name in raw.outputs}
        self.readers: dict[str, list[Raw]] = {}
        for raw in raws:
            for name in raw.inputs if raw.op != "Shape" or not is_static else ():
                self.readers.setdefault(name, []).append(raw)
        self.measured = {raw.input(0) for raw in raws if raw.op == "Shape"}
        self.fixed = {"", *self.constants}  # the tensors that no input affects
        self.held: dict[str, Held] = {}
        self.done: set[tuple[str, ...]] = set()
        nodes: list[Node] = []
        for raw in raws:
            if self.fixed.issuperset(raw.inputs):
                self.fixed.update(raw.outputs)
            if raw.outputs not in self.done:
                nodes += self._moved(raw) or self._group(raw) or [self._single(raw)]
        return nodes

    def _only_reader(self, name: str) -> Raw | None:
        readers = self.readers.get(name, [])
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def _has_one_use(self, name: str) -> bool:
        return len(self.readers.get(name, [])) + (name in self.outputs) == 1

    def _codes(self, name: str, coding: Coding) -> Port:
        """ONNX Runtime makes an int8 pair of Q and DQ into uint8, if it has just one use."""
        maker, reader = self.makers.get(name), self._only_reader(name)
        is_pair = maker and reader and (maker.op, reader.op) == (Q, DQ) and name not in self.fixed
        is_int8 = coding.dtype == "int8" and is_per_tensor(coding)
        if is_int8 and is_pair and maker and reader and maker.input(2) and reader.input(2):
            self.unsigned.update([name] * all(map(self._has_one_use, reader.outputs)))
        return Port(name, coding, name in self.unsigned)

    def _hide(self, name: str, coding: Coding | None, as_unsigned: bool = False) -> Port:
        self.hidden.add(name := f"{name} (as codes)")
        return Port(name, coding, as_unsigned)

    def _single(self, raw: Raw) -> Node:
        neighbours = [self.makers.get(name) for name in raw.inputs]
        neighbours += [reader for name in raw.outputs for reader in self.readers.get(name, [])]
        node = self.node(raw, is_alone=all(own.op in (Q, DQ) for own in neighbours if own))
        if raw.op == DQ and node.lower:
            port = self._codes(raw.inputs[0], coding := self.coding_of(raw))
            if is_plain(coding) and not raw.attributes.get("output_dtype"):
                self.held[raw.outputs[0]] = Held(port, coding)
            return replace(node, inputs=(port,))
        if raw.op == Q and node.lower:
            port, source = self._codes(raw.outputs[0], self.coding_of(raw)), neighbours[0]
            note = fusion.MERGED if source and self._is_second_pair(source, raw) else ""
            return replace(node, outputs=(port,), note=note)
        if raw.op == "Shape" and raw.input(0) in self.held:
            return replace(node, inputs=(Port(self.held[raw.inputs[0]].port.name),))
        return node

    def _is_second_pair(self, source: Raw, raw: Raw) -> bool:
        chain = [self.makers.get(source.input(0)), source, raw, self._only_reader(raw.outputs[0])]
        if [own and own.op for own in chain] != [Q, DQ, Q, DQ]:
            return False
        first, second = self.coding_of(source), self.coding_of(raw)
        is_chain = self._only_reader(source.inputs[0]) and self._only_reader(raw.inputs[0])
        return bool(is_chain) and first.dtype == second.dtype and not is_same(first, second)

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
            reader = self._only_reader(name) if name not in self.measured else None
            if (
                reader
                and reader.op == Q
                and reader.outputs
                and is_same(coding, self.coding_of(reader))
            ):
                self._absorb(reader)
                outputs.append(held.port._replace(name=reader.outputs[0]))
                continue
            outputs.append(port := self._hide(name, coding, held.port.as_unsigned))
            shifts = coding.dtype == "int8" and self._has_one_use(name) and name not in self.fixed
            self.held[name] = Held(
                port._replace(as_unsigned=shifts), coding, (*held.behind, raw.op)
            )
            rule = Rule(arithmetic.dequantize, DEQUANTIZE)
            others.append(node_of(raw._replace(op=DQ, attributes={}), rule, [port], [Port(name)]))
        inputs = [held.port, *map(Port, raw.inputs[1:])]
        more = {"on_codes": True} if raw.op == "Pad" else {}
        return [node_of(raw, MOVES[raw.op], inputs, outputs, **more), *others]

    def _pads_zeros(self, raw: Raw) -> bool:
        value = self.constants.get(raw.input(2), 1 if raw.input(2) else 0)
        return not np.any(value) and not raw.attributes.get("value")

    def _absorb(self, *raws: Raw) -> None:
        self.done.update(raw.outputs for raw in raws)
        if raws[-1].op == Q:
            self.types[raws[-1].outputs[0]] = self.coding_of(raws[-1]).dtype

    def _sink(self, name: str) -> Sink | None:
        found: list[Raw] = []
        while (raw := self._only_reader(name)) and name not in self.measured:
            if len(raw.outputs) != 1 or raw.inputs[0] != name:
                break
            if raw.op == Q and is_plain(coding := self.coding_of(raw)) and is_per_tensor(coding):
                clamps = [own for own in found if own.op in _CLAMPS]
                return Sink([own for own in found if own.op in MOVES], clamps, raw)
            is_clamp = raw.op in _CLAMPS and {"", *self.constants}.issuperset(raw.inputs[1:])
            if not is_clamp and (raw.op not in MOVES or raw.op == "Pad"):
                break
            found.append(raw)
            name = raw.outputs[0]
        return None

    def _limits(self, clamps: Sequence[Raw]) -> Limits:
        limits = np.array(NO_LIMITS)
        for raw in clamps:
            usual = (0.0, np.inf) if raw.op == "Relu" else NO_LIMITS
            ends = (
                self.constants.get(raw.input(index + 1), raw.attributes.get(name, usual[index]))
                for index, name in enumerate(("min", "max"))
            )
            limits = np.clip(limits, number(next(ends)), number(next(ends)))
        return float(limits[0]), float(limits[1])

    def _group(self, raw: Raw) -> list[Node]:
        if raw.op not in ON_CODES or len(raw.outputs) != 1:
            return []
        count = 2 if raw.op in _WEIGHTED else 1 if raw.op == "ReduceMean" else len(raw.inputs)
        held = [self.held[name] for name in raw.inputs[:count] if name in self.held]
        images = held[:1] if raw.op in _WEIGHTED else held
        if not held or len(held) != count or not all(is_per_tensor(own.coding) for own in images):
            return []
        added = self._bias_added(raw)
        sink = self._sink((added or raw).outputs[0])
        codings = [own.coding for own in held] + ([self.coding_of(sink.end)] if sink else [])
        if not sink and raw.op not in ("Gemm", "MatMul"):
            return []
        if raw.op in ON_NUMBERS and any(own.dtype not in BYTES for own in codings):
            return []  # The runtime leaves it in float, which is exact.

        rest, notes = list(map(Port, raw.inputs[count:])), list[str]()
        attributes = {name: own for name, own in raw.attributes.items() if name != "beta"}
        bias = raw.input(2) if raw.op in _WEIGHTED else ""
        if added and sink:
            bias = next(name for name in added.inputs if name not in raw.outputs)
            self._absorb(added)
        if bias:
            real = self.held.get(bias, bias)
            if not (made := self._bias(raw, real, codings, has_sink=bool(sink))):
                return []
            rest, notes = [made[0]], [made[1]]
        notes += [fusion.FLOAT_GEMM] * bool(added and not sink)
        notes += (fusion.barrier(own.behind) for own in held)
        ports, rule = [own.port for own in held], ON_CODES[raw.op]
        if raw.op == "Softmax":
            attributes["opset"] = self.opset
        if not sink:
            kind = "QGemm" if raw.op == "Gemm" else "MatMulIntegerToFloat"
            rule, result = rule if raw.op == "Gemm" else TO_REALS, Port(raw.outputs[0])
        else:
            kind = "QGemm" if raw.op == "Gemm" or added else f"QLinear{raw.op}"
            result = self._codes(sink.end.outputs[0], codings[-1])
            if sink.moves:
                result = self._hide(raw.outputs[0], codings[-1], codings[-1].dtype == "int8")
            limits = self._limits(sink.clamps)
            notes += [
                fusion.barrier([own.op for own in sink.moves]),
                fusion.clamp(limits, codings[-1]),
            ]
            if not fusion.is_implied(limits, codings[-1]):
                attributes["limits"] = limits
        note = next(filter(None, [fusion.obstacle(raw.op, kind, [*ports, result]), *notes]), "")
        if note:  # Left alone, the codes stay in the model's own types.
            *ports, result = (port._replace(as_unsigned=False) for port in (*ports, result))
        label = f"{raw.op}, as {kind}" if kind in INTEGER_OPERATORS else raw.op
        node = node_of(raw._replace(op=label, attributes=attributes), rule, ports + rest, [result])
        return [replace(node, note=note), *(self._drain(sink, result) if sink else ())]

    def _drain(self, sink: Sink, port: Port) -> Iterator[Node]:
        self._absorb(*sink.moves, *sink.clamps, sink.end)
        for raw in sink.moves:
            result = port._replace(name=sink.end.outputs[0])
            if raw is not sink.moves[-1]:
                result = self._hide(raw.outputs[0], *port[1:])
            yield node_of(raw, MOVES[raw.op], [port, *map(Port, raw.inputs[1:])], [result])
            port = result

    def _bias_added(self, raw: Raw) -> Raw | None:
        """The Add of a constant row after a MatMul, of which ONNX Runtime makes one Gemm."""
        reader = self._only_reader(raw.outputs[0]) if raw.op == "MatMul" else None
        if not reader or reader.op != "Add" or len(reader.outputs) != 1:
            return None
        names = (self.held[n].port.name if n in self.held else n for n in reader.inputs)
        return reader if any(np.ndim(self.constants.get(name, 0)) == 1 for name in names) else None

    def _bias(
        self, raw: Raw, given: Held | str, codings: Sequence[Coding], *, has_sink: bool
    ) -> tuple[Port, str] | None:
        """It as integers on the accumulators' scale, and any note. None if it is not constant."""
        name = given if isinstance(given, str) else given.port.name
        if name not in self.constants:
            return None
        step = F32.type(raw.attributes.get("alpha", 1)) * np.ravel(codings[0].scale)
        step, real = step * np.ravel(codings[1].scale), self.constants[name]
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
