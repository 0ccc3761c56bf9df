"""Text dumps are read rightly, or refused with the cause."""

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
    ],
)
def test_floats(content, expected, tmp_path):
    assert read(tmp_path, content) == expected


def test_codes_and_columns(tmp_path):
    assert read(tmp_path, "0x7f,0xFF,-0x02,3.0", "int8") == [127, -1, -2, 3]
    assert read(tmp_path, "1,5\n2,6", "uint8") == [[1, 5], [2, 6]]
    assert read(tmp_path, "note,x,q\nfirst,0.5,1\nsecond,1.5,2", "int8", ":q") == [1, 2]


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
    ],
)
def test_what_is_ambiguous_is_refused(content, codes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, codes)
