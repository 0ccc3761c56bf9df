"""`samebits quantize` and `samebits dequantize`."""

import json
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import samebits as sb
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
QUANTIZE = ("quantize", "in.safetensors", "out.safetensors", "--dialect", "pytorch")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and signals")


@pytest.fixture
def source(cli):
    save_file(WEIGHTS | OTHERS | {"empty": torch.ones(0, 4)}, "in.safetensors", {"format": "pt"})
    return Path("in.safetensors")


def present():
    return sorted(path.name for path in Path().iterdir())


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
    assert "Quantized 5 tensors and copied 4" in cli(*QUANTIZE[:-1], dialect, *options.split())
    cli("dequantize", "out.safetensors", "back.safetensors")
    stored, back = load_file("out.safetensors"), load_file("back.safetensors")
    for name, weight in WEIGHTS.items():
        q = sb.quantize(to_numpy(weight), params, dialect)
        bits = params.dtype.bits
        assert_same_bits(stored[name], sb.pack(q.codes, bits) if bits <= 4 else q.codes)
        suffixes = ("min", "max") if dialect == "tensorflow" else ("scale", "zero_point")
        for suffix, expected in zip(suffixes, arrays_in(q.params), strict=True):
            assert stored[f"{name}_{suffix}"].tolist() == np.asarray(expected).tolist()
        assert_same_bits(to_numpy(back[name]), sb.dequantize(q, dialect, name))
    assert back.keys() == load_file(source).keys()
    assert all(
        back[name].dtype == own.dtype and back[name].tolist() == own.tolist()
        for name, own in OTHERS.items()
    )
    assert safe_open("out.safetensors", "pt").metadata()["format"] == "pt"
    assert safe_open("back.safetensors", "pt").metadata() == {"format": "pt"}


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_npy_in_and_out(convert, cli):
    x = calls.tensor((6, 40), finite=True)
    np.save("layer.npy", convert(x))
    cli(
        "quantize",
        "layer.npy",
        "q.safetensors",
        "--dialect",
        "litert",
        "--axis",
        1,
        "--block-size",
        8,
    )
    cli("dequantize", "q.safetensors", "back.npy")
    assert set(load_file("q.safetensors")) == {"layer", "layer_scale", "layer_zero_point"}
    assert_same_bits(np.load("back.npy"), sb.fake_quantize(x, sb.Dynamic("int8", 1, 8), "litert"))


def test_a_sharded_folder(cli):
    Path("model").mkdir()
    places = {name: f"model-{index}.safetensors" for index, name in enumerate(WEIGHTS)}
    for name, shard in places.items():
        save_file({name: WEIGHTS[name]}, f"model/{shard}")
    Path("model/model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )
    Path("model/config.json").write_text("{}")
    Path("model/pytorch_model.bin").write_text("the same weights")

    assert "Left out: pytorch_model.bin" in cli(
        "quantize", "model", "small", "--dialect", "pytorch"
    )
    cli("dequantize", "small", "back")
    index = json.loads(Path("small/model.safetensors.index.json").read_text())
    stored = {
        name: load_file(f"small/{shard}")[name] for name, shard in index["weight_map"].items()
    }
    assert (len(stored), index["metadata"]["total_size"]) == (
        12,
        sum(t.nbytes for t in stored.values()),
    )
    assert json.loads(Path("back/model.safetensors.index.json").read_text())["weight_map"] == places
    assert Path("back/config.json").read_text() == "{}"
    assert cli("compare", "model", "--json")["tensors"] == 4

    assert "not an empty folder" in cli.error("quantize", "model", "small", "--dialect", "pytorch")
    assert "overwrite the input" in cli.error(
        "quantize", "model", "model/q", "--dialect", "pytorch"
    )
    Path("model/model-1.safetensors").unlink()
    assert "model-1.safetensors" in cli.error("quantize", "model", "other", "--dialect", "pytorch")


def test_the_input_is_never_overwritten(cli, source):
    before = source.read_bytes()
    Path("soft.safetensors").symlink_to(source)
    Path("hard.safetensors").hardlink_to(source)
    for name in (source, "soft.safetensors", "hard.safetensors"):
        assert "overwrite the input" in cli.error("quantize", source, name, "--dialect", "pytorch")
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"w": torch.ones(2, 2), "w_scale": torch.ones(1)}, (), "needs the name 'w_scale'"),
        (
            {"a": torch.ones(2, 2), "b\x1b": torch.full((2, 2), torch.inf)},
            (),
            r"tensor 'b\x1b': quantize: x has an infinite",
        ),
        ({"w": torch.ones(2, 2)}, ("--axis", 2), "tensor 'w': quantize: axis=2"),
    ],
)
def test_a_failure_leaves_the_old_output(tensors, options, message, cli):
    save_file(tensors, "in.safetensors")
    Path("out.safetensors").write_text("old")
    assert message in cli.error(*QUANTIZE, *options)
    assert (present(), Path("out.safetensors").read_text()) == (
        ["in.safetensors", "out.safetensors"],
        "old",
    )


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def npy_claiming(shape):
    with Path("claim.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
    return Path("claim.npy").read_bytes()


def test_damaged_files(cli, source):
    whole = source.read_bytes()
    huge = with_header({"w": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}})
    for content in (b"", whole[:5], whole[:100], whole[:-1], whole + b"x", b"\xff" * 99, huge):
        source.write_bytes(content)
        assert "in.safetensors: it is damaged" in cli.error(*QUANTIZE)
    assert present() == ["in.safetensors"]

    npy_claiming((2**20, 2**20))
    assert "header claims" in cli.error("compare", "claim.npy")
    np.save("objects.npy", np.array([{}]))
    assert "pickled" in cli.error("compare", "objects.npy")
    for name in ("text.npy", "text.npz", "model.pt"):
        Path(name).write_text("text")
        assert name in cli.error("compare", name)
    assert "No such file" in cli.error("compare", "missing.npy")


def test_an_inconsistent_checkpoint(cli, source):
    assert "not written by samebits" in cli.error("dequantize", source, "back.safetensors")
    cli(*QUANTIZE)
    assert "already quantized" in cli.error(
        "quantize", "out.safetensors", "again.safetensors", "--dialect", "mxnet"
    )
    tensors, metadata = load_file("out.safetensors"), safe_open("out.safetensors", "pt").metadata()
    for changed, notes, message in [
        (tensors, {"samebits.format_version": "2"}, "format version 2"),
        (tensors, {"samebits.tensors": "[1]"}, "metadata is damaged"),
        (tensors, {"samebits.dialect": "other"}, "dialect 'other' is unknown"),
        (
            {k: v for k, v in tensors.items() if k != "float32_scale"},
            {},
            "'float32_scale', which is missing",
        ),
        (tensors | {"float32": torch.ones(3)}, {}, "its metadata needs int8"),
        (tensors | {"float32_scale": torch.tensor(-1.0)}, {}, "scale must be finite"),
    ]:
        save_file(changed, "bad.safetensors", metadata | notes)
        assert message in cli.error("dequantize", "bad.safetensors", "back.safetensors")
    assert "back.safetensors" not in present()


@pytest.mark.parametrize("name", ["affine", "range"])
def test_format_version_1_still_opens(name, cli):
    """The weights were quarters from -1.5 to 2.25, which int4 holds exactly."""
    cli("dequantize", Path(__file__).with_name(f"version-1-{name}.safetensors"), "back.safetensors")
    back = load_file("back.safetensors")
    assert back["weight"].dtype == torch.float16
    assert back["weight"].tolist() == [
        [k / 4 for k in (-6, *range(row, row + 3), 9)] for row in range(3)
    ]
    assert back["bias"].tolist() == [1, 2, 3]


def command(*arguments, limit="", before=""):
    program = (
        f"import resource as r; {before}from samebits.cli import main; {limit}; main()".replace(
            "; ; ", "; "
        )
    )
    return subprocess.Popen(
        [sys.executable, "-c", program, *arguments], stderr=subprocess.PIPE, text=True
    )


def failure(process):
    error = process.communicate()[1]
    assert process.returncode > 0
    assert error.count("\n") == 1
    return error


@on_linux
def test_a_full_disk(cli, source):
    assert "out.safetensors: File too large" in failure(
        command(*QUANTIZE, limit="r.setrlimit(r.RLIMIT_FSIZE, (2000, 2000))")
    )
    assert present() == ["in.safetensors"]


@on_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption(number, cli, source):
    slow_disk = (
        "import os, signal, time; os.fsync = lambda _: time.sleep(60); signal.signal(2, "
        "signal.default_int_handler); "
    )
    process = command(*QUANTIZE, before=slow_disk)
    while len(present()) == 1 and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    assert "interrupted" in failure(process)
    assert present() == ["in.safetensors"]


@on_linux
def test_an_archive_past_the_limit_is_refused_under_a_memory_cap(cli):
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_claiming((2**15, 2**15)))
        archive.filelist[0].file_size += 2**32
    with zipfile.ZipFile("liar.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("claim.npy")
    cap = "r.setrlimit(r.RLIMIT_DATA, (1 << 30, 1 << 30))"
    assert "limit of 2 GiB" in failure(command("compare", "bomb.npz", limit=cap))
    assert "header claims" in failure(command("compare", "liar.npz", limit=cap))


@on_linux
def test_memory_does_not_grow_with_the_file(cli, run_python):
    peaks = []
    for count in (1, 12):
        save_file({f"w{i}": torch.ones(2048, 2048 + i) for i in range(count)}, "in.safetensors")
        peaks.append(
            int(
                run_python(f"""
            import os
            from samebits.cli import app
            os.chdir({str(Path.cwd())!r})
            for line in ({" ".join(QUANTIZE)!r}, "dequantize out.safetensors back.safetensors"):
                app(line.split(), standalone_mode=False)
            line = "compare in.safetensors --dialect mxnet --dialect litert"
            app(line.split(), standalone_mode=False)
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """).split()[-1]
            )
        )
    assert peaks[1] - peaks[0] < 16 * 1024
