"""Lists the files of a data set, and wraps image files in a store."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from robustkit.data.decoding import ImageLocation
from robustkit.data.stores import EncodedImageStore
from robustkit.runtime.delimited import DelimitedTable as DelimitedTable
from robustkit.runtime.delimited import read_table as read_table
from robustkit.runtime.errors import UserError


def is_system_file(name: str) -> bool:
    """Check for a hidden entry, or a metadata directory that macOS, Linux or a Synology NAS creates.

    Args:
        name: The base name of a file or directory.

    Returns:
        True if a data source should ignore the entry.
    """
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def _raise_directory_error(error: OSError) -> None:
    raise UserError(f"Cannot read the directory {error.filename}: {error.strerror}.")


def walk_visible_files(directory: Path, skipped: set[Path]) -> Iterator[Path]:
    """List files recursively, following symbolic links except to directories that were already visited.

    Args:
        directory: The directory to traverse.
        skipped: Resolved paths of subdirectories to exclude.

    Yields:
        The path of each file, in sorted order per directory. Entries that match `is_system_file` are excluded.

    Raises:
        UserError: A directory is unreadable.
    """
    visited_directories = set(skipped)
    for parent, subdirectories, file_names in os.walk(directory, onerror=_raise_directory_error, followlinks=True):
        visited_directories.add(Path(parent).resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not is_system_file(name) and Path(parent, name).resolve() not in visited_directories
        )
        for name in sorted(file_names, key=normalize_unicode):
            if not is_system_file(name):
                yield Path(parent, name)


def normalize_unicode(name: str) -> str:
    """Normalize a name so that it compares equal across file systems: macOS stores é as two code points.

    Args:
        name: A file or class name.

    Returns:
        `name` in Unicode normalization form C.
    """
    return unicodedata.normalize("NFC", name)


def create_file_store(paths: list[Path]) -> EncodedImageStore:
    """Create a store of image files, without opening them.

    Args:
        paths: The image file of each row.

    Returns:
        A store whose error messages identify an image by its path.
    """
    return EncodedImageStore(lambda row: ImageLocation(str(paths[row].absolute())), lambda row: str(paths[row]))
