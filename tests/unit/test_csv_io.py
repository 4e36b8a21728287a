"""Tests of reading CSV files as R and spreadsheets write them."""

import pytest

from reggaze.errors import InputError
from reggaze.utils.csv_io import read_csv


@pytest.fixture
def read_rows(tmp_path):
    def read(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return [row for _, row in read_csv(tmp_path / "table.csv", ["x", "y"], ["x", "y"], ["percent"])]

    return read


@pytest.mark.parametrize("delimiter", ",;\t")
def test_unquoted_missing_value_marker_is_empty_cell(read_rows, delimiter):
    lines = ['"text"|"x"|"y"', "NA|NA|NA", "NA|1|#N/A", '"NA"|NA|2', '"a ""b""|NA|\nNA"|1|NA', '5" DNA|NA|3']
    assert read_rows("\r\n".join(lines).replace("|", delimiter)) == [
        {"x": 1},
        {"text": "NA", "y": 2},
        {"text": f'a "b"{delimiter}NA{delimiter}\nNA', "x": 1},
        {"text": '5" DNA', "y": 3},
    ]


@pytest.mark.parametrize(
    ("text", "expected_x"),
    [
        ("x,y\n1.200,900", 1.2),
        ("x;y\n1,200;900", 1.2),
        ("x;y\n1.200;0.5", 1.2),
        ("x;y;percent\n1.200;900;45.125%", 1.2),
        ("x;y\n1,5e+03;900", 1500),
        ("x\ty\n1,200\t0,5", 1.2),
        ("x\ty\n1.200\t30.000", 1.2),
    ],
)
def test_decimal_separator_is_inferred_from_other_cells_or_delimiter(read_rows, text, expected_x):
    assert read_rows(text)[0]["x"] == expected_x


@pytest.mark.parametrize(
    "text",
    [
        "x;y\n1.200;900",
        "x;y\n-1.200;900",
        "x;y\n1.200;1.500",
        "x;y\n1.200;0,5",
        "x;y\n1,200;0.5",
        'x,y\n"1,200",900',
        'x,y\n1.200,"0,5"',
        "x\ty\n1,200\t900",
        "x\ty\n1.200\t900",
    ],
)
def test_possible_thousands_separator_is_rejected(read_rows, text):
    with pytest.raises(InputError, match=r"line 2: x is '-?1.200', which is ambiguous"):
        read_rows(text)
