"""Who makes and who reads each tensor of a QDQ graph, and what follows from that."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from samebits.formula.types import F32
from samebits.models.arithmetic import NO_LIMITS, Limits
from samebits.models.graph import Coding, Port
from samebits.models.onnx.file import Raw
from samebits.models.onnx.operators import DQ, MOVES, Q, Translator
from samebits.models.views import number

_CLAMPS = ("Relu", "Clip")


class Sink(NamedTuple):
    """The way from a float result to the QuantizeLinear that is its only use."""

    moves: list[Raw]
    clamps: list[Raw]
    limits: Limits
    end: Raw
    coding: Coding


def is_per_tensor(coding: Coding) -> bool:
    scale, zero_point = coding[:2]
    are_constant = isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray)
    return are_constant and np.size(scale) == np.size(zero_point) == 1 and not coding.block_size


def is_same(a: Coding, b: Coding) -> bool:
    values = zip(a[:2], b[:2], strict=True)
    are_alike = is_per_tensor(a) and is_per_tensor(b) and a.dtype == b.dtype
    return are_alike and all(np.ravel(mine) == np.ravel(theirs) for mine, theirs in values)


class Uses:
    def __init__(
        self,
        raws: Sequence[Raw],
        outputs: Collection[str],
        translator: Translator,
        *,
        is_static: bool,
    ) -> None:
        """With static shapes, the runtime folds away each Shape before it looks for groups."""
        self.outputs, self.constants, self.coding_of = (
            outputs,
            translator.constants,
            translator.coding_of,
        )
        self.makers = {name: raw for raw in raws for name in raw.outputs}
        self.measured = {raw.input(0) for raw in raws if raw.op == "Shape"}
        self.readers: dict[str, list[Raw]] = {}
        self.fixed = {"", *self.constants}  # the tensors that no input affects
        for raw in raws:
            for name in raw.inputs if raw.op != "Shape" or not is_static else ():
                self.readers.setdefault(name, []).append(raw)
            if self.fixed.issuperset(raw.inputs):
                self.fixed.update(raw.outputs)
        self.unsigned = {raw.outputs[0] for raw in raws if self._becomes_unsigned(raw)}

    def only_reader(self, name: str) -> Raw | None:
        readers = self.readers.get(name, [])
        is_alone = len(readers) == 1 == len(readers[0].outputs) and name not in self.outputs
        return readers[0] if is_alone else None

    def may_shift(self, name: str, coding: Coding) -> bool:
        """ONNX Runtime makes an int8 pair of Q and DQ into uint8, if it has just one use."""
        has_one_use = len(self.readers.get(name, [])) + (name in self.outputs) == 1
        is_int8 = coding.dtype == "int8" and is_per_tensor(coding)
        return is_int8 and has_one_use and name not in self.fixed

    def _becomes_unsigned(self, raw: Raw) -> bool:
        reader = self.only_reader(raw.outputs[0]) if raw.op == Q and raw.outputs else None
        if not (reader and reader.op == DQ and raw.input(2) and reader.input(2)):
            return False
        return self.may_shift(reader.outputs[0], self.coding_of(raw))

    def codes(self, name: str, coding: Coding) -> Port:
        return Port(name, coding, name in self.unsigned and coding.dtype == "int8")

    def plain_coding(self, raw: Raw) -> Coding | None:
        """That of a Q or DQ of integers in float32, with positive constant scales and no blocks."""
        coding, given = self.coding_of(raw), raw.attributes
        real = given.get("precision" if raw.op == Q else "output_dtype")
        if (
            not isinstance(coding.scale, np.ndarray)
            or coding.scale.dtype != F32
            or coding.block_size
        ):
            return None
        is_plain = "int" in coding.dtype and real in (None, 0, 1) and (coding.scale > 0).all()
        return coding if is_plain else None

    def is_alone(self, raw: Raw) -> bool:
        """Whether only Q and DQ stand next to it."""
        neighbours = [self.makers.get(name) for name in raw.inputs]
        neighbours += [reader for name in raw.outputs for reader in self.readers.get(name, [])]
        return all(own.op in (Q, DQ) for own in neighbours if own)

    def starts_second_pair(self, raw: Raw) -> bool:
        """Whether it is the second Q of a lone Q, DQ, Q and DQ, on two grids of one type."""
        source = self.makers.get(raw.inputs[0])
        if not source:
            return False
        chain = [self.makers.get(source.input(0)), source, raw, self.only_reader(raw.outputs[0])]
        if [own and own.op for own in chain] != [Q, DQ, Q, DQ]:
            return False
        first, second = self.coding_of(source), self.coding_of(raw)
        is_chain = self.only_reader(source.inputs[0]) and self.only_reader(raw.inputs[0])
        return bool(is_chain) and first.dtype == second.dtype and not is_same(first, second)

    def sink(self, name: str, *, adjacent: bool = False) -> Sink | None:
        """Unless it must be `adjacent`, moves and clamps may come before the Q."""
        moves, clamps = list[Raw](), list[Raw]()
        while (
            (raw := self.only_reader(name)) and raw.inputs[0] == name and name not in self.measured
        ):
            if raw.op == Q and (coding := self.plain_coding(raw)) and is_per_tensor(coding):
                return Sink(moves, clamps, self._limits(clamps), raw, coding)
            is_clamp = raw.op in _CLAMPS and all(n in self.constants for n in raw.inputs[1:] if n)
            if adjacent or not (is_clamp or (raw.op in MOVES and raw.op != "Pad")):
                break
            (clamps if is_clamp else moves).append(raw)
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
