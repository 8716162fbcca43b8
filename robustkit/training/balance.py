"""Class balancing for skewed training sets."""

import numpy as np

from robustkit.data.image_set import Indices

_SKEW_RATIO = 2


def is_skewed(labels: Indices) -> bool:
    """Return True if the largest class has at least `_SKEW_RATIO` times the image count of the smallest."""
    _, counts = np.unique(labels, return_counts=True)
    return bool(counts.max() >= _SKEW_RATIO * counts.min())


def sample_balanced_order(labels: Indices, generator: np.random.Generator) -> Indices:
    """Return `len(labels)` shuffled indices in which all classes are equally frequent.

    An image is repeated only after all other images of its class have been sampled.
    """
    _, counts = np.unique(labels, return_counts=True)
    indices_by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])
    samples_per_class = -(-len(labels) // len(counts))
    sampled_indices = np.concatenate(
        [np.resize(generator.permutation(indices), samples_per_class) for indices in indices_by_class]
    )
    return generator.permutation(sampled_indices)[: len(labels)]
