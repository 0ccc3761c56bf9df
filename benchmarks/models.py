"""Whole models beside their runtimes: python -m benchmarks.models PATH... [--match PATTERN]

A folder stands for the networks that `benchmarks.networks` builds into it. Each contender takes an
array and gives a new one. A runtime is timed on one thread and on all, and the quicker counts. A
.tflite file is held against XNNPACK in every dialect, and a .onnx file against ONNX Runtime with
the setting that gives the dialect's bits. The limit is that of the CPU's exact multiply-add, for
the products of a direct convolution. Winograd's transform makes fewer, and so may pass it.
"""

import argparse
import re
import subprocess
import sys
import warnings
from functools import partial
from itertools import chain
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from ai_edge_litert.interpreter import Interpreter

import samebits as sb
from benchmarks import contractions, networks
from benchmarks.timing import medians
from samebits.compiler.cpu.contract.dots import Dot, dots
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.program import Loaded
from samebits.compiler.cpu.work import Step, Work
from samebits.compiler.ir import Function, Variable
from samebits.compiler.lowering import llvm_type
from samebits.formula.types import I32
from samebits.models import feeds
from samebits.operators.contraction import CONV2D, LINEAR
from tests.models import real
from tests.runtimes.litert import RESOLVERS

DIALECTS = {
    ".tflite": ["litert-xnnpack", "litert-optimized", "litert", "tflite-micro", "onnxruntime"],
    ".onnx": ["onnxruntime", "onnxruntime-avx2"],
}
BATCH = 32  # for the models that leave it open
TURNS, TOTALS = 50_000, 12
FIRST_RESULT = """
import sys, time
start = time.perf_counter()
import samebits as sb
from samebits.models import feeds
model = sb.load_model(sys.argv[1])
model.run(feeds.batches(model.graph, None)[0], sys.argv[2])
print(time.perf_counter() - start)
"""


class Multiplying(NamedTuple):
    """A kernel that does nothing but multiply and add, in registers."""

    dot: Dot

    def ir(self, name, isa):
        code, dot = Function(name, "i64", "ptr", "ptr", "i64", "i64"), self.dot
        vector, record = llvm_type(I32, dot.lanes), code.args[0].word(4, "ptr")
        w, totals = (
            dot.weights(record),
            [Variable(record.at(n).load(vector)) for n in range(TOTALS)],
        )
        with code.range(code.args[2] * TURNS, code.args[3] * TURNS):
            for total in totals:
                total.set(dot(total.get(), total.get(), w))
        for total in totals:
            code.do(f"store volatile {total.get()}, {code.stack(vector)}")
        code.finish(code.literal(0))
        return dot.declaration + str(code)


def multiplying(threads):
    """For each exact instruction, a call and the products that it makes."""
    for dot in dots(jit().isa):
        if dot.x.itemsize == dot.w.itemsize and not dot.saturates:
            step = Step(Multiplying(dot), 4 * threads, 1, False, [np.arange(64)])
            program = Loaded(Work([step], (), 0, True), 0)
            count = step.tiles * TURNS * TOTALS * dot.lanes * dot.depth
            yield lambda own=program: own.launch(own.address, 0), count


def products(model, feed):
    plan = model.plan({name: array.shape for name, array in feed.items()}, "onnxruntime")
    layers = [step for step in plan.steps if step.request.operator in (LINEAR, CONV2D)]
    return sum(step.results[0].size * prod(step.operands[1].shape[1:]) for step in layers)


def in_litert(model, x, dialect, threads):
    runner = Interpreter(str(model.path), None, None, threads, RESOLVERS[dialect])
    first, last = (
        own[0]["index"] for own in (runner.get_input_details(), runner.get_output_details())
    )
    runner.resize_tensor_input(first, x.shape)
    runner.allocate_tensors()

    def run():
        runner.set_tensor(first, x)
        runner.invoke()
        return runner.get_tensor(last)

    return run


def in_onnxruntime(model, feed, dialect, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    for entry in (
        real.EXACT_SUMS.items() if dialect == "onnxruntime" != real.onnxruntime_here() else ()
    ):
        options.add_session_config_entry(*entry)
    return partial(ort.InferenceSession(model.path, options).run, None, feed)


class Row(NamedTuple):
    """Times are in microseconds."""

    cell: str
    ours: float
    peer: float
    reference: float | None
    limit: float

    def __str__(self):
        gain, share = self.peer / self.ours, self.limit / self.ours
        goal = "behind" if gain < 1 else "met" if gain >= 2 or share >= 0.7 else "short"
        golden = f"{self.reference / self.ours:.0f}" if self.reference else "-"
        figures = f"{self.ours:,.1f} | {self.peer:,.1f} | {gain:.2f} | {golden} | {share:.0%}"
        return f"| {self.cell} | {figures} | {goal} |"


def rows(path, dialects, pattern, batch):
    model, counts = sb.load_model(path), {1, sb.get_num_threads()}
    (feed,), is_tflite = feeds.batches(model.graph, None), path.suffix == ".tflite"
    ((name, tensor),) = model.inputs.items()
    if batch > 1 and tensor.shape[0] is not None:
        return
    x, limits = feed[name].repeat(batch, 0), dict(enumerate(multiplying(max(counts))))
    peer = partial(in_litert, model, x, "litert-xnnpack")
    for dialect in dialects:
        if not re.search(pattern, cell := f"{path.stem} | {dialect}"):
            continue
        live = real.LITERT if is_tflite else ["onnxruntime", real.onnxruntime_here()]
        if dialect in live and not model.notes:
            real.check(model, feed, dialect)
        peer = peer if is_tflite else partial(in_onnxruntime, model, {name: x}, dialect)
        calls = {"ours": partial(model.run, x, dialect), **{("peer", n): peer(n) for n in counts}}
        calls |= {("limit", n): call for n, (call, _) in limits.items()}
        if is_tflite:
            calls["reference"] = in_litert(model, x, "litert", 1)
        times = medians(calls)
        each = min(times["limit", n] / count for n, (_, count) in limits.items())
        theirs, limit = min(times["peer", n] for n in counts), batch * products(model, feed) * each
        yield Row(cell, times["ours"], theirs, times.get("reference"), limit)


def print_table(title, rows):
    print(f"## {title}\n")
    print("| model | dialect | µs | runtime, µs | x runtime | x reference | of the limit | goal |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    gains = {"the runtime": [], "the reference kernels": []}
    for row in rows:
        print(row, flush=True)
        for own, time in zip(gains.values(), (row.peer, row.reference), strict=True):
            own += [time / row.ours] if time else []
    means = (f"{geometric_mean(own):.2f}x {name}" for name, own in gains.items() if own)
    print(f"\nGeometric mean: {', '.join(means)}.\n")


def first_result(path):
    program = [sys.executable, "-W", "ignore", "-c", FIRST_RESULT, path, DIALECTS[path.suffix][0]]
    return float(subprocess.run(program, capture_output=True, check=True).stdout)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--match", default="", help="a pattern for 'MODEL | DIALECT'")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    paths = [
        own
        for path in arguments.paths
        for own in ([path] if path.suffix in DIALECTS else networks.built(path))
    ]
    for batch, some in ((1, slice(None)), (BATCH, slice(1))):
        groups = (rows(path, DIALECTS[path.suffix][some], arguments.match, batch) for path in paths)
        print_table(f"Batch {batch}", chain.from_iterable(groups))
    if not arguments.match:
        print("Seconds from the import to the first result:", end=" ")
        print(*(f"{path.stem} {first_result(path):.1f}" for path in paths), sep=", ")
        print("\n## Single layers\n")
        contractions.main()


if __name__ == "__main__":
    main()
