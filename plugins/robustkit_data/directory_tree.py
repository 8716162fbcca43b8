"""Lists a directory recursively, separating its images from its other files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from robustkit import UserError
from robustkit.data import is_system_file, normalize_unicode

# This includes formats that Pillow may not support, so that such images raise an error instead of being skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".jpx", ".heic", ".heif", ".jxl"),
    *(".tga", ".pcx", ".sgi", ".ras", ".qoi", ".dds"),
)


@dataclass(eq=False)
class Directory:
    """A directory and its visible contents, in sorted order."""

    path: Path
    images: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    children: list["Directory"] = field(default_factory=list)
    """The subdirectories that contain images at any depth."""
    imageless_children: list["Directory"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return normalize_unicode(self.path.name)

    def walk(self) -> Iterator["Directory"]:
        """Yield this directory and all directories below it, parents first."""
        yield self
        for child in (*self.children, *self.imageless_children):
            yield from child.walk()


def scan_directory(root: Path) -> Directory:
    """List `root` recursively. Symbolic links are followed, except those that form a cycle.

    Args:
        root: A resolved path.

    Returns:
        The tree, without the entries that match `is_system_file`.

    Raises:
        UserError: A directory is unreadable, or a link to a split or a class is dangling.
    """
    followed_links: set[Path] = set()

    def scan(path: Path, resolved_ancestors: tuple[Path, ...]) -> Directory:
        directory = Directory(path)
        for entry in _list_entries(path):
            entry_path = path / entry.name
            if entry.is_dir():
                target = location = resolved_ancestors[-1] / entry.name
                if entry.is_symlink():
                    target = location.resolve()
                    if location in followed_links or any(
                        parent.is_relative_to(target) for parent in resolved_ancestors
                    ):
                        continue
                    followed_links.add(location)
                child = scan(entry_path, (*resolved_ancestors, target))
                (directory.children if child.images or child.children else directory.imageless_children).append(child)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                directory.images.append(entry_path)
            elif entry.is_symlink() and not entry_path.exists() and len(resolved_ancestors) <= 2:
                raise UserError(
                    f"{entry_path} is a link to {entry_path.readlink()}, which does not exist. "
                    "Restore the target, or remove the link."
                )
            else:
                directory.other_files.append(entry_path)
        return directory

    return scan(root, (root,))


def _list_entries(path: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            visible_entries = [entry for entry in entries if not is_system_file(entry.name)]
    except OSError as error:
        raise UserError(f"Cannot read the directory {path}: {error.strerror}.") from None
    return sorted(visible_entries, key=lambda entry: normalize_unicode(entry.name))
