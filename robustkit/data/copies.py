"""Groups exact and near copies, in a time that is nearly linear in the image count."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from robustkit.data.identity import LUMA_SIZE, Identities, Mask
from robustkit.data.image_set import Indices

# Differences between thumbnails, relative to their contrast: the standard deviation of the brightness.
_MAX_RMS_DIFFERENCE = 0.2
_MAX_PEAK_DIFFERENCE = 0.5
_MIN_CONTRAST = 2
"""In 8-bit levels. A thumbnail with less contrast is mostly rounding error, so it matches no other."""

_TABLE_COUNT = 8
_NEIGHBOR_COUNT = 4
_MAX_DIFFERING_BITS = 8
_CHUNK_ROWS = 2**12
_MIN_SCENE_SIZE = 8


def group_copies(identities: Identities) -> Indices:
    """Return a group index per image. Images that a chain of exact or near copies links have the same index."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Sorting by hash makes the result independent of the order of the images.
    _, first_indices, distinct_indices = np.unique(identities.hashes, return_index=True, return_inverse=True)
    image_count = len(first_indices)
    pairs = np.concatenate([np.empty((2, 0), np.int64), *_find_near_copies(identities.thumbnails[first_indices])], 1)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(image_count, image_count))
    groups: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
    return groups[distinct_indices]


def find_scene_images(identities: Identities, groups: Indices, labels: Indices) -> Mask:
    """Select the groups that have more than half of a class, and at least 8 distinct images.

    Such images are alike because they show one scene, as under a fixed camera. No split could keep them together.
    """
    distinct_indices = np.unique(identities.hashes, return_index=True)[1]
    distinct_groups, distinct_labels = groups[distinct_indices], labels[distinct_indices]
    class_sizes = np.bincount(distinct_labels)
    keys, counts = np.unique(distinct_groups * len(class_sizes) + distinct_labels, return_counts=True)
    key_groups, key_labels = np.divmod(keys, len(class_sizes))
    is_scene = (2 * counts > class_sizes[key_labels]) & (counts >= _MIN_SCENE_SIZE)
    return np.isin(groups, key_groups[is_scene])


def _find_near_copies(thumbnails: NDArray[np.uint8]) -> Iterator[Indices]:
    """Yield arrays of index pairs. Each table compares an image with its neighbours in the order of a SimHash."""
    contrasts = np.concatenate([chunk.std(1) for chunk in _iterate_luma_chunks(thumbnails)])
    indices = np.flatnonzero(contrasts >= _MIN_CONTRAST)
    candidates = []
    for codes in _compute_simhashes(thumbnails)[indices].T:
        order = np.argsort(codes, kind="stable")
        codes, order = codes[order], indices[order]
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            is_close = np.bitwise_count(codes[offset:] ^ codes[:-offset]) <= _MAX_DIFFERING_BITS
            candidates.append(order[offset:][is_close] * len(thumbnails) + order[:-offset][is_close])
    pairs = np.stack(np.divmod(np.unique(np.concatenate(candidates)), len(thumbnails)))
    for chunk in np.split(pairs, range(_CHUNK_ROWS, pairs.shape[1], _CHUNK_ROWS), 1):
        differences = np.abs(thumbnails[chunk[0]].astype(np.float32) - thumbnails[chunk[1]])
        contrast = contrasts[chunk].min(0)
        rms_difference = np.sqrt(np.square(differences).sum(1) / LUMA_SIZE)
        is_diffuse = differences.max(1) <= _MAX_PEAK_DIFFERENCE * contrast
        yield chunk[:, is_diffuse & (rms_difference <= _MAX_RMS_DIFFERENCE * contrast)]


def _compute_simhashes(thumbnails: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Return, per image and table, the signs of 64 random projections of the brightness."""
    # Each projection has as many -1 as +1, so it ignores the mean, and its float32 sum is exact on every machine.
    ranks = np.random.RandomState(0).rand(LUMA_SIZE, 64 * _TABLE_COUNT).argsort(0)
    projections = np.where(ranks % 2, 1, -1).astype(np.float32)
    codes = [np.packbits(chunk @ projections > 0, axis=1) for chunk in _iterate_luma_chunks(thumbnails)]
    return np.concatenate(codes).view(">u8").astype(np.uint64)


def _iterate_luma_chunks(thumbnails: NDArray[np.uint8]) -> Iterator[NDArray[np.float32]]:
    for chunk in np.split(thumbnails, range(_CHUNK_ROWS, len(thumbnails), _CHUNK_ROWS)):
        yield chunk[:, :LUMA_SIZE].astype(np.float32)
