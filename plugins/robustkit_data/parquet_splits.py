"""Assigns parquet files to splits by their paths."""

import re
from collections.abc import Sequence
from pathlib import Path

from robustkit import UserError
from robustkit_data.split_names import SplitName, parse_split_name, select_variant

_HUB_SHARD_STEM = re.compile(r"(.+?)-\d+-of-\d+.*")


def parse_file_split(file: Path) -> SplitName | None:
    """Return the split that the relative path `file` names last, if any."""
    # In the hub's SPLIT-00000-of-00001, a number before the shard index belongs to the split's name.
    match = _HUB_SHARD_STEM.fullmatch(file.stem)
    file_split = parse_split_name(match[1] if match else file.stem, keep_numbers=bool(match))
    return next(filter(None, (file_split, *map(parse_split_name, reversed(file.parts[:-1])))), None)


def group_files_by_split(root: Path, files: Sequence[Path], name: str) -> dict[str, list[Path]]:
    """Group `files` by split, omitting other splits such as `extra` and `test_corrupted`.

    Args:
        root: The directory that contains `files`.
        files: Parquet files of images.
        name: Identifies the data set in error messages.

    Returns:
        The files of each split, with "train" first. If no file names a split, all are in "train".

    Raises:
        UserError: The split of a file is unclear, or a split has several names or directories.
    """
    names = {file: split_name for file in files if (split_name := parse_file_split(file.relative_to(root)))}
    files_by_split = {"train": [] if names else list(files)}
    if names:
        variant = select_variant(names.values(), name)
        for file in files:
            if file not in names and not _HUB_SHARD_STEM.fullmatch(file.stem):
                raise UserError(
                    f"{file} names no split, unlike {next(iter(names)).name}. "
                    "Start its name with train, val or test, move it, or pass one file as --data."
                )
            if file in names and names[file].variant == variant:
                files_by_split.setdefault(names[file].split, []).append(file)
    for split, split_files in files_by_split.items():
        if len(directories := sorted({str(file.parent.relative_to(root)) for file in split_files})) > 1:
            raise UserError(
                f"{name} has {split} files in several directories: {', '.join(directories)}. Pass one as --data."
            )
        if len(aliases := sorted({names[file].alias for file in split_files if names})) > 1:
            raise UserError(f"Both '{aliases[0]}' and '{aliases[1]}' name the {split} split of {name}. Rename one.")
    return {split: split_files for split, split_files in files_by_split.items() if split_files}
