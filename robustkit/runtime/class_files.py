"""Parses the setting `classes`. A file is replaced by its content, so that a stored config does not depend on it."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from robustkit.runtime.delimited import read_table, read_text
from robustkit.runtime.errors import UserError
from robustkit.runtime.parsing import parse_list

type Classes = tuple[str, ...] | dict[str, tuple[str, ...]]
"""The class name of each output in order, or for each class the indices, ranges and names of its outputs."""

_COLUMN_NAMES = {
    "class": ("class", "class name", "classes", "label name", "name", "label", "category"),
    "output": ("output", "outputs", "output index", "index", "idx", "class index", "class id", "label id", "id"),
}


def parse_classes(value: object) -> Classes:
    """Convert a path, a comma-separated string, a list or a dict to `Classes`.

    Raises:
        UserError: The file is missing or malformed, or a name is empty.
    """
    if isinstance(value, str):
        if os.path.isfile(path := Path(value).expanduser()):  # noqa: PTH113 - `is_file` may raise for a long list.
            value = _read_classes_file(path)
        elif "," not in value:
            raise UserError("no such file. Pass a file, or the class names in output order, such as cat,dog")
    classes: Classes = (
        {_parse_name(name): _parse_names(outputs) for name, outputs in value.items()}
        if isinstance(value, dict)
        else _parse_names(value)
    )
    if not classes or (isinstance(classes, dict) and not all(classes.values())):
        raise UserError("expected at least one class, and at least one output per class")
    return classes


def _parse_name(value: object) -> str:
    if not isinstance(value, str | int) or not (name := str(value).strip()):
        raise UserError(f"expected a name or an output index; got {value!r}")
    return name


def _parse_names(values: object) -> tuple[str, ...]:
    return tuple(map(_parse_name, values if isinstance(values, range) else parse_list(values)))


def _read_classes_file(path: Path) -> object:
    try:
        if path.suffix.lower() == ".json":
            return _read_json(path)
        if path.suffix.lower() in (".csv", ".tsv"):
            return _read_csv(path)
        lines = [line for line in read_text(path).split("\n") if line.strip()]
        return lines[0] if len(lines) == 1 else lines
    except UserError as error:
        raise UserError(str(error).rstrip(".")) from None  # The schema's message ends with its own full stop.


def _group_outputs(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    outputs_by_class: dict[str, list[str]] = {}
    for output, name in pairs:
        outputs_by_class.setdefault(name, []).append(output)
    return outputs_by_class


def _read_json(path: Path) -> Any:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, dict) and all(key.isdecimal() and isinstance(name, str) for key, name in content.items()):
        return _group_outputs(content.items())
    return content


def _read_csv(path: Path) -> list[str] | dict[str, list[str]]:
    table = read_table(path, _COLUMN_NAMES)
    if "output" not in table.columns and len(table.header) > 1:
        raise UserError(f"{path} has no column named output or index; got {', '.join(table.header)}")
    for line, cells in table.rows:
        if empty_keys := [key for key, cell in cells.items() if not cell]:
            raise UserError(f"Line {line} of {path} has no {empty_keys[0]}")
    if "output" in table.columns:
        return _group_outputs((cells["output"], cells["class"]) for _, cells in table.rows)
    return [cells["class"] for _, cells in table.rows]
