"""The loops over windows, for one size of image.

A vector holds some channels of one window, or, if there are few, all those of a run of windows.
Where a window is a whole row with one channel, it holds a run of that row's elements instead.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.layer_kernel import LayerKernel, counting, most_lanes, power_within
from samebits.compiler.ir import Reg, Variable
from samebits.compiler.layers.schedule import Pass
from samebits.compiler.lowering import Lowering, llvm_type, shuffle, splat
from samebits.compiler.window import Axis
from samebits.formula import FLOATS
from samebits.formula.graph import Graph, hoisted, steps_to
from samebits.formula.sums import PLACES
from samebits.formula.types import BOOL
from samebits.formula.value import Level, Value

FEW_CHANNELS = 8
LONGEST_KEPT = 8192  # row, of terms on the stack
UNROLLED = 4  # places along one axis of a window


def _power_around(count: int) -> int:
    return 1 << (count - 1).bit_length()


class WindowKernel(NamedTuple):
    graph: Graph
    rows: Axis
    columns: Axis
    channels: int

    @property
    def runs_along(self) -> bool:
        is_row = self.columns == Axis(self.columns.length, self.columns.length)
        return is_row and self.rows == Axis(1) and self.channels == 1

    @property
    def vector(self) -> tuple[int, int]:
        """The windows and the channels that one holds."""
        lanes = most_lanes(self.graph)
        if self.channels >= FEW_CHANNELS:
            return 1, min(lanes, power_within(self.channels))
        fitting = min(lanes, 32, 128 // self.columns.stride) // self.channels
        return power_within(min(fitting, self.columns.outputs)), self.channels

    @property
    def vectors(self) -> tuple[int, int]:
        """How many span a row of windows, and the channels. The last overlaps the one before."""
        windows, channels = self.vector
        return -(-self.columns.outputs // windows), -(-self.channels // channels)

    def ir(self, name: str, isa: Isa) -> str:
        return str((_Along if self.runs_along else _Across)(name, self, isa).code)


def tiled(stage: Pass) -> tuple[WindowKernel, int, int, list[int]]:
    """As for a move. A tile is one vector of windows."""
    images, rows, columns, channels = stage[3:]
    kernel = WindowKernel(stage.graph, rows, columns, channels)
    (across, deep), (windows, own) = kernel.vectors, kernel.vector
    size = images * rows.length * columns.length * channels
    tiles = images * rows.outputs * across * deep
    return kernel, tiles, windows * own * rows.size * columns.size, [size]


class _Windows(LayerKernel):
    def __init__(self, name: str, spec: WindowKernel, isa: Isa) -> None:
        super().__init__(name, spec.graph, isa)
        self.spec, (self.result,) = spec, self.graph.outputs
        (self.x,) = (value for value in spec.graph.inputs if value.level == Level.ELEMENT)
        self.write()
        self.code.finish(self.code.literal(0))

    def write(self) -> None:
        raise NotImplementedError

    def source(self, at: Reg) -> Reg:
        return self.address(self.x).at(at, llvm_type(self.x.type))

    def store(self, at: Reg, vector: Reg) -> None:
        self.target.at(at, llvm_type(self.result.type)).store(vector)


class _Along(_Windows):
    def write(self) -> None:
        most = min(most_lanes(self.spec.graph), power_within(self.spec.columns.length))
        self.kept: dict[Value, Reg] = {}
        self.vectors = {lanes: self.splats(lanes) for lanes in (1, most)}
        with self.code.range(self.first, self.end) as self.row:
            self.once = self.lowering(1, dict.fromkeys(PLACES, self.code.literal(0, "i32")))
            for reduction in self.graph.reductions:
                # Floats must be added in turn.
                self.reduce(reduction, 1 if reduction.type in FLOATS else most)
            if self.result.level == Level.GROUP:
                self.store(self.row, self.once[self.result])
            else:
                for at, _, vector in self.along(self.result, most):
                    self.store(at, vector)

    def reduce(self, reduction: Value, lanes: int) -> None:
        so_far = Variable(nothing := self.lowering(lanes, {}).identity(reduction))
        for _, repeated, terms in self.along(reduction.args[0], lanes):
            if self.spec.columns.length % lanes:
                places = counting(repeated * -1, range(lanes))
                terms = _within(places, lanes, lanes).choose(terms, nothing)
            so_far.set(self.once.combine(reduction, terms, so_far.get()))
        self.once.known[reduction] = self.once.fold_lanes(reduction, so_far.get(), lanes)

    def along(self, wanted: Value, lanes: int) -> Iterator[tuple[Reg, Reg, Reg]]:
        """Each vector's place, how many of its lanes the one before has had, and its values."""
        length, needed = self.spec.columns.length, Graph((wanted,)).steps
        steady = {own: splat(self.once[own], lanes) for own in hoisted([wanted])}
        with self.code.range(0, length, lanes) as start:
            at = start.at_most(length - lanes) if length % lanes else start
            rows = {self.x: self.source(self.row * length)} | self.kept
            known = {
                own: row.at(at, llvm_type(own.type)).load(llvm_type(own.type, lanes))
                for own, row in rows.items()
            }
            lowering = self.lowering(lanes, self.vectors[lanes] | steady | known, self.once.known)
            yield self.row * length + at, start - at, lowering[wanted]
            for own in self.worth_keeping() & set(needed) - set(rows):
                self.kept[own] = self.code.stack(llvm_type(own.type), length)
                self.kept[own].at(at, llvm_type(own.type)).store(lowering[own])

    def worth_keeping(self) -> set[Value]:
        """What both the last reduction and the result need of each element."""
        if self.spec.columns.length > LONGEST_KEPT:
            return set()
        earlier = Graph(self.graph.reductions[-1].args).steps
        later = steps_to(
            [self.result], stop=lambda own: own in earlier or own.level < Level.ELEMENT
        )
        return {own for own in later if own in earlier and own.level == Level.ELEMENT}


class _Across(_Windows):
    def write(self) -> None:
        spec, code = self.spec, self.code
        (windows, channels), (across, deep) = spec.vector, spec.vectors
        # Each lane's window and channel. Spare lanes repeat the last.
        self.used, self.lanes = windows * channels, _power_around(windows * channels)
        self.own = [divmod(min(lane, self.used - 1), channels) for lane in range(self.lanes)]
        self.size, vectors, per_row = self.sizes.word(0), self.splats(self.lanes), across * deep
        with code.range(self.first // per_row, (self.end - 1) // per_row + 1) as line:
            self.image, self.row = line // spec.rows.outputs, line % spec.rows.outputs
            first, end = (tile - line * per_row for tile in (self.first, self.end))
            with code.range(first.at_least(0), end.at_most(per_row)) as number:
                self.column = (number // deep * windows).at_most(spec.columns.outputs - windows)
                self.channel = (number % deep * channels).at_most(spec.channels - channels)
                self.windows(line, vectors)

    def windows(self, line: Reg, vectors: dict[Value, Reg]) -> None:
        spec, lanes = self.spec, self.lanes
        starts = (self.row, self.column, self.channel)
        places = map(counting, starts, ([0] * lanes, *zip(*self.own, strict=True)))
        once = self.lowering(lanes, vectors | dict(zip(PLACES, places, strict=True)))
        for reduction in self.graph.reductions:
            so_far = Variable(nothing := once.identity(reduction))
            for _, inside, terms in self.taps(reduction.args[0], once):
                terms = inside.choose(terms, nothing) if inside else terms
                so_far.set(once.combine(reduction, terms, so_far.get()))
            once.known[reduction] = so_far.get()
        if self.result.level == Level.GROUP:
            at = (line * spec.columns.outputs + self.column) * spec.channels + self.channel
            self.store(at, shuffle(once[self.result], self.result.type, range(self.used)))
        else:
            for at, _, vector in self.taps(self.result, once):
                self.store(at, shuffle(vector, self.result.type, range(self.used)))

    def taps(self, wanted: Value, once: Lowering) -> Iterator[tuple[Reg, Reg | None, Reg]]:
        """For each place in the windows: where it is, in which lanes it exists, and its values."""
        (_, rows, columns, channels), windows = self.spec, self.spec.vector[0]
        for value in hoisted([wanted]):
            once[value]
        for row in self.places(rows, self.row, skips=True):
            start = (self.image * rows.length + row) * columns.length * channels + self.channel
            for column in self.places(columns, self.column, skips=windows == 1):
                inside, at = None, start + column * channels
                if windows > 1 and (columns.before or columns.after):
                    inside = self.inside(column)
                yield (
                    at,
                    inside,
                    self.lowering(self.lanes, once.known | {self.x: self.load(at)})[wanted],
                )

    def inside(self, column: Reg) -> Reg:
        """The lanes that are not in the padding. Their offsets are small, so bytes can tell."""
        columns, lanes = self.spec.columns, self.lanes
        offsets = counting(
            self.code.literal(0), [own * columns.stride for own, _ in self.own], "i8"
        )
        before, last = (
            splat((column * -1 + end).at_least(-1).at_most(127).to("trunc", "i8"), lanes)
            for end in (-1, columns.length - 1)
        )
        mask = llvm_type(BOOL, lanes)
        return offsets.apply("icmp sgt", before, mask) & offsets.apply("icmp sle", last, mask)

    def places(self, axis: Axis, window: Reg, *, skips: bool) -> Iterator[Reg]:
        start, is_short = window * axis.stride - axis.before, axis.size <= UNROLLED
        with ExitStack() as loop:
            unrolls = axis.size == 1 or (is_short and self.result.level == Level.GROUP)
            counts = map(self.code.literal, range(axis.size))
            for count in counts if unrolls else [loop.enter_context(self.code.range(0, axis.size))]:
                place = start + count * axis.dilation
                with ExitStack() as guard:
                    if skips and (axis.before or axis.after):
                        guard.enter_context(self.code.when(_within(place, axis.length, 1)))
                    yield place

    def load(self, at: Reg) -> Reg:
        type, step = self.x.type, self.spec.columns.stride * self.spec.channels
        if self.spec.channels >= FEW_CHANNELS:
            return self.source(at).load(llvm_type(type, self.lanes))
        # More is read than is used, which at the ends of the array has to go by way of a copy.
        picks = [window * step + channel for window, channel in self.own]
        code, span = self.code, max(_power_around(picks[-1] + 1), 2)
        spare, address = code.stack(llvm_type(type), span), Variable(self.source(at))
        with code.when((at < 0) | (at + span > self.size)):
            address.set(spare)
            with code.range(0, span) as item:
                nearest = self.source((at + item).at_most(self.size - 1).at_least(0))
                spare.at(item, llvm_type(type)).store(nearest.load(llvm_type(type)))
        return shuffle(address.get().load(llvm_type(type, span)), type, picks)


def _within(places: Reg, length: int, lanes: int) -> Reg:
    limit = f"splat (i32 {length})" if lanes > 1 else str(length)
    return places.apply("icmp ult", places.code.literal(limit), llvm_type(BOOL, lanes))
