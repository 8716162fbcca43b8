"""Splits by image id: the rule of immutable data sets, and of runs of format 1."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from robustkit.data.identity import Mask
from robustkit.data.image_set import ImageSet, Indices, sample_indices_evenly
from robustkit.runtime.seeding import Seeds

HeldOutIds = Mapping[str, Sequence[str]]
"""The ids of the images that were removed from the training split, keyed by the split that they form."""


def contains_most_ids(image_ids: Iterable[str], ids: Sequence[str]) -> bool:
    """Return True if more than half of `ids` occur in `image_ids`."""
    return 2 * len(set(ids).intersection(image_ids)) > len(set(ids))


def create_id_mask(image_ids: Iterable[str], ids: Sequence[str]) -> Mask:
    selected_ids = set(ids)
    return np.array([image_id in selected_ids for image_id in image_ids], bool)


def sample_stratified_indices(labels: Indices, sample_count: int, seeds: Seeds) -> Indices:
    """Sample systematically from the images, shuffled within shuffled classes, to preserve the class proportions."""
    generator = seeds.create_numpy_generator()
    class_order = generator.permutation(labels.max() + 1)
    image_order = np.lexsort((generator.random(len(labels)), class_order[labels]))
    indices = ((np.arange(sample_count) + generator.random()) * len(labels) / sample_count).astype(np.int64)
    return np.sort(image_order[indices])


def limit_format_1_size(images: ImageSet, limit: int | None) -> ImageSet:
    """Select the images that `limit` selected in a run of format 1."""
    if limit is None or limit >= len(images):
        return images
    is_grouped_by_class = np.count_nonzero(np.diff(images.labels)) < len(np.unique(images.labels))
    return images.select_subset(sample_indices_evenly(len(images), limit) if is_grouped_by_class else np.arange(limit))
