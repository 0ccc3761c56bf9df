"""A problem, prepared for a GPU."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial, singledispatch
from typing import Any, Protocol

from samebits.compiler.cuda.driver import Device
from samebits.compiler.cuda.map_kernel import KernelSpec
from samebits.compiler.cuda.memory import alignment
from samebits.compiler.cuda.ptx import Kernel, ptx
from samebits.compiler.cuda.sharing import LONGEST_RUN, share
from samebits.compiler.map.position import geometry
from samebits.compiler.map.schedule import Stage, schedule
from samebits.compiler.problem import Problem
from samebits.compiler.rewrites import cheaper
from samebits.formula.value import Level

WORD = (1 << 64) - 1


class Launch:
    """One stage's kernel and grid. Arrays that turn out not to be aligned take another."""

    def __init__(self, stage: Stage, numbers: frozenset[int], aligned: bool = True) -> None:
        own = share(stage, aligned)
        self.blocks, self.threads = own.blocks, own.threads

        words = [own.tiling.tiles, own.team.bit_length() - 1, stage.revisits, *geometry(own.tiling)]
        self.slots: list[tuple[int, int, int]] = []  # word, buffer, the bits that misalign it
        values = stage.graph.inputs + stage.graph.outputs
        for value, (buffer, walk) in zip(values, stage.places, strict=True):
            in_vectors = own.aligned and value.level == Level.ELEMENT and not walk
            low_bits = alignment(value.type, own.lanes) - 1 if in_vectors else 0
            self.slots.append((len(words), buffer, low_bits))
            words += [0, *(number & WORD for axis in walk or () for number in axis)]
        self.words = array("Q", [*words, 0])  # the last is for `Device.launch`
        self.spec = KernelSpec(
            stage.graph,
            own.tiling.by_column,
            tuple(place.buffer in numbers for place in stage.places),
            tuple(len(place.walk or ()) for place in stage.places),
            own.aligned,
            own.lanes,
            own.batch,
        )
        self.unaligned = cache(partial(Launch, stage, numbers, False))
        self._functions: dict[Device, Any] = {}

    def run(self, device: Device, buffers: Sequence[int], stream: int) -> None:
        words = self.words[:]
        for word, buffer, low_bits in self.slots:
            words[word] = address = buffers[buffer]
            if address & low_bits:
                return self.unaligned().run(device, buffers, stream)
        if device not in self._functions:
            self._functions[device] = device.function(self.spec)
        return device.launch(self._functions[device], self.blocks, self.threads, stream, words)


class Launchable(Protocol):
    @property
    def spec(self) -> Kernel: ...
    def run(self, device: Device, buffers: Sequence[int], stream: int) -> None: ...


@singledispatch
def launches(problem: Problem) -> tuple[Sequence[Launchable], Sequence[int], int]:
    """With each scratch buffer's offset, and the bytes of all. Other nests register theirs."""
    graph = cheaper(problem.graph, has_fma=True)
    plan = schedule(replace(problem, graph=graph), thread_run=LONGEST_RUN)
    numbers = frozenset(i for i, spec in enumerate(problem.specs) if spec.strides is None)
    own = [Launch(stage, numbers) for stage in plan.stages if stage.tiling.tiles]
    return own, plan.scratch_offsets, plan.scratch_bytes


class Program:
    """Checks are not run, since reading their outcome would make the host wait."""

    def __init__(self, problem: Problem) -> None:
        self.launches, self._offsets, self.scratch_bytes = launches(problem.without_checks())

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
