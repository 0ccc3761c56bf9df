"""A problem, compiled for the CPU."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import cast

import numpy as np

from samebits.compiler import llvm
from samebits.compiler.cpu import block_kernel  # noqa: F401  (it registers its work)
from samebits.compiler.cpu.bundles import BUNDLE, bundled_length
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.layer_work import layer_work
from samebits.compiler.cpu.map_kernel import KernelSpec, can_shift_lanes
from samebits.compiler.cpu.memory import CACHE_LINE, STREAM_FROM_BYTES
from samebits.compiler.cpu.spans import STEP
from samebits.compiler.cpu.strided import walk_record
from samebits.compiler.cpu.work import Kernel, Step, Word, Work, work
from samebits.compiler.layers.schedule import suits_a_table
from samebits.compiler.map.position import geometry
from samebits.compiler.map.schedule import Stage, schedule
from samebits.compiler.problem import Problem, is_packed
from samebits.formula.types import Array
from samebits.formula.value import Level

ELEMENTS_PER_THREAD = 16384  # fewer are done before another thread could start on them


class Loaded:
    """Run it as `launch(address, threads, *operands, *results)`, which gives the failed checks.

    With 0 threads our own pool is used. Any other count goes to OpenMP, if that was adopted.
    """

    def __init__(self, job: Work, arrays: int, numbers: int = 0) -> None:
        """`numbers` has a bit for each operand that is a Python number."""
        steps, offsets, scratch_bytes, is_long = job
        self._records: list[array[int]] = []
        self._waiting: list[tuple[array[int], int, Array]] = []
        header = [len(steps), arrays, numbers, len(offsets), scratch_bytes, is_long]
        self.address = self._address([*header, *steps, *offsets])
        self.launch = jit().launch

        # The constants share one allocation, which NumPy gives huge pages if it is large.
        sizes = [own.nbytes + -own.nbytes % CACHE_LINE for *_, own in self._waiting]
        self.constants = np.empty(sum(sizes) + CACHE_LINE, np.uint8)
        first = self.constants.ctypes.data
        for (record, index, own), at in zip(
            self._waiting, accumulate(sizes, initial=-first % CACHE_LINE), strict=False
        ):
            np.ndarray(own.shape, own.dtype, self.constants, at)[...] = own
            record[index] = first + at
        self._waiting.clear()

    def _address(self, word: Word) -> int:
        if isinstance(word, Step):
            word = [*word[:-1], *word.words]
        if not isinstance(word, list):
            return jit().kernel(cast(Kernel, word)) if hasattr(word, "ir") else int(cast(int, word))
        record = array(
            "q", [0 if isinstance(own, np.ndarray) else self._address(own) for own in word]
        )
        self._waiting += [
            (record, *own) for own in enumerate(word) if isinstance(own[1], np.ndarray)
        ]
        self._records.append(record)
        return record.buffer_info()[0]


class Program(Loaded):
    def __init__(self, problem: Problem) -> None:
        numbers = sum(1 << i for i, spec in enumerate(problem.specs) if spec.strides is None)
        super().__init__(
            work(problem, jit().isa), len(problem.specs) + len(problem.results), numbers
        )


@work.register
def _map_work(problem: Problem, isa: Isa) -> Work:
    if suits_a_table(problem):
        return layer_work(problem, isa)
    plan, is_long = schedule(problem), problem.size >= 2 * ELEMENTS_PER_THREAD
    return Work(list(map(_step, plan.stages)), plan.scratch_offsets, plan.scratch_bytes, is_long)


def _step(stage: Stage) -> Step:
    tiling = stage.tiling
    size = max(tiling.slabs * tiling.extent, 1)
    least_tiles = max(-(-ELEMENTS_PER_THREAD * tiling.tiles // size), 1)
    words: list[Word] = [*geometry(tiling)]
    for buffer, walk in stage.places:
        words += [buffer, walk_record(walk) if walk else 0]
    words += [1 << check.number for check in stage.checks]
    return Step(_kernel_spec(stage), tiling.tiles, least_tiles, stage.revisits, words)


def _kernel_spec(stage: Stage) -> KernelSpec:
    strided = tuple(place.walk is not None for place in stage.places)
    return KernelSpec(
        stage.graph,
        stage.tiling.by_column,
        strided,
        bundled_length(stage),
        _is_large(stage),
        _streams(stage),
    )


def _is_large(stage: Stage) -> bool:
    graph, tiling = stage.graph, stage.tiling
    moved = [
        v for v in graph.inputs + graph.outputs if v.level == Level.ELEMENT and not is_packed(v)
    ]
    size = tiling.slabs * tiling.extent * sum(value.type.itemsize for value in moved)
    return size >= STREAM_FROM_BYTES


def _streams(stage: Stage) -> bool:
    graph, tiling = stage.graph, stage.tiling
    first = graph.outputs[0] if graph.outputs else None
    if first is None or first.level != Level.ELEMENT or is_packed(first) or not _is_large(stage):
        return False
    if stage.places[len(graph.inputs)].walk:
        return False
    if length := bundled_length(stage):
        return STEP % length == 0 and BUNDLE * length >= STEP
    # Only whole cache lines gain, and a short row that starts within one has few of them.
    line = min(CACHE_LINE // first.type.itemsize, STEP)
    return tiling.rows_start_on(line) or (can_shift_lanes(graph) and tiling.length >= 16 * line)


def assembly(job: Problem | Work, isa: Isa) -> str:
    """The kernels, for reading."""
    with llvm.LOCK:
        machine = llvm.machine(isa.triple, isa.model, isa.features)
        steps = job.steps if isinstance(job, Work) else work(job, isa).steps
        kernels = enumerate(dict.fromkeys(_kernels(steps)))
        sources = (kernel.ir(f"stage{index}", isa) for index, kernel in kernels)
        return "\n".join(machine.emit_assembly(llvm.optimised(s, machine)) for s in sources)


def _kernels(word: Word) -> Iterator[Kernel]:
    if hasattr(word, "ir"):
        yield cast(Kernel, word)
    elif isinstance(word, list | tuple):
        for item in word:
            yield from _kernels(item)
