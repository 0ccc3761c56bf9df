"""The block nest on the CPU. A tile is one block for each lane."""

import itertools
from typing import NamedTuple

from samebits.compiler.block.kernel import Kernel, Outline, Target
from samebits.compiler.block.problem import BlockProblem, Stage
from samebits.compiler.cpu.block_spread import can_spread, spread
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import (
    CACHE_LINE,
    PREFETCH_BYTES,
    STREAM_FROM_BYTES,
    STREAMING,
)
from samebits.compiler.cpu.work import Step, Work, work
from samebits.compiler.ir import Function, Reg, Variable
from samebits.formula.loops import turns

_SHARED_WORDS = 4  # with which every stage's record starts
_WORK_PER_THREAD = 32768  # turns of a weight; fewer are done before another thread could start
_LONGEST_PREFETCH = 128  # bytes of a block. Longer ones are for searches, which take their time.


class KernelSpec(NamedTuple):
    outline: Outline
    target: Target
    streams: bool  # the result bypasses the cache
    prefetched: int  # bytes of each block of the first array

    def ir(self, name: str, isa: Isa) -> str:
        code = Function(name, "i64", "ptr", "ptr", "i64", "i64")
        record, buffers, first_tile, end_tile = code.args
        words = map(record.word, itertools.count(_SHARED_WORDS))
        addresses = [buffers.word(next(words), "ptr") for _ in self.outline.adjacent]
        kernel = Kernel(self.outline, self.target, words, addresses)
        failed = Variable(code.literal(0))
        with code.range(first_tile, end_tile) as tile:
            if can_spread(self.outline):
                spread(self.outline, kernel.blocks(tile, code.literal(0)), isa, self.streams)
            else:
                self._prefetch(addresses[0], tile)
                failed.set(kernel.run(tile * self.target.lanes) | failed.get())
        if self.streams:
            code.do("fence seq_cst")
        code.finish(failed.get())
        return f"{code}{STREAMING}"

    def _prefetch(self, array: Reg, tile: Reg) -> None:
        """The processor does not foresee the order in which lanes are filled."""
        size = self.prefetched * self.target.lanes
        with array.code.range(0, size, CACHE_LINE) as line:
            ahead = array.at(tile * size + line + max(size, PREFETCH_BYTES))
            array.code.call("void", "llvm.prefetch.p0", ahead, "i32 0", "i32 3", "i32 1")


@work.register
def _work(problem: BlockProblem, isa: Isa) -> Work:
    steps = [_step(stage, problem, isa) for stage in problem.stages]
    is_long = any(step.tiles >= 2 * step.least_tiles for step in steps)
    scratch = problem.scratch
    return Work(steps, [0] if scratch else [], scratch.nbytes if scratch else 0, is_long)


def target_for(isa: Isa, is_light: bool) -> Target:
    width = 16 if isa.has("avx512bw") else 8 if isa.has("avx2") else 4
    # Two registers of lanes hide a sum's latency. Four share out more of the scalar work, but a
    # search would run out of AVX2's 16, and AVX-512's tables would outgrow the nearest cache.
    registers = 4 if isa.is_arm or (is_light and width < 16) else 2
    return Target(width * registers, width, isa.converts_float16)


def _step(stage: Stage, problem: BlockProblem, isa: Isa) -> Step:
    outline, first, (size,) = Outline.of(stage), stage.places[0], problem.grouping.block_sizes
    trials = max(turns(step) if step.label == "trial" else 1 for step in stage.graph.steps)
    spreads, block_bytes = can_spread(outline), first.step * size
    target = target_for(isa, trials == 1 and size <= 32)
    target = target._replace(lanes=1) if spreads else target
    is_dense = first.walk == ((stage.lanes, block_bytes),) and 0 < block_bytes <= _LONGEST_PREFETCH
    spec = KernelSpec(
        outline,
        target,
        streams=spreads and problem.results[0].nbytes >= STREAM_FROM_BYTES,
        prefetched=block_bytes * (is_dense and not spreads),
    )
    least_tiles = -(-_WORK_PER_THREAD // (target.lanes * stage.rounds * size * trials))
    words = [*(place.buffer for place in stage.places), *stage.words]
    return Step(spec, -(-stage.lanes // target.lanes), least_tiles, False, words)
