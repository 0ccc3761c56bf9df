"""What `samebits quantize` stores, and what `samebits dequantize` gives back."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import samebits as sb
from samebits.checkpoint import dequantize_checkpoint, quantize_checkpoint
from tests.cli.support import QUANTIZE, contents, normal, present
from tests.runtimes.pytorch import to_numpy, to_torch
from tests.support import calls
from tests.support.bits import arrays_in, assert_same_bits

WEIGHTS = {
    np.dtype(t).name: to_torch(calls.tensor((5, 35, 3), t, finite=True)) for t in calls.FLOAT_TYPES
}
OTHERS = {
    "bias": torch.ones(3),
    "steps": torch.tensor(7),
    "flags": torch.ones(3, 3, dtype=torch.bool),
    "fp8": torch.ones(3, 3).to(torch.float8_e4m3fn),
}
HERE = Path(__file__).parent
# The weights of the version 1 files, which int4 holds exactly.
QUARTERS = [[k / 4 for k in (-6, *range(row, row + 3), 9)] for row in range(3)]


@pytest.fixture
def source(cli):
    save_file(WEIGHTS | OTHERS | {"empty": torch.ones(0, 4)}, "in.safetensors", {"format": "pt"})
    return Path("in.safetensors")


def assert_round_trip(name, x, params, dialect):
    """The files hold what the operators give for the whole tensor."""
    stored, q = load_file("out.safetensors"), sb.quantize(x, params, dialect)
    bits = params.dtype.bits
    assert_same_bits(stored[name], sb.pack(q.codes, bits) if bits <= 4 else q.codes)
    parts = ("min", "max") if isinstance(q.params, sb.Range) else ("scale", "zero_point")
    for part, expected in zip(parts, arrays_in(q.params), strict=True):
        actual = stored[f"{name}_{part}"].double().numpy()
        assert np.array_equal(np.broadcast_to(actual, np.shape(expected)), expected)
    restored = sb.dequantize(q, dialect, x.dtype)
    assert_same_bits(to_numpy(load_file("back.safetensors")[name]), restored)
    x, restored = x.astype(np.float64), restored.astype(np.float64)
    return np.sqrt(np.square(restored - x).sum() / np.square(x).sum())


@pytest.mark.parametrize(
    ("dialect", "params", "options"),
    [
        ("pytorch", sb.Dynamic(), ""),
        ("executorch", sb.Dynamic("int16", 0), "--dtype int16 --axis 0"),
        ("tensorflow", sb.Dynamic("uint2", -1), "--dtype uint2 --axis -1"),
        (
            "onnxruntime",
            sb.Dynamic("int4", 1, 16, True),
            "--dtype int4 --axis 1 --block-size 16 --symmetric",
        ),
    ],
)
def test_a_round_trip(dialect, params, options, cli, source):
    report = cli(*QUANTIZE[:-1], dialect, *options.split(), "--json")
    assert (report["converted"], report["copied"]) == (5, 4)
    assert cli("dequantize", "out.safetensors", "back.safetensors", "--json")["converted"] == 5
    errors = {own["tensor"]: own["error"] for own in report["errors"]}
    for name, weight in WEIGHTS.items():
        error = assert_round_trip(name, to_numpy(weight), params, dialect)
        assert errors[name] == pytest.approx(error, 1e-6)
    back = load_file("back.safetensors")
    assert (back.keys(), back["empty"].shape) == (load_file(source).keys(), (0, 4))
    assert all(
        back[name].dtype == own.dtype and back[name].tolist() == own.tolist()
        for name, own in OTHERS.items()
    )
    metadata = safe_open("out.safetensors", "pt").metadata()
    assert (metadata["format"], metadata["samebits.format_version"]) == ("pt", "2")
    assert safe_open("back.safetensors", "pt").metadata() == {"format": "pt"}


def round_trip(x, params, dialect):
    save_file({"w": to_torch(x)}, "in.safetensors")
    summary = quantize_checkpoint("in.safetensors", "out.safetensors", params, dialect)
    dequantize_checkpoint("out.safetensors", "back.safetensors")
    error = assert_round_trip("w", x, params, dialect)
    assert summary.errors[0].error == pytest.approx(error, 1e-6)


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_dialect(dialect, cli):
    x = calls.tensor((6, 40), ml_dtypes.bfloat16, finite=True)
    round_trip(x, sb.Dynamic("int8", 0, symmetric=True), dialect)


@pytest.mark.parametrize("dtype", ["int8", "uint4", "int2"])
@pytest.mark.parametrize(
    ("axis", "block_size"), [(None, None), (0, None), (1, None), (-3, 5), (1, 2), (2, 4)]
)
def test_a_tensor_of_many_pieces(dtype, axis, block_size, cli, monkeypatch):
    """Rows of 21 codes do not end on a byte, and the last piece and block are short."""
    monkeypatch.setattr("samebits.checkpoint.rows.PIECE_BYTES", 600)
    x = np.random.default_rng(0).uniform(-1, 2, (53, 3, 7)).astype(np.float32)
    round_trip(x, sb.Dynamic(dtype, axis, block_size), "onnxruntime")


@pytest.mark.parametrize(
    ("spelling", "low", "high", "type", "shape"),
    [
        ("-127..127", -127, 127, torch.int8, (8, 64)),
        ("0..1000", 0, 1000, torch.uint16, (8, 64)),
        ("-7..7", -7, 7, torch.uint8, (256,)),
    ],
)
def test_any_range_of_codes(spelling, low, high, type, shape, cli):
    x = normal(8, 64).numpy()
    save_file({"w": torch.from_numpy(x)}, "in.safetensors")
    cli(*QUANTIZE, "--dtype", spelling)
    cli("dequantize", "out.safetensors", "back.safetensors")
    params = sb.Dynamic(sb.Int(low, high))
    assert_round_trip("w", x, params, "pytorch")
    stored = load_file("out.safetensors")["w"]
    assert (stored.dtype, stored.shape) == (type, shape)


@pytest.mark.parametrize(
    ("options", "offset", "type", "shape", "bits"),
    [
        ("--dtype int4 --symmetric", 0, torch.int8, (), 5 + 8 / 8192),
        ("--dtype uint4 --symmetric", 0, torch.uint8, (), 5 + 8 / 8192),
        ("--dtype int4", 10, torch.int8, (), 5 + 8 / 8192),
        ("--dtype int4", 0, torch.int8, (32, 8), 5.25),
        ("--dtype uint8", 0, torch.uint8, (32, 8), 9.25),
        ("--dtype int16", 0, torch.int16, (32, 8), 17.5),
    ],
)
def test_zero_points_and_bits_a_weight(options, offset, type, shape, bits, cli):
    save_file({"w": normal(32, 256) + offset, "bias": normal(999)}, "in.safetensors")
    printed = cli(*QUANTIZE, "--axis", 1, "--block-size", 32, *options.split())
    stored = load_file("out.safetensors")
    assert (stored["w_zero_point"].dtype, stored["w_zero_point"].shape) == (type, shape)
    assert 8 * sum(own.nbytes for name, own in stored.items() if name != "bias") / 8192 == bits
    assert f"{bits:.2f} bits a weight" in printed


def test_every_tensor_is_aligned(cli, source):
    cli(*QUANTIZE, "--dtype", "int16", "--axis", 0)
    data = Path("out.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, tensor in load_file("out.safetensors").items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_npy_in_and_out(convert, cli, monkeypatch):
    monkeypatch.setattr("samebits.checkpoint.rows.PIECE_BYTES", 700)
    x = calls.tensor((6, 40), finite=True)
    np.save("layer.npy", convert(x))
    options = "--dialect litert --axis 1 --block-size 8"
    cli("quantize", "layer.npy", "q.safetensors", *options.split())
    cli("dequantize", "q.safetensors", "back.npy")
    assert set(load_file("q.safetensors")) == {"layer", "layer_scale", "layer_zero_point"}
    assert_same_bits(np.load("back.npy"), sb.fake_quantize(x, sb.Dynamic("int8", 1, 8), "litert"))


def test_an_empty_tensor_costs_nothing_whatever_its_shape(cli):
    save_file({"w": torch.ones(0, 2**40), "v": torch.ones(2**40, 0)}, "in.safetensors")
    assert cli(*QUANTIZE, "--axis", 1, "--json")["bytes_written"] == 10
    cli("dequantize", "out.safetensors", "back.safetensors")
    assert load_file("back.safetensors")["v"].shape == (2**40, 0)


def test_an_inconsistent_checkpoint(cli, source):
    assert "not written by samebits" in cli.error("dequantize", source, "back.safetensors")
    cli(*QUANTIZE, "--axis", 0)
    assert "already quantized" in cli.error(
        "quantize", "out.safetensors", "again.safetensors", "--dialect", "mxnet"
    )
    tensors, metadata = load_file("out.safetensors"), safe_open("out.safetensors", "pt").metadata()
    record = json.loads(metadata["samebits.tensors"])["float32"]

    def with_record(**fields):
        return {"samebits.tensors": json.dumps({"float32": record | fields})}

    for changed, notes, message in [
        (tensors, {"samebits.format_version": "3"}, "format version 3"),
        (tensors, {"samebits.tensors": "[1]"}, "metadata is damaged"),
        (tensors, {"samebits.tensors": "[" * 100_000}, "nested more than 100 deep"),
        (tensors, with_record(block_size=0), "metadata is damaged"),
        (tensors, with_record(axis="0"), "metadata is damaged"),
        (tensors, with_record(shape=[]), "metadata is damaged"),
        (tensors, with_record(packed_bits=4), "metadata is damaged"),
        (tensors, with_record(axis=3), "axis=3 is out of range"),
        (tensors, {"samebits.dialect": "other"}, "dialect 'other' is unknown"),
        (
            {k: v for k, v in tensors.items() if k != "float32_scale"},
            {},
            "'float32_scale', which is missing",
        ),
        (tensors | {"float32": torch.ones(3)}, {}, "its metadata needs I8"),
        (tensors | {"float32_scale": torch.ones(6)}, {}, "needs numbers of shape (5,)"),
        (tensors | {"float32_scale": torch.tensor(torch.nan)}, {}, "scale must be finite"),
    ]:
        save_file(changed, "bad.safetensors", metadata | notes)
        assert message in cli.error("dequantize", "bad.safetensors", "back.safetensors")
    assert "back.safetensors" not in present()


@pytest.mark.parametrize("name", ["affine", "range"])
def test_a_file_of_version_1_still_opens(name, cli):
    cli("dequantize", HERE / f"version-1-{name}.safetensors", "back.safetensors")
    back = load_file("back.safetensors")
    assert (back["weight"].dtype, back["weight"].tolist()) == (torch.float16, QUARTERS)
    assert back["bias"].tolist() == [1, 2, 3]


def test_a_folder_of_version_1_still_opens(cli):
    """It has int32 zero points for its blocks, and a subfolder that was copied as floats."""
    cli("dequantize", HERE / "version-1-folder", "back")
    before, after = contents(HERE / "version-1-folder"), contents("back")
    assert after.keys() == before.keys()
    for name in ("config.json", "2_Dense/model.safetensors"):
        assert after[name] == before[name]
    places = json.loads(after["model.safetensors.index.json"])["weight_map"]
    assert {name: load_file(f"back/{own}")[name].tolist() for name, own in places.items()} == {
        "a.bias": [1, 2, 3],
        "a.weight": QUARTERS,
        "b.weight": (2 * np.array(QUARTERS)).tolist(),
    }


@pytest.mark.parametrize(
    ("dialect", "dynamic", "bits"),
    [
        ("torchao", sb.Dynamic("float8_e5m2fnuz", (1, 0), (16, 8)), 8.25),
        ("onnxruntime", sb.Dynamic("int4", (0, 1), (8, 16)), 4.25),
        ("ocp", sb.Dynamic("mxfp6_e3m2"), 8.25),
        ("modelopt", sb.Dynamic("nvfp4", 0), 4.5),
        ("compressed-tensors", sb.Dynamic("nvfp4"), 4.5),
        ("compressed-tensors", sb.Dynamic("mxfp4"), 4.25),
    ],
    ids=str,
)
def test_float_formats_and_blocks_over_two_axes(dialect, dynamic, bits, cli, monkeypatch):
    monkeypatch.setattr("samebits.checkpoint.rows.PIECE_BYTES", 700)
    x = calls.tensor((80, 64), finite=True) * np.linspace(1, 3, 80, dtype=np.float32)[:, None]
    np.save("w.npy", x)
    options = ["--dialect", dialect, "--dtype", dynamic.dtype, "--json"]
    for name, own in (("--axis", dynamic.axis), ("--block-size", dynamic.block_size)):
        options += [name, ",".join(map(str, np.ravel(own)))]
    summary = cli("quantize", "w.npy", "q.safetensors", *options)
    assert summary["bits_per_weight"] == pytest.approx(bits, abs=0.01)
    assert load_file("q.safetensors")
    cli("dequantize", "q.safetensors", "back.npy")
    assert_same_bits(np.load("back.npy"), sb.fake_quantize(x, dynamic, dialect))
