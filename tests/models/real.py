"""Every tensor of a model, from its real runtime."""

import warnings
from functools import cache

from tflite_micro import runtime as micro

import samebits as sb
from samebits.analysis.audit import child
from tests.support.bits import assert_same_bits

LITERT = [*child.RESOLVERS, "tflite-micro"]
# On x86 without VNNI this makes constant weights uint8, so that no pair of products saturates.
EXACT_SUMS = {"session.x64quantprecision": "1"}


@cache
def onnxruntime_here():
    return "onnxruntime-avx2" if child.saturates_pairs() else "onnxruntime"


def _in_micro(model, feed, names):
    indexes = [model.graph.indexes[name] for name in names]
    content = child.with_outputs(model.path.read_bytes(), indexes)
    runner = micro.Interpreter.from_bytes(content, arena_size=1 << 25)
    for index, array in enumerate(feed.values()):
        runner.set_input(array, index)
    runner.invoke()
    return {name: runner.get_output(index) for index, name in enumerate(names)}


def tensors(model, feed, dialect, names, settings=None):
    path, graph = str(model.path), model.graph
    if dialect == "tflite-micro":
        return _in_micro(model, feed, names)
    if dialect in child.RESOLVERS:
        return child.litert(path, dialect, graph.indexes, names, names != [*model.outputs])(feed)
    settings = dict(settings or {})
    unsigned = () if "session.qdqisint8allowed" in settings else graph.unsigned
    ports = [node.inputs[0] for node in graph.nodes if node.inputs[0].coding]
    if dialect != onnxruntime_here() and (unsigned or "uint8" in (p.coding.dtype for p in ports)):
        settings |= EXACT_SUMS
    return child.onnxruntime(path, True, names, (), unsigned, settings)(feed)


def check(model, feed, dialect, settings=None):
    """Every tensor, which it gives, and then the outputs of the file as it is."""
    model = model if hasattr(model, "graph") else sb.load_model(model)
    found = {}
    for every in (True, False):
        with warnings.catch_warnings(action="ignore"):
            found[every] = ours = model.run(feed, dialect, every)
        theirs = tensors(model, feed, dialect, list(ours), settings)
        for name, array in ours.items():
            try:
                assert_same_bits(array, theirs[name])
            except AssertionError as error:
                raise AssertionError(f"{name} in {dialect}: {error}") from None
    return found[True]
