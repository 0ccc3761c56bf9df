"""Outputs replace nothing unasked, appear whole, and are no more readable than their inputs."""

import os
import signal
import stat
import subprocess
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import samebits as sb
from samebits.checkpoint import dequantize_checkpoint, quantize_checkpoint
from tests.cli.support import (
    QUANTIZE,
    QUANTIZE_FOLDER,
    command,
    contents,
    failure,
    make_model,
    normal,
    on_linux,
    present,
)


@pytest.fixture(autouse=True)
def inputs(cli):
    save_file({"w": normal(64, 64)}, "in.safetensors")
    make_model()


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_a_second_shard_is_not_taken_for_the_output(cli):
    before, shards = contents(), sorted(Path("model").glob("*.safetensors"))
    cli.error("quantize", *shards, "--dialect", "pytorch")
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "quantize in.safetensors old.safetensors --dialect pytorch",
        "dequantize out.safetensors old.safetensors",
        "dequantize out.safetensors old.npy",
    ],
)
def test_a_file_is_replaced_only_when_asked(line, cli):
    cli(*QUANTIZE)
    old = Path(line.split()[2])
    old.write_text("old")
    assert f"{old} exists. Name another output, or replace it with --overwrite" in cli.error(
        *line.split()
    )
    old.chmod(0o400)
    assert "read-only" in cli.error(*line.split(), "--overwrite")
    assert old.read_text() == "old"
    old.chmod(0o600)
    cli(*line.split(), "--overwrite")
    assert old.stat().st_size > 4096


def test_python_asks_too():
    arguments = ("model", "small", sb.Dynamic(), "pytorch")
    for convert, own in ((quantize_checkpoint, arguments), (dequantize_checkpoint, ("small", "b"))):
        convert(*own)
        with pytest.raises(ValueError, match=r"not an empty folder.*--overwrite"):
            convert(*own)
        assert convert(*own, overwrite=True).converted == 2


def test_a_dangling_link_is_not_written_through(cli):
    Path("out.safetensors").symlink_to("gone")
    Path("small").symlink_to("gone")
    assert "exists" in cli.error(*QUANTIZE)
    assert "is not a folder" in cli.error(*QUANTIZE_FOLDER)
    assert not Path("gone").exists()


@pytest.mark.parametrize(
    ("source", "target", "other"),
    [("in.safetensors", "q.safetensors", "q.safetensors"), ("model", "q", "q/config.json")],
)
def test_a_file_that_appears_meanwhile_is_kept(source, target, other):
    def appear(done, total):
        Path(other).parent.mkdir(exist_ok=True)
        Path(other).write_text("theirs")

    with pytest.raises(ValueError, match="--overwrite"):
        quantize_checkpoint(source, target, sb.Dynamic(), "pytorch", appear)
    assert Path(other).read_text() == "theirs"


def test_the_input_is_never_overwritten(cli):
    Path("soft.safetensors").symlink_to("in.safetensors")
    Path("hard.safetensors").hardlink_to("in.safetensors")
    before = contents()
    for source, targets in (
        ("in.safetensors", ("in.safetensors", "soft.safetensors", "hard.safetensors")),
        ("model", ("model", "model/q", ".")),
    ):
        for target in targets:
            assert "overwrite the input" in cli.error(
                "quantize", source, target, "--dialect", "pytorch", "--overwrite"
            )
    assert contents() == before


def test_a_link_in_the_output_does_not_lead_to_the_input(cli):
    make_model(folder="model/2_Dense")
    Path("small").mkdir()
    Path("small/config.json").symlink_to("../in.safetensors")
    Path("small/2_Dense").symlink_to("../model/2_Dense")
    before = contents("model"), Path("in.safetensors").read_bytes()
    assert "small/2_Dense is a link" in cli.error(*QUANTIZE_FOLDER, "--overwrite")
    Path("small/2_Dense").unlink()
    cli(*QUANTIZE_FOLDER, "--overwrite")
    assert (contents("model"), Path("in.safetensors").read_bytes()) == before


@pytest.mark.parametrize("target", [".", "../small", "../link"])
def test_an_empty_folder_is_written_into(target, cli, monkeypatch):
    """Nothing is renamed from outside it, which a mount point would refuse."""
    Path("small/lost+found").mkdir(parents=True)
    Path("link").symlink_to("small")
    monkeypatch.chdir("small")
    before, beside = Path().stat().st_ino, []
    quantize_checkpoint(
        "../model", target, sb.Dynamic(), "pytorch", lambda *_: beside.append(present(".."))
    )
    assert beside == [["in.safetensors", "link", "model", "small"]] * 2
    assert (Path("../small").stat().st_ino, len(present())) == (before, 5)
    assert cli("dequantize", ".", "../back", "--json")["converted"] == 2


def test_overwriting_a_folder_replaces_its_checkpoint_and_keeps_the_rest(cli):
    make_model(3, "small")
    make_model(1, "small/another")
    Path("small/notes.txt").write_text("mine")
    Path("small/config.json").write_text("old")
    before = contents("small")
    cli.error(*QUANTIZE_FOLDER, "--overwrite", "--max-error", 0)
    assert contents("small") == before

    removed = cli(*QUANTIZE_FOLDER, "--overwrite", "--json")["removed"]
    older = [f"model-{i}-of-3.safetensors" for i in range(3)] + ["model.safetensors.index.json"]
    after = contents("small")
    assert removed == sorted(before.keys() - after.keys()) == older
    assert (after["config.json"], after["notes.txt"]) == (b"{}", b"mine")


@pytest.mark.parametrize("step", range(9))
def test_an_interruption_between_renames_leaves_the_old_folder(step, cli, monkeypatch):
    make_model(3, "small")
    before, steps, rename = contents(), iter(range(99)), Path.rename

    def interrupted(source, target):
        rename(source, target)
        if next(steps) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    assert cli.invoke(*QUANTIZE_FOLDER, "--overwrite").exit_code == 130
    assert contents() == before


@on_linux
def test_no_output_has_a_wider_mode_than_its_input(cli):
    make_model(folder="model/private")
    Path("model/.env").write_text("secret")
    modes = {".": 0o750, "private": 0o700, ".env": 0o600, "config.json": 0o444}
    modes |= {"model.safetensors.index.json": 0o640, "model-0-of-2.safetensors": 0o600}
    for name, own in modes.items():
        Path("model", name).chmod(own)
    Path("in.safetensors").chmod(0o640)
    umask = os.umask(0o022)
    try:
        cli(*QUANTIZE_FOLDER)
        cli("dequantize", "small", "back")
        cli(*QUANTIZE)
        assert mode("out.safetensors") == 0o640
        Path("out.safetensors").chmod(0o604)
        cli(*QUANTIZE, "--overwrite")
    finally:
        os.umask(umask)
    assert {name: mode(Path("back", name)) for name in modes} == modes
    assert mode("out.safetensors") == 0o600


def test_a_write_that_fails_in_the_background_is_not_lost(monkeypatch):
    failed = threading.Event()

    def fail_once(descriptor):
        if not failed.is_set():
            failed.set()
            raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match=r"Input/output error: 'q\.safetensors'"):
        quantize_checkpoint(
            "in.safetensors", "q.safetensors", sb.Dynamic(), "pytorch", lambda *_: failed.wait(9)
        )
    assert present() == ["in.safetensors", "model"]


@on_linux
@pytest.mark.parametrize("arguments", [QUANTIZE, QUANTIZE_FOLDER])
def test_a_full_disk(arguments):
    process = command(*arguments, setup="r.setrlimit(r.RLIMIT_FSIZE, (500, 500))")
    assert f"{arguments[2]}: File too large" in failure(process)
    assert present() == ["in.safetensors", "model"]


def started(arguments, setup):
    """A process that is waiting for its disk, until a file called ready is there."""
    slow_disk = (
        "import samebits.files.atomic as atomic; atomic._SECONDS_BETWEEN_SYNCS = 1000\n"
        "def fsync(_):\n"
        "    print(flush=True)\n"
        "    while not os.path.exists('ready'): time.sleep(0.01)\n"
        "os.fsync = fsync"
    )
    process = command(*arguments, setup=f"{slow_disk}\n{setup}", stdout=subprocess.PIPE)
    process.stdout.readline()
    assert len(present()) == 3
    return process


@on_linux
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SIGINT", QUANTIZE),
        ("SIGTERM", QUANTIZE_FOLDER),
        ("SIGHUP", QUANTIZE),
        ("SIGHUP", QUANTIZE_FOLDER),
        ("SIGQUIT", QUANTIZE),
    ],
)
def test_a_signal_leaves_nothing(name, arguments):
    process = started(arguments, f"signal.signal(signal.{name}, signal.SIG_DFL)")
    process.send_signal(getattr(signal, name))
    assert "interrupted" in failure(process)
    assert present() == ["in.safetensors", "model"]


@on_linux
def test_under_nohup_a_hangup_is_ignored():
    process = started(QUANTIZE, "signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    process.send_signal(signal.SIGHUP)
    Path("ready").touch()
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert "w_scale" in load_file("out.safetensors")


def test_an_output_of_any_name_reads_back_or_is_refused(cli):
    cli("quantize", "in.safetensors", "small", "-d", "pytorch")
    cli("dequantize", "small", "back.safetensors")
    for name in ("out.pt", "out.onnx", "out.txt"):
        assert ".safetensors" in cli.error("quantize", "in.safetensors", name, "-d", "pytorch")
        assert ".safetensors" in cli.error("dequantize", "small", name)
