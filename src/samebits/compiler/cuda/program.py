"""A problem, prepared for a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, singledispatch

from samebits.compiler.block.problem import BlockProblem
from samebits.compiler.cuda import block_kernel
from samebits.compiler.cuda.driver import Device
from samebits.compiler.cuda.launcher import Launch, Loaded
from samebits.compiler.cuda.map_kernel import KernelSpec
from samebits.compiler.cuda.memory import alignment
from samebits.compiler.cuda.ptx import ptx
from samebits.compiler.cuda.sharing import LONGEST_RUN, share
from samebits.compiler.map.position import geometry
from samebits.compiler.map.schedule import Stage, schedule
from samebits.compiler.problem import Problem
from samebits.compiler.rewrites import cheaper
from samebits.formula.value import Level

Launches = tuple[Sequence[Launch], Sequence[int], int]


@singledispatch
def launches(problem: Problem, offsets: Sequence[int]) -> Launches:
    """With each scratch buffer's offset, and the bytes of all. Other nests register theirs."""
    graph = cheaper(problem.graph, has_fma=True)
    plan = schedule(replace(problem, graph=graph), thread_run=LONGEST_RUN)
    own = [_launch(stage, problem, offsets) for stage in plan.stages if stage.tiling.tiles]
    return own, plan.scratch_offsets, plan.scratch_bytes


def _launch(stage: Stage, problem: Problem, offsets: Sequence[int]) -> Launch:
    own, values = share(stage, arrays_aligned=True), stage.graph.inputs + stage.graph.outputs
    for value, (buffer, walk) in zip(values, stage.places, strict=True):
        in_vectors = own.aligned and value.level == Level.ELEMENT and not walk
        if (
            in_vectors
            and buffer < len(offsets)
            and offsets[buffer] % alignment(value.type, own.lanes)
        ):
            own = share(stage, arrays_aligned=False)
    words = [own.tiling.tiles, own.team.bit_length() - 1, stage.revisits, *geometry(own.tiling)]
    slots = {}
    for buffer, walk in stage.places:
        slots[len(words)] = buffer
        words += [0, *(number for axis in walk or () for number in axis)]
    numbers = [index for index, spec in enumerate(problem.specs) if spec.strides is None]
    spec = KernelSpec(
        stage.graph,
        own.tiling.by_column,
        tuple(place.buffer in numbers for place in stage.places),
        tuple(len(place.walk or ()) for place in stage.places),
        own.aligned,
        own.lanes,
        own.batch,
    )
    return Launch(spec, own.blocks, own.threads, words, slots)


@launches.register
def _of_blocks(problem: BlockProblem, offsets: Sequence[int]) -> Launches:
    own, scratch = list(map(block_kernel.launch, problem.stages)), problem.scratch
    return (own, [0], scratch.nbytes) if scratch else (own, [], 0)


class Program:
    """Checks are not run, since reading their outcome would make the host wait.

    `offsets` say how far the first arrays start from an aligned address. The rest are aligned.
    """

    def __init__(self, problem: Problem, offsets: Sequence[int] = ()) -> None:
        self.launches, self._scratch, self.scratch_bytes = launches(
            problem.without_checks(), offsets
        )
        self._by_value = [spec.type.itemsize * (spec.strides is None) for spec in problem.specs]
        self._by_value += [0] * len(problem.results)
        self.on = cache(self._loaded)

    def _loaded(self, device: Device) -> Loaded:
        return Loaded(device, self.launches, self._by_value, self._scratch)


def assembly(problem: Problem, architecture: str) -> str:
    """The problem's kernels as PTX, a module each."""
    return "\n".join(ptx(launch.spec, architecture) for launch in Program(problem).launches)
