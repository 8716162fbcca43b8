"""Finds the image files that a label table names."""

import os
from functools import cache
from pathlib import Path

from robustkit import UserError
from robustkit.data import is_system_file, normalize_unicode
from robustkit_data.directory_tree import IMAGE_SUFFIXES


def _normalize_file_name(name: str) -> str:
    return normalize_unicode(name).casefold()


def _index_images(directory: Path) -> dict[str, list[str]]:
    """Map the normalised name of each image in `directory`, with and without its suffix, to the matching files."""
    names_by_key: dict[str, list[str]] = {}
    for name in sorted(os.listdir(directory)) if os.path.isdir(directory) else ():  # noqa: PTH112, PTH208
        if (key := _normalize_file_name(name)).endswith(IMAGE_SUFFIXES):
            for alias in (key, key.rpartition(".")[0]):
                names_by_key.setdefault(alias, []).append(name)
    return names_by_key


class ImageFinder:
    """Resolves file names against the table's directory, or else the one subdirectory that has the first image.

    Args:
        table_path: The absolute path of the table.
        first_name: The file name in its first row.

    Raises:
        UserError: Several subdirectories have the first image.
    """

    def __init__(self, table_path: Path, first_name: str) -> None:
        self._table_path, self._index_images, self.base_directory = table_path, cache(_index_images), table_path.parent
        if self._list_matches(self.base_directory, first_name):
            return
        directories = [
            directory
            for directory in sorted(table_path.parent.iterdir())
            if not is_system_file(directory.name) and os.access(directory, os.R_OK)
            if self._list_matches(directory, first_name)
        ]
        if len(directories) > 1:
            raise UserError(
                f"'{first_name}' of {table_path} is in both {directories[0].name}/ and {directories[1].name}/. "
                "Write each path relative to the table, or move the table into the directory of its images."
            )
        self.base_directory = directories[0] if directories else self.base_directory

    def _list_matches(self, directory: Path, name: str) -> list[Path]:
        path = directory / name.replace("\\", "/")
        if os.path.isfile(path):  # noqa: PTH113 - `is_file` may raise for a cell that is too long for a path.
            return [path]
        return [
            path.parent / match for match in self._index_images(path.parent).get(_normalize_file_name(path.name), ())
        ]

    def find_image(self, name: str, line: int) -> Path:
        """Return the file `name` of the table's `line`. The case of its base name and its suffix are optional.

        Raises:
            UserError: No file matches, or several do.
        """
        matches = self._list_matches(self.base_directory, name)
        if len(matches) > 1:
            raise UserError(
                f"Line {line} of {self._table_path}: '{name}' may be {' or '.join(path.name for path in matches)}. "
                "Write the exact file name."
            )
        if not matches:
            raise UserError(
                f"Line {line} of {self._table_path}: found no image '{name}' in {self.base_directory}. "
                "Write its path relative to the table, or remove the row."
            )
        return matches[0]
