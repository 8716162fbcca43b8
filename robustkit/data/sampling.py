"""Chooses subsets and orders of images that keep the class proportions."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_SIGNIFICANCE_LEVEL = 1e-5


def sample_indices_evenly(total_count: int, sample_count: int) -> Indices:
    """Return at most `sample_count` evenly spaced indices from `range(total_count)`."""
    sample_count = min(sample_count, total_count)
    return np.arange(sample_count) * total_count // sample_count


def is_sorted_by_class(labels: Indices) -> bool:
    """Return True if each class is contiguous, or the label changes less than half as often as in a random order."""
    class_sizes = np.unique(labels, return_counts=True)[1]
    expected_change_count = len(labels) - np.square(class_sizes).sum() / len(labels)
    return bool(np.count_nonzero(np.diff(labels)) < max(len(class_sizes), expected_change_count / 2))


def is_representative(first_labels: Indices, labels: Indices) -> bool:
    """Return True if `labels` is shuffled, and a G-test accepts `first_labels` as a random sample of its classes."""
    from scipy.special import chdtrc, xlogy

    classes, class_indices = np.unique(np.concatenate([first_labels, labels]), return_inverse=True)
    index_groups = np.split(class_indices, [len(first_labels)])
    observed = np.stack([np.bincount(index_group, minlength=len(classes)) for index_group in index_groups])
    expected = np.outer(observed.sum(1), observed.sum(0)) / observed.sum()
    statistic = 2 * xlogy(observed, observed / expected).sum()
    return len(classes) == 1 or (
        not is_sorted_by_class(labels) and chdtrc(len(classes) - 1, max(statistic, 0)) > _SIGNIFICANCE_LEVEL
    )


def sample_in_proportion(labels: Indices, sample_count: int) -> Indices:
    """Return ascending indices, evenly spaced within each class. Each class has one if `sample_count` suffices."""
    order = np.argsort(labels, kind="stable")
    positions = sample_indices_evenly(len(labels), sample_count)
    _, class_starts, class_sizes = np.unique(labels[order], return_index=True, return_counts=True)
    if len(np.unique(labels[order[positions]])) < len(class_sizes) <= sample_count:
        # Adams's apportionment: every class gets its first image before any gets a second.
        quantiles = (np.arange(len(labels)) - class_starts.repeat(class_sizes)) / class_sizes.repeat(class_sizes)
        counts = np.unique(labels[order[np.argsort(quantiles, kind="stable")[:sample_count]]], return_counts=True)[1]
        positions = np.concatenate(
            list(map(sample_indices_evenly, class_sizes.tolist(), counts.tolist()))
        ) + class_starts.repeat(counts)
    return np.sort(order[positions])


def select_limited_indices(labels: Indices, limit: int | None) -> Indices:
    """Select at most `limit` indices: the first if `labels` is shuffled, and otherwise each class in proportion."""
    if limit is None or limit >= len(labels) or not limit or is_representative(labels[:limit], labels):
        return np.arange(len(labels))[:limit]
    return sample_in_proportion(labels, limit)


def interleave_classes(labels: Indices, keys: NDArray[np.uint64], weights: Indices | None = None) -> Indices:
    """Order items by `keys` within each class, such that every prefix has the classes in proportion to `weights`."""
    order = np.lexsort((keys, labels))
    sorted_weights = np.ones(len(order), np.int64) if weights is None else weights[order]
    class_weights = np.bincount(labels[order], sorted_weights)
    class_starts = class_weights.cumsum() - class_weights
    midpoints = sorted_weights.cumsum() - sorted_weights / 2 - class_starts[labels[order]]
    return order[np.lexsort((keys[order], midpoints / class_weights[labels[order]]))]
