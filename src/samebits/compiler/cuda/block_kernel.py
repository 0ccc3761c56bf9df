"""The block nest on the GPU. A thread takes one block, with its tables in local memory."""

import itertools
from typing import NamedTuple

from samebits.compiler.block.kernel import Kernel, Outline, Target
from samebits.compiler.block.problem import Stage
from samebits.compiler.cuda.launcher import Launch
from samebits.compiler.cuda.map_kernel import NAME
from samebits.compiler.cuda.memory import GLOBAL
from samebits.compiler.cuda.team import special_register
from samebits.compiler.ir import Function

_THREADS = 64  # few, as a tensor has few blocks for so many processors
_TARGET = Target(lanes=1, width=1, needs_alignment=True)


class KernelSpec(NamedTuple):
    outline: Outline

    def ir(self) -> str:
        """Its one parameter is each array's address, and then the stage's words."""
        count = len(self.outline.adjacent) + self.outline.word_count
        code = Function(NAME, "void", f"ptr byval([{count} x i64])", prefix="ptx_kernel")
        words = map(code.literal(code.args[0].name, "ptr").word, itertools.count())
        addresses = [next(words).to("inttoptr", GLOBAL) for _ in self.outline.adjacent]
        kernel = Kernel(self.outline, _TARGET, words, addresses)
        block, size, thread = (special_register(code, name) for name in ("ctaid", "ntid", "tid"))
        number = block * size + thread
        with code.when(number < kernel.count):
            kernel.run(number)
        code.finish()
        return str(code)


def launch(stage: Stage) -> Launch:
    slots = {word: place.buffer for word, place in enumerate(stage.places)}
    spec, words = KernelSpec(Outline.of(stage)), [0] * len(slots) + stage.words
    return Launch(spec, -(-stage.lanes // _THREADS), _THREADS, words, slots)
