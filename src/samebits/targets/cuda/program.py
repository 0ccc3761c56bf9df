"""A problem, prepared for a GPU."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samebits.formula.graph import without_shortcuts
from samebits.formula.value import Level
from samebits.targets.cuda.driver import Device, ptx
from samebits.targets.cuda.kernel import KernelSpec, batch_of, lanes_of
from samebits.targets.cuda.memory import alignment
from samebits.targets.cuda.team import BLOCK, WARP
from samebits.targets.problem import Problem
from samebits.targets.schedule import Stage, schedule
from samebits.targets.tiles import geometry
from samebits.targets.tiling import LANES

ROWS_PER_THREAD = 8  # by column, where no sum fixes the number
LONGEST_RUN = 1 << 14  # of a block that measures a row, and then finds it in the cache
SMALL_BLOCK = 128
WORD = (1 << 64) - 1


class Launch:
    """One stage, with its tiles cut to suit threads. No cut here changes the order of a sum."""

    def __init__(self, stage: Stage, numbers: frozenset[int]) -> None:
        graph, tiling, lanes = stage.graph, stage.tiling, lanes_of(stage.graph)
        if tiling.by_column:
            free = not graph.reductions and not tiling.own_groups
            tile_rows = ROWS_PER_THREAD if free else tiling.tile_rows
            tiling, team = tiling._replace(tile_rows=tile_rows, tile_length=lanes), 1
        else:
            per_thread = lanes * batch_of(graph)
            team = min(1 << ((tiling.tile_length - 1) // per_thread).bit_length(), BLOCK)
            team = LANES // lanes if graph.has_totals else team
            length = tiling.tile_length if graph.reductions else team * per_thread
            tiling = tiling._replace(tile_rows=1, tile_length=length)
        self.threads = team if team > WARP else SMALL_BLOCK
        self.blocks = -(-tiling.tiles * team // self.threads)

        words = [tiling.tiles, team.bit_length() - 1, stage.revisits, *geometry(tiling)]
        self.slots: list[tuple[int, int, int]] = []  # word, buffer, the bits that misalign it
        for value, (buffer, walk) in zip(graph.inputs + graph.outputs, stage.places, strict=True):
            in_vectors = value.level == Level.ELEMENT and not walk
            self.slots.append(
                (len(words), buffer, alignment(value.type, lanes) - 1 if in_vectors else 0)
            )
            words += [0, *(number & WORD for axis in walk or () for number in axis)]
        self.words = array("Q", [*words, 0])  # the last is for `Device.launch`
        self.rows_are_aligned = tiling.rows_start_on(lanes)
        self.spec = KernelSpec(
            graph,
            tiling.by_column,
            tuple(place.buffer in numbers for place in stage.places),
            tuple(len(place.walk or ()) for place in stage.places),
            self.rows_are_aligned,
        )
        self._functions: dict[tuple[Device, bool], Any] = {}

    def run(self, device: Device, buffers: Sequence[int], stream: int) -> None:
        words, misaligned = self.words[:], 0
        for word, buffer, low_bits in self.slots:
            words[word] = buffers[buffer]
            misaligned |= buffers[buffer] & low_bits
        key = (device, self.rows_are_aligned and not misaligned)
        if key not in self._functions:
            self._functions[key] = device.function(self.spec._replace(aligned=key[1]))
        device.launch(self._functions[key], self.blocks, self.threads, stream, words)


class Program:
    """Checks are not run, since reading their outcome would make the host wait."""

    def __init__(self, problem: Problem) -> None:
        graph = without_shortcuts(problem.without_checks().graph)
        plan = schedule(replace(problem, graph=graph), thread_run=LONGEST_RUN)
        numbers = frozenset(i for i, spec in enumerate(problem.specs) if spec.strides is None)
        self.launches = [Launch(stage, numbers) for stage in plan.stages if stage.tiling.tiles]
        self.scratch_bytes, self._offsets = plan.scratch_bytes, plan.scratch_offsets

    def run(self, device: Device, arrays: Sequence[int], scratch: int, stream: int) -> None:
        """`arrays` has each operand's address, or a number's bits, then each result's address."""
        if not device.is_current():
            with device.current():
                return self.run(device, arrays, scratch, stream)
        if self._offsets:
            arrays = [*arrays, *[scratch + offset for offset in self._offsets]]
        for launch in self.launches:
            launch.run(device, arrays, stream)
        return None


def assembly(problem: Problem, architecture: str) -> str:
    """The problem's kernels as PTX, a module each."""
    return "\n".join(ptx(launch.spec, architecture) for launch in Program(problem).launches)
