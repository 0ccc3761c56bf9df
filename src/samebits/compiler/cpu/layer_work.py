"""The stages of a layer without weights, as the CPU runs them."""

from itertools import accumulate

from samebits.compiler.cpu import move_kernel, window_kernel
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.layer_kernel import buffer_names
from samebits.compiler.cpu.work import Step, Work, work
from samebits.compiler.layers.problems import Pieced, Windowed
from samebits.compiler.layers.schedule import Move, Pass, Schedule
from samebits.compiler.problem import Problem

WORTH_A_THREAD = 1 << 17  # bytes of vectors, summed over every step


@work.register(Pieced)
@work.register(Windowed)
def layer_work(problem: Problem, isa: Isa) -> Work:
    plan = Schedule(problem)
    steps = [_step(stage, isa) for stage in plan.stages]
    *offsets, size = accumulate((-(-size // 64) * 64 for size in plan.scratch), initial=0)
    return Work(steps, offsets, size, any(step.tiles >= 2 * step.least_tiles for step in steps))


def _step(stage: Move | Pass, isa: Isa) -> Step:
    tiled = move_kernel.tiled(stage, isa) if isinstance(stage, Move) else window_kernel.tiled(stage)
    kernel, tiles, elements, sizes = tiled
    cost = sum(step.type.itemsize for step in stage.graph.steps if step.level)
    buffers = [stage.target.buffer, *map(stage.buffers.__getitem__, buffer_names(stage.graph))]
    least_tiles = -(-WORTH_A_THREAD // max(elements * cost, 1))
    return Step(kernel, tiles, least_tiles, backwards=False, words=buffers + sizes)
