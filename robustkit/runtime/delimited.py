"""Reads named columns from a CSV or TSV file, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from robustkit.runtime.errors import UserError

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 50


@dataclass(frozen=True)
class DelimitedTable:
    """The result of `read_table`."""

    header: list[str]
    """The non-empty cells of the header row."""
    columns: dict[str, str]
    """The header cell of each column that was found, by key."""
    rows: list[tuple[int, dict[str, str]]]
    """The line number of each row, and its cells by key, without surrounding whitespace."""


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark.

    Raises:
        UserError: `path` is unreadable or has another encoding.
    """
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it with the encoding UTF-8: in Excel, as 'CSV UTF-8'."
        ) from None


def read_table(path: Path, names_by_key: Mapping[str, Sequence[str]]) -> DelimitedTable:
    """Read a table whose header determines its delimiter. Lines above the header and blank rows are skipped.

    Args:
        path: A UTF-8 file with the delimiter `,`, `;`, `|` or tab.
        names_by_key: For each column, its accepted headers in order of precedence. Case, spaces and punctuation are
            ignored. The first column is required.

    Returns:
        The columns that were found, and their cells.

    Raises:
        UserError: The file is unreadable, has no such header, repeats a column, or has a malformed row.
    """
    text = read_text(path)
    delimiter, header_line, header = _find_header(path, text, names_by_key)
    indices, normalized_header = _match_columns(header, names_by_key), list(map(_normalize_header, header))
    for index in indices.values():
        if normalized_header.count(normalized_header[index]) > 1:
            raise UserError(f"{path} has several columns named '{header[index]}'. Remove or rename all but one.")
    rows = []
    for line, cells in _iterate_rows(path, text, delimiter, is_strict=True):
        if line <= header_line or cells == header:
            continue
        if len(cells) > len(header):
            raise UserError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {len(header)}. "
                f"Name every column, and put a value that contains {delimiter!r} in double quotes."
            )
        rows.append((line, {key: cells[index] if index < len(cells) else "" for key, index in indices.items()}))
    return DelimitedTable(list(filter(None, header)), {key: header[index] for key, index in indices.items()}, rows)


def _iterate_rows(path: Path, text: str, delimiter: str, is_strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each row that is not blank, without trailing empty cells."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=is_strict), 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if is_strict:
            raise UserError(f"Line {line} of {path} is not valid CSV: {error}. Check its double quotes.") from None


def _normalize_header(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _match_columns(cells: Sequence[str], names_by_key: Mapping[str, Sequence[str]]) -> dict[str, int]:
    header, indices = list(map(_normalize_header, cells)), {}
    for key, names in names_by_key.items():
        if name := next((name for name in map(_normalize_header, names) if name in header), None):
            indices[key] = header.index(name)
    return indices


def _find_header(path: Path, text: str, names_by_key: Mapping[str, Sequence[str]]) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the leading row that names the most columns."""
    required_key = next(iter(names_by_key))
    candidates = [
        ((len(indices), len(cells), -line), (delimiter, line, cells))
        for delimiter in _DELIMITERS
        for line, cells in islice(_iterate_rows(path, text, delimiter, is_strict=False), _MAX_HEADER_ROW)
        if required_key in (indices := _match_columns(cells, names_by_key))
    ]
    if not candidates:
        first_line = text.lstrip().partition("\n")[0][:80]
        raise UserError(
            f"{path} has no header row with a column named {', '.join(names_by_key[required_key][:4])} or similar; "
            f"its first line is {first_line!r}. Start it with a header such as '{','.join(list(names_by_key)[:2])}', "
            "and separate the cells with commas, semicolons or tabs."
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]
