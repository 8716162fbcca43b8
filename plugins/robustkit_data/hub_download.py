"""Downloads parquet data sets from the Hugging Face hub."""

import glob
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from robustkit import UserError
from robustkit.data import DatasetSplits
from robustkit_data.parquet import find_parquet_files
from robustkit_data.parquet_reader import has_class_names, has_labels, open_parquet_files
from robustkit_data.parquet_splits import parse_file_split
from robustkit_data.split_names import SPLIT_ALIASES


def open_hub_dataset(hub_path: str, name: str, preferred_splits: Sequence[str]) -> DatasetSplits:
    """Download and open a parquet data set.

    Args:
        hub_path: `org/name` or `org/name/directory`.
        name: The value of `--data` that reopens the data set.
        preferred_splits: If the files list their class names, download only the first of these that has labels.

    Returns:
        The downloaded splits.

    Raises:
        UserError: The download fails, or the repository has no valid parquet files.
    """
    for split in preferred_splits:
        root, files = _download_splits(hub_path, [split])
        if not files:
            continue
        if all(split_name.variant for file in files if (split_name := parse_file_split(file.relative_to(root)))):
            break  # Only the names of the other splits tell `mnist_test` from `test_corrupted`.
        if not has_class_names(files[0]):
            break  # The classes are then inferred from the labels of all splits.
        if any(map(has_labels, files)):
            return replace(open_parquet_files(root, files, name), is_partial=True)
    for splits in (set(SPLIT_ALIASES.values()), None):
        root, files = _download_splits(hub_path, splits)
        if files:
            return open_parquet_files(root, files, name)
    raise UserError(f"hf:{hub_path} has no parquet files. Download it manually and pass its directory as --data.")


def _download_splits(hub_path: str, splits: Collection[str] | None) -> tuple[Path, list[Path]]:
    """Return the local directory and the parquet files of `splits`, or all its parquet files if `splits` is None.

    The hub client locks each file in its cache, so processes that share the cache download a file once.
    """
    import huggingface_hub

    segments = hub_path.split("/")
    repository, directory = "/".join(segments[:2]), "".join(f"{segment}/" for segment in segments[2:])
    aliases = [""] if splits is None else [alias for alias, split in SPLIT_ALIASES.items() if split in splits]
    alias_patterns = ("".join(f"[{letter}{letter.upper()}]" for letter in alias) for alias in aliases)
    patterns = [f"{glob.escape(directory)}*{alias_pattern}*.parquet" for alias_pattern in alias_patterns]
    try:
        snapshot = huggingface_hub.snapshot_download(repository, repo_type="dataset", allow_patterns=patterns)
    except Exception as error:
        raise UserError(f"Cannot download the data set {repository} from huggingface.co: {error}") from error
    root = Path(snapshot, directory)
    names = {file: parse_file_split(file.relative_to(root)) for file in find_parquet_files(root)}
    return root, [file for file, name in names.items() if splits is None or (name and name.split in splits)]
