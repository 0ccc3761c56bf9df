"""Whole models beside their runtimes: python -m benchmarks.models PATH... [--match PATTERN]

A folder stands for the networks that `benchmarks.networks` builds into it. Each contender takes an
array and gives a new one, at batch 1. A runtime is timed on one thread and on all, and the quicker
counts. A .tflite file is held against XNNPACK in every dialect, and a .onnx file against ONNX
Runtime with the setting that gives the dialect's bits.
"""

import argparse
import re
import subprocess
import sys
import warnings
from functools import partial
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from ai_edge_litert.interpreter import Interpreter

import samebits as sb
from benchmarks import networks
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
    runner.allocate_tensors()
    first, last = (
        own[0]["index"] for own in (runner.get_input_details(), runner.get_output_details())
    )

    def run():
        runner.set_tensor(first, x)
        runner.invoke()
        return runner.get_tensor(last)

    return run


def in_onnxruntime(model, feed, dialect, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    for entry in real.EXACT_SUMS.items() if dialect != real.onnxruntime_here() else ():
        options.add_session_config_entry(*entry)
    return partial(ort.InferenceSession(model.path, options).run, None, feed)


def rows(path, pattern):
    """For each dialect: microseconds for us, the runtime, the reference kernels and the limit."""
    model, counts = sb.load_model(path), {1, sb.get_num_threads()}
    (feed,), is_tflite = feeds.batches(model.graph, None), path.suffix == ".tflite"
    (x,) = feed.values()
    limits = dict(enumerate(multiplying(max(counts))))
    for dialect in DIALECTS[path.suffix]:
        if not re.search(pattern, cell := f"{path.stem} | {dialect}"):
            continue
        if (
            dialect in (real.LITERT if is_tflite else ["onnxruntime", real.onnxruntime_here()])
            and not model.notes
        ):
            real.check(model, feed, dialect)
        peer = (
            partial(in_litert, model, x, "litert-xnnpack")
            if is_tflite
            else partial(in_onnxruntime, model, feed, dialect)
        )
        calls = {"ours": partial(model.run, x, dialect), **{("peer", n): peer(n) for n in counts}}
        calls |= {("limit", n): call for n, (call, _) in limits.items()}
        if is_tflite:
            calls["reference"] = in_litert(model, x, "litert", 1)
        times = medians(calls)
        limit = products(model, feed) * min(
            times["limit", n] / count for n, (_, count) in limits.items()
        )
        yield (
            cell,
            times["ours"],
            min(times["peer", n] for n in counts),
            times.get("reference"),
            limit,
        )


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
    print(
        "| model | dialect | µs | runtime, µs | x runtime | x reference | multiply limit | goal |"
    )
    print("|---|---|--:|--:|--:|--:|--:|---|")
    against_peers, against_reference = [], []
    for cell, ours, peer, reference, limit in (
        row for path in paths for row in rows(path, arguments.match)
    ):
        against_peers.append(peer / ours)
        against_reference += [reference / ours] if reference else []
        goal = (
            "behind"
            if peer < ours
            else "met"
            if peer >= 2 * ours or limit >= 0.7 * ours
            else "short"
        )
        golden = f"{reference / ours:.0f}" if reference else "-"
        figures = f"{ours:,.1f} | {peer:,.1f} | {peer / ours:.2f} | {golden} | {limit / ours:.0%}"
        print(f"| {cell} | {figures} | {goal} |", flush=True)
    print(f"\nGeometric mean: {geometric_mean(against_peers):.2f}x the runtime", end="")
    print(
        f", {geometric_mean(against_reference):.0f}x the reference kernels."
        if against_reference
        else "."
    )
    print("Seconds from the import to the first result:", end=" ")
    print(*(f"{path.stem} {first_result(path):.1f}" for path in paths), sep=", ")


if __name__ == "__main__":
    main()
