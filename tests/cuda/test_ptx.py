"""The PTX assembles, spills nothing, and leaves the assembler no freedom over rounding."""

import re
import subprocess
from importlib.metadata import distribution
from unittest import mock

import numpy as np
import pytest

import samebits as sb
from samebits.compiler.cuda.ptx import ARCHITECTURES, ptx
from tests.cuda.simulator import aligned_empty, prepared
from tests.support import calls
from tests.support.interpreter import running_on, through_a_mask

PTXAS = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
# Without a rounding suffix, the assembler may fuse a product into a sum.
LOOSE = re.compile(
    r"\b(?:add|sub|mul|mad|fma|div|rcp)(?!\.rn\b)[.\w]*\.b?f\d+|\.(?:approx|full|ftz)\b|\b(?:atom|red)\."
)
# The assembler may convert the value of a register that is wider than its store.
NARROWING = re.compile(r"st\.\S+\.[bu](?:(?:8|16)\s.*\],.*%rd?|32\s.*\],.*%rd)\d")
NVDISASM = distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
# These assemble to fused instructions by right. With a maximum in their place, nothing should.
FUSED_BY_RIGHT = re.compile(r"\b(fma|div|rcp|sqrt)\.rn\.(f32|f64)\s+([^,]+), ([^;]+);")
_assembled = set()


def kernels_of(all_calls):
    specs = {}

    def collect(*arguments):
        call = prepared(*arguments)
        specs.update(dict.fromkeys(launch.spec for launch in call.program.launches))
        return list(map(aligned_empty, call.results))

    with running_on(collect):
        for function, *arguments in all_calls:
            function(*arguments)
    return list(specs)


def assembled(modules, architecture, cubin):
    """All the kernels go into one module, so that the assembler starts once. Gives its report."""
    header, _ = modules[0].split(".visible", 1)
    bodies = (
        ".visible" + text.split(".visible", 1)[1].replace("samebits", f"k{i}")
        for i, text in enumerate(modules)
    )
    (source := cubin.with_suffix(".ptx")).write_text(header + "\n".join(bodies))
    command = [PTXAS, "-v", f"-arch={architecture}", source, "-o", cubin]
    report = subprocess.run(command, capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    return report.stderr


def contractions(modules, architecture, cubin):
    """The fused multiply-adds in the machine code that the PTX did not ask for."""

    def maximum(step):
        _, type, result, operands = step.groups()
        first, *others = operands.split(", ")
        steps = [f"abs.{type} {result}, {first};"]
        return " ".join(steps + [f"max.{type} {result}, {result}, {own};" for own in others])

    assembled([FUSED_BY_RIGHT.sub(maximum, text) for text in modules], architecture, cubin)
    return re.findall(r"\b[FD]FMA\w*", subprocess.check_output([NVDISASM, "-c", cubin], text=True))


def check(all_calls, tmp_path):
    specs = [spec for spec in kernels_of(all_calls) if spec not in _assembled]
    for architecture in ("sm_80", "sm_90", "sm_100") if specs else ():
        modules = [ptx(spec, architecture) for spec in specs]
        assert not LOOSE.findall("".join(modules))
        assert not NARROWING.findall("".join(modules))
        assert not re.findall(r"\.f32x2", "".join(modules))
        report = assembled(modules, architecture, tmp_path / "kernels.cubin")
        usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert len(usage) >= len(specs)
        assert set(usage) == {("0", "0")}
    _assembled.update(specs)


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_every_dialect(dialect, tmp_path):
    check(
        (c for axis in (None, 1) for c in calls.every_operator(dialect, (16, 64), axis=axis)),
        tmp_path,
    )


@pytest.mark.parametrize(
    ("real", "dtype"), [*zip(calls.FLOAT_TYPES[1:], ["int32", "uint8", "int16"], strict=True)]
)
def test_every_type(real, dtype, tmp_path):
    check(calls.every_operator("pytorch", (16, 64), real, dtype, 0), tmp_path)


def test_the_libraries_of_weights(tmp_path):
    check((c for grid in calls.WEIGHT_GRIDS for c in calls.on_weights(*grid)[:2]), tmp_path)


def test_every_loop(tmp_path):
    layouts = [
        ((70_001,), None, None),
        ((5, 30, 49), 1, None),
        ((700, 11, 9), 1, None),
        ((3, 70, 31), 1, 32),
    ]
    work = [
        c
        for shape, *rest in layouts
        for c in calls.every_operator("pytorch", shape, np.float32, "int8", *rest)
    ]
    x, grid = calls.tensor((8, 64)), sb.Affine(0.1)
    work += [
        (sb.quantize, x[::2, ::3], grid, "pytorch"),
        (through_a_mask, x, x, grid),
        (sb.pack, calls.codes(9, "int4"), 4),
        (sb.unpack, np.zeros(2, np.uint8), "int2", 7),
        (sb.rescale, calls.codes(9, "int32"), 1 << 30, -3, "double"),
    ]
    check(work, tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("length", [64, 65, 66])
def test_codes_that_are_the_low_bits_of_a_float(length, dtype, tmp_path):
    x, grid = calls.tensor((16, length)), sb.Affine(np.ones(16), np.full(16, 0.5), dtype, 0)
    check([(sb.quantize, x, grid, "pytorch")], tmp_path)


def kernels_with_products_and_sums():
    dialects = ("executorch", "mxnet", "tensorflow")
    return kernels_of(c for name in dialects for c in calls.every_operator(name, (16, 64), axis=0))


@pytest.mark.parametrize("number", ARCHITECTURES)
def test_the_machine_code_is_not_contracted(number, tmp_path):
    modules = [ptx(spec, f"sm_{number}") for spec in kernels_with_products_and_sums()]
    # The disassembler reads nothing older than sm_75.
    assert not contractions(modules, f"sm_{max(number, 75)}", tmp_path / "kernels.cubin")


def test_the_machine_code_shows_a_contraction(tmp_path):
    with mock.patch("samebits.compiler.cuda.ptx._LAST_UNPAIRED", 100):
        modules = [ptx(spec, "sm_100") for spec in kernels_with_products_and_sums()]
    assert contractions(modules, "sm_100", tmp_path / "kernels.cubin")


def test_the_pattern_finds_what_it_should():
    for instruction in (
        "add.f32",
        "mul.f64",
        "div.approx.f32",
        "div.full.f32",
        "mul.rn.ftz.f32",
        "atom.global.add.f32",
    ):
        assert LOOSE.search(instruction)


def test_aligned_arrays_move_128_bits_at_a_time():
    (spec,) = kernels_of(
        [(sb.fake_quantize, calls.tensor((8, 64)), calls.affine((8, 64), axis=0), "pytorch")]
    )
    wide = re.compile(r"(ld|st)\.global\.(?:v4\.[bf]32|v2\.b64)")
    assert set(wide.findall(ptx(spec, "sm_90"))) == {"ld", "st"}
    assert not wide.search(ptx(spec._replace(aligned=False), "sm_90"))
