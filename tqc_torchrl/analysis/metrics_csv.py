"""Reads one metric's curve from a ``metrics.csv``, as training wrote it or as a spreadsheet saved it."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tqc_torchrl.errors import InputError
from tqc_torchrl.files import read_bytes

Curve = dict[str, np.ndarray]

DEFAULT_METRIC = "eval_return"
_AXIS_COLUMNS = ("frames", "seconds")
_DELIMITERS = ",;\t|"
_MISSING_VALUES = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none"}
# What training writes. The digit limits keep the value finite.
_PLAIN_NUMBER_PATTERN = re.compile(r"-?\d{1,20}(\.\d+)?(e-\d+)?")
# For each decimal separator: a number whose integer part may be grouped in thousands.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"([+-]?(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}\s'\u2019]\d{{3}})+)?)(?:[{decimal}](\d+))?(e[+-]?\d+)?", re.I
    )
    for decimal, thousands in (".,", ",.")
}


def read_curve(path: Path, metric: str = DEFAULT_METRIC) -> Curve | None:
    """Return ``frames``, ``seconds`` and `metric` at each row that has a value of `metric`, or None if none has."""
    if not path.exists():
        return None
    with _open_lines(path) as lines:
        header_index, delimiter, header = _find_header(lines)
        if (column := _normalize_names([metric])[0]) not in header:
            return None
        if duplicates := [name for name in (*_AXIS_COLUMNS, column) if header.count(name) > 1]:
            raise ValueError(f"the column {duplicates[0]} occurs twice in line {header_index + 1}")
        rows = _read_rows(lines, header_index, delimiter, len(header))
        separators = _infer_decimal_separators(rows.values(), delimiter)
        values = _parse_rows(rows, separators, [(name, header.index(name)) for name in (*_AXIS_COLUMNS, column)])
    return dict(zip((*_AXIS_COLUMNS, metric), np.array(sorted(values)).T, strict=True)) if values else None


def read_column_names(path: Path) -> list[str]:
    with _open_lines(path) as lines:
        return _find_header(lines)[2]


@contextmanager
def _open_lines(path: Path) -> Iterator[list[str]]:
    """Yield the file's lines. A parsing error inside the block becomes an `InputError` that names the file."""
    content = read_bytes(path)
    try:
        yield content.decode(json.detect_encoding(content), errors="replace").splitlines(keepends=True)
    except (ValueError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def _read_rows(lines: list[str], header_index: int, delimiter: str, column_count: int) -> dict[int, list[str]]:
    """Return the `column_count` cells of each data row by line number."""
    reader, rows = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True), {}
    for cells in reader:
        line_number = header_index + 1 + reader.line_num
        if len(cells) > column_count and any(cell.strip() for cell in cells[column_count:]):
            raise ValueError(f"line {line_number} has {len(cells)} cells, but the header has {column_count}")
        # A process that is killed while it appends a row leaves that row incomplete.
        if len(cells) >= column_count or lines[line_number - 1].endswith(("\n", "\r")):
            rows[line_number] = cells + [""] * (column_count - len(cells))
    return rows


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            header = _normalize_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if set(_AXIS_COLUMNS) <= set(header):
                return index, delimiter, header
    raise ValueError(f"no header line has the columns {' and '.join(_AXIS_COLUMNS)}")


def _normalize_names(cells: list[str]) -> list[str]:
    return ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in cells]


def _parse_rows(rows: dict[int, list[str]], separators: str, columns: list[tuple[str, int]]) -> list[list[float]]:
    """Parse `columns`, given as names and indices, in each row that has a value in the last of them."""
    (metric, metric_index), values = columns[-1], []
    for line_number, cells in rows.items():
        if (cell := cells[metric_index].strip().lower()) in _MISSING_VALUES:
            continue
        try:
            values.append([_parse_cell(cells[i].strip(), separators, line_number, name) for name, i in columns])
        except ValueError:
            if _normalize_names([cell]) != [metric]:  # Concatenated files repeat the header.
                raise
    return values


def _infer_decimal_separators(rows: Collection[list[str]], delimiter: str) -> str:
    """Return the file's decimal separator, or both candidates if its numbers give no or conflicting evidence."""
    if delimiter == "," and not any("," in "".join(cells) for cells in rows):
        return "."
    cells = (cell.strip() for row in rows for cell in row)
    evidence = {next(iter(values)) for cell in cells if len(values := _parse_number(cell, ".,")) == 1}
    return evidence.pop() if len(evidence) == 1 else ".,"


def _parse_cell(cell: str, separators: str, line_number: int, column: str) -> float:
    if separators == "." and _PLAIN_NUMBER_PATTERN.fullmatch(cell):
        return float(cell)
    values, location = set(_parse_number(cell, separators).values()), f"line {line_number}, column {column}"
    if len(values) > 1:
        raise ValueError(
            f"{cell!r} in {location} is ambiguous: it may be {min(values):g} or {max(values):g}. "
            "Save the file with commas between cells, decimal points and no thousands separators"
        )
    if not values:
        raise ValueError(f"{cell!r} in {location} is not a finite number")
    return values.pop()


def _parse_number(cell: str, separators: str) -> dict[str, float]:
    """Return the value of `cell` for each of the decimal `separators` under which it is a finite number."""
    values = {}
    for separator in separators:
        match = _NUMBER_PATTERNS[separator].fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
        if match and (match[1].strip("+-") or match[2]):
            integer, fraction, exponent = match.groups("")
            value = float(f"{re.sub(r'[^0-9+-]', '', integer)}.{fraction}{exponent}")
            if np.isfinite(value):
                values[separator] = value
    return values
