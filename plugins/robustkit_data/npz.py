"""NumPy archives of images and labels."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from robustkit import DataSource, UserError, hookimpl
from robustkit.data import DatasetSplits, check_expansion_ratio, create_tensor_dataset, remove_unused_classes
from robustkit_data.paths import resolve_data_file

MAX_NPZ_BYTES = 2**36


def _open_npz(path: Path, needs_labels: bool) -> DatasetSplits:
    try:
        with zipfile.ZipFile(path) as zip_file:
            uncompressed_size = sum(member.file_size for member in zip_file.infolist())
        check_expansion_ratio("the archive", path.stat().st_size, uncompressed_size)
        if uncompressed_size > MAX_NPZ_BYTES:
            raise ValueError(
                f"its {uncompressed_size:,} bytes exceed the in-memory limit of {MAX_NPZ_BYTES >> 30} GiB; "
                "use a directory or parquet files"
            )
        with np.load(path, allow_pickle=False) as archive:
            if "images" not in archive or (needs_labels and "labels" not in archive):
                raise ValueError(
                    f"the arrays 'images' and, without --labels predicted, 'labels' are required; got {list(archive)}"
                )
            images = archive["images"]
            labels = archive["labels"] if needs_labels else np.zeros(len(images))
            notes = [f"Skipped the array '{key}'." for key in archive if key not in ("images", "labels")]
        images = images[..., None] if images.ndim == 3 else images
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3):
            raise ValueError(f"'images' must be uint8, NHWC, with 1 or 3 channels; got {images.dtype} {images.shape}")
        if labels.dtype.kind not in "biuf":
            raise ValueError(f"'labels' must be integers; got the dtype {labels.dtype}")
    except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot use {path}: {str(error).rstrip('.')}.") from None
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
    dataset = remove_unused_classes(create_tensor_dataset(pixels, torch.tensor(labels.astype(float)), str(path)))
    return replace(dataset, notes=(*dataset.notes, *notes))


class NpzSource(DataSource):
    """An .npz file with the arrays `images` and `labels`."""

    syntax = "an .npz file"

    def recognizes(self, value: str) -> bool:
        return resolve_data_file(value, ".npz") is not None

    @hookimpl
    def data_source(self, data: str, needs_labels: bool) -> DatasetSplits:
        return _open_npz(resolve_data_file(data, ".npz") or Path(data), needs_labels)
