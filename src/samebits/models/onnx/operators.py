"""What each of ONNX's operators lowers to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samebits.dialects.registry import REGISTRY
from samebits.models import arithmetic, moves, plain
from samebits.models import layers as shared
from samebits.models.graph import Coding, Lower, Node, Port
from samebits.models.onnx import layers
from samebits.models.onnx.file import Raw, type_of
from samebits.operators import activations
from samebits.operators.arithmetic import ADD, MULTIPLY
from samebits.operators.contraction import CONV2D, LINEAR
from samebits.operators.operator import Operator
from samebits.operators.pooling import AVERAGE_POOL2D, MEAN, SOFTMAX
from samebits.operators.quantizing import DEQUANTIZE, QUANTIZE

RUNTIME = "onnxruntime"
Q, DQ = "QuantizeLinear", "DequantizeLinear"


class Rule(NamedTuple):
    lower: Lower
    operator: Operator | None = None


# By the float operator that they stand for.
ON_CODES = {
    "Conv": Rule(layers.conv, CONV2D),
    "Gemm": Rule(layers.gemm, LINEAR),
    "MatMul": Rule(layers.matmul, LINEAR),
    "Add": Rule(arithmetic.elementwise, ADD),
    "Mul": Rule(arithmetic.elementwise, MULTIPLY),
    "AveragePool": Rule(partial(layers.pool, shared.average_pool), AVERAGE_POOL2D),
    "GlobalAveragePool": Rule(layers.global_pool, MEAN),
    "ReduceMean": Rule(layers.reduce_mean, MEAN),
    "Concat": Rule(shared.concatenate),
    "Softmax": Rule(layers.softmax, SOFTMAX),
    "Sigmoid": Rule(shared.squash, activations.LOGISTIC),
    "Tanh": Rule(partial(shared.squash, low=-1), activations.TANH),
    "HardSwish": Rule(arithmetic.elementwise, activations.HARD_SWISH),
}
DEQUANTIZING = Rule(arithmetic.dequantize, DEQUANTIZE)
# These give some of their first input's elements, so they commute with dequantizing it.
MOVES = {
    "Identity": Rule(moves.identity),
    "Reshape": Rule(moves.reshape),
    "Flatten": Rule(moves.flatten),
    "Squeeze": Rule(moves.squeeze),
    "Unsqueeze": Rule(moves.unsqueeze),
    "Transpose": Rule(moves.transpose),
    "Slice": Rule(moves.sliced),
    "Split": Rule(moves.split),
    "Gather": Rule(moves.gather),
    "Expand": Rule(moves.expand),
    "Tile": Rule(moves.tile),
    "Resize": Rule(layers.resize),
    "Pad": Rule(layers.pad),
    "MaxPool": Rule(partial(layers.pool, shared.max_pool)),
    "GlobalMaxPool": Rule(layers.global_max_pool),
}
ARITHMETIC = {
    "Add": plain.SUM,
    "Sub": plain.DIFFERENCE,
    "Mul": plain.PRODUCT,
    "Div": plain.QUOTIENT,
}
ON_NUMBERS = {name: Rule(layers.combine, operator) for name, operator in ARITHMETIC.items()} | {
    "Relu": Rule(partial(arithmetic.clip, min=0)),
    "Clip": Rule(arithmetic.clip),
    "HardSigmoid": Rule(layers.hard_sigmoid),
    "Cast": Rule(arithmetic.convert),
    "Concat": Rule(moves.concatenate),
    "Shape": Rule(moves.shape_of),
    "ConstantOfShape": Rule(moves.fill),
    "ReduceProd": Rule(moves.product),
    "DynamicQuantizeLinear": Rule(arithmetic.measure_and_quantize, QUANTIZE),
}


class Places(NamedTuple):
    """Of an integer operator's inputs. One that it lacks is at -1."""

    rule: Rule
    coded: Sequence[tuple[int, int, int]]  # codes, scale and zero point
    result: tuple[int, int] | None = None
    bias: int = -1


_ONE, _TWO, _INTEGERS = [(0, 1, 2)], [(0, 1, 2), (3, 4, 5)], [(0, -1, 2), (1, -1, 3)]
INTEGER_OPERATORS = {
    "QLinearConv": Places(ON_CODES["Conv"], _TWO, (6, 7), bias=8),
    "QGemm": Places(ON_CODES["Gemm"], _TWO, (7, 8), bias=6),
    "ConvInteger": Places(ON_CODES["Conv"], _INTEGERS),
    "MatMulInteger": Places(ON_CODES["MatMul"], _INTEGERS),
    "MatMulIntegerToFloat": Places(
        Rule(layers.matmul_to_reals, LINEAR), [(0, 2, 4), (1, 3, 5)], bias=6
    ),
    "DynamicQuantizeMatMul": Places(Rule(layers.measure_and_matmul, LINEAR), [(1, 2, 3)], bias=4),
    "QLinearConcat": Places(ON_CODES["Concat"], (), (0, 1)),
}
INTEGER_OPERATORS |= {
    f"QLinear{op}": Places(ON_CODES[op], _TWO, (6, 7)) for op in ("MatMul", "Add", "Mul")
} | {
    f"QLinear{op}": Places(ON_CODES[op], _ONE, (3, 4))
    for op in ("AveragePool", "GlobalAveragePool", "Softmax", "Sigmoid")
}


def node_of(
    raw: Raw, rule: Rule, inputs: Sequence[Port], outputs: Sequence[Port], **attributes: Any
) -> Node:
    return Node(
        name=raw.name,
        kind=raw.op,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        lower=partial(rule.lower, **{**raw.attributes, **attributes}),
        operator=rule.operator,
    )


def refused(raw: Raw, reason: str = Node.refusal) -> Node:
    inputs, outputs = (tuple(map(Port, names)) for names in (raw.inputs, raw.outputs))
    return Node(name=raw.name, kind=raw.op, inputs=inputs, outputs=outputs, refusal=reason)


class Translator:
    """Makes a node of each of the file's, in order, and keeps track of which tensors are codes."""

    def __init__(self, constants: dict[str, Any], types: Mapping[str, str], opset: int) -> None:
        self.constants, self.opset = constants, opset
        self.types = {**types, **{name: own.dtype.name for name, own in constants.items()}}

    def coding(self, scale: str, zero_point: str, dtype: str, *grouping: int | None) -> Coding:
        """Its type is the zero point's, if there is one."""
        values = (
            self.constants.get(name, name) if name else usual
            for name, usual in ((scale, np.array(1, np.float32)), (zero_point, np.array(0)))
        )
        return Coding(*values, self.types.get(zero_point, dtype), *grouping)  # type: ignore[call-arg, arg-type]

    def coding_of(self, raw: Raw) -> Coding:
        """Of a QuantizeLinear or a DequantizeLinear."""
        wanted = raw.attributes.get("output_dtype") if raw.op == Q else None
        dtype = type_of(wanted).name if wanted else "uint8"
        dtype = dtype if raw.op == Q else self.types.get(raw.input(0), "int8")
        grouping = raw.attributes.get("axis", 1), raw.attributes.get("block_size") or None
        return self.coding(raw.input(1), raw.input(2), dtype, *grouping)

    def node(self, raw: Raw, *, is_alone: bool = False) -> Node:
        """`is_alone` says that only quantizing nodes stand next to it."""
        inputs, outputs = list(map(Port, raw.inputs)), list(map(Port, raw.outputs))
        if raw.op in (Q, DQ):
            return self._quantizing(raw)
        if raw.op in INTEGER_OPERATORS:
            return self._integer(raw, INTEGER_OPERATORS[raw.op])
        if raw.op in MOVES and (dtype := self.types.get(raw.input(0), "")) in ("int8", "uint8"):
            self.types |= dict.fromkeys(raw.outputs, dtype)
            for ports in (inputs, outputs):
                ports[:1] = (port._replace(coding=self.coding("", "", dtype)) for port in ports[:1])
            return node_of(raw, MOVES[raw.op], inputs, outputs)
        rule = ON_NUMBERS.get(raw.op) or MOVES.get(raw.op)
        if not rule or raw.op.endswith("MaxPool"):
            return refused(
                raw, "it works on floats" if rule or raw.op in ON_CODES else Node.refusal
            )
        if raw.op == "Cast":
            to = type_of(raw.attributes.get("to", 0))
            self.types |= dict.fromkeys(raw.outputs, to.name)
            if "float8" not in to.name:  # Its other attributes bear only on those types.
                raw = raw._replace(attributes={})
            return node_of(raw, rule, inputs, outputs, to=to)
        if rule.operator is QUANTIZE:
            self.types |= dict.fromkeys(raw.outputs[::2], "uint8")
            outputs[:1] = (own._replace(coding=self.coding("", "", "uint8")) for own in outputs[:1])
        more = {"is_alone": is_alone} if raw.op in ARITHMETIC else {}
        return node_of(raw, rule, inputs, outputs, **more)

    def _quantizing(self, raw: Raw) -> Node:
        coding, given = self.coding_of(raw), raw.attributes
        if "int" not in coding.dtype or not raw.input(1) or len(raw.outputs) != 1:
            return refused(raw, "its codes are not integers" if raw.input(1) else "it has no scale")
        bare, source, result = (
            raw._replace(attributes={}),
            Port(raw.inputs[0]),
            Port(raw.outputs[0]),
        )
        if raw.op == DQ:
            real = type_of(code).name if (code := given.get("output_dtype")) else ""
            return node_of(
                bare, DEQUANTIZING, [source._replace(coding=coding)], [result], dtype=real
            )
        self.types[result.name] = coding.dtype
        real = type_of(code).name if (code := given.get("precision")) else ""
        rule = Rule(arithmetic.quantize, QUANTIZE)
        node = node_of(bare, rule, [source], [result._replace(coding=coding)], precision=real)
        if "float16" not in (real, self.types.get(raw.input(1))):
            return node
        # In each of the runtime's dialects, the opset decides how float16 is divided.
        own = "onnxruntime-opset23" if self.opset >= 23 else "onnxruntime"
        return replace(node, instead={name: own for name in REGISTRY if name.startswith(RUNTIME)})

    def _integer(self, raw: Raw, places: Places) -> Node:
        def name(index: int) -> str:
            return raw.input(index) if index >= 0 else ""

        # The channels of a weight with a scale for each.
        axis = 0 if places.rule.operator is CONV2D or raw.attributes.get("transB") else -1
        coded = places.coded or [(at, at + 1, at + 2) for at in range(2, len(raw.inputs), 3)]
        inputs = [
            Port(name(x), self.coding(name(s), name(z), self.types.get(name(x), "uint8"), axis))
            for x, s, z in coded
        ]
        outputs = list(map(Port, raw.outputs))
        if inputs and places.result and name(places.result[0]):
            own = self.types.get(inputs[0].name, "uint8")
            coding = self.coding(name(places.result[0]), name(places.result[1]), own)
            self.types |= dict.fromkeys(raw.outputs, coding.dtype)
            outputs = [port._replace(coding=coding) for port in outputs]
        if places.coded:  # What comes before the first codes is floats.
            inputs[:0] = map(Port, raw.inputs[: places.coded[0][0]])
        inputs += [Port(name(places.bias))] * bool(name(places.bias))
        more = {"axis": raw.attributes.get("axis", -1)} if places.rule.operator is SOFTMAX else {}
        return node_of(raw, places.rule, inputs, outputs, **more)
