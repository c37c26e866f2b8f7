"""A report's rows, and their rendering as aligned text, CSV, Markdown and LaTeX."""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tqc_torchrl.analysis.statistics import MIN_BOOTSTRAP_SAMPLES, Estimate
from tqc_torchrl.errors import InputError
from tqc_torchrl.files import validate_output_file, write_bytes_atomically

TableFormat = Literal["table", "csv", "markdown", "latex"]
ScoreRange = tuple[float, float]

ALL_TASKS = "all tasks (normalized)"
_SUFFIX_FORMATS: dict[str, TableFormat] = {".txt": "table", ".csv": "csv", ".md": "markdown", ".tex": "latex"}
_TEXT_COLUMN_COUNT = 2
_MAX_LISTED_VALUES = 10
_MAX_DECIMALS = 10
_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be arguments of the preceding \\.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class ReportRow:
    """`values` has one entry per run. Across tasks they are normalized, and `frames` and `seconds` are None."""

    task: str
    setting: str
    frames: int | None
    seconds: float | None
    mean: Estimate
    iqm: Estimate
    values: list[float]


@dataclass(frozen=True)
class Report:
    """`score_ranges` maps each task to the values of `metric` that the rows across tasks normalize to 0 and 1."""

    metric: str
    rows: list[ReportRow]
    score_ranges: dict[str, ScoreRange]

    def format_table(self, format: TableFormat = "table") -> str:
        """Return the report as ``table`` (aligned text), ``csv``, ``markdown`` or ``latex``."""
        if format not in _FORMATTERS:
            raise InputError(f"format must be one of {', '.join(_FORMATTERS)}; got {format!r}.")
        return _FORMATTERS[format](self)

    def write_table(self, path: str | Path, format: TableFormat | None = None) -> None:
        """Write the report to a ``.txt``, ``.csv``, ``.md`` or ``.tex`` file, by default in that suffix's format."""
        validate_output_file(path := Path(path).expanduser(), list(_SUFFIX_FORMATS))
        if path.name == "metrics.csv" and path.with_name("run.json").exists():
            raise InputError(f"Cannot write the report to {path}: that file belongs to a run.")
        write_bytes_atomically(path, f"{self.format_table(format or _SUFFIX_FORMATS[path.suffix.lower()])}\n".encode())

    def __str__(self) -> str:
        return self.format_table()


def escape_unprintable(text: str) -> str:
    """Replace line breaks, control characters and undecodable bytes with their Python escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _format_text(report: Report) -> str:
    table = _create_cells(report, escape_unprintable, str)
    extra_cells = [["seconds", "each run"]]
    for row in report.rows:
        is_listed = row.frames is not None and len(row.values) <= _MAX_LISTED_VALUES
        values = [_format_number(value, _count_decimals(report, row.task)) for value in row.values if is_listed]
        extra_cells.append(["" if row.seconds is None else f"{row.seconds:,.0f}", "  ".join(values)])
    table = [[*cells, *extra] for cells, extra in zip(table, extra_cells, strict=True)]
    lines = ["  ".join(cells).rstrip() for cells in _align_cells(table, left_aligned={0, 1, len(table[0]) - 1})]
    return "\n".join([*lines, "", *map(escape_unprintable, _describe_method(report))])


def _format_markdown(report: Report) -> str:
    header, *body = _align_cells(_create_cells(report, _escape_markdown, str), left_aligned={0, 1})
    rule = ["-" * (len(name) - 1) + "-:"[index >= _TEXT_COLUMN_COUNT] for index, name in enumerate(header)]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *body)]
    return "\n".join([*lines, "", *map(_escape_markdown, _describe_method(report))])


def _format_latex(report: Report) -> str:
    # Math mode prints a minus sign instead of a hyphen, but would add a space after an unbraced comma.
    header, *body = _create_cells(report, _escape_latex, lambda number: f"${number.replace(',', '{,}')}$")
    lines = [f"% {escape_unprintable(line)}" for line in _describe_method(report)]
    # Each task is a heading instead of a column, so that the table fits a page's text width.
    column_count = len(header) - 1
    lines += [r"\begin{tabular}{@{}l" + "r" * (column_count - 1) + "@{}}", r"\hline", " & ".join(header[1:]) + r" \\"]
    for task, task_rows in itertools.groupby(body, key=lambda cells: cells[0]):
        lines += [r"\hline", rf"\multicolumn{{{column_count}}}{{@{{}}l}}{{\textbf{{{task}}}}} \\"]
        lines += [" & ".join(cells[1:]) + r" \\" for cells in task_rows]
    return "\n".join([*lines, r"\hline", r"\end{tabular}"])


def _format_csv(report: Report) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    estimate_names = [f"{name}{suffix}" for name in ("mean", "iqm") for suffix in ("", "_low", "_high")]
    writer.writerow(["task", "setting", "metric", "runs", "frames", "seconds", *estimate_names, "score_0", "score_1"])
    for row in report.rows:
        labels = map(_escape_formula, (row.task, row.setting, report.metric))
        estimates = [value if math.isfinite(value) else None for value in (*row.mean, *row.iqm)]
        score_range = report.score_ranges.get(row.task, (None, None))
        writer.writerow([*labels, len(row.values), row.frames, row.seconds, *estimates, *score_range])
    return text.getvalue().removesuffix("\n")


def _create_cells(report: Report, escape: Callable[[str], str], wrap_number: Callable[[str], str]) -> list[list[str]]:
    table = [["task", "setting", "runs", "frames", "mean", "95% CI", "IQM", "95% CI"]]
    table[0] = list(map(escape, table[0]))
    for row in report.rows:
        cells = [escape(row.task), escape(row.setting), f"{len(row.values):,}", f"{row.frames:,}" if row.frames else ""]
        decimals = _count_decimals(report, row.task)
        for estimate in (row.mean, row.iqm):
            value, low, high = (wrap_number(_format_number(number, decimals)) for number in estimate)
            cells += [value, f"[{low}, {high}]" if math.isfinite(estimate.low) else "n/a"]
        table.append(cells)
    return table


def _align_cells(table: list[list[str]], left_aligned: set[int]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        [(cell.ljust if index in left_aligned else cell.rjust)(widths[index]) for index, cell in enumerate(cells)]
        for cells in table
    ]


def _describe_method(report: Report) -> list[str]:
    lines = [
        f"Mean and interquartile mean (IQM) of {report.metric} over runs. Intervals: expanded percentile bootstrap, "
        f"or Student's t with fewer than {MIN_BOOTSTRAP_SAMPLES} runs of a task."
    ]
    if report.score_ranges:
        ranges = "; ".join(f"{task}: {low:.6g} to {high:.6g}" for task, (low, high) in report.score_ranges.items())
        lines.append(
            "Across tasks, the bootstrap is stratified by task, tasks have equal weight, and these ranges are "
            f"normalized to 0 to 1. {ranges}."
        )
    return lines


def _count_decimals(report: Report, task: str) -> int:
    """Return the decimals that give the task's largest mean four significant digits."""
    magnitude = 1 if task == ALL_TASKS else max(abs(row.mean.value) for row in report.rows if row.task == task)
    return min(max(0, 3 - math.floor(math.log10(magnitude or 1))), _MAX_DECIMALS)


def _format_number(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}"


def _escape_markdown(text: str) -> str:
    # An underscore between alphanumeric characters is never emphasis.
    pattern = r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(pattern, r"\\\g<0>", escape_unprintable(text))


def _escape_latex(text: str) -> str:
    escaped = "".join(
        _LATEX_ESCAPES.get(character) or _spell_greek(character) for character in escape_unprintable(text)
    )
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # Prevents ligatures, such as a dash for two hyphens.


def _spell_greek(character: str) -> str:
    """pdfLaTeX has no text glyphs for Greek letters, which are common in the names of hyperparameters."""
    match = re.fullmatch(r"GREEK SMALL LETTER (?!OMICRON)(\w+)", unicodedata.name(character, ""))
    is_classical = match and "\N{GREEK SMALL LETTER ALPHA}" <= character <= "\N{GREEK SMALL LETTER OMEGA}"
    return rf"$\{match[1].lower().replace('lamda', 'lambda')}$" if match and is_classical else character


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", escape_unprintable(text))


_FORMATTERS = {"table": _format_text, "csv": _format_csv, "markdown": _format_markdown, "latex": _format_latex}
