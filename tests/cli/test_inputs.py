"""Damaged and large inputs."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tests.cli.support import (
    QUANTIZE,
    QUANTIZE_FOLDER,
    command,
    failure,
    make_model,
    normal,
    on_linux,
    present,
    with_header,
)


def tensor(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def npy_claiming(shape):
    with Path("claim.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
    return Path("claim.npy").read_bytes()


def test_damaged_safetensors_are_refused_as_the_library_refuses_them(cli):
    whole = with_header({"w": tensor()}) + bytes(8)
    headers = [
        [],
        b"\xff",
        b'{"w":' + b"[" * 100_000,
        {"w": None},
        {"w": {"dtype": "F32", "shape": [2]}},
        {"w": tensor(dtype="F31")},
        {"w": tensor(shape=[3])},
        {"w": tensor(shape=[-1, -2])},
        {"w": tensor(shape=[2.0])},
        {"w": tensor(shape=[2**62] * 100_000)},
        {"w": tensor(shape=[2**20, 2**20], offsets=[0, 2**42])},
        {"w": tensor(offsets=[-8, 0])},
        {"w": tensor(shape=[1], offsets=[4, 8])},
        {"w": tensor(), "overlapping": tensor()},
        {"w": tensor(), "__metadata__": {"version": 1}},
    ]
    damaged = [b"", whole[:5], whole[:20], whole[:-1], whole + b"x", b"\xff" * 99]
    for content in damaged + [with_header(header) + bytes(8) for header in headers]:
        Path("in.safetensors").write_bytes(content)
        with pytest.raises(SafetensorError):
            safe_open("in.safetensors", "numpy")
        assert "in.safetensors: it is damaged" in cli.error(*QUANTIZE)
    assert present() == ["in.safetensors"]


@pytest.mark.parametrize(
    ("dtype", "count"), [("F4", 6), ("F6_E2M3", 4), ("F8_E8M0", 3), ("F8_E4M3FNUZ", 3)]
)
def test_types_that_numpy_lacks_are_copied(dtype, count, cli):
    header = {"w": tensor([1, count], [0, 3], dtype)}
    Path("in.safetensors").write_bytes(with_header(header) + b"abc")
    cli(*QUANTIZE)
    assert safe_open("out.safetensors", "numpy").get_slice("w").get_dtype() == dtype
    assert Path("out.safetensors").read_bytes().endswith(b"abc")


def test_other_damaged_files(cli):
    npy_claiming((2**20, 2**20))
    assert "header claims" in cli.error("compare", "claim.npy")
    np.save("objects.npy", np.array([{}]))
    assert "pickled" in cli.error("compare", "objects.npy")
    for name in ("text.npy", "text.npz", "model.pt"):
        Path(name).write_text("text")
        assert name in cli.error("compare", name)
    assert "No such file" in cli.error("compare", "missing.npy")
    Path("link.npy").symlink_to("gone.npy")
    assert "broken link: gone.npy" in cli.error("compare", "link.npy")


@pytest.mark.parametrize("sign", ["-", "~", "[", "1+"])
def test_a_deeply_nested_npy_header(sign, cli):
    header = (sign * (9000 // len(sign)) + "1").encode()
    Path("deep.npy").write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header)
    assert "deep.npy: it is damaged" in cli.error("compare", "deep.npy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "nested more than 100 deep"),
        ('{"weight_map": {}, "a":' + '{"\\"]":' * 900 + "0" + "}" * 901, "nested more than 100"),
        ('{"weight_map": ' + "1" * 40_000 + "}", "digits"),
        ('"' + '\\"' * 1_000_000, "Unterminated string"),
        ('{"weight_map": {"layers.0.weight": "../in.safetensors"}}', "missing or lacks it"),
        ("[]", "no weight_map"),
    ],
    ids=range(6),
)
def test_a_damaged_index(text, message, cli):
    make_model()
    Path("model/model.safetensors.index.json").write_text(text)
    for arguments in (QUANTIZE_FOLDER, ("compare", "model")):
        error = cli.error(*arguments)
        assert "model.safetensors.index.json: " in error
        assert message in error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(encoding, cli):
    text = json.dumps({"note": '\\"' + "[" * 200, "weight_map": make_model()}, indent=2)
    Path("model/model.safetensors.index.json").write_text(text, encoding, newline="\r\n")
    assert cli(*QUANTIZE_FOLDER, "--json")["converted"] == 2


@on_linux
def test_an_archive_past_the_limit_is_refused_under_a_memory_cap(cli):
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_claiming((2**15, 2**15)))
        archive.filelist[0].file_size += 2**32
    with zipfile.ZipFile("liar.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("claim.npy")
    cap = "r.setrlimit(r.RLIMIT_DATA, (1 << 30, 1 << 30))"
    assert "limit of 2 GiB" in failure(command("compare", "bomb.npz", setup=cap))
    assert "header claims" in failure(command("compare", "liar.npz", setup=cap))


@on_linux
def test_a_tensor_larger_than_the_address_space_that_is_left(cli):
    """The file is sparse. Of the 512 MiB that are left, LLVM and the threads take a part."""
    size = 600 << 20
    with Path("in.safetensors").open("wb") as file:
        file.write(with_header({"w": tensor([size // 8192, 1024], [0, size], "F64")}))
        file.truncate(file.tell() + size)
    cap = (
        "samebits.set_num_threads(2)\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * r.getpagesize()\n"
        "r.setrlimit(r.RLIMIT_AS, (used + (512 << 20),) * 2)"
    )
    process = command(*QUANTIZE, "--axis", "0", "--dtype", "int2", setup=cap)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert safe_open("out.safetensors", "pt").get_slice("w").get_shape() == [size // 32]


@on_linux
def test_memory_does_not_grow_with_the_file(cli, run_python):
    peaks = []
    for count in (1, 12):
        save_file({f"w{i}": torch.ones(2048, 2048 + i) for i in range(count)}, "in.safetensors")
        printed = run_python(f"""
            import os
            from samebits.cli import app
            os.chdir({str(Path.cwd())!r})
            for line in ({" ".join(QUANTIZE)!r}, "dequantize out.safetensors back.safetensors"):
                app([*line.split(), "--overwrite"], standalone_mode=False)
            line = "compare in.safetensors --dialect mxnet --dialect litert"
            app(line.split(), standalone_mode=False)
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """)
        peaks.append(int(printed.split()[-1]))
    assert peaks[1] - peaks[0] < 16 * 1024


@on_linux
def test_the_error_is_measured_without_reading_the_file_again(cli):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    save_file({"w": normal(1024, 2048)}, "in.safetensors")
    cli(*QUANTIZE, "--axis", 0)
    before = bytes_read()
    cli(*QUANTIZE, "--axis", 0, "--overwrite")
    assert 1 <= (bytes_read() - before) / (8 << 20) < 1.1


def test_an_archives_directory_is_read_once_for_all_its_arrays(cli, monkeypatch):
    np.savez("many.npz", *np.ones((20, 2, 4), np.float32))
    opened, real = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda path: opened.append(path) or real(path))
    assert "Quantized 20 tensors" in cli("quantize", "many.npz", "out.safetensors", "-d", "pytorch")
    assert len(opened) == 1


def test_a_mistake_in_the_options_is_one_line():
    assert failure(command("dialects", "--jsn")).startswith("Error: No such option")
