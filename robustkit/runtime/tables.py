"""Formats result tables as Markdown, CSV and LaTeX, and escapes the cells' text for each format."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Self

from robustkit.runtime.sanitizing import escape_control_characters


@dataclass(frozen=True)
class Metric:
    """A measured value. It is multiplied by `scale` for display, so by default a fraction becomes a percentage."""

    value: float
    deviation: float | None = None
    interval: tuple[float, float] | None = None
    format_spec: str = ".1f"
    scale: float = 100

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Self:
        """Return the mean of one or more `values`, with their sample standard deviation if there are several."""
        values = list(values)
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    def __str__(self) -> str:
        value, lower_bound, upper_bound = (
            format(component * self.scale, self.format_spec) for component in (self.value, *(self.interval or (0, 0)))
        )
        deviation = "" if self.deviation is None else f" ± {self.deviation * self.scale:{self.format_spec}}"
        return f"{value}{deviation}{f' ({lower_bound} to {upper_bound})' if self.interval else ''}"

    def get_components(self) -> dict[str, float]:
        """Return the scaled value, deviation and interval bounds that are set, keyed by CSV column suffix."""
        lower_bound, upper_bound = self.interval or (None, None)
        components = {"": self.value, " deviation": self.deviation, " low": lower_bound, " high": upper_bound}
        return {suffix: round(value * self.scale, 6) for suffix, value in components.items() if value is not None}


TableCell = str | Metric | None


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    rows: Sequence[dict[str, TableCell]]
    """A column that is empty in every row is omitted."""

    @property
    def header(self) -> list[str]:
        columns = dict.fromkeys(column for row in self.rows for column in row)
        return [column for column in columns if any(row.get(column) for row in self.rows)]

    @property
    def is_numeric_column(self) -> list[bool]:
        return [any(isinstance(row.get(column), Metric) for row in self.rows) for column in self.header]

    @property
    def formatted_rows(self) -> list[list[str]]:
        header = self.header
        return [[escape_control_characters(str(row.get(column) or "")) for column in header] for row in self.rows]

    def format_markdown(self) -> str:
        """Format the caption and the table as Markdown."""
        header, *body = (
            f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in (self.header, *self.formatted_rows)
        )
        separator = "|" + "".join("--:|" if is_numeric else "---|" for is_numeric in self.is_numeric_column)
        return "\n".join([_escape_markdown(self.caption), "", header, separator, *body, ""])

    def format_csv(self) -> str:
        """Format the table as CSV, with one column per component of a `Metric`."""
        header = self.header
        flat_rows = [
            dict(pair for column in header for pair in _flatten_cell(column, row.get(column))) for row in self.rows
        ]
        columns = list(dict.fromkeys(column for row in flat_rows for column in row))
        lines: list[Sequence[object]] = [columns, *([row.get(column, "") for column in columns] for row in flat_rows)]
        csv.writer(buffer := io.StringIO()).writerows(map(_escape_formula, line) for line in lines)
        return buffer.getvalue()

    def format_latex(self) -> str:
        """Format the table as LaTeX. The output requires the `booktabs` package."""
        header, *body = (
            " & ".join(map(_escape_latex, cells)) + r" \\" for cells in (self.header, *self.formatted_rows)
        )
        alignments = "".join("r" if is_numeric else "l" for is_numeric in self.is_numeric_column)
        preamble_lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.caption)}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
        ]
        content = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*preamble_lines, *content, r"\end{tabular}", r"\end{table}", ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", _join_lines(text))


def _flatten_cell(column: str, cell: TableCell) -> list[tuple[str, str | float]]:
    if isinstance(cell, Metric):
        return [(column + suffix, value) for suffix, value in cell.get_components().items()]
    return [(column, escape_control_characters(cell or ""))]


# A spreadsheet whose separator is the semicolon or the tab ignores the quotes, and starts cells at these characters.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=\t)""")


def _escape_formula(cell: object) -> object:
    """Insert an apostrophe before text that a spreadsheet would evaluate as a formula."""
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell


_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, LaTeX would parse these as arguments of the preceding \\.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",  # The default font encoding has a straight quote only in the typewriter font.
        "±": r"$\pm$",
        "∞": r"$_\infty$",
        "ε": r"$\varepsilon$",
    }
)


def _escape_latex(text: str) -> str:
    # The empty group prevents ligatures, which would turn `--` into a dash.
    return re.sub(r"([-',])(?=\1)", r"\1{}", _join_lines(text).translate(_LATEX_ESCAPES))


def _join_lines(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))
