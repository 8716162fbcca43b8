"""Caches the identities of encoded images, so that a data set is decoded for them only once."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError

from robustkit.data.decoding import ImageLocation
from robustkit.data.identity import Identities, concatenate_identities, identify_rows
from robustkit.data.image_set import DatasetSplits
from robustkit.data.stores import EncodedImageStore
from robustkit.runtime import files
from robustkit.runtime.errors import UserError


def identify_split(dataset: DatasetSplits, split: str) -> Identities:
    """Identify the images of a split. Of an `EncodedImageStore`, decode only those that changed since the last call.

    Raises:
        UserError: An image is unreadable.
    """
    store, rows = dataset.splits[split].store, dataset.splits[split].rows
    if not isinstance(store, EncodedImageStore):
        return identify_rows(store, rows)
    path = _get_cache_path(dataset.name, split)
    keys = np.array([_compute_key(store.locate(row)) for row in rows.tolist()], np.uint64)
    cached_keys, identities = _read_cache(path)
    if (is_missing := ~np.isin(keys, cached_keys)).any():
        cached_keys = np.concatenate([cached_keys, keys[is_missing]])
        identities = concatenate_identities([identities, identify_rows(store, rows[is_missing])])
    order = np.argsort(cached_keys)
    identities = identities.select_subset(order[np.searchsorted(cached_keys[order], keys)])
    if is_missing.any():
        with suppress(OSError, UserError):  # A read-only or full cache directory costs only time.
            files.write_bytes(path, safetensors.numpy.save({"keys": keys, **vars(identities)}))
    return identities


def _get_cache_path(dataset_name: str, split: str) -> Path:
    decoder_versions = version("robustkit-torch"), version("pillow")
    name = xxhash.xxh3_128_hexdigest(ascii((dataset_name, split, decoder_versions)).encode())
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_directory / "robustkit" / "identities" / f"{name}.safetensors"


def _compute_key(location: ImageLocation) -> int:
    """Hash the status of a file, or the content of a byte range, whose container may be a temporary file."""
    try:
        if location.size is None:
            stat = os.stat(location.path)  # noqa: PTH116
            return xxhash.xxh3_64_intdigest(
                f"{location.path!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()
            )
        with open(location.path, "rb", buffering=0) as container:  # noqa: PTH123
            container.seek(location.offset)
            return xxhash.xxh3_64_intdigest(container.read(location.size))
    except OSError as error:
        raise UserError(f"Cannot read the image {location.path}: {error.strerror}.") from None


def _read_cache(path: Path) -> tuple[NDArray[np.uint64], Identities]:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        return arrays["keys"], Identities(arrays["hashes"], arrays["thumbnails"])
    except (OSError, SafetensorError, KeyError):
        return np.empty(0, np.uint64), concatenate_identities([])
