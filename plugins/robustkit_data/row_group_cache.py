"""Random access to the images in parquet files."""

import hashlib
import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from robustkit import UserError
from robustkit.data import ImageLocation, ScratchDirectory, check_expansion_ratio

_UNPACK_BATCH_ROWS = 256
_LOCK_POLL_SECONDS = 0.005


@contextmanager
def report_parquet_errors(file: Path) -> Iterator[None]:
    """Convert the exceptions that a corrupt `file` causes to a `UserError` that names it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the parquet file {file}: {error}") from None


class RowGroupCache:
    """Unpacks each row group on first use to a scratch file that a node's ranks share.

    Parquet cannot read less than a row group, so random access to the files themselves would be slow.

    Args:
        files: The parquet files, whose rows are indexed consecutively.
        column: The name of the column of encoded images.
    """

    def __init__(self, files: Sequence[Path], column: str) -> None:
        self._column = column
        self._metadata = {file: pq.read_metadata(file) for file in files}
        self._groups = [(file, group) for file in files for group in range(self._metadata[file].num_row_groups)]
        row_counts = (self._metadata[file].row_group(group).num_rows for file, group in self._groups)
        self._group_start_rows = list(accumulate(row_counts, initial=0))
        file_versions = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        self._scratch_name = hashlib.sha256(repr((column, file_versions)).encode()).hexdigest()[:32]
        self._scratch: ScratchDirectory | None = None
        self._scratch_lock = threading.Lock()
        self._unpacked_groups: dict[int, tuple[str, Sequence[int]]] = {}

    def describe_row(self, row: int) -> str:
        """Return the file, row group and index of `row`, for an error message."""
        group, index = self._find_group(row)
        return "in {}, row group {}, row {}".format(*self._groups[group], index)

    def locate_row(self, row: int) -> ImageLocation:
        """Return the byte range of the image at `row` in a scratch file, unpacking its row group if necessary."""
        group, index = self._find_group(row)
        if group not in self._unpacked_groups:
            self._unpacked_groups[group] = self._open_group(group)
        path, offsets = self._unpacked_groups[group]
        return ImageLocation(path, offsets[index], offsets[index + 1] - offsets[index])

    def _find_group(self, row: int) -> tuple[int, int]:
        group = bisect_right(self._group_start_rows, row) - 1
        return group, row - self._group_start_rows[group]

    def _open_group(self, group: int) -> tuple[str, Sequence[int]]:
        """Return the group's scratch file and the offsets of its images, unpacking it unless another process has."""
        try:
            with self._scratch_lock:
                self._scratch = self._scratch or ScratchDirectory(self._scratch_name)
            images_path = self._scratch.path / f"{group}.images"
            offsets_path = images_path.with_suffix(".offsets")
            offsets = array("q")
            with FileLock(images_path.with_suffix(".lock")).acquire(poll_interval=_LOCK_POLL_SECONDS):
                if offsets_path.exists():
                    offsets.frombytes(offsets_path.read_bytes())
                # The offsets are written last, so they are incomplete if the writer was interrupted.
                if len(offsets) != self._group_start_rows[group + 1] - self._group_start_rows[group] + 1:
                    offsets = array("q", self._unpack_group(group, images_path))
                    offsets_path.write_bytes(offsets)
        except OSError as error:
            raise UserError(
                f"Cannot unpack {self._groups[group][0]} to the temporary directory: {error}. "
                "Set TMPDIR to a directory with enough free space."
            ) from None
        return str(images_path), offsets

    def _unpack_group(self, group: int, images_path: Path) -> list[int]:
        file, file_group = self._groups[group]
        offsets, packed_size = [0], file.stat().st_size
        with images_path.open("wb") as output:
            for images in self._read_images(file, file_group):
                for content in images:
                    offsets.append(offsets[-1] + output.write(content or b""))
                # Dictionary encoding stores a repeated image once, so the sizes in the metadata are too low.
                check_expansion_ratio(file, packed_size, offsets[-1])
        if len(offsets) - 1 != self._metadata[file].row_group(file_group).num_rows:
            raise UserError(f"Cannot read the parquet file {file}: row group {file_group} has the wrong row count.")
        return offsets

    def _read_images(self, file: Path, file_group: int) -> Iterator[list[bytes | None]]:
        with report_parquet_errors(file), pq.ParquetFile(file, metadata=self._metadata[file]) as parquet:
            for batch in parquet.iter_batches(_UNPACK_BATCH_ROWS, row_groups=[file_group], columns=[self._column]):
                values = batch.column(0)
                if pa.types.is_struct(values.type):
                    values = values.flatten()[values.type.get_field_index("bytes")]
                yield values.to_pylist()
