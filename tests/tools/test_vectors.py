"""Test vectors, and the files that they are written to."""

import subprocess

import numpy as np
import pytest

import samebits as sb
from samebits.files.reading import read_array
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits

GRID = sb.Affine(0.1, 3, "int8")


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_vectors_separate_a_dialect_from_all_that_differ(dialect):
    vectors = sb.vectors(GRID, dialect)
    assert_same_bits(vectors.expected, sb.quantize(vectors.inputs, GRID, dialect).codes)
    assert {"tie", "neighbour", "saturation", "special"} <= set(vectors.kinds)
    dense = inputs.neighbours(inputs.near_ties(0.1, 3, -128, 127), 40)
    (alike,) = (group for group in sb.compare(dense, GRID).groups if dialect in group)
    assert set(sb.identify(*vectors, GRID).matches) <= set(alike)


def test_per_channel_and_integer_operators():
    grid = sb.Affine([0.1, 3.0], [0, 5], "int16", 1)
    x, expected = sb.vectors(grid, "litert", "fake_quantize")
    assert_same_bits(expected, sb.fake_quantize(x, grid, "litert"))
    grids = [sb.Affine(0.1), sb.Affine(0.7)]
    pair, expected = sb.vectors(sb.Affine(0.2), "litert", "add", grids)
    assert sb.identify(
        tuple(zip(pair, grids, strict=True)), expected, sb.Affine(0.2), "add"
    ).matches == ["litert"]


def test_files_hold_the_same_vectors(tmp_path):
    vectors = sb.vectors(GRID, "litert")
    for name in ("v.npz", "v.csv"):
        vectors.save(tmp_path / name)
        assert_same_bits(read_array(f"{tmp_path / name}:x"), vectors.inputs)
        assert_same_bits(read_array(f"{tmp_path / name}:expected", GRID.dtype), vectors.expected)
    vectors.save(tmp_path / "v.mem")
    lines = (line.split("//")[0] for line in (tmp_path / "v.mem").read_text().splitlines())
    words = np.array([int(line, 16) for line in lines if line])
    assert_same_bits(np.uint32(words >> 8).view(np.float32), vectors.inputs)
    assert_same_bits(np.uint8(words & 255).view(np.int8), vectors.expected)


@pytest.mark.parametrize(("rounding", "status"), [("roundf", 0), ("rintf", 1)])
def test_the_header_checks_a_c_implementation(rounding, status, tmp_path):
    sb.vectors(GRID, "litert").save(tmp_path / "1 odd*name.h")
    (tmp_path / "main.c").write_text(f"""
        #include <math.h>
        #include <string.h>
        #include "1 odd*name.h"
        int main(void) {{
            for (int i = 0; i < VECTORS_1_ODD_NAME_COUNT; i++) {{
                float x;
                memcpy(&x, &vectors_1_odd_name_x_bits[i], 4);
                float q = isnan(x) ? 3 : fminf(fmaxf({rounding}(x / 0.1f) + 3, -128), 127);
                if (q != vectors_1_odd_name_expected[i]) return 1;
            }}
            return 0;
        }}""")
    subprocess.run(
        ["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "main.c", "-lm"],
        cwd=tmp_path,
        check=True,
    )
    assert subprocess.run([tmp_path / "a.out"]).returncode == status
