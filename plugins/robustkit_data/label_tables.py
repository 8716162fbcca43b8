"""CSV and TSV files that list image files with their labels, and optionally their splits."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from robustkit import DataSource, UserError, hookimpl
from robustkit.data import (
    DatasetSplits,
    DelimitedTable,
    ImageSet,
    check_bit_depth,
    create_file_store,
    normalize_unicode,
    read_table,
    unify_spellings,
)
from robustkit_data.class_names import index_classes
from robustkit_data.notes import format_skipped
from robustkit_data.split_names import parse_split_name
from robustkit_data.table_paths import ImageFinder

_SUFFIXES = (".csv", ".tsv", ".txt")
_COLUMN_NAMES = {
    "file": (
        *("path", "file", "filename", "image", "file path", "image path", "img path", "image file", "image filename"),
        *("image name", "img name", "fname", "img", "photo", "picture", "paths", "files", "filenames", "filepaths"),
        *("images", "image id", "img id", "name", "id"),
    ),
    "label": ("label", "labels", "class", "class name", "label name", "category", "target", "class id", "label id"),
    "split": ("split", "subset", "partition", "set", "usage"),
}
_MISSING_LABELS = frozenset(
    {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"}
)
_FLOAT_INTEGER = re.compile(r"-?\d+[.,]0{1,2}|\d(\.\d+)?[eE]\+0[0-4]")
"""An integer in a column that pandas or a spreadsheet has formatted as floats."""


class _Row(NamedTuple):
    line: int
    file_name: str
    label: str
    split: str


def _read_label_table(path: Path, needs_labels: bool) -> DelimitedTable:
    """Read the table. If no header names the labels, they are the only column besides the files and the splits."""
    table = read_table(path, _COLUMN_NAMES)
    if "label" in table.columns or not needs_labels:
        return table
    other_columns = [name for name in table.header if name not in table.columns.values()]
    if (
        len(other_columns) == 1
        and "label" in (table := read_table(path, _COLUMN_NAMES | {"label": other_columns})).columns
    ):
        return table
    raise UserError(
        f"{path} has no column named label or class; got {', '.join(table.header)}. Name the column of the labels "
        "'label', or evaluate with --labels predicted."
    )


def _parse_rows(path: Path, table: DelimitedTable, needs_labels: bool) -> list[_Row]:
    rows, split_by_cell = [], dict[str | None, str]({None: "train"})
    for line, cells in table.rows:
        if not cells["file"]:
            raise UserError(f"Line {line} of {path} has no file name. Add it, or remove the row.")
        if (split_cell := cells.get("split")) not in split_by_cell:
            if not (split_name := parse_split_name(split_cell or "")) or split_name.variant:
                raise UserError(
                    f"Line {line} of {path} has '{split_cell}' in the column '{table.columns['split']}'; expected "
                    "train, val or test. If the column does not hold splits, rename it."
                )
            split_by_cell[split_cell] = split_name.split
        label = normalize_unicode(cells["label"]) if needs_labels else "unlabelled"
        if _FLOAT_INTEGER.fullmatch(label):
            label = f"{float(label.replace(',', '.')):.15g}"
        rows.append(_Row(line, cells["file"], label, split_by_cell[split_cell]))
    return rows


def _group_images(path: Path, rows: list[_Row], finder: ImageFinder) -> dict[str, dict[Path, _Row]]:
    """Return the first row of each image, by split."""
    rows_by_split: dict[str, dict[Path, _Row]] = {}
    for row in rows:
        first_row = rows_by_split.setdefault(row.split, {}).setdefault(finder.find_image(row.file_name, row.line), row)
        if first_row.label != row.label:
            raise UserError(
                f"Lines {first_row.line} and {row.line} of {path} label '{row.file_name}' as both '{first_row.label}' "
                f"and '{row.label}'. Keep one label per image."
            )
    return rows_by_split


def _create_image_set(root: Path, rows: dict[Path, _Row], label_by_name: dict[str, int]) -> ImageSet:
    prefix = f"{root.as_posix()}/"
    ids = [
        name.removeprefix(prefix) if (name := path.as_posix()).startswith(prefix) else os.path.relpath(path, root)
        for path in rows
    ]
    labels = [label_by_name[row.label] for row in rows.values()]
    return ImageSet.from_store(create_file_store(list(rows)), labels, list(map(normalize_unicode, ids)))


def _describe_columns(table: DelimitedTable, needs_labels: bool) -> str:
    columns = {key: name for key, name in table.columns.items() if needs_labels or key != "label"}
    note = ", ".join(f"'{name}' gives the {key}" for key, name in columns.items())
    ignored_columns = [f"'{name}'" for name in table.header if name not in columns.values()]
    return f"Table columns: {note}{'; ignored: ' if ignored_columns else ''}{', '.join(ignored_columns)}."


def open_label_table(path: Path, needs_labels: bool) -> DatasetSplits:
    """List the images of a table, in the order of its rows.

    Args:
        path: The absolute path of the table.
        needs_labels: If False, the column of labels is optional and ignored.

    Returns:
        The data set. Its classes are sorted by name, or numerically if all names are decimal.

    Raises:
        UserError: The table is malformed, an image is missing, or an image has two labels.
    """
    table = _read_label_table(path, needs_labels)
    all_rows = _parse_rows(path, table, needs_labels)
    spellings = unify_spellings(row.label for row in all_rows if row.label not in _MISSING_LABELS)
    rows = [row._replace(label=spellings[row.label]) for row in all_rows if row.label in spellings]
    if not rows:
        advice = " with a label. Add labels, or evaluate with --labels predicted" if all_rows else " below its header"
        raise UserError(f"{path} has no rows{advice}.")
    finder = ImageFinder(path, rows[0].file_name)
    rows_by_split = _group_images(path, rows, finder)
    classes, label_by_name = index_classes(
        {split: {row.label for row in split_rows.values()} for split, split_rows in rows_by_split.items()}, path
    )
    splits, repeated_count = {}, len(rows) - sum(map(len, rows_by_split.values()))
    for split, split_rows in rows_by_split.items():
        if labelled_rows := {file: row for file, row in split_rows.items() if row.label in label_by_name}:
            splits[split] = _create_image_set(path.parent, labelled_rows, label_by_name)

    notes = [_describe_columns(table, needs_labels)]
    if finder.base_directory != path.parent:
        notes.append(f"The images are in {finder.base_directory.name}/.")
    if respellings := [f"'{label}' as '{spelling}'" for label, spelling in spellings.items() if label != spelling]:
        notes.append(f"Read {len(respellings):,} labels in another spelling: {', '.join(respellings[:5])}.")
    unlabelled_rows = [row for row in all_rows if spellings.get(row.label) not in label_by_name]
    notes += format_skipped("rows without a label", [f"{row.split} ('{row.label}')" for row in unlabelled_rows])
    if repeated_count:
        notes.append(f"Skipped {repeated_count:,} rows that repeat an image and its label.")
    dataset = DatasetSplits(
        str(path),
        classes,
        splits,
        has_class_indices=False,
        notes=tuple(notes),
        has_unlabelled_split=any(row.split not in splits for row in unlabelled_rows),
    )
    check_bit_depth(dataset)
    return dataset


class LabelTableSource(DataSource):
    """A table with a column of image files and a column of labels."""

    syntax = "a .csv or .tsv table of file names and labels"
    is_fallback = True  # A source for a particular schema takes precedence.

    def recognizes(self, value: str) -> bool:
        return value.lower().endswith(_SUFFIXES) and Path(value).expanduser().is_file()

    @hookimpl
    def data_source(self, data: str, needs_labels: bool) -> DatasetSplits:
        path = Path(data).expanduser()
        # The images of a linked table lie beside the link.
        return open_label_table(path.parent.resolve() / path.name, needs_labels)
