"""A file that is damaged, or that lies, gets a one-line error."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import samebits as sb
from samebits.models import feeds
from tests.models import by_hand, networks
from tests.models.by_hand import grids, node, one_node, options, q
from tests.runtimes.litert import Tensor

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
ODD = [0, 1, -1, 2, 3, -2, 7, 64, 255, 4097, 2**16, 2**31 - 1, -(2**31)]
X = np.zeros(4, np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::samebits.models.model.RuntimeDiffersWarning")


def error_of(path, dialect="litert", *, run=True):
    """None if the model runs. A plan that is large is not run."""
    try:
        model = sb.load_model(path)
        plan = model.plan(feeds.usual_shapes(model.graph), dialect, all_tensors=True)
        if run and sum(plan.sizes) < 2**22:
            model.run(feeds.batches(model.graph, None)[0], dialect)
    except ValueError as error:
        text = str(error)
    else:
        return None
    assert "\n" not in text
    assert len(text) < 20_000
    return text


def fuzz(path, mutants, dialect):
    """Gives how many were refused. One in ten of the others is run, as that compiles kernels."""
    refused = 0
    for index, content in enumerate(mutants):
        path.write_bytes(content)
        refused += error_of(path, dialect, run=index % 10 == 0) is not None
    return refused


def with_bytes_changed(content, rng):
    for _ in range(ROUNDS):
        mutant = bytearray(content[: rng.integers(len(content)) if rng.random() < 0.05 else None])
        for at in rng.integers(0, max(len(mutant), 1), rng.integers(1, 6)):
            word = np.int32(rng.choice(ODD)).tobytes() if rng.random() < 0.5 else rng.bytes(1)
            mutant[at & -len(word) : (at & -len(word)) + len(word)] = word
        yield bytes(mutant)


def with_tflite_fields_changed(content, rng):
    for _ in range(ROUNDS):
        model = by_hand.unpacked(content)
        graph = model.subgraphs[0]
        tensor, operator = rng.choice(graph.tensors), rng.choice(graph.operators)
        owners = [graph, tensor, tensor.quantization, model.buffers[tensor.buffer]]
        owners += [operator, operator.builtinOptions, model.operatorCodes[operator.opcodeIndex]]
        fields = [
            (o, k)
            for o in filter(None, owners)
            for k, v in vars(o).items()
            if isinstance(v, int | np.ndarray)
        ]
        owner, key = fields[rng.integers(len(fields))]
        old, odd = getattr(owner, key), rng.choice([*ODD, *range(40)])
        if isinstance(old, int):
            setattr(owner, key, int(odd))
        elif old.size and rng.random() < 0.8:
            old[rng.integers(old.size)] = odd.astype(old.dtype)
        else:
            setattr(owner, key, np.resize(old, rng.integers(6)))
        try:
            yield by_hand.packed(model)
        except TypeError:  # The field cannot hold it.
            continue


def with_onnx_fields_changed(content, rng):
    for _ in range(ROUNDS):
        model = onnx.load_from_string(content)
        graph, odd = model.graph, int(rng.choice(ODD))
        own, other = (graph.node[i] for i in rng.integers(len(graph.node), size=2))
        tensor = graph.initializer[rng.integers(len(graph.initializer))]
        lists = [own.input, own.output, tensor.dims, *(a.ints for a in own.attribute)]
        items = lists[rng.integers(len(lists))]
        new = rng.choice([tensor.name, *other.output, ""]) if items in lists[:2] else odd
        match rng.integers(7):
            case 0:
                own.op_type = other.op_type
            case 1:
                tensor.data_type = int(rng.integers(28))
            case 2:
                name = rng.choice(
                    ["axis", "group", "strides", "pads", "block_size", "alpha", "perm"]
                )
                own.attribute.append(
                    helper.make_attribute(name, [odd, [odd] * 2, "x", 0.5][rng.integers(4)])
                )
            case 3 if items:
                items.pop()
            case 4 if tensor.raw_data:
                tensor.raw_data = np.resize(
                    np.int64(odd).reshape(1).view(np.uint8), len(tensor.raw_data)
                ).tobytes()
            case _ if items:
                items[rng.integers(len(items))] = new
        yield model.SerializeToString()


@pytest.mark.parametrize("mutate", [with_bytes_changed, with_tflite_fields_changed])
@pytest.mark.parametrize("name", ["classifier", "gated", "sequence"])
def test_fuzzing_the_tflite_reader(name, mutate, tmp_path):
    mutants = mutate(networks.tflite(name).read_bytes(), np.random.default_rng(ROUNDS))
    assert 0 < fuzz(tmp_path / "m.tflite", mutants, "litert-optimized") < ROUNDS


@pytest.mark.parametrize("mutate", [with_bytes_changed, with_onnx_fields_changed])
@pytest.mark.parametrize(
    "recipe", [("residual", "QOperator"), ("chain", "QDQ", "int8"), ("attention", "QDQ")], ids=str
)
def test_fuzzing_the_onnx_reader(recipe, mutate, tmp_path):
    mutants = mutate(networks.onnx(*recipe).read_bytes(), np.random.default_rng(ROUNDS))
    assert 0 < fuzz(tmp_path / "m.onnx", mutants, "onnxruntime") < ROUNDS


def lie(owner, **fields):
    return lambda model: vars(owner(model)).update(fields)


def tensor(index):
    return lambda model: model.subgraphs[0].tensors[index]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lie(tensor(1), shape=[2**20, 2**20]), "'t2' is int8 .* but it has 12"),
        (lie(tensor(1), shape=[-3, -4]), "'t2' has shape"),
        (lie(tensor(1), buffer=99), "no item 99 among its Buffers"),
        (lie(tensor(0), shape=[2**30, 4]), "limit of 2 GiB"),
        (lie(tensor(2), shape=[2, 5]), r"says that 't3' has shape \(2, 5\)"),
        (lie(lambda model: model.buffers[2], data=None, offset=2**40, size=12), "but it has 0"),
        (lie(lambda model: model.subgraphs[0].operators[0], inputs=[0, -2]), "no tensors"),
        (lie(lambda model: model.subgraphs[0].operators[0], inputs=[2, 1]), "nothing before it"),
        (lie(lambda model: tensor(1)(model).quantization, scale=[1.0] * 7), "7 values"),
        (lie(lambda model: model.subgraphs[0], tensors=None), "no tensors"),
    ],
)
def test_a_tflite_file_that_lies(change, cause, tmp_path):
    x, w, y = (Tensor(np.ones(shape, np.int8), 0.5) for shape in [(2, 4), (3, 4), (2, 3)])
    path = one_node(
        tmp_path / "m.tflite",
        "FULLY_CONNECTED",
        x,
        w._replace(constant=True),
        y,
        settings=options("FullyConnected"),
    )
    assert error_of(path) is None
    change(model := by_hand.unpacked(path.read_bytes()))
    path.write_bytes(by_hand.packed(model))
    with pytest.raises(ValueError, match=cause):
        raise ValueError(error_of(path))


def external(path, **fields):
    model = by_hand.onnx_model(
        [node("Add", "x w", "t"), q("t", "x", "y")], {"x": X}, grids("int8", x=(1, 0))
    )
    w = model.graph.initializer.add(name="w", data_type=1, dims=[4], data_location=1)
    for key, value in fields.items():
        w.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    path, secret = tmp_path / "model/m.onnx", tmp_path / "secret.bin"
    external(path, location="w.bin", offset=8)
    for file in (secret, tmp_path / "model/w.bin"):
        file.write_bytes(np.arange(6, dtype=np.float32).tobytes())
    assert sb.load_model(path).run(X, "litert")["y"].tolist() == [2, 3, 4, 5]
    (tmp_path / "model/link.bin").symlink_to(secret)
    (tmp_path / "model/up").symlink_to(tmp_path)
    for location in ("../secret.bin", secret, "link.bin", "up/secret.bin", "../model/w.bin"):
        assert "outside the model's folder" in error_of(external(path, location=location))
    os.mkfifo(tmp_path / "model/pipe")
    for fields in (
        {"offset": 12},
        {"offset": -4},
        {"length": 2**50},
        {"length": 8},
        {"offset": "x"},
    ):
        assert error_of(external(path, location="w.bin", **fields))
    for location in ("pipe", "", "none.bin", "a" * 5000):
        assert error_of(external(path, location=location))


def test_small_files_that_stand_for_huge_things(tmp_path):
    stored, path = grids("int8", x=(1, 0)) | {"big": np.int64([2**20, 2**20])}, tmp_path / "m.onnx"
    nodes = [node("ConstantOfShape", "big", "t"), q("t", "x", "y")]
    filled = by_hand.onnx_model(nodes, {"x": X}, stored)
    claimed = by_hand.onnx_model([q("x", "x", "y")], {"x": X}, stored)
    claimed.graph.initializer.add(name="w", data_type=22, dims=[2**20, 2**20], int32_data=[1])
    models = [filled, claimed]
    for callee in (lambda level: level + 1, lambda level: 0):
        models.append(
            model := by_hand.onnx_model([node("F0", "x", "y", domain="local")], {"x": X}, {})
        )
        for level in range(60):
            body = [node(f"F{callee(level)}", *ends, domain="local") for ends in ("ab", "bc")]
            model.functions.append(
                helper.make_function("local", f"F{level}", "a", "c", body, model.opset_import)
            )
    tracemalloc.start()
    for model in models:
        path.write_bytes(model.SerializeToString())
        assert error_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_every_node_that_cannot_be_reproduced_is_named(tmp_path):
    nodes = [
        node("Erf", "x", "a", name="one"),
        node("Softmax", "a", "b", name="two"),
        q("b", "x", "y"),
    ]
    path = by_hand.save_onnx(tmp_path / "m.onnx", nodes, {"x": X}, grids("int8", x=(1, 0)))
    with pytest.raises(
        ValueError, match=r"Erf 'one': samebits has no such .* Softmax 'two': it works on floats"
    ):
        sb.load_model(path)
    refusal = error_of(networks.tflite("classifier"), "executorch")
    assert all(f"{kind} '" in refusal for kind in ("DEPTHWISE_CONV_2D", "MEAN", "SOFTMAX"))
    assert " ADD '" not in refusal


def test_no_runtime_is_loaded_and_a_missing_package_is_named(run_python):
    printed = run_python(f"""
        import sys
        import samebits as sb
        sb.load_model({str(networks.tflite("sequence"))!r})
        print([name for name in sys.modules if "litert.interp" in name or name.startswith("onnx")])
        sys.modules["onnx"] = None
        try:
            sb.load_model({str(networks.onnx("chain"))!r})
        except ValueError as error:
            print(error)
    """)
    assert printed.startswith("[]")
    assert "needs onnx. Install samebits with its 'models' extra." in printed
