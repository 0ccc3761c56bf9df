"""Test vectors, and the files that they are written to."""

import subprocess

import ml_dtypes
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
    ).matches == ["litert", "tflite-micro"]


def test_each_channel_of_an_operand_has_vectors():
    source = sb.Affine([0.1, 0.03], axis=0)
    codes, expected = sb.vectors(sb.Affine(0.2), "litert", "requantize", [source])
    assert_same_bits(expected, sb.requantize((codes, source), sb.Affine(0.2), "litert").codes)


@pytest.mark.parametrize("scale", [0.1, -0.1])
@pytest.mark.parametrize("real", calls.FLOAT_TYPES)
def test_floats_of_every_type_stand_on_both_sides_of_every_change(real, scale):
    grid = sb.Affine(scale, 1, "int4")
    vectors = sb.vectors(grid, "litert", inputs=[real])
    assert vectors.inputs.dtype == real
    assert_same_bits(vectors.expected, sb.quantize(vectors.inputs, grid, "litert").codes)
    is_finite = np.isfinite(vectors.inputs.astype(float))
    order = np.argsort(vectors.inputs[is_finite].astype(float))
    x, codes = vectors.inputs[is_finite][order], vectors.expected[is_finite][order]
    changes = np.flatnonzero(np.diff(codes))
    assert len(changes) == 15
    assert_same_bits(np.nextafter(x[changes], real(np.inf)), x[changes + 1])
    assert ml_dtypes.finfo(real).smallest_subnormal in x


@pytest.mark.parametrize(
    ("dtype", "scale"), [("int32", 0.00002), ("int16", 0.0002), ("uint16", 0.001), ("int8", 0.03)]
)
def test_codes_of_every_width_stand_on_both_sides_of_every_change(dtype, scale):
    grid, source = sb.Affine(0.0173), sb.Affine(scale, 0, dtype)
    vectors = sb.vectors(grid, "litert", "requantize", [source])
    q, expected = np.int64(vectors.inputs), vectors.expected
    span = np.arange(max(source.dtype.min, -200_000), min(source.dtype.max, 200_000) + 1)
    every = sb.requantize((span.astype(dtype), source), grid, "litert").codes
    lasts = span[np.flatnonzero(np.diff(every))]
    assert {*lasts, *(lasts + 1), source.dtype.min, source.dtype.max} <= set(q)
    assert {"tie", "threshold", "saturation"} <= set(vectors.kinds)
    assert np.isin(expected, (-128, 127)).sum() < (120 if dtype == "int8" else 50)
    assert abs(q[vectors.kinds == "tie"] * scale / 0.0173 % 1 - 0.5).max() < 0.04


@pytest.mark.parametrize(
    ("dialect", "dtypes", "scales"),
    [
        ("onnxruntime", ("uint8", "uint8"), (0.0171, 0.00931, 0.0213)),
        ("litert", ("int16", "int16"), (0.0171, 0.00931, 0.0213)),
        ("executorch", ("int32", "int8"), (0.000171, 1e-9, 0.0213)),
    ],
)
def test_pairs_of_codes_sum_to_ties(dialect, dtypes, scales):
    *sources, grid = map(sb.Affine, scales, (0, 0, 0), (dtypes[0], *dtypes))
    vectors = sb.vectors(grid, dialect, "add", sources)
    (a, b), expected = vectors
    assert_same_bits(expected, sb.add((a, sources[0]), (b, sources[1]), grid, dialect).codes)
    exact = (a * scales[0] + b * scales[1]) / scales[2]
    is_inside = (grid.dtype.min < exact) & (exact < grid.dtype.max)
    assert (is_inside & (abs(exact % 1 - 0.5) < 0.004)).sum() > 200
    assert is_inside.mean() > 0.9


def test_wide_codes_stand_on_the_ties_of_float32():
    codes, _ = sb.vectors(sb.Affine(1.0, 0, "int32"), "onnxruntime", "dequantize")
    assert {2**24 + 1, 2**24 + 3, -(2**24) - 1} <= set(codes)


@pytest.mark.parametrize("real", ["float16", "bfloat16"])
def test_16_bit_floats_are_written_exactly(real, tmp_path):
    vectors = sb.vectors(GRID, "litert", "fake_quantize", [real])
    for name in ("v.npz", "v.csv"):
        vectors.save(tmp_path / name)
        read = read_array(f"{tmp_path / name}:x")
        assert_same_bits(read.astype(vectors.inputs.dtype), vectors.inputs)
    vectors.save(tmp_path / "v.h")
    assert "uint16_t v_expected_bits" in (tmp_path / "v.h").read_text()


def test_a_file_is_replaced_only_if_asked(tmp_path):
    vectors, path = sb.vectors(GRID, "litert"), tmp_path / "v.csv"
    path.write_text("mine")
    with pytest.raises(ValueError, match="exists"):
        vectors.save(path)
    assert path.read_text() == "mine"
    vectors.save(path, overwrite=True)
    assert path.read_text().startswith("x,expected")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GRID, "litert", "add", [GRID]), "inputs must list 2"),
        ((GRID, "litert", "quantize", ["int8"]), "must be float16"),
        ((GRID, "litert", "requantize", ["float32"]), "an Affine or a Range"),
        ((GRID, "mxnet", "add"), "has no add"),
        ((sb.Affine(-0.1), "mxnet"), "quantize: scale must be finite and positive"),
        ((sb.Affine(0.1, axis=0, block_size=4), "litert"), "A block is as a channel"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.vectors(*arguments)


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
