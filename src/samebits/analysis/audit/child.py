"""Runs a model in its real runtime. It is a process of its own, as a runtime may crash.

It imports little, to start quickly. Its parent sends a job and then feeds, and it answers each.
"""

import os
import pickle
import struct
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensors: TypeAlias = dict[str, NDArray[Any]]
Run: TypeAlias = Callable[[Tensors], Tensors]

RESOLVERS = {
    "litert-xnnpack": "AUTO",
    "litert-optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "litert": "BUILTIN_REF",
}
_OUTPUTS_FIELD = 8  # of a subgraph, in its table of offsets
_UNREADABLE = ("float8", "float4", "bfloat", "int4", "int2", "string", "seq", "map")


def litert(
    path: str, kernels: str, indexes: Mapping[str, int], wanted: Collection[str], expose: bool
) -> Run:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = Path(path).read_bytes()
    runner = Interpreter(
        model_content=with_outputs(content, [indexes[n] for n in wanted]) if expose else content,
        experimental_op_resolver_type=OpResolverType[RESOLVERS[kernels]],
        num_threads=1,
    )

    def run(feed: Tensors) -> Tensors:
        shapes = {own["index"]: tuple(own["shape"]) for own in runner.get_input_details()}
        for name, array in feed.items():
            if array.shape != shapes[indexes[name]]:
                runner.resize_tensor_input(indexes[name], array.shape)
        runner.allocate_tensors()
        for name, array in feed.items():
            runner.set_tensor(indexes[name], array)
        runner.invoke()
        return {name: runner.get_tensor(indexes[name]) for name in wanted}

    return run


def with_outputs(content: bytes, indexes: list[int]) -> bytes:
    """Asking the interpreter to keep the tensors would turn the default delegate off.

    The new list goes at the end, so that weights outside the flatbuffer keep their offsets.
    """
    from ai_edge_litert import schema_py_generated as schema

    table = schema.Model.GetRootAs(content).Subgraphs(0)._tab
    field, end = table.Pos + table.Offset(_OUTPUTS_FIELD), -(-len(content) // 4) * 4
    listed = np.array([len(indexes), *indexes], "<i4").tobytes()
    padded = content[field + 4 :].ljust(end - field - 4, b"\0")
    return b"".join([content[:field], struct.pack("<i", end - field), padded, listed])


def onnxruntime(
    path: str,
    optimised: bool,
    wanted: Collection[str],
    narrow: Collection[str] = (),
    unsigned: Collection[str] = (),
    settings: Mapping[str, str] | None = None,
) -> Run:
    """`narrow` tensors have under 8 bits. `unsigned` ones are int8 that the runtime makes uint8."""
    import onnx
    import onnxruntime

    model = onnx.load(path, format="protobuf", load_external_data=False)
    outputs = {own.name for own in model.graph.output}
    if not (exposed := [name for name in wanted if name not in outputs]):
        unsigned = ()
    elif model.functions:
        from samebits.models.onnx.file import inlined

        model = inlined(model)
    graph, aliases = model.graph, {name: f"{name} widened" for name in narrow}
    for name, alias in aliases.items():
        graph.node.append(onnx.helper.make_node("Cast", [name], [alias], to=onnx.TensorProto.INT8))
    shifted = _make_unsigned(graph, set(unsigned) - outputs)
    added = {aliases.get(name, name) for name in wanted} - outputs if exposed or narrow else ()
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(added)))

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    folder = {"session.model_external_initializers_file_folder_path": str(Path(path).parent)}
    for key, value in {**folder, **(settings or {})}.items():
        options.add_session_config_entry(key, value)
    source = model.SerializeToString() if added else path
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    types = {own.name: own.type for own in session.get_outputs()}
    names = [n for n in wanted if not any(kind in types[aliases.get(n, n)] for kind in _UNREADABLE)]

    def run(feed: Tensors) -> Tensors:
        # In some releases an input that is also an output is the feed's own memory: so, copies.
        found = map(np.array, session.run([aliases.get(name, name) for name in names], feed))
        pairs = zip(names, found, strict=False)
        return {name: (own ^ 128).view(np.int8) if name in shifted else own for name, own in pairs}

    return run


def _make_unsigned(graph: Any, names: set[str]) -> set[str]:
    """The runtime would not do so to a tensor that is an output, and would then fuse less."""
    from onnx import numpy_helper

    constants = {own.name: own for own in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for index, node in enumerate(graph.node):
        if not names.isdisjoint([*node.input[:1], *node.output[:1]]):
            zero_point = numpy_helper.to_array(constants[node.input[2]]).view(np.uint8) ^ 128
            node.input[2] = f"unsigned zero point {index}"
            graph.initializer.append(numpy_helper.from_array(np.asarray(zero_point), node.input[2]))
            for attribute in [own for own in node.attribute if own.name == "output_dtype"]:
                node.attribute.remove(attribute)
    for info in [own for own in graph.value_info if own.name in names]:
        graph.value_info.remove(info)
    return names


def saturates_pairs() -> bool:
    """Whether ONNX Runtime clips each pair of products to int16 on this processor."""
    import onnxruntime
    from onnx import parser

    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> probe (uint8[1, 2] x) => (int32[1, 1] y)'
        "<int8[2, 1] w = {127, 127}> { y = MatMulInteger(x, w) }"
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    return bool(session.run(None, {"x": np.full((1, 2), 255, np.uint8)})[0].item() == 32767)


def _serve() -> None:
    """Each request is a function's name and arguments, or the number of a run and its feed."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a runtime prints must not be taken for an answer.
    runs: list[Run] = []
    while True:  # until the parent ends it
        target, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = (runs[target] if isinstance(target, int) else globals()[target])(*arguments)
            if callable(answer):
                runs.append(answer)
                answer = len(runs) - 1
        except ImportError as error:
            answer = ImportError(name=error.name)
        except Exception as error:  # Each runtime has error classes of its own.
            answer = ValueError(" ".join(str(error).split()) or type(error).__name__)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    _serve()
