"""Local parquet files. pyarrow is imported only when one is opened."""

from pathlib import Path

from robustkit import DataSource, hookimpl
from robustkit.data import DatasetSplits, is_system_file, walk_visible_files
from robustkit_data.hub import HUB_NAMES
from robustkit_data.paths import resolve_data_file


def find_parquet_files(directory: Path) -> list[Path]:
    """Return the sorted, non-hidden parquet files in and below `directory`, which need not exist."""
    files = walk_visible_files(directory, set()) if directory.is_dir() else ()
    return sorted(file for file in files if file.suffix.lower() == ".parquet")


def _has_parquet_files(directory: Path) -> bool:
    """Search only two levels below `directory`, which may be a large tree of images."""
    files = (file for pattern in ("*.parquet", "*/*.parquet", "*/*/*.parquet") for file in directory.glob(pattern))
    return any(not any(map(is_system_file, file.relative_to(directory).parts)) for file in files)


class ParquetSource(DataSource):
    """A parquet file in the Hugging Face layout, or a directory of them."""

    syntax = "a parquet file or a directory of them"

    def recognizes(self, value: str) -> bool:
        path = Path(value).expanduser()
        if path.is_dir():
            # A bare name of another source is not a path, even if a directory has that name.
            return value not in ("digits", *HUB_NAMES) and _has_parquet_files(path)
        return resolve_data_file(value, ".parquet") is not None

    @hookimpl
    def data_source(self, data: str) -> DatasetSplits:
        from robustkit_data.parquet_reader import open_parquet_files

        if file := resolve_data_file(data, ".parquet"):
            return open_parquet_files(file.parent, [file], str(file))
        directory = Path(data).expanduser().resolve()
        return open_parquet_files(directory, find_parquet_files(directory), str(directory))
