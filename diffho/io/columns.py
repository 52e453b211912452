"""Columns of numbers in text, as programs and spreadsheets write them."""

import csv
import math
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_SEPARATORS = (" ", ";", "|", ",")
_EXPONENT = r"([eE][+-]?\d+)?"
_NUMBER_LIKE = re.compile(rf"[+-]?[.,]?\d+([.,]\d+)*\.?{_EXPONENT}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d+([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}"
        rf"|[+-]?[1-9]\d?\d?([{group}]\d\d\d)+([{mark}]\d*)?"
    )
    for mark, group in (".,", ",.")
}
# A spreadsheet's error values (#N/A, #REF!, …) start as comments do, but stand for data.
_COMMENT = re.compile(r'"?#(?!N/A|[A-Z/0]{3,9}[!?]|#{1,30}"?[;,\t]\s*"?\d).*')
_MISSING = re.compile(r"#.*|n/?an?|[+-]?inf", re.IGNORECASE)
_LABEL = re.compile(r"\D{2,}")
_VOLTAGE_UNIT = re.compile(r"kVp?\W*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]

    def error(self, fault: str) -> ValueError:
        return ValueError(f"line {self.line} ({self.text[:60]!r}): {fault}")


class Table(NamedTuple):
    """`header` is the lines above the numbers, and `rows` says where each row came from."""

    header: list[str]
    rows: list[Row]
    values: Float[np.ndarray, "row column"]


def parse_columns(text: str, decimal: str | None) -> Table:
    """Two or more columns under any titles. From the first row on, every line must be a row."""
    lines = text.split("\n")
    stripped = (_COMMENT.sub("", line).strip() for line in lines)
    content = [(number, line) for number, line in enumerate(stripped, 1) if line.strip(';,|" \t')]
    separator = max(
        _SEPARATORS,
        key=lambda mark: sum(_is_data(_split(line, mark)) for _, line in content[-200:]),
    )
    rows = [Row(number, line, _split(line, separator)) for number, line in content]
    start = next((index for index, row in enumerate(rows) if _is_data(row.cells)), None)
    if start is None:
        fault = "no line holds two numbers alone. Keep just two columns, with units in the header."
        raise rows[-1].error(fault) if rows else ValueError(fault)
    above, rows = rows[:start], rows[start:]
    # Under a header, "20," is a row that lacks its photons, unless an angle ends the file.
    may_count = above and (start == 1 or above[-1].text.isdigit() or len(rows[-1].cells) == 1)
    if may_count and "".join(above[-1].cells).isdigit():
        rows = _counted(above[-1], rows)
    elif above and _is_spoilt_row(above[-1].cells, len(rows[0].cells), separator):
        rows.insert(0, above[-1])
    for row in rows:
        if not _is_data(row.cells):
            words = [cell for cell in row.cells if not _NUMBER_LIKE.fullmatch(cell)]
            fault = f"{words[0][:30]!r} is not a number" if words else "a value is missing"
            raise row.error(f"{fault}. Correct it, or start the line with # if it is not data.")
        if len(row.cells) != len(rows[0].cells):
            raise row.error(
                f"it has {len(row.cells)} values, and line {rows[0].line} has "
                f"{len(rows[0].cells)}. If commas are decimal marks, separate with semicolons."
            )
    return Table(lines[: rows[0].line - 1], rows, _values(rows, separator, decimal))


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        cells = line.split()
    else:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell for cell in (cell.strip().strip("\"'").strip() for cell in cells) if cell]


def _is_data(cells: list[str]) -> bool:
    return len(cells) > 1 and all(map(_NUMBER_LIKE.fullmatch, cells))


def _counted(count: Row, rows: list[Row]) -> list[Row]:
    """XCIST puts the number of rows above them, and may put the anode's angle below."""
    if len(rows[-1].cells) == 1 and _NUMBER_LIKE.fullmatch(rows[-1].cells[0]):
        rows = rows[:-1]
    if count.cells != [str(len(rows))]:
        raise count.error(
            f"a value is missing or, if this counts the rows, there are {len(rows)}. Correct it, "
            "or start the line with # if it is not data."
        )
    return rows


def _is_spoilt_row(cells: list[str], width: int, separator: str) -> bool:
    """Whether the line above the numbers is a first row with a fault in it, and so no title."""
    numbers = [bool(_NUMBER_LIKE.fullmatch(cell)) for cell in cells]
    if numbers[-width:] == [True] * width or (cells and all(map(_MISSING.fullmatch, cells))):
        return True
    is_label = cells and _LABEL.fullmatch(cells[0]) and not _MISSING.fullmatch(cells[0])
    # Titles such as "Tube voltage,80" and "80 kVp".
    if is_label or _VOLTAGE_UNIT.fullmatch("".join(cells[1:2])):
        return False
    # Spaces also split a title such as "2.5 mm aluminium".
    if any(numbers) and (len(cells) <= width or (numbers[0] and separator != " ")):
        return True
    return len(cells) > 1 and all(map(_NUMBER_LIKE.match, cells[:2]))


def _number(cell: str, mark: str) -> float:
    if not _NUMBER[mark].fullmatch(cell):
        return math.nan
    return float(cell.replace("," if mark == "." else ".", "").replace(",", "."))


def _values(rows: list[Row], separator: str, decimal: str | None) -> np.ndarray:
    """The numbers under the one decimal mark that fits them all."""
    readings = [
        np.array([[_number(cell, mark) for cell in row.cells] for row in rows])
        for mark in decimal or ".,"
    ]
    values, *others = sorted(readings, key=lambda reading: np.isnan(reading).sum())
    for index, column in np.argwhere(~np.isfinite(values))[:1]:
        raise rows[index].error(
            f"{rows[index].cells[column]!r} is out of range or has the wrong decimal mark. "
            "Write every number with the same one."
        )
    if not others or np.isnan(others[0]).any() or np.array_equal(values, others[0]):
        return values
    # Every mark could also separate thousands, as in 1,234. Energies never run to thousands.
    differs = values != others[0]
    as_fractions = np.minimum(values, others[0])
    # Numbers with a fixed three decimals, unlike whole ones with thousands, all have a point.
    has_fixed_points = all("." in row.cells[1] for row in rows) and separator != ";"
    has_points = np.array_equal(values, as_fractions)
    if differs[:, 0].any() or has_fixed_points or (has_points and separator == ","):
        return as_fractions
    index, column = np.argwhere(differs)[0]
    raise rows[index].error(
        f"{rows[index].cells[column]!r} could be {values[index, column]:g} or "
        f'{others[0][index, column]:g}. Give decimal="." or decimal=",".'
    )
