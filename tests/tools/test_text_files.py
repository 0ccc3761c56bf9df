"""Text dumps are read rightly, or refused with the cause."""

import tracemalloc

import numpy as np
import pytest

import samebits as sb
from samebits.files.reading import read_array

VECTOR, MATRIX = [0.5, -1.25, 300], [[0.5, -1.25], [300, 4]]


def read(tmp_path, content, codes=None, column=""):
    (tmp_path / "dump.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_array(f"{tmp_path / 'dump.csv'}{column}", codes and sb.Int.of(codes)).tolist()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0.5\n-1.25\n300", VECTOR),
        ("0.5, -1.25, 3e2,\r\n", VECTOR),
        ("\ufeff0.5\r-1.25\r300\r", VECTOR),
        ("x\n0.5\n\u22121.25\n300\n".encode("utf-16"), VECTOR),
        ("Gerät 7\n\nWert (µV)\n0.5\n-1.25\n300\n".encode("cp1252"), VECTOR),
        ("# saved by a logger\n0x1p-1 -1.25f  300\n", VECTOR),
        ("index,x\n0,0.5\n1,-1.25\n2,300\n", VECTOR),
        (",0\n0,0.5\n1,-1.25\n2,300.0\n", VECTOR),
        ('"0,5"\n"-1,25"\n"300"\n', VECTOR),
        ("x,index\n0.5,0.0\n-1.25,1.0\n300,2.0\n", VECTOR),
        ("0.5,-1.25\n300\n", VECTOR),
        ("a;b\n0,5;-1,25\n300;4\n;\n", MATRIX),
        ("0.5\t-1.25\t\n\n300\t4\t\n", MATRIX),
        (",,\n,0.5,-1.25\n,300,4\n", MATRIX),
        ("-inf,1e99,1.5", [-np.inf, np.inf, 1.5]),
        ("0.5\n-1.25\n300".encode("utf-16-be"), VECTOR),
        ("\u00a00.5\n-1.25\u00a0\n300", VECTOR),
        ('"0,5","-1,25"\n300,4', MATRIX),
        ("| a | b |\n| 0.5 | -1.25 |\n| 300 | 4 |", MATRIX),
        ("1st run,2nd run\n0.5,-1.25\n// more\n300,4", MATRIX),
        ("index,0,1\n0,0.5,-1.25\n1,300,4", MATRIX),
        ("i,x\n0.0e+00,0.5\n1.0e+00,-1.25\n2.0e+00,300", VECTOR),
        ("I,Q\n0.5,-1.25\n300,4", MATRIX),
        ("\uff10\uff0e\uff15\n-1.25\n300", VECTOR),
        ("0\n0.5\n1", [0, 0.5, 1]),
        ("0 1 2\n3 4 5", [[0, 1, 2], [3, 4, 5]]),
        ("0.0,1,2\n0.5,1,2", [[0, 1, 2], [0.5, 1, 2]]),
        ("1,250;0,5", [1.25, 0.5]),
    ],
)
def test_floats(content, expected, tmp_path):
    assert read(tmp_path, content) == expected


def test_codes_and_columns(tmp_path):
    assert read(tmp_path, "0x7f,0xFF,-0x02,3.0", "int8") == [127, -1, -2, 3]
    assert read(tmp_path, "1,5\n2,6", "uint8") == [[1, 5], [2, 6]]
    assert read(tmp_path, "note,x,q\nfirst,0.5,1\nsecond,1.5,2", "int8", ":q") == [1, 2]
    assert read(tmp_path, 'x,q,note\n0.5,1,\n1.5,2,"a ""b"", c"', "int8", ":q") == [1, 2]
    assert read(tmp_path, "X,Q\n0.5,1\n1.5,2", None, ":x") == [0.5, 1.5]
    assert read(tmp_path, "X,x\n0.5,1\n1.5,2", None, ":x") == [1, 2]
    assert read(tmp_path, "0,1\n0.5,1\n1.5,2", None, ":1") == [1, 2]
    assert read(tmp_path, "0\n0x5\n0xff", "int8") == [0, 5, -1]


def test_codes_keep_all_64_bits(tmp_path):
    big = 2**63 - 1
    assert read(tmp_path, f"{big} {big}.0 {big:#x} {2**63:#x}", "int64") == [big, big, big, ~big]
    assert read(tmp_path, f"{2**64 - 1}", "uint64") == [2**64 - 1]


@pytest.mark.parametrize("spell", [str, "{:.9g}".format, lambda x: float(x).hex()])
@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " ", "|"])
@pytest.mark.parametrize("shape", [(600, 2), (2, 2000)])
def test_any_float32_comes_back(spell, separator, shape, tmp_path):
    x = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32).view(np.float32)
    x[np.isnan(x)] = -0.0
    x[0, 0], x[1, 0] = -np.inf, 1e-45
    text = "\n".join(separator.join(map(spell, row)) for row in x)
    assert np.float32(read(tmp_path, text)).tobytes() == x.tobytes()


@pytest.mark.parametrize(("cell", "value"), [("0,5", 0.5), ("0x1p-1", 0.5), ("0.5f", 0.5)])
def test_a_spelling_may_first_appear_far_down(cell, value, tmp_path):
    assert read(tmp_path, "0;0\n" * 1000 + f"1;{cell}")[-2:] == [[0, 0], [1, value]]


@pytest.mark.parametrize(
    ("content", "codes", "message"),
    [
        ("", None, "no numbers"),
        ("0,5\n1,5\n2", None, "decimal comma"),
        ("1,234;5,678", None, "decimals or thousands"),
        ("0.5,,1.5", None, "line 1: an empty cell"),
        ("0.5,1\n2\n3,4", None, "line 2 has 1 values"),
        ("0.5\n1.5\ntotal", None, "line 3: 'total'"),
        ("0.5V\n1.5\n2.5", None, "line 1: '0.5V'"),
        ("N/A\n1.5\n2.5", None, "line 1: 'N/A'"),
        ("#VALUE!\n1.5\n2.5", None, "line 1: '#VALUE!'"),
        ("about 0.5\n1.5\n2.5", None, "line 1: 'about 0.5'"),
        ('0.5\n""\n2.5', None, "line 2: an empty cell"),
        ("index,x\n0,\n1,", None, "an empty cell"),
        ("0x3f800000", None, "a float's bits"),
        ("0,1\n0.5,1.5", None, "column numbers"),
        ("0,0.5\n1,0.5\n2,0.5\n3,0.5", None, "row numbers"),
        ("1\n200", "int8", "line 2: 200 is not a code of int8"),
        ("1.5", "int8", "not a code"),
        ("1e-999999999", "int8", "not a code"),
        ("nan", "int8", "not a code"),
        ("10 7f", "int8", "7f is not a code"),
        ("0,1,2\n0.5,1e-05,2.5", None, "line 1 may be values or column numbers"),
        ("0,1,2\n7,inf,2.5", None, "column numbers"),
        ("0,1,2\n3.0,4.0,5.0", None, "column numbers"),
        ("0,1,2\n9,-4,7", "int8", "column numbers"),
        ("0\n0.5\n1e-05\nnan", None, "column numbers"),
        ("Report\n0,1,2\n0.5,1.5,2.5", None, "line 2 may be values or column numbers"),
        (",a,b\n7,0.5,1.5\n3,2.5,3.5", None, "row numbers"),
        ("0.0e+00 0.5\n1.0e+00 0.5\n2.0e+00 0.5\n3.0e+00 0.5", None, "row numbers"),
        ("2\n0,5\n1,5", None, "decimal comma"),
        ("index,x\n0,7,5\n1,8,5", None, "decimal comma"),
        ("0,5\n1,5\ninf", None, "decimal comma"),
        ("0,5;1\n1.234;2", None, "line 1: in '0,5' the comma"),
        ('x\n""\n1.5', None, "line 2: an empty cell"),
        ("about 12.5\n1.5", None, "line 1: 'about 12.5'"),
        ("~12\n1.5", None, "line 1: '~12'"),
        ("1\n10\u00b2", None, "line 2: '10\u00b2' is not a number"),
        ("1\n1_0", None, "line 2: '1_0' is not a number"),
        ("a,b\n0.5,1\n2", None, "line 3 has 1 values"),
        ("1\n0x1p99999", None, "line 2: .*too large"),
        ("1\n-0x1p99999", "int8", "line 2: .*too large"),
    ],
)
def test_what_is_ambiguous_is_refused(content, codes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, codes)


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ("0.5;1", "1;x", "line 1002: 'x' is not a number"),
        ("0.5;1", "1;2;3", "line 1002 has 3 values"),
        ("0.5;1", "1;2,5", "line 1002: in '2,5' the comma"),
        ("5;1", "1;2,500", "line 1002: in '2,500' the comma"),
        (";0.5;1", "7;0.5;1", "line 1002: column 1 is empty above"),
    ],
)
def test_a_fault_far_down_is_found(first, last, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, f"{first}\n" * 1000 + f"# note\n{last}")


@pytest.mark.parametrize("codes", [None, "int8"])
@pytest.mark.parametrize("form", ["{}", "{}x", "0x{}", "0.{}", "1e{}", "{}x\n1", "1\n{}", "1,{}"])
def test_a_huge_cell_gets_a_short_error(form, codes, tmp_path):
    with pytest.raises(ValueError, match=r"dump\.csv: .{10,160}$"):
        read(tmp_path, form.format("1" * 400_000), codes)


@pytest.mark.parametrize(
    ("piece", "encoding", "codes"),
    [
        ("7\n", "utf-8", None),
        ("7,", "utf-8", "int64"),
        ("17 ", "utf-16", None),
        ("0x7f, ", "utf-8", "int8"),
        ('"0,5",', "utf-8", None),
    ],
)
def test_memory_stays_within_ten_times_the_file(piece, encoding, codes, tmp_path):
    path, count = tmp_path / "dump.txt", 50_000
    path.write_text(piece * count, encoding)
    tracemalloc.start()
    try:
        size = read_array(str(path), codes and sb.Int.of(codes)).size
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == count
    assert peak < 10 * path.stat().st_size
