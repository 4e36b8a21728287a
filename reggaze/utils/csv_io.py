"""Reading and writing CSV files that users edit in a spreadsheet application.

The reader accepts comma, semicolon or tab delimiters, decimal commas, empty rows, title lines above the
header, and the missing-value markers of R and Excel.
"""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from reggaze.errors import InputError
from reggaze.utils.atomic import write_text
from reggaze.utils.paths import read_text

MAX_LINES_BEFORE_HEADER = 10
# Spreadsheets evaluate a cell that starts with =, +, @ or - as a formula. A leading apostrophe escapes it.
FORMULA_LOOKAHEAD = r"(?=\s*[=+@-])"
# R's NA, and Excel's #N/A with its German, Dutch and Romance-language translations.
MISSING_VALUE_MARKER = r"NA|#NV|#N/[ABD]"
# In a number of this form, the separator could be a thousands separator or a decimal separator.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")


class MissingHeaderError(InputError):
    """No line of a CSV file has all required columns."""


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` with formulas escaped, and with the byte order mark that Excel needs to detect UTF-8."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {
                name: re.sub(f"^{FORMULA_LOOKAHEAD}", "'", value) if isinstance(value, str) else value
                for name, value in row.items()
            }
        )
    write_text(path, "\ufeff" + text.getvalue())


def read_csv(
    path: Path,
    required_columns: Collection[str],
    numeric_columns: Collection[str],
    percent_columns: Collection[str] = (),
) -> list[tuple[int, dict[str, Any]]]:
    """Return (line number, row) pairs. A row maps lower-case column names to its non-empty cells.

    The header is the first line that has all `required_columns`. Cells of `numeric_columns` and
    `percent_columns` are converted to float. Cells of `percent_columns` may end in `%`.
    """
    return parse_csv(read_text(path), path, required_columns, numeric_columns, percent_columns)


def parse_csv(
    text: str,
    path: Path,
    required_columns: Collection[str],
    numeric_columns: Collection[str],
    percent_columns: Collection[str] = (),
    missing_values: Collection[str] = (),
) -> list[tuple[int, dict[str, Any]]]:
    """Parse `text`, the contents of `path`, as `read_csv` does. Cells in `missing_values` count as empty."""
    # Try each delimiter until one produces a valid header.
    for delimiter in ",;\t":
        lines = io.StringIO(_remove_missing_value_markers(text, delimiter))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                header = [cell.strip().lower() for cell in cells]
                if set(required_columns) <= set(header):
                    break
                if reader.line_num > MAX_LINES_BEFORE_HEADER:
                    raise csv.Error
            else:
                continue
        except csv.Error:
            continue
        if duplicate_columns := sorted({name for name in header if name and header.count(name) > 1}):
            raise InputError(f"{path} has the column '{duplicate_columns[0]}' twice.")
        try:
            numbered_rows = [
                (reader.line_num, ["" if cell in missing_values else cell for cell in map(str.strip, cells)])
                for cells in reader
            ]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: not valid CSV: {error}.") from None
        rows = [
            (line_number, _map_cells_to_columns(header, cells, f"{path}, line {line_number}"))
            for line_number, cells in numbered_rows
            if any(cells)
        ]
        for _, row in rows:
            row |= {name: row[name].removesuffix("%").strip() for name in percent_columns if name in row}
        _convert_numbers(path, rows, numeric_columns, percent_columns, delimiter)
        return rows
    raise MissingHeaderError(f"{path} needs a header line with the columns {', '.join(required_columns)}.")


def _remove_missing_value_markers(text: str, delimiter: str) -> str:
    """Empty each cell that is a MISSING_VALUE_MARKER. A quoted "NA" is a string, and is kept."""
    # csv.reader does not report whether a cell was quoted, so the markers are removed before parsing.
    cell_start, cell_end = f"(?<![^{delimiter}\n])", f"(?![^{delimiter}\n])"
    return re.sub(f'{cell_start} *(?:((?:"[^"]*")+)|(?:{MISSING_VALUE_MARKER}) *{cell_end})', r"\1", text)


def _map_cells_to_columns(header: list[str], cells: list[str], location: str) -> dict[str, Any]:
    if any(cells[len(header) :]):
        raise InputError(
            f"{location} has more cells than the header. Quote any cell that contains the delimiter."
        )
    return {
        name: re.sub(f"^'{FORMULA_LOOKAHEAD}", "", cell)
        for name, cell in zip(header, cells, strict=False)
        if cell
    }


def _convert_numbers(
    path: Path,
    rows: list[tuple[int, dict[str, Any]]],
    numeric_columns: Collection[str],
    percent_columns: Collection[str],
    delimiter: str,
) -> None:
    """Convert the cells of `numeric_columns` and `percent_columns` to float in place.

    A value such as `1.200` or `1,200` is rejected unless its separator is the file's decimal separator.
    """
    columns = [*numeric_columns, *percent_columns]
    cells = [(line_number, row, name) for line_number, row in rows for name in columns if name in row]
    # A percentage is at most 100, so it has no thousands separator.
    unambiguous_values = [
        row[name]
        for _, row, name in cells
        if name in percent_columns or not AMBIGUOUS_NUMBER.fullmatch(row[name])
    ]
    decimal_separator = _infer_decimal_separator(unambiguous_values, delimiter)
    for line_number, row, name in cells:
        location = f"{path}, line {line_number}: {name} is '{row[name]}'"
        match = AMBIGUOUS_NUMBER.fullmatch(row[name])
        if match and name not in percent_columns and match["separator"] != decimal_separator:
            raise InputError(
                f"{location}, which is ambiguous: '{match['separator']}' could be a thousands or a decimal "
                f"separator. Write {row[name].replace(match['separator'], '')} or {row[name]}0."
            )
        try:
            row[name] = float(row[name].replace(",", "."))
        except ValueError:
            raise InputError(f"{location}, which is not a number.") from None


def _infer_decimal_separator(unambiguous_values: Sequence[str], delimiter: str) -> str | None:
    """Return the decimal separator of `unambiguous_values`, or else of `delimiter`. None if it is unknown."""
    separators = [separator for separator in ".," if any(separator in value for value in unambiguous_values)]
    if separators:
        return separators[0] if len(separators) == 1 else None
    if delimiter == "\t":
        # Tabs imply no locale. Without a single integer, the file has a fixed format such as %.3f.
        return None if unambiguous_values else "."
    # Spreadsheets and R's write.csv2 delimit with semicolons in locales that have a decimal comma.
    return "," if delimiter == ";" else "."
