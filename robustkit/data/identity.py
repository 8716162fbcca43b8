"""Identifies images by their decoded pixels: a hash for exact copies, and a thumbnail for near copies."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from robustkit.data.decoder_pool import get_decoder_pool, get_worker_count
from robustkit.data.decoding import ResizeCrop, Shape, decode_small_image
from robustkit.data.image_set import Indices
from robustkit.data.stores import EncodedImageStore, ImageStore, convert_to_float, convert_to_luma

Mask = NDArray[np.bool_]

_LUMA_SIDE, _CHROMA_SIDE = 12, 4
LUMA_SIZE = _LUMA_SIDE**2
THUMBNAIL_SIZE = LUMA_SIZE + 2 * _CHROMA_SIDE**2
_MIN_TASK_ROWS, _MAX_TASK_ROWS = 16, 256
_MAX_BATCH_VALUES = 2**22


@dataclass(frozen=True)
class Identities:
    """The content identity of a sequence of images. Runs store it, so its definition is part of their format."""

    hashes: NDArray[np.uint64]
    """The XXH3 hash of each image's shape and pixels, at its own size and 16 bits per value."""
    thumbnails: NDArray[np.uint8]
    """Per image, 12×12 values of brightness followed by 2×4×4 values of colour."""

    def __len__(self) -> int:
        return len(self.hashes)

    def select_subset(self, selection: Indices | Mask) -> "Identities":
        return Identities(self.hashes[selection], self.thumbnails[selection])


def concatenate_identities(identity_chunks: Sequence[Identities]) -> Identities:
    return Identities(
        np.concatenate([np.empty(0, np.uint64), *(chunk.hashes for chunk in identity_chunks)]),
        np.concatenate([np.empty((0, THUMBNAIL_SIZE), np.uint8), *(chunk.thumbnails for chunk in identity_chunks)]),
    )


def identify_batch(images: Tensor) -> Identities:
    """Identify NCHW images. uint8 images have the same identity as their floats in [0, 1]."""
    images = images.cpu()
    floats = convert_to_float(images).float()
    values = images.numpy() * np.uint16(257) if images.dtype == torch.uint8 else (floats * 65535).round().numpy()
    seed = xxhash.xxh3_64_intdigest(repr(tuple(images.shape[1:])).encode())
    hashes = [xxhash.xxh3_64_intdigest(image.data, seed) for image in np.ascontiguousarray(values, "<u2")]

    small = F.interpolate(floats.contiguous(), (_LUMA_SIDE, _LUMA_SIDE), mode="bilinear", antialias=True)
    luma = convert_to_luma(small) if small.shape[1] == 3 else small.mean(1, keepdim=True)
    chroma = F.adaptive_avg_pool2d(small[:, [0, -1]] - luma, _CHROMA_SIDE) / 2 + 128 / 255
    thumbnails = torch.cat([luma.flatten(1), chroma.flatten(1)], 1)
    return Identities(np.array(hashes, np.uint64), (thumbnails * 255).round().byte().numpy())


def identify_rows(store: ImageStore, rows: Indices) -> Identities:
    """Decode and identify rows of any store, in parallel.

    Raises:
        UserError: An image is unreadable.
    """
    thread_count = get_worker_count() + 1
    tasks = np.array_split(
        rows, max(math.ceil(len(rows) / _MAX_TASK_ROWS), min(thread_count, len(rows) // _MIN_TASK_ROWS), 1)
    )
    with ThreadPoolExecutor(thread_count, "robustkit-identify") as threads:
        return concatenate_identities(list(threads.map(partial(_identify_task, store), tasks)))


def _identify_task(store: ImageStore, rows: Indices) -> Identities:
    identities = Identities(np.empty(len(rows), np.uint64), np.empty((len(rows), THUMBNAIL_SIZE), np.uint8))
    for indices, images in _read_batches_by_shape(store, rows):
        batch = identify_batch(images)
        identities.hashes[indices], identities.thumbnails[indices] = batch.hashes, batch.thumbnails
    return identities


def _read_batches_by_shape(store: ImageStore, rows: Indices) -> Iterator[tuple[list[int], Tensor]]:
    """Yield indices into `rows` and those images at their own size."""
    shapes, pixels = zip(*_read_headers(store, rows.tolist()), strict=True) if len(rows) else ((), ())
    indices_by_shape: dict[Shape, list[int]] = {}
    for index, shape in enumerate(shapes):
        indices_by_shape.setdefault(shape, []).append(index)
    for shape, shape_indices in indices_by_shape.items():
        for indices in map(list, batched(shape_indices, max(_MAX_BATCH_VALUES // math.prod(shape), 1))):
            if pixels[indices[0]] is None:
                yield indices, store.read_images(rows[indices].tolist(), ResizeCrop(shape))
            else:
                values = torch.frombuffer(bytearray().join(pixels[index] for index in indices), dtype=torch.uint8)
                yield indices, values.view(-1, *shape[1:], shape[0]).permute(0, 3, 1, 2)


def _read_headers(store: ImageStore, rows: list[int]) -> list[tuple[Shape, bytes | None]]:
    """Return the shape of each image, with the pixels of small files: opening those takes as long as decoding them."""
    results = None
    if isinstance(store, EncodedImageStore) and len(rows) >= _MIN_TASK_ROWS and (pool := get_decoder_pool()):
        results = pool.threads.submit(pool.map_images, decode_small_image, list(map(store.locate, rows))).result()
    return results or [(store.get_shape(row), None) for row in rows]
