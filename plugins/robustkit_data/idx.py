"""Images and labels in IDX, the format of MNIST, Fashion-MNIST, KMNIST and EMNIST."""

import gzip
import math
import re
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from robustkit import DataSource, UserError, hookimpl
from robustkit.data import (
    DatasetSplits,
    ImageSet,
    TensorImageStore,
    check_expansion_ratio,
    is_system_file,
    remove_unused_classes,
)
from robustkit_data.hub import HUB_NAMES
from robustkit_data.split_names import parse_split_name

_FILE_NAME = re.compile(r"(?P<prefix>.*)(?P<content>images|labels)[-._]idx\d?([-._]ubyte)?(\.gz)?", re.IGNORECASE)
_GZIP_MAGIC = b"\x1f\x8b"
_UINT8_MAGIC = b"\0\0\x08"
_READ_BLOCK_BYTES = 2**20


def _find_files(directory: Path, content: str) -> dict[str, Path]:
    """Return the IDX files of images or of labels by prefix. An uncompressed file replaces its gzipped copy."""
    return {
        match["prefix"]: path
        for path in sorted(directory.glob("*[iI][dD][xX]*"), reverse=True)
        if (match := _FILE_NAME.fullmatch(path.name)) and match["content"].lower() == content
        if path.is_file() and not is_system_file(path.name)
    }


def _find_image_files(path: Path) -> dict[str, Path]:
    """Return the file `path`, or the files in the directory `path` or in its `raw/`, where torchvision stores them."""
    if path.is_dir():
        return _find_files(path, "images") or _find_files(path / "raw", "images")
    match = _FILE_NAME.fullmatch(path.name)
    return {match["prefix"]: path} if match and match["content"].lower() == "images" and path.is_file() else {}


def _read_array(path: Path) -> NDArray[np.uint8]:
    """Read two zero bytes, a type code, the rank, a big-endian 32-bit size per dimension, and then the values."""
    try:
        with path.open("rb") as raw_file:
            # A browser may decompress a download and keep its suffix.
            file = gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2).startswith(_GZIP_MAGIC) else raw_file
            magic = file.read(4)
            if len(magic) < 4 or not magic.startswith(_UINT8_MAGIC):
                raise ValueError(f"expected the IDX header of unsigned bytes, 00 00 08; got {magic[:3].hex(' ')}")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            check_expansion_ratio("it", path.stat().st_size, byte_count := math.prod(shape))
            values = bytearray()
            while len(values) <= byte_count and (block := file.read(_READ_BLOCK_BYTES)):
                values += block
        if len(values) != byte_count:
            comparison = "fewer" if len(values) < byte_count else "more"
            raise ValueError(f"its header declares the shape {shape}, but it has {comparison} values")
    except (OSError, ValueError, EOFError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read the IDX file {path}: {str(error).rstrip('.')}.") from None
    return np.frombuffer(values, np.uint8).reshape(shape)


def _read_split(images_path: Path, labels_path: Path | None) -> ImageSet:
    images = _read_array(images_path)
    if not images.size or images.ndim not in (3, 4) or images.shape[3:] not in ((), (1,), (3,)):
        raise UserError(f"{images_path} must have the shape (N, H, W) or (N, H, W, 3) with N ≥ 1; got {images.shape}.")
    labels = _read_array(labels_path) if labels_path else np.zeros(len(images), np.uint8)
    if labels.shape != (len(images),):
        raise UserError(f"{images_path} has {len(images):,} images, but {labels_path} has the shape {labels.shape}.")
    store = TensorImageStore(torch.from_numpy(images.reshape(*images.shape[:3], -1)).permute(0, 3, 1, 2))
    file_name = images_path.name.removesuffix(".gz")
    return ImageSet.from_store(store, labels.astype(np.int64), [f"{file_name}:{row}" for row in range(len(images))])


def open_idx_files(path: Path, needs_labels: bool) -> DatasetSplits:
    """Read IDX files into memory.

    Args:
        path: The absolute path of a directory of IDX files, or of one file of images.
        needs_labels: If False, the files of labels are not read.

    Returns:
        The data set, with one class per label that occurs.

    Raises:
        UserError: A file is malformed, the splits are unclear, or required labels are missing.
    """
    image_files, files_by_split, notes = _find_image_files(path), dict[str, tuple[Path, Path | None]](), []
    for prefix, images_path in image_files.items():
        split_name = parse_split_name(prefix.lower().replace("t10k", "test"))
        split = split_name.split if split_name else "train"
        if split in files_by_split or not (split_name or len(image_files) == 1):
            raise UserError(
                f"Cannot tell the splits of {path}: {', '.join(sorted(file.name for file in image_files.values()))}. "
                "Keep one file of images each for train, val and test, or pass one of them as --data."
            )
        labels_path = _find_files(images_path.parent, "labels").get(prefix) if needs_labels else None
        if labels_path or not needs_labels:
            files_by_split[split] = images_path, labels_path
        elif split == "train" or len(image_files) == 1:
            raise UserError(
                f"{images_path} has no labels. Add {prefix}labels-idx1-ubyte, or evaluate with --labels predicted."
            )
        else:
            notes.append(f"Skipped {images_path.name}, which has no labels.")
    if not files_by_split:
        raise UserError(f"{path} has no IDX file of labels. Add them, or evaluate with --labels predicted.")
    splits = {split: _read_split(*files) for split, files in files_by_split.items()}
    dataset = remove_unused_classes(DatasetSplits(str(path), tuple(map(str, range(256))), splits))
    has_class_indices = int(dataset.classes[-1]) == len(dataset.classes) - 1
    return replace(dataset, has_class_indices=has_class_indices, notes=tuple(notes), has_unlabelled_split=bool(notes))


class IdxSource(DataSource):
    """Pairs of files such as `t10k-images-idx3-ubyte` and `t10k-labels-idx1-ubyte`, gzipped or not."""

    syntax = "a directory of IDX files"

    def recognizes(self, value: str) -> bool:
        # A bare name of another source is not a path, even if a directory has that name.
        return value not in ("digits", *HUB_NAMES) and bool(_find_image_files(Path(value).expanduser()))

    @hookimpl
    def data_source(self, data: str, needs_labels: bool) -> DatasetSplits:
        path = Path(data).expanduser()
        return open_idx_files(path.resolve() if path.is_dir() else path.parent.resolve() / path.name, needs_labels)
